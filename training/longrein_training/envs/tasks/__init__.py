"""What the author of a robot task works with: `MujocoTask`, and the `Simulations` that its hooks are given."""
