# Every entry whose pattern matches `env` applies, in order, and then the user's own settings.
ppo:
  "*":
    num_envs: 16
    lr: 1.0e-3
    ppo: {rollout: 64, minibatch: 256, epochs: 10}
  Pendulum-v1:
    steps: 200_000
    gamma: 0.95
  CartPole-v1:
    steps: 100_000
  Acrobot-v1:
    steps: 200_000
  MountainCar-v0:
    steps: 500_000
    ppo: {rollout: 16, epochs: 4, gae_lambda: 0.98}
  MountainCarContinuous-v0:
    steps: 200_000
    gamma: 0.9999
    # Only full throttle at random finds the goal before the car learns to save its fuel.
    ppo: {rollout: 512, minibatch: 512, gae_lambda: 0.99, initial_std: 4.0}
  HalfCheetah-v5:
    num_envs: 32
    lr: 1.3e-3
    gamma: 0.98
    network: {hidden: [128, 128], activation: relu}
    # With more noise the cheetah often falls on its back, and learns to slide along on it.
    ppo: {rollout: 64, minibatch: 256, epochs: 5, clip: 0.3, gae_lambda: 0.92, initial_std: 0.46}
  Ant-v5:
    num_envs: 32
    lr: 4.0e-4
    gamma: 0.98
    network: &blind {first_features: 27} # The other 78 are contact forces, whose noise costs a third of the score.
    ppo: {rollout: 32, minibatch: 256, epochs: 8, gae_lambda: 0.8, initial_std: 0.3}
  Walker2d-v5:
    num_envs: 32
    lr: 7.0e-4
    ppo: {rollout: 64, minibatch: 256, epochs: 8, initial_std: 0.5}
  Hopper-v5:
    lr: 5.0e-4
    # With less noise or a farther horizon, it often learns only to stand still.
    ppo: {rollout: 128, minibatch: 256, epochs: 8, initial_std: 1.0}
  Humanoid-v5:
    num_envs: 64
    lr: 3.0e-4
    gamma: 0.98
    network: {hidden: [128, 128], activation: relu}
    ppo: {rollout: 64, minibatch: 512, epochs: 5, gae_lambda: 0.92, initial_std: 0.3}
  Swimmer-v5:
    num_envs: 16
    gamma: 0.9999
    ppo: {rollout: 256, minibatch: 512, epochs: 5, gae_lambda: 0.98}
  "playground:*":
    steps: 3_000_000
    num_envs: 256
    ppo: {rollout: 32, minibatch: 1024, epochs: 4}

sac:
  "*":
    num_envs: 4
    lr: 1.0e-3
    lr_schedule: constant
    network: {hidden: [128, 128], activation: relu, layer_norm: true}
    sac: {batch: 128, updates_per_step: 0.5, rollout: 8, warmup: 1000, tau: 0.01, initial_temperature: 0.2}
  Pendulum-v1:
    steps: 20_000
  Hopper-v5: &robot
    num_envs: 16
    lr_schedule: linear
    sac: {updates_per_step: 0.25, actor_every: 2, rollout: 4, warmup: 5000, initial_temperature: 0.05}
  HalfCheetah-v5:
    <<: *robot
    network: {hidden: [256, 256], layer_norm: false} # Narrower networks level off near 6,500.
    sac: {batch: 256, updates_per_step: 0.125, actor_every: 2, rollout: 4, warmup: 5000, tau: 0.02}
  Ant-v5:
    <<: *robot
    gamma: 0.98
    network: *blind
  Humanoid-v5: *robot
  Walker2d-v5: *robot

sac-thrifty:
  "*":
    steps: 100_000
    num_envs: 1
    lr: 1.0e-3
    lr_schedule: constant
    network: {hidden: [128, 128], activation: relu, layer_norm: true}
    sac: {batch: 128, updates_per_step: 2, actor_every: 2, rollout: 16, warmup: 1000, tau: 0.01, initial_temperature: 0.2}
  Pendulum-v1:
    steps: 6_000
  HalfCheetah-v5:
    gamma: 0.98
  Ant-v5:
    gamma: 0.98
    network: *blind

rllib-ppo:
  "*":
    num_envs: 16
    lr: 1.0e-3
    ppo: {rollout: 128, minibatch: 256, epochs: 8}

rllib-sac:
  "*":
    num_envs: 8
    lr: 1.0e-3
    lr_schedule: constant
    network: {hidden: [128, 128], activation: relu}
    sac: {batch: 128, updates_per_step: 0.5, rollout: 8, warmup: 1000, tau: 0.01, initial_temperature: 0.2}
  Pendulum-v1:
    steps: 12_000
