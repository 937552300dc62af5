# From pixels alone: neither network is told where the ball is.
env: follow:Follow
steps: 150_000
num_envs: 32
gamma: 0.95
network: {actor_obs: depth, critic_obs: depth, conv: [[16, 8, 4], [32, 3, 2]], history: 2, hidden: [128], activation: relu}
