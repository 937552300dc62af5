"""Runs an actor for one rollout of one shard, in NumPy. Workers use this, so it imports no JAX."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, cast

import numpy as np

from longrein_base.arrays import Array
from longrein_policy.heads import Head
from longrein_policy.layers import run_layers
from longrein_training.envs.interface import Envs, HostEnvs, RawRollout, Step
from longrein_training.health.rule import STEPPING, DivergedEpisode
from longrein_training.obs.frames import FrameStore, Pixels
from longrein_training.obs.view import View
from longrein_training.user_code import user_code


class Position(NamedTuple):
    """Where the episodes stand between two rollouts. The learner keeps this, so a worker holds only environments."""

    rows: Array  # [env, width]: what to act on next.
    episode_start: Array  # [env]
    hidden_state: Array  # [env, size]
    frames: Pixels  # The ids in `rows` count these.


class Collected(NamedTuple):
    rollout: RawRollout[Array]
    rows: Array  # [env, width]: what to act on next.
    hidden_state: Array  # [env, size]
    success: Array  # [time, env], as in a Step.
    diverged: Sequence[Mapping[int, DivergedEpisode]]  # For each time, as in a Step.
    frames: Pixels  # The new ones. Their ids follow those of the frames that the rollout began with.


class Acting(Protocol):
    def __call__(self, envs: Envs, weights: Any, start: Position, noise: Array) -> Collected:
        """Take a step for each row of `noise` [time, env, size]."""


@dataclass(frozen=True)
class HostActing:
    """Acts in NumPy, where a small network costs less than a call into JAX does.

    Its weights are a policy file's layers and normaliser.
    """

    view: View
    head: Head
    sample: Callable[[Array, Array], Array]

    def __call__(self, envs: Envs, weights: Any, start: Position, noise: Array) -> Collected:
        (layers, normalize), (rows, episode_start, hidden_state, _), layout = weights, start, self.view.layout
        store = FrameStore.of_rollout(layout, start.frames, noise.shape[0] * noise.shape[1])
        first_new_frame = store.added
        steps, successes, diverged = [], [], []
        for step_noise in noise:
            if hidden_state.size:
                hidden_state = hidden_state * ~episode_start[:, None]
            dist_params, hidden_state = run_layers(layers, normalize(self.view.raw(rows, store.frames)), hidden_state)
            raw_action = self.sample(dist_params, step_noise)
            with user_code(STEPPING):
                step = cast(HostEnvs, envs).step(self.head(raw_action))
            if store.is_used:
                step = _with_frames_stored(step, store)
            outcome = step.next_obs, step.reward, step.terminated, step.done
            steps.append((rows, episode_start, dist_params, raw_action, *outcome))
            successes.append(step.success)
            diverged.append(step.diverged)
            rows, episode_start = layout.following(rows, step.obs, step.done), step.done

        has_diverged = np.zeros(noise.shape[:2], bool)
        for time, episodes in enumerate(diverged):
            if episodes:
                has_diverged[time, list(episodes)] = True
        rollout = RawRollout._make([*map(np.array, zip(*steps, strict=True)), has_diverged])
        return Collected(rollout, rows, hidden_state, np.array(successes), diverged, store.since(first_new_frame))


def _with_frames_stored(step: Step, store: FrameStore) -> Step:
    next_obs = store.add(step.next_obs)
    obs = next_obs.copy()
    obs[step.done] = store.add(step.obs[step.done])
    return step._replace(next_obs=next_obs, obs=obs)
