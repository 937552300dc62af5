"""The type of `sim` in a task's hooks. simulations.pyi declares its fields for editors and type checkers."""

from mujoco.batch import Batch


class Simulations(Batch):
    """Holds all simulations of a task. Each MjData field has a leading axis of simulations, as in `sim.qpos[:, 2]`.

    It adds `memory`, `persistent`, `rng`, `steps` and `training` to `mujoco.batch.Batch`. Longrein makes it, and passes
    it to the hooks of a `MujocoTask`.
    """
