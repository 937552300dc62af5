# A GRU policy on CartPole, with the settings of PureJaxRL's recurrent PPO.
env: CartPole-v1
preset: none
steps: 500_000
num_envs: 4
lr: 2.5e-4
lr_schedule: linear
network: {hidden: [64], memory: gru}
ppo: {rollout: 128, minibatch: 128, epochs: 4, entropy: 0.01}  # 4 minibatches of one environment each
