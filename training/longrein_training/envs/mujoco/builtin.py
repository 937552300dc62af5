"""Runs Gymnasium's v5 MuJoCo tasks on batched MuJoCo, with the model and arguments of Gymnasium's environment."""

import inspect
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import mujoco
import numpy as np

from longrein_base.arrays import Array
from longrein_training.envs.mujoco.lean_physics import with_listed_contacts
from longrein_training.envs.tasks.simulations import Simulations
from longrein_training.envs.tasks.task import MujocoTask


def _inside(values: Array, limits: tuple[float, float]) -> Array:
    return (limits[0] < values) & (values < limits[1])


def _squares(values: Array) -> Array:
    return np.square(values).reshape(len(values), -1).sum(1)


def _join(*parts: Array) -> Array:
    return np.concatenate([part.reshape(len(part), -1) for part in parts], 1)


class _Builtin(MujocoTask):
    """Resets as Gymnasium does, and reports what `reward` leaves in `self.info`, under Gymnasium's names."""

    info: dict[str, Array]
    normal_velocity_noise = False
    listed_contacts = True

    def __init__(self, env: Any, arguments: Mapping[str, Any]) -> None:
        self.model, self.frame_skip = env.unwrapped.model, env.unwrapped.frame_skip
        self.max_steps, self.dt = env.spec.max_episode_steps or np.iinfo(np.int64).max, env.unwrapped.dt
        if self.listed_contacts and arguments["xml_file"] == _defaults(env)["xml_file"]:
            self.model = with_listed_contacts(env.unwrapped.fullpath)
        if self.model.ntree == 1:  # It has one island, and looking for more takes 4% of a step.
            self.model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_ISLAND.value
        self.args = SimpleNamespace(**arguments)

    def reset(self, sim: Simulations, ids: Array, rng: np.random.Generator) -> None:
        scale, shape = self.args.reset_noise_scale, (len(ids), self.model.nv)
        sim.qpos[ids] += rng.uniform(-scale, scale, (len(ids), self.model.nq))
        sim.qvel[ids] = scale * (
            rng.standard_normal(shape) if self.normal_velocity_noise else rng.uniform(-1, 1, shape)
        )

    def metrics(self, sim: Simulations) -> dict[str, Array]:
        return self.info


class _Runner(_Builtin):
    """Rewards the forward velocity, less a control cost."""

    hidden_positions = 1

    def x(self, sim: Simulations) -> Array:
        return sim.qpos[:, 0]

    def positions(self, sim: Simulations) -> Array:
        return sim.qpos[:, self.hidden_positions * self.args.exclude_current_positions_from_observation :]

    def control(self, sim: Simulations, action: Array) -> None:
        self.x_before = self.x(sim).copy()  # Used within this step only.
        sim.ctrl[:] = action

    def observe(self, sim: Simulations) -> Array:
        return np.concatenate([self.positions(sim), sim.qvel], 1)

    def reward(self, sim: Simulations, action: Array) -> Array:
        velocity = (self.x(sim) - self.x_before) / self.dt
        forward, control = self.args.forward_reward_weight * velocity, -self.args.ctrl_cost_weight * _squares(action)
        self.info = {
            "x_position": sim.qpos[:, 0].copy(),
            "x_velocity": velocity,
            "reward_forward": forward,
            "reward_ctrl": control,
        }
        return forward + control


class HalfCheetah(_Runner):
    normal_velocity_noise = True


class Swimmer(_Runner):
    hidden_positions = 2


class _Upright(_Runner):
    """Adds a reward for staying healthy. A fall terminates the episode."""

    def healthy(self, sim: Simulations) -> Array:
        return _inside(sim.qpos[:, 2], self.args.healthy_z_range)

    def reward(self, sim: Simulations, action: Array) -> Array:
        reward = super().reward(sim, action)
        self.info["reward_survive"] = self.args.healthy_reward * self.healthy(sim)
        return reward + self.info["reward_survive"]

    def terminated(self, sim: Simulations) -> Array:
        return ~self.healthy(sim) & bool(self.args.terminate_when_unhealthy)


class Walker2d(_Upright):
    def healthy(self, sim: Simulations) -> Array:
        height, angle = sim.qpos[:, 1], sim.qpos[:, 2]
        return _inside(height, self.args.healthy_z_range) & _inside(angle, self.args.healthy_angle_range)

    def observe(self, sim: Simulations) -> Array:
        return np.concatenate([self.positions(sim), sim.qvel.clip(-10, 10)], 1)


class Hopper(Walker2d):
    def healthy(self, sim: Simulations) -> Array:
        state = np.concatenate([sim.qpos[:, 2:], sim.qvel], 1)
        return super().healthy(sim) & _inside(state, self.args.healthy_state_range).all(1)


class Ant(_Upright):
    normal_velocity_noise = contact_forces = True
    hidden_positions = 2

    def x(self, sim: Simulations) -> Array:
        return sim.xpos[:, self.model.body(self.args.main_body).id, 0]

    def healthy(self, sim: Simulations) -> Array:
        (low, high), height = self.args.healthy_z_range, sim.qpos[:, 2]
        return np.isfinite(_join(sim.qpos, sim.qvel)).all(1) & (low <= height) & (height <= high)

    def forces(self, sim: Simulations) -> Array:
        return sim.cfrc_ext.clip(*self.args.contact_force_range)

    def observe(self, sim: Simulations) -> Array:
        forces = [self.forces(sim)[:, 1:]] if self.args.include_cfrc_ext_in_observation else []
        return _join(self.positions(sim), sim.qvel, *forces)

    def reward(self, sim: Simulations, action: Array) -> Array:
        reward = super().reward(sim, action)
        self.info["reward_contact"] = -self.args.contact_cost_weight * _squares(self.forces(sim))
        return reward + self.info["reward_contact"]


class Humanoid(_Upright):
    contact_forces = True
    listed_contacts = False  # Its contacts would come in another order, which changes the rounding.
    hidden_positions = 2

    def x(self, sim: Simulations) -> Array:
        return (sim.xipos[:, :, 0] * self.model.body_mass).sum(1) / self.model.body_mass.sum()

    def observe(self, sim: Simulations) -> Array:
        skipped = {"cinert": 1, "cvel": 1, "qfrc_actuator": 6, "cfrc_ext": 1}  # The world body; the free joint.
        wanted = [name for name in skipped if getattr(self.args, f"include_{name}_in_observation")]
        return _join(self.positions(sim), sim.qvel, *(getattr(sim, name)[:, skipped[name] :] for name in wanted))

    def reward(self, sim: Simulations, action: Array) -> Array:
        reward = super().reward(sim, sim.ctrl)
        contact_cost = (self.args.contact_cost_weight * _squares(sim.cfrc_ext)).clip(*self.args.contact_cost_range)
        self.info["reward_contact"] = -contact_cost
        return reward - contact_cost


class InvertedPendulum(_Builtin):
    def observe(self, sim: Simulations) -> Array:
        return np.concatenate([sim.qpos, sim.qvel], 1)

    def reward(self, sim: Simulations, action: Array) -> Array:
        self.info = {"reward_survive": ~self.terminated(sim)}
        return self.info["reward_survive"]

    def terminated(self, sim: Simulations) -> Array:
        return ~np.isfinite(self.observe(sim)).all(1) | (np.abs(sim.qpos[:, 1]) > 0.2)


class InvertedDoublePendulum(_Builtin):
    normal_velocity_noise = True

    def observe(self, sim: Simulations) -> Array:
        angles, force = sim.qpos[:, 1:], sim.qfrc_constraint[:, :1]
        return _join(sim.qpos[:, :1], np.sin(angles), np.cos(angles), sim.qvel.clip(-10, 10), force.clip(-10, 10))

    def reward(self, sim: Simulations, action: Array) -> Array:
        x, _, height = sim.site_xpos[:, 0].T
        distance = 0.01 * x**2 + (height - 2) ** 2
        lower, upper = 1e-3 * sim.qvel[:, 1] ** 2, 5e-3 * sim.qvel[:, 2] ** 2
        survive = self.args.healthy_reward * ~self.terminated(sim)
        self.info = {"reward_survive": survive, "distance_penalty": -distance, "velocity_penalty": -(lower + upper)}
        return survive - (distance + lower + upper)

    def terminated(self, sim: Simulations) -> Array:
        return sim.site_xpos[:, 0, 2] <= 1


TASKS: dict[str, Any] = {
    f"{task.__name__}-v5": task
    for task in (Ant, HalfCheetah, Hopper, Humanoid, InvertedDoublePendulum, InvertedPendulum, Swimmer, Walker2d)
}


def _defaults(env: Any) -> dict[str, Any]:
    parameters = inspect.signature(type(env.unwrapped)).parameters.values()
    return {parameter.name: parameter.default for parameter in parameters if parameter.default is not parameter.empty}


def unsupported_arguments(env: Any, env_kwargs: Mapping[str, Any]) -> list[str]:
    """List the arguments that only Gymnasium's own class or `gymnasium.make` understands."""
    return [key for key in env_kwargs if key not in _defaults(env) and key != "max_episode_steps"]


def builtin_task(env_id: str, env: Any, env_kwargs: Mapping[str, Any]) -> MujocoTask:
    return TASKS[env_id](env, {**_defaults(env), **env_kwargs})
