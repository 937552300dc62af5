"""Saves a deterministic Gymnasium environment without pickle, as its state before a reset and the actions since."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from longrein_base.arrays import Array
from longrein_policy.inputs import Input
from longrein_training import process
from longrein_training.envs.guarded import Guarded
from longrein_training.envs.loading import Env, wrappers_of
from longrein_training.envs.own_state import OwnState, Setup
from longrein_training.streams import Stream, stream

_MOST_EARLIER_STEPS = 2000
_QUICK_COST = 500


class Findings(NamedTuple):
    """Holds what the first check has found out about the environment."""

    draws: bool = False  # Whether it draws from `random` or `np.random`.
    first_step: Setup | None = None  # What it sets up in its first step.


def keeps_own_state(env: Env) -> bool:
    """Tell whether anything may outlive a reset. In Gymnasium's own environments, nothing does."""
    modules = [type(layer).__module__ for layer in (env.unwrapped, *wrappers_of(env))]
    return not all(module.startswith(("gymnasium.envs.", "gymnasium.wrappers.common")) for module in modules)


class Replayable(Guarded):
    """Seeds each episode from (trial seed, slot, episode number).

    A replay starts from the environment's own state before a reset. Saving that state at each reset would slow short
    episodes. So the more a save costs, the more episodes go by between two, and their actions are kept instead.
    """

    def __init__(
        self, env: Env, inputs: Sequence[Input], skip_errors: bool, seed: int, slot: int, found: Findings
    ) -> None:
        super().__init__(env, inputs, skip_errors)
        self.slot, self._trial_seed, self._episode, self._draws = slot, seed, -1, found.draws
        self.own, self._first_step = OwnState(env) if keeps_own_state(env) else None, found.first_step
        self.shared: set[int] = set()  # The ids of the parts that other environments have too.
        self._start = np.zeros(0, np.uint8)
        self._earlier: list[bytes] = []  # The actions of each whole episode since `_start`.
        self._steps_to_next_start = 0
        # Most environments skip the seeding, and the cost of one more call in each step.
        self.advance = self._step_with_seeded_generators if found.draws else self.step

    def next_episode(self) -> Array:
        self._episode += 1
        if self.own:
            self._keep_start(self.own)
        seed = int(stream(self._trial_seed, Stream.RESETS, self.slot, self._episode).integers(2**31))
        if self._draws:
            self._global_seed = int(stream(seed, Stream.GLOBAL_GENERATORS).integers(2**32))
            process.seed_global_generators(self._global_seed)
        obs = self.reset(seed)
        if self.own and not self._episode:  # Each environment may have drawn other values.
            self.own.note_setup(later=self._first_step)
        return obs

    def save(self, quick: bool = False) -> dict[str, Array]:
        """Save what a replay needs. A `quick` save leaves out a large own state, which the replay rebuilds."""
        saved = {
            "counts": np.array([self._episode, self.length]),
            "actions": self.as_actions(bytes(self.actions)).ravel(),
            "outcome": self._outcome(hashed=any(group.image for group in self._inputs)),
        }
        if self.own:
            saved["start"] = self._start
            saved["earlier_actions"] = np.frombuffer(b"".join(self._earlier), np.uint8)
            saved["earlier_sizes"] = np.array([len(actions) for actions in self._earlier], np.int64)
            if not (quick and self.own.cost > _QUICK_COST):
                saved["own"] = self.own.save()
        return saved

    def replay(self, saved: Mapping[str, Array], twin: Callable[[], OwnState]) -> bool:
        """Replay up to the saved step, and tell whether the episode has turned out as it did then."""
        episode, length = saved["counts"].tolist()
        earlier = []
        if self.own and "start" in saved:
            if "own" in saved:  # It holds the numbers that the constructor drew in the earlier run.
                self.own.restore(saved["own"], twin)
            self.own.restore(saved["start"], twin)
            earlier = np.split(saved["earlier_actions"], np.cumsum(saved["earlier_sizes"]))[:-1]
        self._episode, self._steps_to_next_start = episode - len(earlier) - 1, 0
        for data in earlier:
            self._run_episode(self.as_actions(data.tobytes()))
        actions = saved["actions"].reshape(-1, *self.env.action_space.shape or ())
        is_whole = self._run_episode(actions if len(actions) == length else actions[:0]) and self.length == length
        return is_whole and np.array_equal(self._outcome(hashed=saved["outcome"].dtype == np.uint8), saved["outcome"])

    def restore_own_state(self, saved: Mapping[str, Array], twin: Callable[[], OwnState]) -> bool:
        """Restore the own state if the replay has not rebuilt it exactly, and tell whether nothing is missing."""
        if not self.own or "own" not in saved or np.array_equal(self.own.save(), saved["own"]):
            return True
        self._steps_to_next_start = 0
        return self.own.restore(saved["own"], twin)

    def restart(self) -> Array:
        """Begin the first episode of a stage, from which any later replay starts."""
        if self.own:
            self.own.renew_setup()
        self._steps_to_next_start = 0
        return self.next_episode()

    def abandon_replay(self) -> Array:
        """Begin a new episode in place of the one that could not be replayed."""
        self._steps_to_next_start = 0
        self._run_episode(self.as_actions(b""))
        return self.obs

    def _step_with_seeded_generators(self, action: Array) -> tuple[Array, float, bool, bool, object]:
        """Seed `random` and `np.random` and step. The draws then depend on no other environment, and replay exactly."""
        process.seed_global_generators(self._global_seed + 1 + self.length)
        return self.step(action)

    def _run_episode(self, actions: Array) -> bool:
        """Run the next episode, and tell whether it goes on after these actions.

        An exception only ends it, since the restored state may be that of an earlier form of the task.
        """
        skip_errors, self.skip_errors = self.skip_errors, True
        self.next_episode()
        goes_on = not any(done for _, _, _, done, _ in map(self.advance, actions))
        self.skip_errors = skip_errors
        return goes_on

    def _keep_start(self, own: OwnState) -> None:
        """Before a reset, either keep the last episode's actions or save the state as the new start of replays."""
        if self._steps_to_next_start > 0:
            self._earlier.append(bytes(self.actions))
            self._steps_to_next_start -= self.length or 1
        if self._steps_to_next_start <= 0:
            self._start, self._earlier = own.save(), []
            # A replay of one environment would miss what the others have done to a shared part in the meantime.
            is_alone = self._episode and not own.changed & self.shared
            self._steps_to_next_start = min(10 * own.cost, _MOST_EARLIER_STEPS) if is_alone else 0

    def _outcome(self, hashed: bool) -> Array:
        """Give the observation and the return so far, to compare a replay with. With images, give their hash."""
        outcome = np.append(self.obs, np.float64(self.total_reward))
        return np.frombuffer(hashlib.sha256(outcome.data).digest(), np.uint8) if hashed else outcome
