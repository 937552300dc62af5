"""A trial's environments, each in the middle of an episode."""

from collections.abc import Mapping
from typing import cast

import numpy as np

from longrein_base.arrays import Array
from longrein_training.envs.interface import Act, DeviceEnvs, Envs, HostEnvs, RawRollout, Step
from longrein_training.health.rule import STEPPING
from longrein_training.metrics import Totals
from longrein_training.obs.frames import FrameStore
from longrein_training.obs.layout import Layout
from longrein_training.rollout.episodes import EpisodeLog
from longrein_training.settings.schema import Settings
from longrein_training.state import Subtree, flatten, unflatten
from longrein_training.user_code import user_code


class Sampler:
    def __init__(self, envs: Envs, layout: Layout, settings: Settings) -> None:
        self.envs, self._layout, self.frame_store = envs, layout, FrameStore(layout, settings)
        self.episodes = EpisodeLog(settings.num_envs)
        self._past = np.zeros((settings.num_envs, layout.past_width), np.float32)
        self.restart()

    def restart(self) -> None:
        """Begin a new episode in every environment, and forget the returns so far."""
        with user_code("The environment"):
            obs = self.envs.reset()
        self._newest = self.frame_store.add(obs).copy()
        self.episodes.restart()

    def observe(self) -> tuple[Array, Array]:
        """Give the rows to act on, and whether each starts an episode. Call it once before each `step`."""
        episode_start = self.episodes.is_starting
        if not self._past.size:
            return self._newest.copy(), episode_start
        rows = self._layout.row(self._newest, self._past, episode_start)
        self._past = self._layout.next_past(rows)
        return rows, episode_start

    def step(self, actions: Array) -> Step:
        """Step environments on the host."""
        with user_code(STEPPING):
            step = cast(HostEnvs, self.envs).step(actions)
        if self.frame_store.is_used:
            next_obs = self.frame_store.add(step.next_obs)
            obs = next_obs.copy()
            obs[step.done] = self.frame_store.add(step.obs[step.done])
            step = step._replace(next_obs=next_obs, obs=obs)
        self.episodes.record(step.reward, step.done, step.success, step.diverged)
        self._newest[:] = step.obs
        return step

    def unroll(
        self, act: Act, act_params: object, hidden_state: Array, noise: Array
    ) -> tuple[RawRollout[Array], Array]:
        """Take a whole rollout in environments on the device. Also give the hidden state after it."""
        with user_code("The environment"):
            unrolled = cast(DeviceEnvs, self.envs).unroll(act, act_params, (hidden_state, self._past), noise)
        rollout, (hidden_state, self._past), self._newest[:], success, diverged = unrolled
        for step in zip(rollout.reward, rollout.done, success, diverged, strict=True):
            self.episodes.record(*step)
        return rollout, hidden_state

    def take_metrics(self) -> Totals:
        with user_code("Reading the environment's metrics"):
            return self.envs.take_metrics()

    def save(self, quick: bool = False) -> dict[str, Array]:
        """Give all but the frames, which are too large to copy before each iteration. See `HostEnvs.save`."""
        envs = cast(HostEnvs, self.envs).save(quick=True) if quick else self.envs.save()
        past = self._past if self._past.size else None
        added = self.frame_store.added if self.frame_store.is_used else None
        own = {"episodes/obs": self._newest, "past_frames": past, "frames_added": added, "envs": envs}
        return self.episodes.save() | flatten(own)

    def restore(self, saved: Mapping[str, Array]) -> int:
        """Go on in mid-episode, and count the environments that had to start a new episode instead."""
        self.episodes.restore(saved)
        self._newest = unflatten(self._newest, saved, "episodes/obs")
        if self._past.size:
            self._past = unflatten(self._past, saved, "past_frames")
        if self.frame_store.is_used:
            self.frame_store.added = unflatten(0, saved, "frames_added")
        with user_code("The environment"):
            restarted = self.envs.restore(Subtree(saved, "envs"), self.episodes.steps)
        for slot, first_obs in restarted.items():
            self._newest[slot] = self.frame_store.add(first_obs[None])[0]
            self.episodes.abandon(slot)
        return len(restarted)
