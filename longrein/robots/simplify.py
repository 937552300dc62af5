"""Makes a maker's model cheaper to simulate, in the ways that change a gait little."""

import math
from collections.abc import Sequence

import mujoco
import numpy as np

from longrein.robots.anatomy import CORNERS, Anatomy, Foot

# A joint that carries more of the mass is never welded, however stiff. A pelvis can twist against a torso and its arms,
# and a policy that has not met that shakes.
_LIGHT = 0.05


def coarsen(spec: mujoco.MjSpec, height: float, period: float) -> None:
    """Take few steps in a `period`: two, or more for a small and quick robot.

    The model of contact stays the maker's: a Go2 that learns without its feet's friction in torsion turns a quarter
    too slowly with it.
    """
    option = spec.option
    option.timestep = period / max(2, round(period / (0.06 * math.sqrt(height / 9.81))))
    option.integrator = mujoco.mjtIntegrator.mjINT_DISCRETE  # With the others, a light foot on stiff servos chatters.
    option.solver = mujoco.mjtSolver.mjSOL_NEWTON
    option.iterations, option.tolerance, option.noslip_iterations = 10, 1e-6, 0
    option.disableflags |= mujoco.mjtDisableBit.mjDSBL_FRICTIONLOSS | mujoco.mjtDisableBit.mjDSBL_ISLAND


def light_joints(spec: mujoco.MjSpec, anatomy: Anatomy, held: Sequence[str]) -> list[str]:
    """List those of the held joints that carry so little that they may be welded."""
    if spec.tendons or spec.equalities:  # These may name any joint.
        return []
    candidates = [name for name in held if name not in anatomy.legs and len(spec.joint(name).parent.joints) == 1]
    return [name for name in candidates if anatomy.load(name) < _LIGHT]


def keep_only_soles(spec: mujoco.MjSpec, anatomy: Anatomy) -> list[list[mujoco.MjsGeom]]:
    """Let nothing collide but the soles with the ground, and list each one's geoms.

    Four spheres replace a flat sole that has many contacts or is a mesh. A round tip stays, as it rolls.
    """
    for pair in spec.pairs:
        spec.delete(pair)
    for geom in spec.geoms:
        geom.contype, geom.conaffinity = int(geom.name in anatomy.heels), 0
    soles = []
    for foot in anatomy.feet:
        geoms = [spec.geom(name) for name in foot.geoms]
        is_costly = len(foot.points) > 4 or any(geom.type == mujoco.mjtGeom.mjGEOM_MESH for geom in geoms)
        is_flat = np.ptp(foot.footprint, axis=0).max() > 0.1 * anatomy.height
        soles.append(_corner_spheres(spec, foot, 0.02 * anatomy.height) if is_costly and is_flat else geoms)
        for geom in soles[-1]:
            geom.contype = 1
    return soles


def _corner_spheres(spec: mujoco.MjSpec, foot: Foot, radius: float) -> list[mujoco.MjsGeom]:
    offsets = foot.footprint - foot.footprint.mean(0)
    corners = np.unique((offsets / (np.ptp(offsets, axis=0) + 1e-9) @ CORNERS.T).argmax(0))
    sphere = {"type": mujoco.mjtGeom.mjGEOM_SPHERE, "size": [radius, 0, 0], "mass": 0, "group": 3, "conaffinity": 0}
    return [spec.body(foot.body).add_geom(pos=point + radius * foot.up, **sphere) for point in foot.points[corners]]
