# By engine and `preset`. Every entry whose pattern matches `env`, or a base of its class, applies, in order.
# "exactly" leaves out subclasses, which may observe other things. The user's own settings come last.
jax:
  auto:
    "*":
      num_envs: 4
      lr: 1.0e-3
      lr_schedule: constant
      network: {hidden: [128, 128], activation: relu, layer_norm: true}
      sac: {batch: 128, updates_per_step: 0.5, rollout: 8, warmup: 1000, tau: 0.01, initial_temperature: 0.2}
    Pendulum-v1:
      steps: 20_000
    Walker2d-v5: &planar
      num_envs: 16
      lr_schedule: linear
      sac:
        critic: distributional
        n_step: 3 # This and held noise speed up robots that can fall. They slow HalfCheetah, Ant and Humanoid.
        hold_noise: 16
        updates_per_step: 0.25
        actor_every: 2
        warmup: 5000
        initial_temperature: 0.01
        target_entropy: -0.5
    Hopper-v5:
      <<: *planar
      gamma: 0.997 # With a nearer horizon it hops faster, and falls half-way through the episode.
    Humanoid-v5: &scalar
      num_envs: 16
      lr_schedule: linear
      sac: {updates_per_step: 0.25, actor_every: 2, rollout: 4, warmup: 5000, initial_temperature: 0.05}
    HalfCheetah-v5:
      <<: *scalar
      network: {hidden: [256, 256], layer_norm: false} # Narrower networks level off near 6,500.
      sac: {batch: 256, updates_per_step: 0.125, actor_every: 2, rollout: 4, warmup: 5000, tau: 0.02}
    Ant-v5:
      <<: *scalar
      gamma: 0.98
    exactly Ant-v5:
      network: &no_forces {first_features: state} # The rest are contact forces, which are noisy.
    "playground:Go1Getup":
      steps: 3_000_000
      # Dropped from the start, it learns to lie on its belly. Short episodes give it more falls to learn from.
      stages:
        - {until: 300_000, env_kwargs.drop_from_height_prob: 0, env_kwargs.episode_length: 100}
        - {until: 3_000_000, env_kwargs.episode_length: 150}
      num_envs: 64
      gamma: 0.97
      network: {critic_obs: [privileged_state]}
      sac:
        critic: distributional
        n_step: 3
        hold_noise: 16
        initial_std: 0.3 # The reward has a floor of 0, and uniform actions never rise above it.
        batch: 256
        updates_per_step: 0.04
        actor_every: 2
        rollout: 4
        warmup: 10_000
        tau: 0.03
        initial_temperature: 0.001
        target_entropy: -0.2

  thrifty:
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
    exactly Ant-v5:
      network: *no_forces

rllib:
  auto:
    "*":
      num_envs: 8
      lr: 1.0e-3
      lr_schedule: constant
      network: {hidden: [128, 128], activation: relu}
      sac: {batch: 128, updates_per_step: 0.5, rollout: 8, warmup: 1000, tau: 0.01, initial_temperature: 0.2}
    Pendulum-v1:
      steps: 12_000
