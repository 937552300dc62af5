"""A trial's statistics of its observations, by which they are standardised."""

from typing import NamedTuple

import numpy as np

from longrein_base.arrays import Array
from longrein_policy.inputs import Normalizer
from longrein_policy.policy import Policy
from longrein_training.obs.frames import NO_FRAMES, Frames
from longrein_training.obs.ignored_inputs import is_ignored
from longrein_training.obs.spec import ObsSpec
from longrein_training.obs.statistics import FAR, RunningMeanStd
from longrein_training.obs.view import View
from longrein_training.settings.schema import Settings

_WILD = 10_000  # Standard deviations from the mean, which only a simulation that blows up reaches.
_INHERITED_SAMPLES = 1e6  # Where an inherited normaliser adapts, it weighs this much against the first batches.


class _Inherited(NamedTuple):
    """The scale that an actor from `init_from` was trained with. Moving it would change that actor's actions."""

    columns: Array
    mean: Array
    std: Array
    reach: float  # In deviations. Beyond it, the actor sees little but a value's sign.

    def stats(self, rms: RunningMeanStd) -> Array:
        """Keep the scale of each input whose values stay within reach, and go over to their own for the others."""
        mean, std = rms.mean[self.columns], rms.std[self.columns]
        distance = np.hypot(std, mean - self.mean) / self.std
        own_share = np.clip(distance / self.reach - 1, 0, 1)
        return (1 - own_share) * np.array([self.mean, self.std]) + own_share * np.array([mean, np.where(std, std, 1)])


class ObsNormalizer:
    def __init__(self, spec: ObsSpec, settings: Settings, init_policy: Policy | None) -> None:
        self._layout = layout = spec.layout
        # One-hot columns stay as they are: standardising a rare one would make it huge.
        self._adapts = ~layout.is_one_hot & settings.normalize_observations
        self._epsilon = np.full(layout.width, settings.legacy.obs_epsilon)
        self.reflection = spec.mirror.row if spec.mirror else None  # With one, each row's mirror image counts too.
        self._inherited: _Inherited | None = None
        self.rms = RunningMeanStd.create(layout.width)
        # All pixels of an image share one mean and one variance, which stand in the column of its id.
        is_uint8 = np.isin(layout.origins, [at for at, image in layout.images.items() if image.image == "uint8"])
        self.rms.mean[is_uint8], self.rms.variance[is_uint8] = 128, 64**2
        if init_policy:
            self._inherit(init_policy, spec.actor, settings.legacy.inherited_normalizer_adapts)

    @property
    def stats(self) -> Array:
        """Give [(mean, standard deviation), width], as `Observations` hold them."""
        std = np.where(self.rms.samples > 0, self.rms.std, np.sqrt(self.rms.variance))
        stats = np.array([self.rms.mean, np.where(std, np.sqrt(std**2 + self._epsilon), 1)], np.float32)
        if self._inherited:
            stats[:, self._inherited.columns] = self._inherited.stats(self.rms)
        return stats

    def for_policy(self, view: View) -> Normalizer:
        return view.normalizer(self.stats)

    def is_constant(self, view: View) -> Array:
        """Tell for each feature of a view whether it has never varied, so that nothing was learnt from it."""
        is_constant = (self.rms.samples > 0) & (self.rms.std == 0)
        if self._inherited:
            is_constant[self._inherited.columns] = False
        return np.repeat(is_constant[view.columns], view.sizes)

    def is_wild(self, rows: Array) -> Array:
        """Tell which of a rollout's rows [..., width] are far beyond all that is usual."""
        rms = self.rms if self.rms.samples.any() else self.rms.update_without_outliers(rows)
        has_scale = (rms.std > 0) & ~self._layout.is_image
        return np.any(has_scale & (np.abs(np.asarray(rows) - rms.mean) > _WILD * rms.std), -1)

    def update(self, rows: Array, is_suspect: Array | bool = False, frames: Frames = NO_FRAMES, envs: int = 0) -> None:
        """Take in rows [..., width]. For the images, the last row of each of the `envs` stands for all."""
        if not (self._adapts.any() and rows.size):
            return
        layout = self._layout
        numbers = np.where(layout.is_image, np.float32(0), rows) if layout.images else rows
        updated = self.rms.update_without_outliers(numbers, is_suspect)
        for column in layout.images:
            ids = rows[..., column].ravel()
            pixels = frames.look_up(column, ids[-envs:]).astype(np.float32)
            of_image = self.rms.merge(len(ids), pixels.mean(dtype=np.float64), pixels.var(dtype=np.float64))
            updated = of_image.where(layout.origins == column, updated)
        if self.reflection:
            updated = self.reflection.pool(updated)
        self.rms = updated.where(self._adapts, self.rms)

    def _inherit(self, policy: Policy, actor: View, adapts: bool) -> None:
        """Take the policy's scale for each input that it uses. The others start afresh, which changes no action."""
        is_used, source = ~is_ignored(policy.layers, actor.width)[actor.starts], policy.normalizer
        columns, features = actor.columns[is_used], actor.starts[is_used]
        self._epsilon[columns] = 0
        if not source:
            self.rms.mean[columns], self.rms.variance[columns], self._adapts[columns] = 0, 1, False
            return
        mean, std = source.mean[features], source.std[features]
        self.rms.mean[columns], self.rms.variance[columns] = mean, np.square(std, dtype=np.float64)
        if adapts:
            self.rms.samples[columns] = _INHERITED_SAMPLES
        else:
            self._inherited = _Inherited(columns, mean, std, source.clip or FAR)
