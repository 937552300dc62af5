"""Reads a maker's MJCF or URDF file, and leaves only the robot, in a form that MuJoCo compiles."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import mujoco
import numpy as np

from longrein.robots.joints import matching, motor_joints
from longrein_base.arrays import Array
from longrein_base.errors import InputError
from longrein_training.envs.menagerie import menagerie_scene

_DIRECTIONS = dict(zip(("x", "y", "z", "-x", "-y", "-z"), [*np.eye(3), *-np.eye(3)], strict=True))
_MESH_SUFFIXES = ("", ".stl", ".obj", ".msh")  # A mesh without a file has its vertices in the model.


class Reading(NamedTuple):
    spec: mujoco.MjSpec
    keyframe: dict[str, float]  # The motor joints' angles in the model's first keyframe, if it has one.
    notes: list[str]  # For the user, on what had to be changed.


def read_robot(file: str, trunk: str | None = None, axes: Sequence[str] | None = None) -> Reading:
    """Load a robot that is free to move, with its trunk facing along x and z up.

    The trunk is by default the body below the world that carries the most joints. `axes` names its forward and its up.
    """
    path = menagerie_scene(file.partition(":")[2]) if file.startswith("menagerie:") else Path(file).expanduser()
    if not path.is_file():
        raise InputError(f"The 'model' {file} is no file. Give an MJCF or URDF file, or menagerie:NAME.")
    if path.suffix in (".XML", ".URDF"):
        raise InputError(f"MuJoCo reads the 'model' {file} only if its name ends in {path.suffix.lower()}. Rename it.")
    try:
        spec = mujoco.MjSpec.from_file(str(path))
        spec.compiler.fusestatic = spec.compiler.discardvisual = spec.compiler.alignfree = False
        for kind in ("bodies", "joints", "geoms"):
            for index, element in enumerate(getattr(spec, kind)):
                element.name = element.name or f"{kind} {index}"
        notes = [*_find_meshes(spec, path), *_fix_inertias(spec)] if path.suffix == ".urdf" else []
        model = spec.compile()
    except ValueError as error:
        raise InputError(f"MuJoCo cannot read the 'model' {file}: {str(error).strip()}") from None
    roots = [body.name for body in spec.worldbody.bodies]
    carriers = {name: model.body(model.body_rootid[model.joint(name).bodyid[0]]).name for name in motor_joints(model)}
    trunk = matching(trunk, roots, "trunk")[0] if trunk else max(roots, key=[*carriers.values()].count, default="")
    motors = [name for name, root in carriers.items() if root == trunk]
    if not motors:
        raise InputError(f"The trunk {trunk!r} carries no joint that a motor drives. Give another 'trunk' or 'model'.")
    keyframe = {name: model.key_qpos[0, model.joint(name).qposadr[0]] for name in motors} if model.nkey else {}

    _remove_scene(spec, model, trunk)
    body = spec.body(trunk)
    if not body.joints:
        body.add_freejoint(name="free joint")
    if [joint.type for joint in body.joints] != [mujoco.mjtJoint.mjJNT_FREE]:
        raise InputError(f"The trunk {trunk!r} must have a free joint or none. Give another 'trunk' or 'model'.")
    if axes is not None:
        _move_frame(spec, np.zeros(3), _rotation(axes))
    if (origin := _better_origin(spec.compile())).any():
        _move_frame(spec, origin, np.eye(3))
        notes.append(f"The trunk's origin is moved by {(origin.round(3) + 0).tolist()} m, to the hips.")
    _give_shapes(spec)
    return Reading(spec, keyframe, notes)


def _find_meshes(spec: mujoco.MjSpec, urdf: Path) -> list[str]:
    """Look for a URDF's meshes from each folder above it, as for `package://`. Drop those that MuJoCo cannot read."""
    unreadable = [mesh for mesh in spec.meshes if Path(mesh.file).suffix.lower() not in _MESH_SUFFIXES]
    names = [mesh.name for mesh in unreadable]
    for element in [*(geom for geom in spec.geoms if geom.meshname in names), *unreadable]:
        spec.delete(element)
    for mesh in spec.meshes:
        parts = Path(mesh.file.removeprefix("file://")).parts
        tails = [parts[1:], parts[2:]] if parts[0].endswith(":") else [parts]  # A package's folder may have any name.
        places = (folder.joinpath(*tail) for folder in urdf.absolute().parents for tail in tails)
        mesh.file = str(next(filter(Path.is_file, places), mesh.file))
    return [f"Left out, as MuJoCo cannot read their format: the meshes {', '.join(names)}."] if names else []


def _fix_inertias(spec: mujoco.MjSpec) -> list[str]:
    """Make possible the inertias that a URDF gives its sensors and placeholders, which other simulators accept."""
    spec.compiler.boundmass, spec.compiler.boundinertia = 1e-6, 1e-10
    if any(body.explicitinertial for body in spec.bodies):  # MuJoCo would fill a link without one with water.
        spec.compiler.inertiafromgeom = mujoco.mjtInertiaFromGeom.mjINERTIAFROMGEOM_FALSE
    fixed = []
    for body in spec.bodies:
        tensor = np.nan_to_num(body.fullinertia)[[[0, 3, 4], [3, 1, 5], [4, 5, 2]]]
        least, middle, most = np.linalg.eigvalsh(tensor)
        if tensor.any() and (least < 1e-12 or least + middle < most):
            body.fullinertia = [max(tensor.trace() / 3, 1e-10)] * 3 + [0] * 3
            fixed.append(body.name)
    return [f"Made spherical, as they were impossible: the inertias of {', '.join(fixed)}."] if fixed else []


def _remove_scene(spec: mujoco.MjSpec, model: mujoco.MjModel, trunk: str) -> None:
    """Remove the floor, other objects and whatever ties the robot to them, and the sensors and keyframes."""
    is_robot = model.body_rootid == model.body(trunk).id
    for pair in spec.pairs:  # Some models' feet touch their floor through such a pair alone.
        geoms = [spec.geom(pair.geomname1), spec.geom(pair.geomname2)]
        if not all(is_robot[model.geom(geom.name).bodyid[0]] for geom in geoms):
            for geom in geoms:
                geom.contype |= 1 << 30
            spec.delete(pair)
    for index, equality in enumerate(spec.equalities):
        if equality.type in (mujoco.mjtEq.mjEQ_CONNECT, mujoco.mjtEq.mjEQ_WELD):
            ends = [model.eq_obj1id[index], model.eq_obj2id[index]]
            if not is_robot[model.site_bodyid[ends] if equality.objtype == mujoco.mjtObj.mjOBJ_SITE else ends].all():
                spec.delete(equality)
    others = [body for body in spec.worldbody.bodies if body.name != trunk]
    for element in [*spec.keys, *spec.sensors, *spec.worldbody.geoms, *others]:
        spec.delete(element)


def _rotation(axes: object) -> Array:
    """Give the matrix that turns a trunk's forward and up into x and z."""
    names = list(map(str, axes)) if isinstance(axes, list | tuple) else []
    if len(names) != 2 or not {*names} <= _DIRECTIONS.keys() or names[0][-1] == names[1][-1]:
        raise InputError(f"'axes' must be the trunk's forward and up, such as [x, z] or [-y, z], not {axes!r}.")
    forward, up = map(_DIRECTIONS.__getitem__, names)
    return np.array([forward, np.cross(up, forward), up])


def _better_origin(model: mujoco.MjModel) -> Array:
    """Give the way from the trunk's origin to its hips, if it is below or beside them, as a `base_footprint` is."""
    data = mujoco.MjData(model)
    data.qpos[:7] = 0, 0, 0, 1, 0, 0, 0
    mujoco.mj_kinematics(model, data)
    size = np.ptp(data.xipos[1:], axis=0).max()
    anchors = data.xanchor[model.body_weldid[model.body_parentid[model.jnt_bodyid]] == 1]
    hips = anchors[anchors[:, 2] <= anchors[:, 2].min() + 0.02 * size]
    x, y, z = middle = (hips.min(0) + hips.max(0)) / 2
    return np.where([abs(x) > size / 2, abs(y) > size / 200, z > size / 10], middle, 0)


def _move_frame(spec: mujoco.MjSpec, origin: Array, rotation: Array) -> None:
    """Give the trunk a frame with another origin and other axes, and leave its parts where they are on it."""
    compiled, trunk, quaternion = spec.compile().body(1), spec.bodies[1], np.zeros(4)
    mujoco.mju_mat2Quat(quaternion, rotation.ravel())
    parts = [part for part in (*trunk.frames, *trunk.bodies, *trunk.geoms, *trunk.sites) if part.frame is None]
    frame = trunk.add_frame(pos=-rotation @ origin, quat=quaternion)
    for part in parts:
        part.set_frame(frame)
    if trunk.explicitinertial:
        trunk.ipos, trunk.inertia, trunk.fullinertia[0] = rotation @ (compiled.ipos - origin), compiled.inertia, np.nan
        trunk.ialt.type = mujoco.mjtOrientation.mjORIENTATION_QUAT
        mujoco.mju_mulQuat(trunk.iquat, quaternion, compiled.iquat)


def _give_shapes(spec: mujoco.MjSpec) -> None:
    """Show a model whose meshes are removed: its hidden geoms, and for a bare body the box that has its inertia."""
    model = spec.compile()
    if (model.geom_group < 3).any():
        return
    for geom in spec.geoms:
        geom.group, geom.rgba = 0, [0.75, 0.76, 0.8, 1]
    for body in spec.bodies[1:]:
        index, axes = model.body(body.name).id, np.zeros(9)  # An edit of the spec voids its own ids.
        mujoco.mju_quat2Mat(axes, model.body_iquat[index])
        mass, inertia = model.body_mass[index], np.square(axes.reshape(3, 3)) @ model.body_inertia[index]
        if not body.geoms and mass > 0:
            size = np.sqrt(np.maximum(1.5 * (inertia.sum() - 2 * inertia) / mass, 1e-6))
            place = {"pos": model.body_ipos[index], "quat": [1, 0, 0, 0], "size": size}
            looks = {"contype": 0, "conaffinity": 0, "mass": 0, "group": 0, "rgba": [0.3, 0.32, 0.36, 1]}
            body.add_geom(name=f"the inertia of {body.name}", type=mujoco.mjtGeom.mjGEOM_BOX, **place, **looks)
