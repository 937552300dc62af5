"""Reads the values of a task's MuJoCo model, without those that depend on the CPU that compiled it."""

import re
from collections import defaultdict
from typing import Any

import mujoco
import numpy as np

from longrein_base.arrays import Array
from longrein_training.envs.loading import held_by

MODEL = f"model {mujoco.__version__} "  # Another version compiles the same files to other values.
LOOKS = MODEL + "looks"
_LOOKS = re.compile(r"(cam|light|mat)_.*|.*_(rgba|matid)|tendon_width")
_FIELDS = re.compile(
    r"(qpos|body|jnt|dof|geom|site|cam|light|mat|hfield|flex|pair|exclude|eq|tendon|wrap|actuator|sensor|numeric|key)"
)
# Addresses, bounding volumes, and what comes from an inverse, a simulation or a test of equality.
_DERIVED = re.compile(r".*(adr|bvhnum|aabb|rbound|sameframe|simple|simplenum|invweight0|acc0|M0|lengthrange|_length)")


def model_values(env: object) -> dict[str, bytes]:
    """Give the values of the models that an environment or one of its parts holds, by kind of element."""
    parts: defaultdict[str, bytes] = defaultdict(bytes)
    for model in held_by(env, mujoco.MjModel, "model", "mj_model").values():
        for name, values in _fields(model).items():
            with np.errstate(all="ignore"):  # CPUs differ in the last bits, and in what is left of a zero.
                rounded = np.round(np.asarray(values, np.float32) * np.float32(2**30)) + np.float32(0)
            parts[LOOKS if _LOOKS.fullmatch(name) else MODEL + name.partition("_")[0]] += rounded.tobytes()
    return dict(parts)


def _fields(model: Any) -> dict[str, Array]:
    """Give a model's arrays by name, without the compiler's rotations onto principal axes.

    In a symmetrical body or mesh, rounding decides which axes those are.
    """
    names = (name for name in dir(model) if _FIELDS.match(name) and not _DERIVED.fullmatch(name))
    fields = {name: value for name in names if isinstance(value := getattr(model, name), np.ndarray)}
    options = (name for name in dir(model.opt) if not name.startswith("_"))
    fields |= {f"opt_{name}": value for name in options if not callable(value := getattr(model.opt, name))}

    axes = _matrices(fields.pop("body_iquat"))
    fields["body_inertia"] = axes * model.body_inertia[:, None] @ axes.transpose(0, 2, 1)
    turns, is_mesh = _matrices(model.geom_quat), model.geom_type == mujoco.mjtGeom.mjGEOM_MESH
    turns[is_mesh] = turns[is_mesh] @ _matrices(model.mesh_quat[model.geom_dataid[is_mesh]]).transpose(0, 2, 1)
    fields |= {"geom_quat": turns, "geom_size": model.geom_size[~is_mesh]}

    meshes = np.split(model.mesh_vert.astype(np.float64), model.mesh_vertadr[1:]) if model.nmesh else []
    radii = np.array([np.sqrt(np.square(vertices).sum(1).mean()) for vertices in meshes])
    fields["mesh_radius"] = radii.astype(np.float16)  # The vertices are float32, and were rounded after the turn.
    return fields | {name: getattr(model, name) for name in ("mesh_pos", "mesh_scale", "mesh_vertnum", "mesh_facenum")}


def _matrices(quaternions: Array) -> Array:
    matrices = np.zeros((len(quaternions), 9))
    for matrix, quaternion in zip(matrices, quaternions, strict=True):
        mujoco.mju_quat2Mat(matrix, quaternion)
    return matrices.reshape(-1, 3, 3)
