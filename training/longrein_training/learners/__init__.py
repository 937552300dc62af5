"""PPO and SAC in JAX. They know nothing of Ray, files or the command line."""
