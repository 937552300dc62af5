"""Running statistics, which standardise observations and scale rewards."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from longrein_policy.inputs import Normalizer
from longrein_policy.layers import Array
from longrein_training.envs.interface import AnyArray
from longrein_training.rollout.frames import FrameStore
from longrein_training.trial_spec import TrialSpec

_CLIP = 10.0
_FAR = 100  # Standard deviations from the mean, beyond which an observation may be an outlier.
_ENOUGH_SAMPLES = 256  # To tell what is usual.
_INHERITED_SAMPLES = 1e6  # Where an inherited normaliser adapts, it weighs this much against the first batches.


class RunningMeanStd(NamedTuple):
    samples: Array  # [width] float64, like the others.
    mean: Array
    variance: Array

    @staticmethod
    def create(width: int) -> "RunningMeanStd":
        return RunningMeanStd(np.zeros(width), np.zeros(width), np.ones(width))

    def update(self, batch: Array) -> "RunningMeanStd":
        """Chan's parallel update, with `batch` [..., width]. A batch on a device is summed there."""
        return self.merge(*_moments(batch))

    def update_without_outliers(self, batch: Array) -> "RunningMeanStd":
        """As `update`, but an outlier counts only as far out as the networks see it, at the clip."""
        with np.errstate(over="ignore", invalid="ignore"):
            size, mean, variance = _moments(batch)
            # The moments alone clear nearly every batch: it can hold no outlier, or none that would matter.
            harmless = np.maximum(_reach(np.sqrt(self.variance)) ** 2 / size, 4 * self.variance)
            if (variance + (mean - self.mean) ** 2 <= harmless).all():
                return self.merge(size, mean, variance)
        rows = np.asarray(batch, np.float64).reshape(size, -1)
        clipped = self._clip_outliers(rows)
        return self.merge(size, mean, variance) if np.array_equal(clipped, rows) else self.update(clipped)

    def _clip_outliers(self, rows: Array) -> Array:
        """What most of a large batch does is a change of scale. Clipped outliers that go on also widen the reach."""
        median = np.median(rows, 0)
        distance = np.abs(rows - median)
        # The first batch has nothing else to go by, so more of it counts as usual.
        spread = np.quantile(distance, 0.5 if self.samples.any() else 0.9, 0, method="lower")
        has_enough_samples = (len(rows) >= _ENOUGH_SAMPLES) | (self.samples < _ENOUGH_SAMPLES)
        is_usual_now = has_enough_samples & (distance <= _reach(spread))
        is_usual_so_far = np.abs(rows - self.mean) <= _reach(np.sqrt(self.variance))
        mean, std = np.where(self.samples > 0, [self.mean, np.sqrt(self.variance)], [median, spread])
        width = _CLIP * np.where(std > 0, std, 1)
        return np.where(is_usual_now | is_usual_so_far, rows, rows.clip(mean - width, mean + width))

    def merge(self, batch_size: int, batch_mean: Array, batch_variance: Array) -> "RunningMeanStd":
        samples = self.samples + batch_size
        weight, delta = batch_size / samples, batch_mean - self.mean
        variance = (1 - weight) * (self.variance + weight * delta**2) + weight * batch_variance
        return RunningMeanStd(samples, self.mean + weight * delta, variance)


def _moments(batch: Array) -> tuple[int, Array, Array]:
    """The number of rows, their mean and their variance."""
    axes = tuple(range(batch.ndim - 1))
    origin = batch[(0,) * len(axes)]  # Around one of its own rows, float32 keeps a large constant exact.
    centred = batch - origin
    mean = np.asarray(origin, np.float64) + np.asarray(centred.mean(axes), np.float64)
    return batch.size // batch.shape[-1], mean, np.asarray(centred.var(axes), np.float64)


def _reach(std: Array) -> Array:
    """How far each feature may stray. One that is mostly still, as a contact force is, borrows from the widest."""
    return _FAR * np.maximum(std, min(max(std.max(), 1), 1000))


class RewardScaler(NamedTuple):
    return_rms: RunningMeanStd
    discounted_return: Array  # [env] of the episodes under way.

    @staticmethod
    def create(envs: int) -> "RewardScaler":
        return RewardScaler(RunningMeanStd.create(1), np.zeros(envs))

    def update(self, rewards: Array, episode_start: Array, gamma: float) -> "RewardScaler":
        """Both are [time, env]."""
        returns = discounted_returns(self.discounted_return, rewards, episode_start, gamma)
        return RewardScaler(self.return_rms.update(returns[..., None]), returns[-1])

    def scale(self, rewards: Array) -> Array:
        return scale_rewards(rewards, self.return_rms)


def discounted_returns(so_far: Array, rewards: Array, episode_start: Array, gamma: float) -> Array:
    """The discounted sum of each episode's rewards up to each step, as [time, env]."""
    returns = []
    for reward, is_start in zip(rewards, episode_start, strict=True):
        so_far = reward + gamma * so_far * ~is_start
        returns.append(so_far)
    return np.array(returns)


def scale_rewards(rewards: Array, return_rms: RunningMeanStd) -> Array:
    """Divide by the standard deviation of the discounted return, and clip."""
    # Without the mean's part, rewards with a large constant would all be clipped to the same value.
    scale = max(np.sqrt(return_rms.variance[0]), abs(return_rms.mean[0]) / 3, 1e-8)
    return (rewards / scale).clip(-_CLIP, _CLIP).astype(np.float32)


class ObsNormalizer:
    """How a trial standardises observations. The statistics themselves, `obs_rms`, are the algorithm's state."""

    def __init__(self, trial: TrialSpec) -> None:
        groups, width, actor_columns = trial.env.inputs + trial.env.noisy, trial.layout.width, trial.actor_columns
        self.layout = layout = trial.layout
        self._clip = _CLIP if trial.settings.normalize_observations else None
        # One-hot columns stay as they are: standardising a rare one would make it huge.
        is_continuous = np.repeat([not group.categories for group in groups], [group.width for group in groups])
        self._adapts = (
            is_continuous[layout.starts(np.arange(layout.frame_width))][layout.frame_columns]
            & trial.settings.normalize_observations
        )
        self._epsilon = np.full(width, 1e-8)
        self.init_rms = RunningMeanStd.create(width)
        # All pixels of an image share one mean and one variance, which stand in the column of its number.
        is_uint8 = np.isin(layout.frame_columns, [at for at, image in layout.images.items() if image.image == "uint8"])
        self.init_rms.mean[is_uint8], self.init_rms.variance[is_uint8] = 128, 64**2
        if not trial.init_policy:
            return
        # An inherited standard deviation has its epsilon already, and some are as small as 1e-6.
        self._epsilon[actor_columns] = 1e-14
        if inherited := trial.init_policy.normalizer:
            self._clip = inherited.clip
            # Moving it would change the actor's actions, and so its observations, with no reward to answer to.
            self._adapts[actor_columns] &= trial.settings.legacy.inherited_normalizer_adapts
            self.init_rms.samples[actor_columns] = _INHERITED_SAMPLES
            firsts = layout.starts(actor_columns)
            self.init_rms.mean[actor_columns] = inherited.mean[firsts]
            self.init_rms.variance[actor_columns] = inherited.std[firsts].astype(np.float64) ** 2
        else:
            self._clip = None
            self.init_rms.mean[actor_columns], self.init_rms.variance[actor_columns] = 0, 1
            self._adapts[actor_columns] = False

    def update(
        self, obs_rms: RunningMeanStd, obs: Array, diverged: Array | None = None, images: FrameStore | None = None
    ) -> RunningMeanStd:
        """`obs` is [time, env, width]. At a step that diverged, it may only stand in for a bad first observation."""
        envs = obs.shape[-2]
        if diverged is not None and diverged.any():
            obs = np.asarray(obs)[~diverged]
        if not (self._adapts.any() and obs.size):
            return obs_rms
        if images:
            updated = self._update_with_images(obs_rms, obs.reshape(-1, obs.shape[-1]), envs, images)
        else:
            updated = obs_rms.update_without_outliers(obs)
        return RunningMeanStd(*(np.where(self._adapts, new, old) for new, old in zip(updated, obs_rms, strict=True)))

    def _update_with_images(
        self, obs_rms: RunningMeanStd, rows: Array, envs: int, images: FrameStore
    ) -> RunningMeanStd:
        """The last step's frames stand for the rollout's, and weigh as much."""
        layout = self.layout
        updated = obs_rms.update_without_outliers(np.where(layout.is_image, np.float32(0), rows))
        for column in layout.images:
            pixels = images.pixels(column, rows[-envs:, column]).astype(np.float32)
            of_image = obs_rms.merge(len(rows), pixels.mean(dtype=np.float64), pixels.var(dtype=np.float64))
            pairs = zip(of_image, updated, strict=True)
            updated = RunningMeanStd(*(np.where(layout.frame_columns == column, *pair) for pair in pairs))
        return updated

    def stats(self, obs_rms: RunningMeanStd) -> Array:
        """[(mean, standard deviation), width], for `normalize`."""
        return np.array([obs_rms.mean, np.sqrt(obs_rms.variance + self._epsilon)], np.float32)

    def normalize(self, obs: AnyArray, stats: AnyArray) -> AnyArray:
        """The columns of images stay as they are, for `with_pixels`."""
        norm_obs = self._standardize(obs, stats)
        if not self.layout.images:
            return norm_obs
        return obs.__array_namespace__().where(self.layout.is_image, obs, norm_obs)

    def with_pixels(
        self, norm_obs: AnyArray, columns: Array, stats: AnyArray, pixels: Callable[[int, AnyArray], AnyArray]
    ) -> AnyArray:
        """What a network takes. `norm_obs` has these columns, and `pixels` gives the frames for one of an image."""
        return self.layout.with_pixels(
            norm_obs, columns, lambda column, values: self._standardize(pixels(column, values), stats[:, column])
        )

    def for_policy(self, obs_rms: RunningMeanStd, columns: Array | slice = slice(None)) -> Normalizer:
        """The same arithmetic, as the policy file holds it."""
        mean, std = np.repeat(self.stats(obs_rms)[:, columns], self.layout.features[columns], 1)
        return Normalizer(mean, std, self._clip)

    def _standardize(self, values: AnyArray, stats: AnyArray) -> AnyArray:
        standard = (values - stats[0]) / stats[1]
        return standard.clip(-self._clip, self._clip) if self._clip else standard
