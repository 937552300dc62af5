# By engine and `preset`. Every entry whose pattern matches `env`, or a base of its class, applies, in order. The
# user's own settings come last.
jax:
  auto:
    "*":
      steps: 500_000
      num_envs: 64
      lr: 2.0e-3
      network: {hidden: [128, 128], activation: elu}
    "playground:*":
      steps: 2_000_000
      num_envs: 256
      distill: {rollout: 16, minibatch: 512, noise: 0.15}
