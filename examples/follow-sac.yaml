# As follow.yaml, with SAC.
env: follow:Follow
algo: sac
steps: 100_000
num_envs: 8
gamma: 0.95
lr_schedule: linear
network: {actor_obs: depth, critic_obs: depth, conv: [[16, 8, 4], [32, 3, 2]], history: 2, hidden: [128]}
sac: {buffer: 100_000, batch: 64, updates_per_step: 0.25, actor_every: 2, image_shift: 0.03}
