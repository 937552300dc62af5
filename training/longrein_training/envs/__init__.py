"""One batched environment interface, and the MuJoCo and Gymnasium sources behind it."""
