# The class does not derive from Batch here, whose `__getattr__` would let any misspelt field pass.
# A test keeps the fields and the methods equal to MuJoCo's.

from collections.abc import Sequence
from typing import Any

import mujoco
import numpy as np
from numpy.typing import ArrayLike

from longrein_base.arrays import Array

class Simulations:
    """Holds all simulations of a task. Each MjData field has a leading axis of simulations, as in `sim.qpos[:, 2]`."""

    memory: dict[str, Array]
    """The arrays that the task's `memory` names. A reset zeroes them."""
    persistent: dict[str, Array]
    """The arrays that the task's `persistent` names. A reset leaves them alone."""
    steps: int
    """The trial's environment steps so far."""
    training: bool
    """It is false in evaluation."""

    @property
    def rng(self) -> np.random.Generator:
        """Give the generator for `control` and `after_step` to draw from."""

    model: mujoco.MjModel
    models: mujoco.MjModel | tuple[mujoco.MjModel, ...] | None
    nsim: int
    nstate: int
    nthread: int
    state: Array
    status: Array
    warning: Array

    def __init__(self, model: mujoco.MjModel, nsim: int, nthread: int = ..., persistent: bool = ...) -> None: ...
    def expand(self, name: str) -> Array:
        """Give a model field, such as "body_mass" or "opt.gravity", a value for each simulation, and return them."""
    def ray(
        self,
        pnt: ArrayLike,
        vec: ArrayLike,
        geomgroup: ArrayLike | None = ...,
        flg_static: bool = ...,
        bodyexclude: ArrayLike = ...,
        ids: ArrayLike | None = ...,
        normal: bool = ...,
    ) -> tuple[Array, ...]:
        """Cast rays [simulations, rays, 3], and return each one's distance and geom. Both are -1 for a miss."""
    def jac(self, body: ArrayLike, point: ArrayLike, ids: ArrayLike | None = ...) -> tuple[Array, Array]:
        """Compute the translational and rotational Jacobians [simulations, 3, nv] of a point on a body."""
    def step(self, ids: ArrayLike | None = ..., nstep: int = ..., stage: int = ...) -> None: ...
    def forward(self, ids: ArrayLike | None = ..., stage: int = ...) -> None: ...
    def reset(self, ids: ArrayLike | None = ..., keyframe: ArrayLike = ..., stage: int = ...) -> None: ...
    def rollout(
        self,
        nstep: int,
        control: ArrayLike | None = ...,
        control_spec: int = ...,
        record: Sequence[str | int] = ...,
        ids: ArrayLike | None = ...,
        out: dict[str | int, Array] | None = ...,
    ) -> dict[str | int, Array]: ...
    def bind(self, name: str) -> Array: ...
    def expanded(self, name: str) -> Array | None: ...
    def set_const(self, ids: ArrayLike | None = ...) -> None: ...
    def set_models(self, models: mujoco.MjModel | Sequence[mujoco.MjModel] | None) -> None: ...
    def get_model(self, sim: int, model: mujoco.MjModel | None = ...) -> mujoco.MjModel: ...
    def get_data(self, sim: int, data: mujoco.MjData | None = ...) -> mujoco.MjData: ...
    def error(self, sim: int) -> str: ...

    # These give one object's part of the fields, as in `sim.joint("knee").qpos`.
    def actuator(self, key: int | str) -> Any: ...
    def body(self, key: int | str) -> Any: ...
    def camera(self, key: int | str) -> Any: ...
    def equality(self, key: int | str) -> Any: ...
    def geom(self, key: int | str) -> Any: ...
    def joint(self, key: int | str) -> Any: ...
    def keyframe(self, key: int | str) -> Any: ...
    def light(self, key: int | str) -> Any: ...
    def material(self, key: int | str) -> Any: ...
    def numeric(self, key: int | str) -> Any: ...
    def pair(self, key: int | str) -> Any: ...
    def sensor(self, key: int | str) -> Any: ...
    def site(self, key: int | str) -> Any: ...
    def tendon(self, key: int | str) -> Any: ...

    # The state, which a task may write.
    time: Array
    qpos: Array
    qvel: Array
    act: Array
    history: Array
    qacc_warmstart: Array
    ctrl: Array
    qfrc_applied: Array
    xfrc_applied: Array
    eq_active: Array
    mocap_pos: Array
    mocap_quat: Array
    userdata: Array
    plugin_state: Array
    plastic: Array

    # The fields that a step derives from the state.
    act_dot: Array
    actuator_force: Array
    actuator_length: Array
    actuator_moment: Array
    actuator_velocity: Array
    body_awake: Array
    body_awake_ind: Array
    bvh_aabb_dyn: Array
    bvh_active: Array
    cam_xmat: Array
    cam_xpos: Array
    cap_beta: Array
    cap_weight: Array
    cdof: Array
    cdof_dot: Array
    cfrc_ext: Array
    cinert: Array
    crb: Array
    cvel: Array
    dof_awake_ind: Array
    energy: Array
    flex_hessian_valid: Array
    flexedge_hessian: Array
    flexedge_J: Array
    flexedge_length: Array
    flexedge_velocity: Array
    flexelem_aabb: Array
    flexelem_krot: Array
    flexvert_conage: Array
    flexvert_hessian: Array
    flexvert_lambda: Array
    flexvert_xpos: Array
    geom_xmat: Array
    geom_xpos: Array
    geom_xquat: Array
    light_xdir: Array
    light_xpos: Array
    M: Array
    moment_colind: Array
    moment_rowadr: Array
    moment_rownnz: Array
    nA: Array
    ncon: Array
    ne: Array
    nefc: Array
    nf: Array
    nidof: Array
    nisland: Array
    nJ: Array
    nl: Array
    parent_awake_ind: Array
    plugin: Array
    plugin_data: Array
    qacc: Array
    qacc_smooth: Array
    qDeriv: Array
    qfrc_actuator: Array
    qfrc_adhesion: Array
    qfrc_bias: Array
    qfrc_constraint: Array
    qfrc_damper: Array
    qfrc_fluid: Array
    qfrc_gravcomp: Array
    qfrc_passive: Array
    qfrc_smooth: Array
    qfrc_spring: Array
    qH: Array
    qHDiagInv: Array
    qLD: Array
    qLDiagInv: Array
    qLU: Array
    sensordata: Array
    site_xmat: Array
    site_xpos: Array
    site_xquat: Array
    solver_fwdinv: Array
    solver_niter: Array
    solver_nnz: Array
    subtree_com: Array
    ten_J: Array
    ten_Jslip: Array
    ten_length: Array
    ten_tref: Array
    ten_velocity: Array
    ten_wrapadr: Array
    ten_wrapnum: Array
    tree_asleep: Array
    tree_awake: Array
    wrap_obj: Array
    wrap_xpos: Array
    xanchor: Array
    xaxis: Array
    ximat: Array
    xipos: Array
    xiquat: Array
    xmat: Array
    xpos: Array
    xquat: Array
