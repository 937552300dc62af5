"""Finds the feet, legs and mirror of a robot."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import mujoco
import numpy as np

from longrein.robots.joints import Patterns, matching, motor_joints
from longrein_base.arrays import Array
from longrein_base.errors import InputError

_GEOM = mujoco.mjtGeom
_LINKAGE = [mujoco.mjtConstraint.mjCNSTR_EQUALITY.value, mujoco.mjtConstraint.mjCNSTR_LIMIT_JOINT.value]
CORNERS = np.array([[1, 1], [1, -1], [-1, 1], [-1, -1]])
_NEAR = 0.04  # As a share of the robot's height: what is so near the ground touches it, and so near a place is there.


@dataclass(frozen=True)
class Foot:
    body: str
    leg: list[str]  # The motor joints between the trunk and the foot.
    geoms: list[str]  # Those that touch the ground in the pose.
    points: Array  # [points, 3]: where they do, in the foot's frame.
    up: Array  # In the foot's frame.
    footprint: Array  # [points, 2]: the same points, seen from above the trunk.
    place: Array  # Their middle, in the trunk's frame.
    radius: float  # Of a foot that is one sphere, and otherwise 0.

    @property
    def centre(self) -> Array:
        """Give the middle of the sole or of the sphere, in the foot's frame."""
        return self.points.mean(0) + self.radius * self.up


class Anatomy:
    """Measures a robot from `read_robot` in its pose, with the trunk level, facing along x, and z up.

    The feet are by default the ends of limbs that reach the ground. A foot with no colliding geom uses its others.
    """

    def __init__(self, spec: mujoco.MjSpec, pose: Mapping[str, float], feet: Patterns | None = None) -> None:
        self._pose = dict(pose)
        model, data = self._posed(spec)
        for name, angle in pose.items():
            low, high = model.joint(name).range
            if model.joint(name).limited and not low - 1e-3 <= angle <= high + 1e-3:
                raise InputError(f"{name} is at {angle:g}, outside {low:g}..{high:g}. Give a standing 'pose'.")
        self.trunk, self.mass = model.body(1).name, float(model.body_subtreemass[1])
        bodies = self._find_feet(model, data, feet)
        self.guessed_soles: list[str] = []
        for body in bodies:
            geoms = [spec.geom(model.geom(index).name) for index in _geoms_of(model, body)]
            if not geoms:
                raise InputError(f"The foot {model.body(body).name!r} has no geom. Give it one, or give other 'feet'.")
            if not any(geom.contype or geom.conaffinity for geom in geoms):
                for geom in geoms:
                    geom.contype = 1
                self.guessed_soles += [geom.name for geom in geoms]

        self._model, self._data = model, data = self._posed(spec) if self.guessed_soles else (model, data)
        touching = model.body_weldid[model.geom_bodyid[data.contact.geom[:, 1]]]
        self.height = float(-data.contact.dist[np.isin(touching, bodies)].min(initial=0))
        if self.height <= 0 or data.contact.dist.min() < -(1 + _NEAR) * self.height:
            raise InputError("In this pose the robot does not stand on its feet. Give a standing 'pose', or 'feet'.")
        self.qpos = data.qpos.copy()
        self.feet = [self._foot(body, touching == body) for body in bodies]
        others = data.contact.geom[~np.isin(touching, bodies) & (data.contact.dist < -0.99 * self.height), 1]
        # These geoms reach the ground, and are in no foot.
        self.heels = [model.geom(index).name for index in np.unique(others)]
        self.legs = [name for name in motor_joints(model) if any(name in foot.leg for foot in self.feet)]

    @property
    def faces_sideways(self) -> bool:
        """Tell whether more of the legs' joints roll than pitch."""
        rolling, pitching, _ = np.sum([np.abs(self._data.joint(name).xaxis) > 0.7 for name in self.legs], 0)
        return bool(rolling > pitching)

    def exclude_overlaps(self, spec: mujoco.MjSpec) -> None:
        """Keep the bodies that overlap in the pose from colliding. A URDF has no way to say so itself."""
        model = spec.compile()
        data = mujoco.MjData(model)
        data.qpos = self.qpos
        mujoco.mj_fwdPosition(model, data)
        for pair in np.unique(np.sort(model.geom_bodyid[data.contact.geom[data.contact.dist < 0]]), axis=0):
            spec.add_exclude(bodyname1=model.body(pair[0]).name, bodyname2=model.body(pair[1]).name)

    def joint_twins(self, joints: Sequence[str]) -> tuple[Array, Array] | None:
        """Find the index and the sign of each joint's mirror image, or None if left and right differ."""
        anchors = np.array([self._data.joint(name).xanchor for name in joints])
        axes = np.array([self._data.joint(name).xaxis for name in joints])
        is_hinge = np.array([[self._model.joint(name).type[0] == mujoco.mjtJoint.mjJNT_HINGE] for name in joints])
        alignment = (axes * np.where(is_hinge, [-1, 1, -1], [1, -1, 1])) @ axes.T
        twins = _pairs(_gaps_to_mirror(anchors) / self.height + 1 - np.abs(alignment))
        return None if twins is None else (twins, np.sign(alignment[np.arange(len(twins)), twins]))

    def foot_twins(self) -> Array | None:
        """Find the index of each foot's mirror image, or None if left and right differ."""
        return _pairs(_gaps_to_mirror(np.array([foot.place for foot in self.feet])) / self.height, 5 * _NEAR)

    def pitches(self, joint: str) -> bool:
        """Tell whether a joint turns about the robot's sideways axis, as those that make a stride do."""
        return bool(abs(self._data.joint(joint).xaxis[1]) > 0.7)

    def fold(self, foot: Foot, joints: Sequence[str], lift: float) -> Array:
        """Give the motion of `joints` that lifts a foot: the knee bends, and a hip and an ankle keep the sole level."""
        knee, bend = self._knee(foot, joints, lift)
        chain = [name for name in foot.leg if name in joints and (name == knee or self.pitches(name))]
        motions, place = {knee: bend}, chain.index(knee)
        if 0 < place < len(chain) - 1:
            for name in (chain[place - 1], chain[place + 1]):
                motions[name] = -bend / 2 * np.sign(self._data.joint(name).xaxis @ self._data.joint(knee).xaxis)
        return np.array([motions.get(name, 0.0) for name in joints])

    def load(self, joint: str) -> float:
        """Give the share of the robot's mass that a joint carries."""
        return float(self._model.body_subtreemass[self._model.joint(joint).bodyid[0]] / self.mass)

    def _knee(self, foot: Foot, joints: Sequence[str], lift: float) -> tuple[str, float]:
        """Find which of `joints` shortens the foot's leg by `lift` with the least motion, and that motion."""
        model, data = self._model, mujoco.MjData(self._model)

        def length(name: str, motion: float) -> float:
            data.qpos = self.qpos
            _move(model, data, self._pose | {name: self._pose[name] + motion})
            body = data.body(foot.body)
            return math.dist(body.xpos + body.xmat.reshape(3, 3) @ foot.centre, data.joint(foot.leg[0]).xanchor)

        wanted, candidates = length(foot.leg[0], 0) - lift, [name for name in foot.leg if name in joints]
        for motion in np.outer(np.linspace(0.01, 2, 200), [1, -1]).ravel():
            for name in candidates:
                low, high = model.joint(name).range if model.joint(name).limited else (-np.inf, np.inf)
                if low <= self._pose[name] + motion <= high and length(name, motion) <= wanted:
                    return name, float(motion)
        raise InputError(f"No driven joint can lift {foot.body} by {lift:.2g} m. Give other 'joints' or less 'lift'.")

    def _posed(self, spec: mujoco.MjSpec) -> tuple[mujoco.MjModel, mujoco.MjData]:
        """Put a copy of the robot in its pose, sunk in a plane up to its trunk, whose contacts tell what is lowest."""
        spec = spec.copy()
        for pair in spec.pairs:
            spec.delete(pair)
        for geom in spec.geoms:
            geom.contype, geom.conaffinity = int(bool(geom.contype or geom.conaffinity)), 0
        spec.worldbody.add_geom(type=_GEOM.mjGEOM_PLANE, size=[0, 0, 1], contype=0, conaffinity=1)
        spec.option.jacobian = mujoco.mjtJacobian.mjJAC_DENSE
        model = spec.compile()
        data = mujoco.MjData(model)
        data.qpos[:7] = 0, 0, 0, 1, 0, 0, 0
        _move(model, data, self._pose)
        mujoco.mj_comPos(model, data)
        mujoco.mj_collision(model, data)
        return model, data

    def _find_feet(self, model: mujoco.MjModel, data: mujoco.MjData, feet: Patterns | None) -> list[int]:
        """Find the feet, each as the body that has its last joint."""
        if feet is not None:
            bodies = {model.body(index).name: index for index in range(2, model.nbody)}
            bodies = {model.geom(index).name: model.geom_bodyid[index] for index in range(1, model.ngeom)} | bodies
            found = sorted({int(model.body_weldid[bodies[name]]) for name in matching(feet, list(bodies), "feet")})
        else:
            lowest = data.xipos[:, 2].copy()
            np.minimum.at(lowest, model.body_weldid[model.geom_bodyid[data.contact.geom[:, 1]]], data.contact.dist)
            ends = np.setdiff1d(model.jnt_bodyid, model.body_weldid[model.body_parentid[model.jnt_bodyid]])
            found = [int(body) for body in ends if lowest[body] < 0.8 * lowest[ends].min()]
            colliding = [body for body in found if model.geom_contype[_geoms_of(model, body)].any()]
            found = colliding if len(colliding) > 1 else found  # The rods of a linkage reach down too.
        if len(found) < 2 or 1 in found:
            names = ", ".join(model.body(body).name for body in found) or "none"
            raise InputError(
                f"Two or more legs must reach down, and these do: {names}. Give 'pose' or 'feet', or 'axes' if the "
                "trunk's z is not up."
            )
        return found

    def _foot(self, body: int, contacts: Array) -> Foot:
        model, data, contact = self._model, self._data, self._data.contact
        name, axes = model.body(body).name, data.xmat[body].reshape(3, 3)
        if contact.dist[contacts].min(initial=0) > -0.8 * self.height:
            raise InputError(f"The foot {name!r} is far above the others. Give a standing 'pose', or other 'feet'.")
        lowest = contacts & (contact.dist < contact.dist[contacts].min() + _NEAR * self.height)
        geoms = [model.geom(index) for index in np.unique(contact.geom[lowest, 1])]
        is_on_mesh = model.geom_type[contact.geom[:, 1]] == _GEOM.mjGEOM_MESH.value
        points = np.column_stack([contact.pos[:, :2], contact.dist])[lowest & ~is_on_mesh]
        if meshes := [geom for geom in geoms if geom.type[0] == _GEOM.mjGEOM_MESH]:
            points = np.vstack([points, self._corners(meshes)])
        chain = [body]
        while chain[-1] > 1:
            chain.append(model.body_parentid[chain[-1]])
        leg = [joint for joint in motor_joints(model) if model.joint(joint).bodyid[0] in chain]
        if not leg:
            raise InputError(f"No motor moves the foot {name!r}. Give other 'feet'.")
        radius = geoms[0].size[0] * (len(geoms) == 1 and geoms[0].type[0] == _GEOM.mjGEOM_SPHERE)
        local, names = (points - data.xpos[body]) @ axes, [geom.name for geom in geoms]
        return Foot(name, leg, names, local, axes[2].copy(), points[:, :2], points.mean(0), float(radius))

    def _corners(self, meshes: Sequence[Any]) -> Array:
        """Find the four corners of a sole that is made of meshes. MuJoCo's few contacts may all be at one of them."""
        model, data, parts = self._model, self._data, []
        for geom in meshes:
            mesh, posed = model.mesh(geom.dataid[0]), data.geom(geom.id)
            parts.append(
                posed.xpos + model.mesh_vert[mesh.vertadr[0] :][: mesh.vertnum[0]] @ posed.xmat.reshape(3, 3).T
            )
        points, depth = np.vstack(parts), _NEAR * self.height
        points = points[points[:, 2] < points[:, 2].min() + depth]
        outwards = points[:, :2] / (np.ptp(points[:, :2], axis=0) + 1e-9) @ CORNERS.T
        return points[(outwards - points[:, 2:] / depth).argmax(0)]


def _move(model: mujoco.MjModel, data: mujoco.MjData, pose: Mapping[str, float]) -> None:
    """Put the motor joints in a pose. Any linkage stays closed, by moving its joints that have no motor or spring."""
    motors = [model.joint(name).id for name in pose]
    is_free = ~np.isin(model.dof_jntid, [0, *motors]) & (model.jnt_stiffness[model.dof_jntid] == 0)
    start, end = data.qpos[model.jnt_qposadr[motors]], list(pose.values())
    for share in np.linspace(0.1, 1.2, 12).clip(max=1) if model.neq else ():  # Newton's method, in small steps.
        data.qpos[model.jnt_qposadr[motors]] = start + share * (end - start)
        for stage in (mujoco.mj_kinematics, mujoco.mj_comPos, mujoco.mj_tendon, mujoco.mj_makeConstraint):
            stage(model, data)
        rows, motion = np.flatnonzero(np.isin(data.efc_type, _LINKAGE)), np.zeros(model.nv)
        jacobian = data.efc_J.reshape(-1, model.nv)[rows][:, is_free]
        motion[is_free] = np.linalg.lstsq(jacobian, -data.efc_pos[rows], rcond=1e-3)[0]
        mujoco.mj_integratePos(model, data.qpos, motion, 1)
    data.qpos[model.jnt_qposadr[motors]] = end
    mujoco.mj_kinematics(model, data)


def _geoms_of(model: mujoco.MjModel, body: int) -> Array:
    return np.flatnonzero(model.body_weldid[model.geom_bodyid] == body)


def _gaps_to_mirror(points: Array) -> Array:
    """Give the distance from each point's mirror image to each point."""
    return np.linalg.norm(points[:, None] * [1, -1, 1] - points, axis=2)


def _pairs(gaps: Array, near: float = _NEAR) -> Array | None:
    """Give each row its nearest column, if that is near and the choice is mutual."""
    twins = gaps.argmin(1)
    return twins if gaps.min(1).max() < near and (twins[twins] == np.arange(len(twins))).all() else None


def given_twins(twins: Mapping[str, str], joints: Sequence[str]) -> tuple[Array, Array]:
    """Read pairs of joints, such as {"left_roll": "-right_roll"}, into what `Anatomy.joint_twins` gives."""
    order, signs = np.full(len(joints), -1), np.ones(len(joints))
    for name, other in twins.items() if isinstance(twins, Mapping) else ():
        pair = [joints.index(matching(one, joints, "twins")[0]) for one in (name, str(other).removeprefix("-"))]
        order[pair], signs[pair] = pair[::-1], -1 if str(other).startswith("-") else 1
    if sorted(order) != list(range(len(joints))):
        raise InputError("'twins' must name each driven joint once, as in {left_roll: -right_roll, waist: -waist}.")
    return order, signs
