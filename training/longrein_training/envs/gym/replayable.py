"""Any deterministic Gymnasium environment, saved without pickle: its episode's seed and the actions since."""

import hashlib
from collections.abc import Mapping, Sequence

import numpy as np

from longrein_policy.inputs import Input
from longrein_policy.layers import Array
from longrein_training.envs.guarded import Guarded
from longrein_training.envs.loading import Env
from longrein_training.streams import Stream, stream


class Replayable(Guarded):
    """Seeds each episode from (trial seed, slot, episode number)."""

    def __init__(self, env: Env, inputs: Sequence[Input], skip_errors: bool, seed: int, slot: int) -> None:
        super().__init__(env, inputs, skip_errors)
        self.slot, self._trial_seed, self._episode = slot, seed, -1

    def next_episode(self) -> Array:
        self._episode += 1
        return self.reset(int(stream(self._trial_seed, Stream.RESETS, self.slot, self._episode).integers(2**31)))

    def save(self) -> dict[str, Array]:
        return {
            "counts": np.array([self._episode, self.length]),
            "actions": self.as_actions(bytes(self.actions)).ravel(),
            "outcome": self._outcome(hashed=any(group.image for group in self._inputs)),
        }

    def restore(self, by_slot: Mapping[int, Mapping[str, Array]]) -> Array | None:
        """Replay the episode. If it cannot be, or turns out differently, give the first observation of a new one."""
        saved = by_slot[self.slot]
        episode, length = saved["counts"].tolist()
        self._episode = episode - 1
        actions = saved["actions"].reshape(-1, *self.env.action_space.shape or ())
        skip_errors, self.skip_errors = self.skip_errors, True  # What raises now and did not then is no replay.
        self.next_episode()
        is_whole = len(actions) == length and not any(done for _, _, _, done, _ in map(self.step, actions))
        self.skip_errors = skip_errors
        outcome = self._outcome(hashed=saved["outcome"].dtype == np.uint8)
        return None if is_whole and np.array_equal(outcome, saved["outcome"]) else self.next_episode()

    def _outcome(self, hashed: bool) -> Array:
        """An image would make it large."""
        outcome = np.append(self.obs, self.total_reward)
        return np.frombuffer(hashlib.sha256(outcome.data).digest(), np.uint8) if hashed else outcome
