"""Chooses the camera and the geoms for a MuJoCo scene. Both renderers use it, so their videos show the same."""

import mujoco
import numpy as np

from longrein_training.rendering.simulation import Simulation

SIZE = 480  # A frame's width and height, in pixels.
ZENITH, HAZE = np.array([[96, 140, 196], [214, 225, 236]], np.float32)  # The sky's colours.
TO_SUN = np.array([-0.3, -0.4, 0.866])


def camera_for(simulation: Simulation) -> mujoco.MjvCamera:
    """Choose the environment's camera, its default view if the robot stays in that, or a view of the robot."""
    model, camera, robot = simulation.model, mujoco.MjvCamera(), travelling_body(simulation.model)
    mujoco.mjv_defaultFreeCamera(model, camera)
    if simulation.camera_id >= 0:
        camera.type, camera.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, simulation.camera_id
    elif simulation.default_view and (robot is None or _is_walled_in(simulation, robot)):
        camera = mujoco.MjvCamera()  # Gymnasium starts from these values.
        camera.lookat, camera.distance = np.median(simulation.data.geom_xpos, axis=0), model.stat.extent
        for name, value in simulation.default_view.items():
            setattr(camera, name, value)
    elif robot is not None:
        camera.type, camera.trackbodyid = mujoco.mjtCamera.mjCAMERA_TRACKING, robot
        camera.lookat = simulation.data.subtree_com[robot]
        camera.distance = 5 * _reach(simulation, model.body_rootid[model.geom_bodyid] == robot, camera.lookat)
        camera.azimuth, camera.elevation = 115, -20
    elif (shown := model.geom_type != mujoco.mjtGeom.mjGEOM_PLANE.value).any():
        camera.lookat = np.quantile(simulation.data.geom_xpos[shown], [0, 1], axis=0).mean(axis=0)
        camera.distance = 2.9 * _reach(simulation, shown, camera.lookat)
        camera.elevation = -30
    return camera


def follows(model: mujoco.MjModel, camera: mujoco.MjvCamera) -> bool:
    """Tell whether the camera moves with a body."""
    if camera.type != mujoco.mjtCamera.mjCAMERA_FIXED:
        return bool(camera.type == mujoco.mjtCamera.mjCAMERA_TRACKING)
    return bool(model.body_weldid[model.cam_bodyid[camera.fixedcamid]])


def robot_body(model: mujoco.MjModel) -> int | None:
    """Find the root of the bodies that most actuators drive, or else of those with the most joints and mass."""
    if not model.nv:
        return None
    data = mujoco.MjData(model)
    for compute in (mujoco.mj_kinematics, mujoco.mj_comPos, mujoco.mj_tendon, mujoco.mj_transmission):
        compute(model, data)  # An actuator's moment tells what it drives, through a joint, a site or a tendon.
    roots, driven = model.body_rootid[model.dof_bodyid], data.moment_colind[data.moment_rowadr[data.moment_rownnz > 0]]
    counts = [np.bincount(bodies, minlength=model.nbody) for bodies in (roots, roots[driven])]
    return int(np.lexsort([model.body_subtreemass, *counts])[-1])


def travelling_body(model: mujoco.MjModel) -> int | None:
    """Find the robot's root, if a free or endless sliding joint lets it leave the view."""
    robot = robot_body(model)
    endless = (model.jnt_type == mujoco.mjtJoint.mjJNT_SLIDE.value) & (model.jnt_limited == 0)
    travels = (endless | (model.jnt_type == mujoco.mjtJoint.mjJNT_FREE.value)) & (model.jnt_bodyid == robot)
    return robot if travels.any() else None


def shown_groups(model: mujoco.MjModel) -> np.ndarray:
    """Mark the geom groups to draw: MuJoCo's defaults, and more where those would hide the robot or the ground."""
    usual, groups = mujoco.MjvOption().geomgroup.copy(), groups_of_geoms(model)
    shown = usual.copy()
    for is_part in (
        model.body_rootid[model.geom_bodyid] == robot_body(model),
        model.body_weldid[model.geom_bodyid] == 0,
    ):
        if not usual[groups[is_part]].any():
            shown[groups[is_part]] = 1
    return shown


def groups_of_geoms(model: mujoco.MjModel) -> np.ndarray:
    return model.geom_group.clip(0, mujoco.mjNGROUP - 1)


def _is_walled_in(simulation: Simulation, robot: int) -> bool:
    """Tell whether fixed geoms stand on all four sides of the robot, as in a maze."""
    model, data = simulation.model, simulation.data
    is_wall = (model.body_weldid[model.geom_bodyid] == 0) & (model.geom_type != mujoco.mjtGeom.mjGEOM_PLANE.value)
    offsets = data.geom_xpos[is_wall, :2] - data.subtree_com[robot, :2]
    return len(offsets) >= 4 and bool((offsets > 0).any(0).all() and (offsets < 0).any(0).all())


def _reach(simulation: Simulation, geoms: np.ndarray, centre: np.ndarray) -> float:
    """Estimate how far the geoms reach from `centre`."""
    offsets = np.linalg.norm(simulation.data.geom_xpos[geoms] - centre, axis=1)
    return float(np.hypot(offsets, simulation.model.geom_rbound[geoms]).max(initial=0.05))
