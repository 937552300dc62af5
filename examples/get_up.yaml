# Run from this folder: longrein train get_up.yaml --out runs/get-up
env: get_up:GetUp
env_kwargs: {kp: 12, kd: 0.4}
steps: 1e6
num_envs: 128
gamma: 0.97
ppo: {rollout: 32, minibatch: 512, epochs: 5}
