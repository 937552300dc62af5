# By engine and `preset`. Every entry whose pattern matches `env`, or a base of its class, applies, in order.
# "exactly" leaves out subclasses, which may observe other things. The user's own settings come last.
jax:
  auto:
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
      optimizer: soap
      gamma: 0.98
      network: {hidden: [128, 128], activation: relu}
      # With more noise the cheetah often falls on its back, and learns to slide along on it.
      ppo: {rollout: 64, minibatch: 512, epochs: 5, clip: 0.3, gae_lambda: 0.92, initial_std: 0.46}
    Ant-v5:
      num_envs: 32
      lr: 4.0e-4
      gamma: 0.98
      ppo: {rollout: 32, minibatch: 256, epochs: 8, gae_lambda: 0.8, initial_std: 0.3}
    exactly Ant-v5:
      network: {first_features: state} # The rest are contact forces, whose noise costs a third of the score.
    Walker2d-v5:
      num_envs: 32
      optimizer: adam # With SOAP, two seeds in three settle on a slow gait.
      lr: 7.0e-4
      ppo: {rollout: 64, minibatch: 256, epochs: 8, initial_std: 0.5}
    Hopper-v5:
      optimizer: soap
      # With less noise or a farther horizon, it often learns only to stand still.
      ppo: {rollout: 128, minibatch: 512, epochs: 8, initial_std: 1.0}
    Humanoid-v5:
      steps: 6_000_000
      num_envs: 64
      lr: 5.0e-4
      network: {hidden: [256, 128], activation: elu}
      ppo: {rollout: 64, minibatch: 512, epochs: 5, gae_lambda: 0.92, initial_std: 0.5}
    exactly Humanoid-v5:
      network: {first_features: state} # The rest follow from it, or are noisy.
    Swimmer-v5:
      num_envs: 16
      gamma: 0.9999
      ppo: {rollout: 256, minibatch: 512, epochs: 5, gae_lambda: 0.98}
    "longrein.robots*:Go1Walk":
      steps: 4_500_000
      num_envs: 256
      optimizer: soap
      lr: 1.0e-3
      gamma: 0.97
      network: {hidden: [128, 128], activation: elu, history: 3, symmetric: auto}
      ppo: {rollout: 16, minibatch: 1024, epochs: 4, gae_lambda: 0.9, entropy: 0.002, initial_std: 0.3, target_kl: 0.05}
    "exactly longrein.robots*:Go1Walk":
      steps: 1_600_000 # Enough with tied weights, which a subclass may not get.
    "longrein.robots*:Walk":
      steps: 2_000_000
      num_envs: 256
      optimizer: soap
      lr: 7.0e-4
      gamma: 0.97
      network: {hidden: [128, 128], activation: elu, history: 3, symmetric: auto}
      ppo: {rollout: 16, minibatch: 1024, epochs: 4, gae_lambda: 0.9, entropy: 0.002, initial_std: 0.3, target_kl: 0.05}
    "longrein.robots*:GetUp":
      steps: 1_500_000
      num_envs: 256
      optimizer: soap
      lr: 7.0e-4
      gamma: 0.98
      network: {hidden: [128, 128], activation: elu, history: 3, symmetric: auto}
      ppo: {rollout: 16, minibatch: 1024, epochs: 4, gae_lambda: 0.9, entropy: 0.002, initial_std: 0.4, target_kl: 0.05}
    "playground:*":
      steps: 3_000_000
      num_envs: 256
      ppo: {rollout: 32, minibatch: 1024, epochs: 4}
    "playground:Go1JoystickFlatTerrain":
      steps: 22_000_000
      # Under the full range of commands, a first clumsy step costs more than it earns, so it would learn to stand.
      stages:
        - {until: 3_000_000, lr_schedule: constant, ppo.entropy: 0.025, env_kwargs.command_config.a: [0.6, 0.3, 0.6]}
        - {until: 7_000_000, lr_schedule: constant, env_kwargs.command_config.a: [1, 0.5, 0.9]}
      lr: 7.0e-4
      gamma: 0.97
      network: {hidden: [128, 128], activation: elu, critic_obs: [privileged_state]}
      ppo: {gae_lambda: 0.9, entropy: 0.007, initial_std: 0.25, target_kl: 0.05}

rllib:
  auto:
    "*":
      num_envs: 16
      lr: 1.0e-3
      ppo: {rollout: 128, minibatch: 256, epochs: 8}
