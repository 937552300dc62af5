# Run from this folder. The policy sees `state`; the critic also sees `privileged_state`.
env: mjx_robot:Reach
env_kwargs: {Kp: 12, Kd: 0.6}
domain_randomization: mjx_robot:vary_damping
steps: 300_000
num_envs: 128
gamma: 0.95
ppo: {rollout: 25, minibatch: 800, epochs: 4}
