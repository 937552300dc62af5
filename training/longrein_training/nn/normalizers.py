"""Running statistics, which standardise observations."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from longrein_base.arrays import AnyArray, Array
from longrein_policy.inputs import Normalizer
from longrein_policy.policy import Policy
from longrein_training.obs.ignored_inputs import is_ignored
from longrein_training.rollout.frames import FrameStore
from longrein_training.rollout.monitor import Monitor
from longrein_training.trial_spec import TrialSpec

_CLIP = 10.0
_FAR = 100  # Standard deviations from the mean, beyond which a value is an outlier.
_ENOUGH_SAMPLES = 256  # For a batch to show a change of scale.
_INHERITED_SAMPLES = 1e6  # Where an inherited normaliser adapts, it weighs this much against the first batches.
# A feature that varies by no more than the rounding of float32, or of a float64 simulation around zero, is constant.
_RELATIVE_ROUNDING, _ABSOLUTE_ROUNDING = 1e-7, 1e-11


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

    @property
    def std(self) -> Array:
        """The standard deviation, which is 0 for a feature that has not been seen to vary."""
        std = np.sqrt(self.variance)
        return std * ((self.samples > 0) & (std > _RELATIVE_ROUNDING * np.abs(self.mean) + _ABSOLUTE_ROUNDING))

    def update_without_outliers(self, batch: Array, is_suspect: Array | bool = False) -> "RunningMeanStd":
        """Update as if each outlier lay at the clip, where the networks see it, or in a suspect row at the mean."""
        with np.errstate(over="ignore", invalid="ignore"):
            size, mean, variance = _moments(batch)
            # The moments alone clear nearly every feature: it can hold no outlier, or none that would matter.
            is_clear = variance + (mean - self.mean) ** 2 <= max(_FAR**2 / size, 4) * self.variance
        if (unclear := np.flatnonzero(~is_clear | (self.samples == 0))).size:
            values = np.asarray(batch).reshape(size, -1)[:, unclear].astype(np.float64)
            clip = np.where(np.reshape(is_suspect, (-1, 1)), 0, _CLIP)
            _, mean[unclear], variance[unclear] = _moments(self._clip_outliers(values, unclear, clip))
        return self.merge(size, mean, variance)

    def _clip_outliers(self, values: Array, features: Array, clip: Array) -> Array:
        """What most of a large batch does is a change of scale, and so is whatever a constant feature does first."""
        std, has_history = self.std[features], self.samples[features] > 0
        mean = np.where(has_history, self.mean[features], np.median(values, 0))
        distance = np.abs(values - mean)
        # The first batch has nothing else to go by, so more of it counts as usual.
        spread = np.quantile(distance, 0.5 if has_history.any() else 0.9, 0, method="lower")
        scale = np.maximum(std, spread * ((std == 0) | (len(values) >= _ENOUGH_SAMPLES)))
        is_outlier = (scale > 0) & (distance > _FAR * scale)
        return np.where(is_outlier, values.clip(mean - clip * scale, mean + clip * scale), values)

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
    return batch.size // batch.shape[-1], mean, np.array(centred.var(axes), np.float64)


class _Inherited(NamedTuple):
    """The scale that an actor from `init_from` was trained with. Moving it would change that actor's actions."""

    columns: Array
    mean: Array
    std: Array
    reach: float  # In deviations. Beyond it, the actor sees little but a value's sign.

    def stats(self, obs_rms: RunningMeanStd) -> Array:
        """Keep the scale of each input whose values stay within reach, and go over to their own for the others."""
        mean, std = obs_rms.mean[self.columns], obs_rms.std[self.columns]
        distance = np.hypot(std, mean - self.mean) / self.std
        own_share = np.clip(distance / self.reach - 1, 0, 1)
        return (1 - own_share) * np.array([self.mean, self.std]) + own_share * np.array([mean, np.where(std, std, 1)])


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
        self._epsilon = np.full(width, trial.settings.legacy.obs_epsilon)
        self._inherited: _Inherited | None = None
        self.init_rms = RunningMeanStd.create(width)
        # All pixels of an image share one mean and one variance, which stand in the column of its number.
        is_uint8 = np.isin(layout.frame_columns, [at for at, image in layout.images.items() if image.image == "uint8"])
        self.init_rms.mean[is_uint8], self.init_rms.variance[is_uint8] = 128, 64**2
        if trial.init_policy:
            self._inherit(trial.init_policy, actor_columns, trial.settings.legacy.inherited_normalizer_adapts)

    def _inherit(self, policy: Policy, columns: Array, adapts: bool) -> None:
        """Take the policy's scale for each input that it uses. The others start afresh, which changes no action."""
        firsts, source = self.layout.starts(columns), policy.normalizer
        is_used = ~is_ignored(policy.layers, int(self.layout.features[columns].sum()))[firsts]
        columns, firsts = columns[is_used], firsts[is_used]
        self._epsilon[columns] = 0
        self._clip = source.clip if source else None
        mean, std = (source.mean[firsts], source.std[firsts].astype(np.float64)) if source else (0, 1)
        self.init_rms.mean[columns], self.init_rms.variance[columns] = mean, np.square(std)
        if not source or adapts:
            self.init_rms.samples[columns] = _INHERITED_SAMPLES
        if not source:
            self._adapts[columns] = False
        elif not adapts:
            self._inherited = _Inherited(columns, source.mean[firsts], source.std[firsts], source.clip or _FAR)

    def update(self, obs_rms: RunningMeanStd, obs: Array, envs: Monitor | None = None) -> RunningMeanStd:
        """Take in observations [..., width]. Given `envs`, they are those of its latest rollout, [time, env, width]."""
        is_suspect = envs.verdict.is_suspect if envs else np.array(False)
        if envs and envs.verdict.is_void.any():  # Such a step may only hold zeros for a bad first observation.
            obs, is_suspect = np.asarray(obs)[~envs.verdict.is_void], is_suspect[~envs.verdict.is_void]
        if not (self._adapts.any() and obs.size):
            return obs_rms
        if envs and envs.images:
            rows = obs.reshape(-1, obs.shape[-1])
            updated = obs_rms.update_without_outliers(np.where(self.layout.is_image, np.float32(0), rows), is_suspect)
            updated = self._with_images(obs_rms, updated, rows, envs.count, envs.images)
        else:
            updated = obs_rms.update_without_outliers(obs, is_suspect)
        return RunningMeanStd(*(np.where(self._adapts, new, old) for new, old in zip(updated, obs_rms, strict=True)))

    def _with_images(
        self, obs_rms: RunningMeanStd, updated: RunningMeanStd, rows: Array, envs: int, images: FrameStore
    ) -> RunningMeanStd:
        """The last step's frames stand for the rollout's, and weigh as much."""
        layout = self.layout
        for column in layout.images:
            pixels = images.pixels(column, rows[-envs:, column]).astype(np.float32)
            of_image = obs_rms.merge(len(rows), pixels.mean(dtype=np.float64), pixels.var(dtype=np.float64))
            pairs = zip(of_image, updated, strict=True)
            updated = RunningMeanStd(*(np.where(layout.frame_columns == column, *pair) for pair in pairs))
        return updated

    def stats(self, obs_rms: RunningMeanStd) -> Array:
        """Give [(mean, standard deviation), width], for `normalize`."""
        std = np.where(obs_rms.samples > 0, obs_rms.std, np.sqrt(obs_rms.variance))
        stats = np.array([obs_rms.mean, np.where(std, np.sqrt(std**2 + self._epsilon), 1)], np.float32)
        if self._inherited:
            stats[:, self._inherited.columns] = self._inherited.stats(obs_rms)
        return stats

    def is_constant(self, obs_rms: RunningMeanStd, columns: Array | slice = slice(None)) -> Array:
        """Tell for each feature of these columns whether it has never varied, so that nothing was learnt from it."""
        is_constant = (obs_rms.samples > 0) & (obs_rms.std == 0)
        if self._inherited:
            is_constant[self._inherited.columns] = False
        return np.repeat(is_constant[columns], self.layout.features[columns])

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
