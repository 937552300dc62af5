"""A trial's environments as the learner sees them: its shards, joined in order."""

from collections.abc import Iterable, Mapping, Sequence
from enum import Enum, auto
from functools import partial
from operator import methodcaller
from typing import Any

import numpy as np

from longrein_base.arrays import Array
from longrein_base.errors import LongreinError
from longrein_training.envs.interface import PreparedEnv, RawRollout, SavedShard
from longrein_training.metrics import Totals, add_totals
from longrein_training.obs.frames import FrameStore
from longrein_training.rollout.acting import Acting, Collected, Position
from longrein_training.rollout.episodes import EpisodeLog
from longrein_training.rollout.exchange import Packing, joined
from longrein_training.rollout.shard import ShardSpec
from longrein_training.rollout.workers import Calls, Workers
from longrein_training.state import Subtree, flatten, unflatten
from longrein_training.trial_spec import TrialSpec


class _Phase(Enum):
    IDLE = auto()  # The environments stand where the episodes do.
    UNDER_WAY = auto()
    ABANDONED = auto()  # The environments have gone on, in a rollout that will not be taken in.


class Sampler:
    """Keeps where each episode stands. That changes only in `finish`, so a rollout under way is in no checkpoint."""

    def __init__(self, trial: TrialSpec, source: PreparedEnv, workers: Workers, acting: Acting, memory: int) -> None:
        """`memory` is the size of the actor's hidden state."""
        settings, self.workers, self._layout = trial.settings, workers, trial.obs.layout
        self._slots = _split(settings.num_envs, settings.shards)
        self.frame_store, self.episodes = FrameStore.of_trial(self._layout, settings), EpisodeLog(settings.num_envs)
        self.hidden_state = np.zeros((settings.num_envs, memory), np.float32)
        self.metrics: Totals = {}  # What the environments reported in the last rollout.
        specs = [_shard_spec(trial, source, acting, slots) for slots in self._slots]
        self.can_rewind = specs[0].save_start is not None
        # Once a rollout has ended, its result or its error waits here for `finish`.
        self._rollout: _Phase | list[tuple[Collected, Totals]] | LongreinError = _Phase.IDLE
        self._lent_ids: list[Array] = []
        self.unrestored = 0  # The environments that have begun a new episode because theirs could not be restored.
        workers.open(specs)
        self.restart()

    @property
    def has_started(self) -> bool:
        """Tell whether there is a rollout to `finish`."""
        return self._rollout not in (_Phase.IDLE, _Phase.ABANDONED)

    def restart(self) -> None:
        """Begin a new episode in every environment, and forget the returns so far."""
        first_obs = self._run(dict.fromkeys(range(len(self._slots)), methodcaller("reset", self.episodes.steps)))
        self.rows = self._first_rows(np.concatenate(list(first_obs.values())))
        self.episodes.restart()
        self._rollout = _Phase.IDLE

    def start(self, weights: Any, noise: Array) -> None:
        """Have the shards take a step for each row of `noise` [time, env, size]."""
        # The environments are not rewound before now, so that a post-mortem sees the failed step.
        if self._rollout is not _Phase.IDLE and self.can_rewind:
            self._restore_shards(self._save_shards(range(len(self._slots))))
        if moving := self.workers.plan_moves():
            saved = self._save_shards(moving)
            self.workers.move()
            self._run(dict.fromkeys(moving, methodcaller("reset", self.episodes.steps)))
            self._restore_shards(saved)

        calls, episode_start, self._lent_ids = {}, self.episodes.is_starting, []
        for index, slots in enumerate(self._slots):
            rows, ids, frames = self.frame_store.lend(_part(self.rows, slots))
            start = Position(rows, _part(episode_start, slots), _part(self.hidden_state, slots), frames)
            calls[index] = methodcaller("collect", self.episodes.steps, weights, start, _part(noise, slots, 1))
            self._lent_ids.append(ids)
        self._rollout = _Phase.UNDER_WAY
        self.workers.submit(calls)

    def wait(self) -> None:
        """Let the rollout under way end. If it fails, `finish` raises its error."""
        if self._rollout is not _Phase.UNDER_WAY:
            return
        self._rollout = _Phase.ABANDONED
        try:
            self._rollout = list(self.workers.results().values())
        except LongreinError as error:
            self._rollout = error

    def finish(self) -> RawRollout[Array]:
        """Take in the rollout that was started."""
        self.wait()
        arrived, self._rollout = self._rollout, _Phase.ABANDONED
        if isinstance(arrived, LongreinError):
            raise arrived
        assert isinstance(arrived, list)
        parts, metrics = zip(*arrived, strict=True)
        collected = joined(parts, self._slots, self._layout) if len(parts) > 1 else parts[0]
        rollout, rows, hidden_state, success, diverged, _ = collected
        self.episodes.record(rollout.reward, rollout.done, rollout.diverged, success, diverged)
        if self.frame_store.is_used:
            frames = [part.frames for part in parts]
            self.frame_store.take_back(self._lent_ids, frames, rollout.done, [rollout.obs, rollout.next_obs, rows])
        self.rows, self.hidden_state, self.metrics = rows, hidden_state, add_totals(*metrics)
        self._rollout = _Phase.IDLE
        return rollout

    def save(self) -> dict[str, Array]:
        shards = self._save_shards(range(len(self._slots)))
        newest, past = np.split(np.asarray(self.rows), [self._layout.step_width], axis=1)
        own = {
            "episodes/obs": newest,
            "past_frames": past if past.size else None,
            "learner/actor_hidden_state": self.hidden_state if self.hidden_state.size else None,
            "frames_added": self.frame_store.added if self.frame_store.is_used else None,
            "frames": self.frame_store.save(),
            "shards": len(shards),
        }
        envs = {_name_of_shard(index): saved[0].arrays for index, saved in shards.items()}
        return self.episodes.save() | flatten(own | envs)

    def restore(self, saved: Mapping[str, Array]) -> None:
        """Go on in mid-episode, from any number of shards."""
        self.wait()
        self.episodes.restore(saved)
        newest, past = np.split(np.asarray(self.rows), [self._layout.step_width], axis=1)
        past = unflatten(past, saved, "past_frames") if past.size else past
        self.rows = self._layout.row(unflatten(newest, saved, "episodes/obs"), past, self.episodes.is_starting)
        if self.hidden_state.size:
            self.hidden_state = unflatten(self.hidden_state, saved, "learner/actor_hidden_state")
        if self.frame_store.is_used:
            self.frame_store.restore(Subtree(saved, "frames"), unflatten(0, saved, "frames_added"))

        earlier = [
            SavedShard(slots, dict(Subtree(saved, _name_of_shard(index))))
            for index, slots in enumerate(_split(len(self.rows), int(saved["shards"])))
        ]
        self._restore_shards(
            {index: [one for one in earlier if one.overlaps(slots)] for index, slots in enumerate(self._slots)}
        )

    def _run(self, calls: Calls) -> dict[int, Any]:
        self.wait()
        self.workers.submit(calls)
        return self.workers.results()

    def _save_shards(self, indices: Iterable[int]) -> dict[int, list[SavedShard]]:
        states = self._run(dict.fromkeys(indices, methodcaller("save", self.episodes.steps)))
        return {index: [SavedShard(self._slots[index], arrays)] for index, arrays in states.items()}

    def _restore_shards(self, saved: Mapping[int, Sequence[SavedShard]]) -> None:
        restarted = self._run({index: methodcaller("restore", self.episodes.steps, saved[index]) for index in saved})
        self._rollout, self.rows = _Phase.IDLE, np.array(self.rows)
        for index, first_obs in restarted.items():
            for env, obs in first_obs.items():
                self.rows[self._slots[index][env]] = self._first_rows(obs[None])[0]
            self.episodes.abandon([self._slots[index][env] for env in first_obs])
        self.unrestored += sum(map(len, restarted.values()))

    def _first_rows(self, obs: Array) -> Array:
        return self.frame_store.add(obs).take(self._layout.origins, 1)


def _split(envs: int, shards: int) -> list[range]:
    return [range(first, first + envs // shards) for first in range(0, envs, envs // shards)]


def _part(array: Array, slots: range, axis: int = 0) -> Array:
    """Give a shard's part of an array. The whole is passed on untouched, since it may be on a device."""
    return array if len(slots) == array.shape[axis] else array[*[slice(None)] * axis, slots.start : slots.stop]


def _name_of_shard(index: int) -> str:
    return f"envs-{index}" if index else "envs"


def _shard_spec(trial: TrialSpec, source: PreparedEnv, acting: Acting, slots: range) -> ShardSpec:
    settings, seed = trial.settings, trial.settings.seeds[0]
    open_envs = partial(source.open_shard, seed, slots) if settings.shards > 1 else lambda _: source.open(seed)
    if settings.shards > 1:
        acting = Packing(acting, trial.obs.layout.step_width)
    if settings.overlap:  # A checkpoint then always holds the state from before a rollout.
        save_start: Any = methodcaller("save")
    else:
        save_start = None if trial.env.on_device else methodcaller("save", quick=True)
    return ShardSpec(open_envs, slots, acting, seed, trial.env.uses_global_generators, save_start)
