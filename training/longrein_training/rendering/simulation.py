"""Finds the MuJoCo simulation behind an environment, with the view that the environment would show of it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium
import mujoco


class Simulation(NamedTuple):
    model: mujoco.MjModel
    data: mujoco.MjData
    camera_id: int = -1  # The model's camera that the environment has chosen.
    default_view: Mapping[str, Any] | None = None  # Fields of a free camera.


def simulation_of(env: gymnasium.Env[Any, Any]) -> Simulation | None:
    """Find the environment's current simulation, if it has one. A reset may replace it."""
    inner: Any = env.unwrapped
    physics: Any = getattr(inner, "physics", None)  # dm_control's, through shimmy.
    if isinstance(getattr(getattr(physics, "model", None), "ptr", None), mujoco.MjModel):
        return Simulation(physics.model.ptr, physics.data.ptr, 0 if physics.model.ncam else -1)
    model, data = getattr(inner, "model", None), getattr(inner, "data", None)
    if not (isinstance(model, mujoco.MjModel) and isinstance(data, mujoco.MjData)):
        return None
    # A maze holds its robot as an environment of its own, which has the renderer.
    for owner in [inner, *(part for part in vars(inner).values() if isinstance(part, gymnasium.Env))]:
        renderer: Any = getattr(owner, "mujoco_renderer", None)
        if hasattr(renderer, "camera_id"):
            return Simulation(model, data, renderer.camera_id, getattr(renderer, "default_cam_config", None))
    return Simulation(model, data, mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_CAMERA, "track"))
