"""Where a MuJoCo scene is seen from. Both renderers use it, so their videos show the same view."""

from typing import Any

import mujoco
import numpy as np

SIZE = 480  # Of a frame's sides, in pixels.
ZENITH, HAZE = np.array([[96, 140, 196], [214, 225, 236]], np.float32)  # The sky's colours.


def camera_for(simulation: Any) -> mujoco.MjvCamera:
    """The environment's chosen camera, else the model's `track` camera, else one that keeps the robot in view."""
    model, camera = simulation.model, mujoco.MjvCamera()
    mujoco.mjv_defaultFreeCamera(model, camera)
    gymnasium_view = getattr(simulation, "mujoco_renderer", None)
    chosen = getattr(gymnasium_view, "camera_id", mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_CAMERA, "track"))
    if chosen >= 0:
        camera.type, camera.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, chosen
    elif (robot := _travelling_body(model)) is not None:
        camera.type, camera.trackbodyid = mujoco.mjtCamera.mjCAMERA_TRACKING, robot
        camera.lookat = simulation.data.subtree_com[robot]
        camera.distance = 5 * _reach(simulation, model.body_rootid[model.geom_bodyid] == robot, camera.lookat)
        camera.azimuth, camera.elevation = 115, -20
    elif (shown := model.geom_type != mujoco.mjtGeom.mjGEOM_PLANE.value).any():
        camera.lookat = np.quantile(simulation.data.geom_xpos[shown], [0, 1], axis=0).mean(axis=0)
        camera.distance = 2.9 * _reach(simulation, shown, camera.lookat)
        camera.elevation = -30
    return camera


def _travelling_body(model: mujoco.MjModel) -> int | None:
    """The root of the robot, if it can leave the view: the driven tree with a free or endless sliding joint."""
    endless = (model.jnt_type == mujoco.mjtJoint.mjJNT_SLIDE.value) & (model.jnt_limited == 0)
    roots = model.body_rootid[model.jnt_bodyid]
    if not len(roots):
        return None
    driven = model.actuator_trnid[model.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT.value, 0]
    robot = np.bincount(roots[driven] if len(driven) else model.body_rootid[model.dof_bodyid]).argmax()
    travels = (endless | (model.jnt_type == mujoco.mjtJoint.mjJNT_FREE.value)) & (model.jnt_bodyid == robot)
    return int(robot) if travels.any() else None


def _reach(simulation: Any, geoms: np.ndarray, centre: np.ndarray) -> float:
    """About how far the geoms reach from `centre`."""
    offsets = np.linalg.norm(simulation.data.geom_xpos[geoms] - centre, axis=1)
    return float(np.hypot(offsets, simulation.model.geom_rbound[geoms]).max(initial=0.05))
