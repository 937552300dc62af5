"""The edge between the environments and an algorithm: it counts episodes, and those that diverge."""

from collections.abc import Mapping
from typing import NamedTuple, cast

import numpy as np

from longrein_base.arrays import Array
from longrein_training.envs.interface import Act, DeviceEnvs, Envs, EnvSpec, HostEnvs, Rollout, Step
from longrein_training.health.blow_ups import BlowUps, Verdict
from longrein_training.health.divergences import Divergences
from longrein_training.health.rule import STEPPING, DivergedEpisode
from longrein_training.metrics import Totals
from longrein_training.rollout.episodes import RecentEpisodes
from longrein_training.rollout.frames import FrameStore
from longrein_training.state import Subtree, flatten, unflatten
from longrein_training.user_code import user_code


class Episodes(NamedTuple):
    """Those under way. The arrays change in place."""

    obs: Array  # [env, width] to act on next.
    returns: Array  # [env]
    lengths: Array  # [env]


class Monitor:
    verdict: Verdict  # On the latest rollout.

    def __init__(
        self, envs: Envs, spec: EnvSpec, past_width: int = 0, images: FrameStore | None = None, has_buffer: bool = False
    ) -> None:
        self._has_buffer = has_buffer
        self.envs, self.spec, self.on_device, self.images = envs, spec, spec.on_device, images
        with user_code("The environment"):
            obs = envs.reset()
        self.count, obs = len(obs), images.add(obs) if images else obs
        self.steps = 0  # Of all environments together.
        self.recent = RecentEpisodes.create(self.count)
        self._episodes = Episodes(obs.copy(), np.zeros(self.count), np.zeros(self.count))
        self.past_frames = np.zeros((self.count, past_width), np.float32)  # For `network.history`.
        self.divergences, self._blow_ups = Divergences(self.count), BlowUps(self.count, can_wait=self._has_buffer)

    @property
    def obs(self) -> Array:
        return self._episodes.obs

    @property
    def episode_start(self) -> Array:
        """[env] of bool: whether the next action is an episode's first."""
        return self._episodes.lengths == 0

    def step(self, actions: Array) -> Step:
        with user_code(STEPPING):
            step = cast(HostEnvs, self.envs).step(actions)
        step = self.images.add_step(step) if self.images else step
        self._record(step.reward, step.done, step.success, step.diverged)
        self._episodes.obs[:] = step.obs
        return step

    def unroll(self, act: Act, act_params: object, hidden_state: Array, noise: Array) -> tuple[Rollout[Array], Array]:
        with user_code("The environment"):
            unrolled = cast(DeviceEnvs, self.envs).unroll(act, act_params, (hidden_state, self.past_frames), noise)
        rollout, (hidden_state, self.past_frames), obs, success, diverged = unrolled
        for step in zip(rollout.reward, rollout.done, success, diverged, strict=True):
            self._record(*step)
        self._episodes.obs[:] = obs
        return rollout, hidden_state

    def judge(self, rollout: Rollout[Array]) -> Rollout[Array]:
        """Take the blow-ups out of a whole rollout."""
        reward, self.verdict = self._blow_ups.judge(rollout.reward, rollout.done, rollout.diverged)
        return rollout._replace(reward=reward, diverged=self.verdict.is_void)

    def start_stage(self) -> None:
        """Begin new episodes, and forget the returns and rewards of the earlier task."""
        with user_code("The environment"):
            obs = self.envs.reset()
        obs = self.images.add(obs) if self.images else obs
        self._episodes = Episodes(obs.copy(), np.zeros(self.count), np.zeros(self.count))
        self.recent, self._blow_ups = self.recent.emptied(), BlowUps(self.count, can_wait=self._has_buffer)

    def take_metrics(self) -> Totals:
        with user_code("Reading the environment's metrics"):
            return self.envs.take_metrics()

    def save(self, quick: bool = False) -> dict[str, Array]:
        episodes = {"steps": self.steps, "episodes": self._episodes, "recent": self.recent}
        health = {"diverged": self.divergences, "blow_ups": self._blow_ups}
        past = {"past_frames": self.past_frames} if self.past_frames.size else {}
        images = {"frames_added": self.images.added} if self.images else {}  # The engine saves the frames.
        envs = cast(HostEnvs, self.envs).save(quick=True) if quick else self.envs.save()
        return flatten(episodes | health | past | images | {"envs": envs})

    def restore(self, saved: Mapping[str, Array]) -> int:
        """Gives the number of environments that had to start a new episode."""
        self.steps = unflatten(self.steps, saved, "steps")
        self._episodes = unflatten(self._episodes, saved, "episodes")
        self.recent = unflatten(self.recent, saved, "recent")
        if self.past_frames.size:
            self.past_frames = unflatten(self.past_frames, saved, "past_frames")
        if self.images:
            self.images.added = unflatten(0, saved, "frames_added")
        self.divergences.restore(Subtree(saved, "diverged"))
        self._blow_ups.restore(Subtree(saved, "blow_ups"))
        with user_code("The environment"):
            restarted = self.envs.restore(Subtree(saved, "envs"), self.steps)
        obs, returns, lengths = self._episodes
        for slot, first_obs in restarted.items():
            obs[slot] = self.images.add(first_obs[None])[0] if self.images else first_obs
            returns[slot] = lengths[slot] = 0
        return len(restarted)

    def _record(self, reward: Array, done: Array, success: Array, diverged: Mapping[int, DivergedEpisode]) -> None:
        _, returns, lengths = self._episodes
        self.steps += self.count
        returns += reward
        lengths += 1
        if not done.any():
            return
        finished = done
        if diverged or self.divergences.count:
            finished = done.copy()
            for slot in np.flatnonzero(done).tolist():
                self.divergences.record(slot, diverged.get(slot))
                finished[slot] = slot not in diverged
        self.recent = self.recent.add(np.array([returns, lengths, success]).T[finished])
        returns[done] = lengths[done] = 0
