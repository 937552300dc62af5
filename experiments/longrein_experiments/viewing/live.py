"""Runs one episode after another, in which the robot can be pushed and steered."""

from typing import Any, Protocol, runtime_checkable

import gymnasium
import mujoco
import numpy as np

from longrein_base.arrays import Array
from longrein_base.errors import InputError, LongreinError
from longrein_experiments.console import say
from longrein_policy.policy import Policy
from longrein_training.envs.control_period import step_seconds
from longrein_training.envs.guarded import Guarded
from longrein_training.envs.held_command import HeldCommand
from longrein_training.metrics import episode_success
from longrein_training.process import seed_global_generators
from longrein_training.rendering.camera import travelling_body
from longrein_training.rendering.simulation import Simulation, simulation_of


@runtime_checkable
class SingleTask(Protocol):
    """Steers and pushes one simulation of a MujocoTask or an MJX task, whose `data` is only a copy."""

    held_command: HeldCommand

    def command(self) -> Array | None: ...

    def add_velocity(self, change: Array) -> None: ...


class Live:
    """Steps a policy, and keeps `data` as a copy of the simulation. Forces in its `xfrc_applied` act for one step."""

    def __init__(self, policy: Policy, env: gymnasium.Env[Any, Any], seed: int) -> None:
        if not simulation_of(env):
            raise InputError(f"{policy.env} has no MuJoCo model to show. `longrein evaluate` can render it.")
        self.policy, self.seed, self.dt = policy, seed, step_seconds(env)
        self.last_ending, self.falls = "", 0
        self.last_return: float | None = None
        self._state: Array | None = None
        self._env, self._task = env, env.unwrapped if isinstance(env.unwrapped, SingleTask) else None
        self._start()
        self.model = self._simulation.model
        self.data = mujoco.MjData(self.model)
        self.robot = travelling_body(self.model)
        self._copy_state()

    @property
    def seconds(self) -> float:
        return self._episode.length * self.dt

    @property
    def total_reward(self) -> float:
        return self._episode.total_reward

    def command(self) -> Array | None:
        """Return the commanded forward, sideways and yaw speeds, if the task has such a command."""
        command = self._task.command() if self._task else None
        return command if command is not None and command.shape == (3,) else None

    def steer(self, command: Array | None) -> None:
        """Set a command that lasts through resets and lifts the time limit. None hands it back to the task."""
        assert self._task
        self._task.held_command.value = command

    def push(self, forward: float, left: float) -> None:
        """Add so many m/s to a free robot at the next step, along and across its heading. Only the last push counts."""
        x, _, _, y = self.data.xmat[self.robot or 0, :4]
        self._push = complex(forward, left) * np.exp(1j * np.arctan2(y, x))

    def swap(self, policy: Policy) -> None:
        """Let another policy take over at once, from an empty hidden state."""
        self.policy, self._state = policy, None

    def reset(self) -> None:
        self.seed += 1
        self._start()
        self._copy_state()

    def step(self) -> None:
        episode = self._episode
        self._apply_forces()
        try:
            action, self._state = self.policy.step(episode.observation, self._state)
        except InputError as error:
            raise LongreinError(f"The observation at step {episode.length} is unusable. {error}") from None
        _, _, terminated, done, info = episode.step(action)
        is_steered = self._task and self._task.held_command.value is not None
        if episode.diverged:
            say(f"Warning: the episode of seed {self.seed} diverged at step {episode.length}: {episode.diverged.cause}")
            ending = "diverged"
        elif terminated:
            ending = "succeeded" if episode_success(info) > 0 else "fell" if self.robot else "terminated"
        elif done and not is_steered:
            ending = "time limit"
        else:
            self._copy_state()
            return
        self.last_ending, self.last_return = f"{ending} at {self.seconds:.1f} s", self.total_reward
        self.falls += ending == "fell"
        self.reset()

    @property
    def _simulation(self) -> Simulation:
        simulation = simulation_of(self._env)
        assert simulation
        return simulation

    def _start(self) -> None:
        """Start the episode of this seed exactly as `evaluate` does."""
        seed_global_generators(self.seed)
        self._episode, self._state, self._push = Guarded(self._env, self.policy.inputs), None, 0j
        self._episode.reset(self.seed)
        if self._episode.bad_start:
            raise LongreinError(f"The episode of seed {self.seed} cannot start: {self._episode.bad_start}")

    def _copy_state(self) -> None:
        for name in ("qpos", "qvel", "mocap_pos", "mocap_quat"):
            ours, theirs = getattr(self.data, name), getattr(self._simulation.data, name)
            if ours.shape != theirs.shape:
                raise LongreinError("The environment has replaced its model with another, which cannot be shown.")
            ours[:] = theirs
        self.data.xfrc_applied[:] = 0
        mujoco.mj_forward(self.model, self.data)

    def _apply_forces(self) -> None:
        """Apply the forces as an impulse, since a task may write `xfrc_applied` for pushes of its own."""
        model, data = self.model, self.data
        if self._push:
            masses = model.body_mass * (model.body_rootid == self.robot if self.robot else 1)
            data.xfrc_applied[:, :2] += np.outer(masses, [self._push.real, self._push.imag]) / self.dt
            self._push = 0j
        if not data.xfrc_applied.any():
            return
        joint_forces, accelerations = np.zeros((2, 1, model.nv))
        for body in np.flatnonzero(data.xfrc_applied.any(axis=1)).tolist():
            force, torque = data.xfrc_applied[body].reshape(2, 3)
            mujoco.mj_applyFT(model, data, force, torque, data.xipos[body], body, joint_forces[0])
        mujoco.mj_solveM(model, data, accelerations, joint_forces)
        if self._task:
            self._task.add_velocity(accelerations[0] * self.dt)
        else:
            self._simulation.data.qvel += accelerations[0] * self.dt
