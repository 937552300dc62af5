"""Steps some of a trial's Gymnasium environments, one after the other."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from longrein_base.arrays import Array
from longrein_base.errors import InputError
from longrein_policy.inputs import Input
from longrein_training.envs.gym.replayable import Findings, Replayable
from longrein_training.envs.interface import Step
from longrein_training.envs.loading import Env
from longrein_training.envs.own_state import twin_of
from longrein_training.metrics import MetricLog, episode_success
from longrein_training.streams import seed_global_generators


class Group:
    """Steps environments in turn. Gymnasium's SyncVectorEnv would spend more on merging `info` than on a cheap step."""

    def __init__(
        self,
        make: Callable[[], Env],
        inputs: Sequence[Input],
        skip_errors: bool,
        slots: list[int],
        seed: int,
        found: Findings,
    ) -> None:
        made = {}
        for slot in slots:
            seed_global_generators(seed, 0, slot)
            made[slot] = make()
        self.envs = [Replayable(env, inputs, skip_errors, seed, slot, found) for slot, env in made.items()]
        if len({id(one.env.unwrapped) for one in self.envs}) < len(slots):
            raise InputError("'env' gives the same object each time. Training needs a new environment from each call.")
        parts = [set(map(id, env.own.objects)) for env in self.envs[:2] if env.own]
        for env in self.envs:
            env.shared = parts[0] & parts[1] if parts[1:] else set()
        self._metrics, self._twin = MetricLog(), twin_of(make)

    def reset(self) -> Array:
        return np.array([env.restart() for env in self.envs])

    def step(self, actions: Array) -> Step:
        rows: list[tuple[Array, float, bool, bool, float, Array]] = []
        diverged = {}
        for env, action in zip(self.envs, actions, strict=True):
            next_obs, reward, terminated, done, info = env.advance(action)
            if info != {}:
                self._metrics.add_info(info)
            if not done:
                rows.append((next_obs, reward, terminated, done, math.nan, next_obs))
                continue
            if env.diverged:
                diverged[len(rows)] = env.diverged
            rows.append((next_obs, reward, terminated, done, episode_success(info), env.next_episode()))
        return Step._make([*map(np.array, zip(*rows, strict=True)), diverged])

    def take_metrics(self) -> dict[str, Array]:
        return self._metrics.take()

    def save(self, quick: bool) -> list[dict[str, Array]]:
        return [env.save(quick) for env in self.envs]

    def restore(self, by_slot: Mapping[int, Mapping[str, Array]]) -> list[Array | None]:
        """Restore each environment. For one that cannot go on, return the first observation of a new episode.

        All replay before any restores its own state, since they may share a part of it.
        """
        replayed = [env.replay(by_slot[env.slot], self._twin) for env in self.envs]
        whole = [env.restore_own_state(by_slot[env.slot], self._twin) for env in self.envs]
        outcomes = zip(self.envs, replayed, whole, strict=True)
        return [None if all(fine) else env.abandon_replay() for env, *fine in outcomes]

    def close(self) -> None:
        for env in self.envs:
            env.env.close()
