"""Gymnasium environments, in groups: one in this process, and any others in subprocesses."""

import faulthandler
import math
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from longrein_base.arrays import Array
from longrein_base.errors import InputError, LongreinError, ProcessLostError
from longrein_policy.inputs import Input
from longrein_training.envs.gym.replayable import Replayable
from longrein_training.envs.interface import Step
from longrein_training.envs.loading import Env
from longrein_training.envs.own_state import twin_of
from longrein_training.health import watchdog
from longrein_training.health.rule import STEPPING
from longrein_training.metrics import MetricLog, Totals, episode_success, total_of
from longrein_training.streams import seed_global_generators
from longrein_training.user_code import user_code


class GymEnvs:
    """Seeds belong to slots, not groups, so the number of processes does not change the results."""

    def __init__(
        self,
        make: Callable[[], Env],
        inputs: Sequence[Input],
        count: int,
        seed: int,
        processes: int,
        skip_errors: bool = False,
        draws: bool = False,
    ) -> None:
        self._slots = [slots.tolist() for slots in np.array_split(np.arange(count), min(processes, count))]
        self._workers = [_Worker((make, inputs, skip_errors, slots, seed, draws)) for slots in self._slots[1:]]
        self._local = _Group(make, inputs, skip_errors, self._slots[0], seed, draws)

    def reset(self) -> Array:
        return np.concatenate(self._each("reset", lambda _: ()))

    def step(self, actions: Array) -> Step:
        steps = self._each("step", lambda slots: (actions[slots],))
        if not self._workers:
            return steps[0]
        *arrays, by_group = zip(*steps, strict=True)
        diverged = {slot: episode for group in by_group for slot, episode in group.items()}
        return Step._make([*map(np.concatenate, arrays), diverged])

    def take_metrics(self) -> Totals:
        groups: list[dict[str, Array]] = self._each("take_metrics", lambda _: ())
        totals = {}
        for name in set().union(*groups):
            values = np.concatenate([group[name] for group in groups if name in group])
            totals[name] = total_of(np.sort(values))  # Sorted, the sum does not depend on the grouping.
        return totals

    def save(self, quick: bool = False) -> dict[str, Array]:
        envs = [env for group in self._each("save", lambda _: (quick,)) for env in group]
        return {f"{slot}/{name}": array for slot, env in enumerate(envs) for name, array in env.items()}

    def restore(self, saved: Mapping[str, Array], steps: int) -> dict[int, Array]:
        if "0/counts" not in saved:  # Another source saved them.
            return dict(enumerate(self.reset()))
        by_slot: dict[int, dict[str, Array]] = {}
        for key, array in saved.items():
            slot, name = key.split("/")
            by_slot.setdefault(int(slot), {})[name] = array
        restarts = [env for group in self._each("restore", lambda _: (by_slot,)) for env in group]
        return {slot: obs for slot, obs in enumerate(restarts) if obs is not None}

    def close(self) -> None:
        for worker in self._workers:
            worker.close()
        self._local.close()

    def _each(self, method: str, arguments: Callable[[list[int]], tuple[Any, ...]]) -> list[Any]:
        for worker, slots in zip(self._workers, self._slots[1:], strict=True):
            worker.send((method, arguments(slots)))
        try:
            first = getattr(self._local, method)(*arguments(self._slots[0]))
        finally:  # An answer left unread would be taken for the next.
            others = [worker.receive() for worker in self._workers]
        if error := next((answer for answer in others if isinstance(answer, LongreinError)), None):
            raise error
        return [first, *others]


class _Group:
    """Gymnasium's SyncVectorEnv would merge every step's `info` into arrays, which costs more than a cheap step."""

    def __init__(
        self,
        make: Callable[[], Env],
        inputs: Sequence[Input],
        skip_errors: bool,
        slots: list[int],
        seed: int,
        draws: bool,
    ) -> None:
        made = {}
        for slot in slots:
            seed_global_generators(seed, 0, slot)
            made[slot] = make()
        self.envs = [Replayable(env, inputs, skip_errors, seed, slot, draws) for slot, env in made.items()]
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
            next_obs, reward, terminated, done, info = env.step(action)
            if info != {}:
                self._metrics.add_info(info)
            if not done:
                rows.append((next_obs, reward, terminated, done, math.nan, next_obs))
                continue
            if env.diverged:
                diverged[env.slot] = env.diverged
            rows.append((next_obs, reward, terminated, done, episode_success(info), env.next_episode()))
        return Step._make([*map(np.array, zip(*rows, strict=True)), diverged])

    def take_metrics(self) -> dict[str, Array]:
        return self._metrics.take()

    def save(self, quick: bool) -> list[dict[str, Array]]:
        return [env.save(quick) for env in self.envs]

    def restore(self, by_slot: Mapping[int, Mapping[str, Array]]) -> list[Array | None]:
        """Give the first observation of a new episode for each one that cannot go on.

        Each stage is finished for all environments before the next, as they may share a part of their state.
        """
        replayed = [env.replay(by_slot[env.slot], self._twin) for env in self.envs]
        whole = [env.restore_own_state(by_slot[env.slot], self._twin) for env in self.envs]
        return [None if all(fine) else env.restart() for env, *fine in zip(self.envs, replayed, whole, strict=True)]

    def close(self) -> None:
        for env in self.envs:
            env.env.close()


class _Worker:
    """A group in a subprocess, which ends when its pipe closes. `multiprocessing` would import Ray's main module."""

    def __init__(self, group: tuple[Any, ...]) -> None:
        self._pipe, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno())]
            self._process = subprocess.Popen(command, pass_fds=[theirs.fileno()])
        self.send((sys.path, watchdog.limit(), group))

    def send(self, message: Any) -> None:
        with suppress(OSError):  # `receive` tells why.
            self._pipe.send(message)

    def receive(self) -> Any:
        try:
            return self._pipe.recv()
        except (EOFError, OSError):
            raise ProcessLostError(f"An environment's process died with exit code {self._process.wait()}.") from None

    def close(self) -> None:
        self._pipe.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self._process.kill()


def _work(pipe: Connection) -> None:
    sys.path[:], hang_seconds, group_arguments = pipe.recv()
    watchdog.start(hang_seconds)
    group = None
    with suppress(LongreinError):  # The first request meets the error again, and answers with it.
        group = _Group(*group_arguments)
    while True:
        try:
            method, arguments = pipe.recv()
        except (EOFError, OSError):
            return group.close() if group else None
        try:
            group = group or _Group(*group_arguments)
            with user_code(STEPPING if method == "step" else "The environment"):
                answer = getattr(group, method)(*arguments)
        except LongreinError as error:
            answer = error
        pipe.send(answer)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the trial to handle.
    faulthandler.enable(all_threads=False)
    _work(Connection(int(sys.argv[1])))
