# 4 learning rates for each of 2 epoch counts, on 2 seeds: 16 trials.
env: InvertedDoublePendulum-v5
steps: 100_000
seeds: [0, 1]
sweep:
  params:
    lr: {loguniform: [1e-4, 3e-3]}  # also uniform, randint (both ends included) and choice
    ppo.epochs: [5, 10]  # a list is a grid
  samples: 4
  early_stop: asha
