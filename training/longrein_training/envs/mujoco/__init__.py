"""Batched MuJoCo: a MujocoTask, stepped by `mujoco.batch.Batch` on the trial's cores."""
