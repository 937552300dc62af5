"""Gymnasium's vector environments, in groups: one in this process, and any others in subprocesses."""

import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from longrein_policy.errors import LongreinError
from longrein_policy.layers import Array
from longrein_training.envs.interface import Step
from longrein_training.envs.loading import make_env
from longrein_training.envs.replayable import Replayable
from longrein_training.envs.user_code import user_code


class GymEnvs:
    """Seeds belong to slots, not groups, so the number of processes does not change the results."""

    def __init__(self, env: str, env_kwargs: Mapping[str, Any], count: int, seed: int, processes: int) -> None:
        self._slots = [slots.tolist() for slots in np.array_split(np.arange(count), min(processes, count))]
        self._workers = [_Worker((env, env_kwargs, slots, seed)) for slots in self._slots[1:]]
        self._local = _Group(env, env_kwargs, self._slots[0], seed)

    def reset(self) -> Array:
        return np.concatenate(self._each("reset", lambda _: ()))

    def step(self, actions: Array) -> Step:
        steps = self._each("step", lambda slots: (actions[slots],))
        return Step(*map(np.concatenate, zip(*steps, strict=True))) if self._workers else steps[0]

    def save(self) -> dict[str, Array]:
        envs = [env for group in self._each("save", lambda _: ()) for env in group]
        return {f"{slot}/{name}": array for slot, env in enumerate(envs) for name, array in env.items()}

    def restore(self, saved: Mapping[str, Array]) -> dict[int, Array]:
        by_slot: dict[int, dict[str, Array]] = {}
        for key, array in saved.items():
            slot, name = key.split("/")
            by_slot.setdefault(int(slot), {})[name] = array
        restarts = [env for group in self._each("restore", lambda _: (by_slot,)) for env in group]
        return {slot: features for slot, features in enumerate(restarts) if features is not None}

    def close(self) -> None:
        for worker in self._workers:
            worker.close()
        self._local.vector.close()

    def _each(self, method: str, arguments: Callable[[list[int]], tuple[Any, ...]]) -> list[Any]:
        for worker, slots in zip(self._workers, self._slots[1:], strict=True):
            worker.send((method, arguments(slots)))
        first = getattr(self._local, method)(*arguments(self._slots[0]))
        return [first, *(worker.receive() for worker in self._workers)]


class _Group:
    def __init__(self, env: str, env_kwargs: Mapping[str, Any], slots: list[int], seed: int) -> None:
        def make(slot: int) -> Replayable:
            return Replayable(make_env(env, env_kwargs), seed, slot)

        self.vector: Any = SyncVectorEnv([partial(make, slot) for slot in slots], autoreset_mode=AutoresetMode.DISABLED)

    def reset(self) -> Array:
        return self.vector.reset()[0]

    def step(self, actions: Array) -> Step:
        reached, reward, terminated, truncated, _ = self.vector.step(actions)
        ended, features = terminated | truncated, reached
        if ended.any():
            features = np.where(ended[:, None], self.vector.reset(options={"reset_mask": ended})[0], reached)
        return Step(reached, reward, terminated, ended, features)

    def save(self) -> tuple[dict[str, Array], ...]:
        return self.vector.call("save")

    def restore(self, by_slot: Mapping[int, Mapping[str, Array]]) -> tuple[Array | None, ...]:
        return self.vector.call("restore", by_slot)


class _Worker:
    """A group in a subprocess, which ends when its pipe closes. `multiprocessing` would import Ray's main module."""

    def __init__(self, group: tuple[Any, ...]) -> None:
        self._pipe, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno())]
            self._process = subprocess.Popen(command, pass_fds=[theirs.fileno()])
        self.send((sys.path, group))

    def send(self, message: Any) -> None:
        with suppress(OSError):  # `receive` tells why.
            self._pipe.send(message)

    def receive(self) -> Any:
        try:
            answer = self._pipe.recv()
        except (EOFError, OSError):
            raise LongreinError(f"An environment's process died with exit code {self._process.wait()}.") from None
        if isinstance(answer, LongreinError):
            raise answer
        return answer

    def close(self) -> None:
        self._pipe.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self._process.kill()


def _work(pipe: Connection) -> None:
    sys.path[:], arguments = pipe.recv()
    try:
        group = _Group(*arguments)
        while True:
            try:
                method, arguments = pipe.recv()
            except (EOFError, OSError):
                return group.vector.close()
            with user_code("The environment"):
                answer = getattr(group, method)(*arguments)
            pipe.send(answer)
    except LongreinError as error:
        pipe.send(error)


if __name__ == "__main__":
    _work(Connection(int(sys.argv[1])))
