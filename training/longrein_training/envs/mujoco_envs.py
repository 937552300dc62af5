"""The tuned path: a MujocoTask stepped by `mujoco.batch.Batch` on the trial's cores."""

from collections.abc import Mapping

import numpy as np

from longrein_policy.layers import Array
from longrein_training.envs.interface import Step
from longrein_training.envs.lean_physics import stop_timers
from longrein_training.envs.simulations import Simulations
from longrein_training.envs.spaces import inputs_of
from longrein_training.envs.task import MujocoTask
from longrein_training.streams import Stream, stream


class MujocoEnvs:
    def __init__(self, task: MujocoTask, count: int, seed: int, threads: int) -> None:
        stop_timers()
        self.task, self._seed = task, seed
        self.sim = Simulations(task, count, min(threads, count))
        self._inputs = inputs_of(self.sim.rehearse())
        self._ages = np.zeros(count, np.int64)
        self._resets = 0

    def reset(self) -> Array:
        return self._start(np.arange(self.sim.nsim))

    def step(self, actions: Array) -> Step:
        reward, terminated = self.sim.advance(actions)
        self._ages += 1
        reached, ended = self._features(), terminated | (self._ages >= self.task.max_steps)
        if not ended.any():
            return Step(reached, reward, terminated, ended, reached)
        features = np.where(ended[:, None], self._start(np.flatnonzero(ended)), reached)
        return Step(reached, reward, terminated, ended, features)

    def save(self) -> dict[str, Array]:
        return {**self.sim.arrays(), "ages": self._ages, "resets": np.array(self._resets)}

    def restore(self, saved: Mapping[str, Array]) -> dict[int, Array]:
        self.sim.restore(saved)
        self._ages, self._resets = saved["ages"].copy(), int(saved["resets"])
        return {}

    def close(self) -> None:
        pass

    def _start(self, ids: Array) -> Array:
        self.sim.start_episodes(ids, stream(self._seed, Stream.RESETS, self._resets))
        self._resets += 1
        self._ages[ids] = 0
        return self._features()

    def _features(self) -> Array:
        observation, count = self.task.observe(self.sim), len(self._ages)
        parts = [np.reshape(spec.pick(observation), (count, spec.size)) for spec in self._inputs]
        return np.concatenate(parts, 1, dtype=np.float32)
