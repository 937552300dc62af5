"""Runs a trial's shards in Ray actors, on whichever nodes have room.

A worker that is lost raises ProcessLostError, so the trial goes on from its last checkpoint like any that crashed.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from longrein_base.errors import LongreinError, ProcessLostError
from longrein_cluster.worker import ShardWorker
from longrein_training.rollout.shard import ShardSpec
from longrein_training.rollout.workers import Calls, Workers

_LOOK_SECONDS = 1.0  # How often a waiting trial asks whether its workers still answer.
_START_SECONDS = 3.0  # Workers that start within this of the last one get their shards without a move.
_CLOSE_SECONDS = 5.0


@dataclass(eq=False)
class _Worker:
    actor: Any
    answer: Any  # The reference to its latest `answer`.
    shards: list[int] = field(default_factory=list)
    unopened: set[int] = field(default_factory=set)
    last_answered: float = 0.0
    is_replacement: bool = False


class RayWorkers(Workers):
    def __init__(self, on_own_cores: int, elsewhere: int, cpus: int, hang_seconds: float, marker: str = "") -> None:
        """Start workers that share the trial's `cpus` cores, and others that each wait for a core of their own.

        Those that wait tell an autoscaler what is needed, and the trial goes on without them meanwhile.
        """
        self._hang_seconds, self._count, self._marker = hang_seconds, on_own_cores + elsewhere, marker
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        self._working = [self._start(0, here, max(1, cpus // on_own_cores)) for _ in range(on_own_cores)]
        self._waiting = [self._start_elsewhere() for _ in range(elsewhere)]
        self._specs: Sequence[ShardSpec] = ()
        self._running: dict[Any, _Worker] = {}  # By the reference to its result.
        self._moves: list[tuple[int, _Worker, _Worker]] = []

    def open(self, specs: Sequence[ShardSpec]) -> None:
        self._specs = specs
        self._get([worker.answer for worker in self._working])
        while self._admit(_START_SECONDS):
            pass
        for index in range(len(specs)):
            worker = self._working[index * len(self._working) // len(specs)]
            worker.shards.append(index)
            worker.unopened.add(index)

    def describe(self) -> str:
        later = f", and on up to {self._count} once there is room" if self._waiting else ""
        return f"on {len(self._working)} worker{'s' * (len(self._working) > 1)}{later}"

    def submit(self, calls: Calls) -> None:
        self._running = {}
        for worker in self._working:
            if own := {index: calls[index] for index in sorted(worker.shards) if index in calls}:
                new, worker.unopened = {index: self._specs[index] for index in worker.unopened}, set()
                self._running[worker.actor.run.remote(own, new)] = worker

    def results(self) -> dict[int, Any]:
        answers: dict[Any, Any] = {}
        unfinished, since = list(self._running), time.monotonic()
        while unfinished:
            finished, unfinished = ray.wait(unfinished, timeout=_LOOK_SECONDS)
            answers |= zip(finished, self._get(finished), strict=True)  # While the others still work.
            if not finished:
                for ref in unfinished:
                    self._check_answers(self._running[ref], since)
        in_order, self._running = [answers[ref] for ref in self._running], {}
        if error := next((answer for answer in in_order if isinstance(answer, LongreinError)), None):
            raise error
        return dict(sorted(result for answer in in_order for result in answer.items()))

    def plan_moves(self) -> list[int]:
        self._moves = []
        if self._admit(0):
            shares = {worker: list(worker.shards) for worker in self._working}
            while True:
                idlest, *_, busiest = sorted(shares, key=lambda worker: len(shares[worker]))
                if len(shares[busiest]) <= len(shares[idlest]) + 1:
                    break
                shares[idlest].append(index := shares[busiest].pop())
                self._moves.append((index, busiest, idlest))
        return sorted(index for index, _, _ in self._moves)

    def move(self) -> None:
        for index, source, target in self._moves:
            source.actor.close.remote([index])
            source.shards.remove(index)
            target.shards.append(index)
            target.unopened.add(index)

    def close_shards(self) -> None:
        closing = [worker.actor.close.remote(worker.shards) for worker in self._working]
        ray.wait(closing, num_returns=len(closing), timeout=_CLOSE_SECONDS)
        for worker in self._working:
            worker.shards, worker.unopened = [], set()

    def close(self) -> None:
        for worker in self._working + self._waiting:
            ray.kill(worker.actor)
        self._working, self._waiting = [], []

    def _start_elsewhere(self) -> _Worker:
        return self._start(1, "DEFAULT", 1)  # Naming the strategy keeps it out of the trial's placement group.

    def _start(self, cpus: int, strategy: Any, threads: int) -> _Worker:
        options = {"num_cpus": cpus, "scheduling_strategy": strategy}
        actor = ShardWorker.options(**options).remote(threads, self._hang_seconds, self._marker)  # type: ignore[attr-defined]
        return _Worker(actor, actor.answer.remote())

    def _admit(self, seconds: float) -> bool:
        """Take on the workers that have started, and tell whether there is any. Wait so long for the first."""
        if not self._waiting:
            return False
        answers = [worker.answer for worker in self._waiting]
        if not ray.wait(answers, timeout=seconds)[0]:
            return False
        answered, before = set(ray.wait(answers, num_returns=len(answers), timeout=0)[0]), len(self._working)
        for worker in [worker for worker in self._waiting if worker.answer in answered]:
            self._waiting.remove(worker)
            try:
                self._get([worker.answer])
                self._working.append(worker)
            except ProcessLostError:  # It held nothing yet. Its node may have gone, but a second loss is no chance.
                if worker.is_replacement:
                    raise
                self._waiting.append(replace(self._start_elsewhere(), is_replacement=True))
        return len(self._working) > before

    def _check_answers(self, worker: _Worker, waiting_since: float) -> None:
        """Give up a frozen worker, which Ray takes for alive. If only its environment hangs, it ends by itself."""
        now = time.monotonic()
        if ray.wait([worker.answer], timeout=0)[0]:
            worker.answer, worker.last_answered = worker.actor.answer.remote(), now
        elif now - max(worker.last_answered, waiting_since) > 2 * self._hang_seconds:
            raise ProcessLostError(f"A worker has not answered for {2 * self._hang_seconds:.0f} s.")

    def _get(self, refs: list[Any]) -> list[Any]:
        try:
            return ray.get(refs)
        except ray.exceptions.RayTaskError:
            raise
        except ray.exceptions.RayError as error:
            raise ProcessLostError(f"A worker was lost: {str(error).strip().splitlines()[-1]}") from None
