"""A trial's statistics of its observations, by which they are standardised."""

from typing import NamedTuple

import numpy as np

from longrein_base.arrays import Array
from longrein_policy.inputs import Normalizer
from longrein_policy.policy import Policy
from longrein_training.anywhere import anywhere, is_on_device, namespace, when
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
        xp, mean, std = namespace(rms), rms.mean[self.columns], rms.std[self.columns]
        distance = xp.hypot(std, mean - self.mean) / self.std
        own_share = xp.clip(distance / self.reach - 1, 0, 1)
        return (1 - own_share) * np.array([self.mean, self.std]) + own_share * xp.stack([mean, xp.where(std, std, 1)])


class ObsNormalizer:
    """Keeps its statistics where the rows that it takes in are: on the host, or on a device."""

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
        self._stats_of = anywhere(self._mean_and_std)
        if init_policy:
            self._inherit(init_policy, spec.actor, settings.legacy.inherited_normalizer_adapts)

    @property
    def stats(self) -> Array:
        """Give [(mean, standard deviation), width], as `Observations` hold them."""
        return self._stats_of(self.rms)

    def for_policy(self, view: View) -> Normalizer:
        return view.normalizer(np.asarray(self.stats))

    def is_constant(self, view: View) -> Array:
        """Tell for each feature of a view whether it has never varied, so that nothing was learnt from it."""
        rms = RunningMeanStd(*map(np.asarray, self.rms))
        is_constant = (rms.samples > 0) & (rms.std == 0)
        if self._inherited:
            is_constant[self._inherited.columns] = False
        return np.repeat(is_constant[view.columns], view.sizes)

    def is_wild(self, rms: RunningMeanStd, rows: Array) -> Array:
        """Tell which of a rollout's rows [..., width] are far beyond all that is usual by these statistics."""
        usual = when(~rms.samples.any(), lambda: rms.update_without_outliers(rows), rms)
        has_scale = (usual.std > 0) & ~self._layout.is_image
        return namespace(rows).any(has_scale & (abs(rows - usual.mean) > _WILD * usual.std), -1)

    def update(self, rows: Array) -> None:
        """Take in rows [..., width] that hold no images."""
        self.rms = self.updated(self.rms, rows)

    def updated(
        self,
        rms: RunningMeanStd,
        rows: Array,
        is_suspect: Array | None = None,
        is_void: Array | None = None,
        frames: Frames = NO_FRAMES,
    ) -> RunningMeanStd:
        """Give the statistics after rows [..., env, width], of which the void ones are left out."""
        if not (self._adapts.any() and rows.size):
            return rms
        if is_void is None or not (is_on_device(is_void) or is_void.any()):  # In NumPy, a mask would slow the sums.
            return self._after(rms, rows, is_suspect, None, frames)
        return when(~is_void.all(), lambda: self._after(rms, rows, is_suspect, ~is_void, frames), rms)

    def _after(
        self, rms: RunningMeanStd, rows: Array, is_suspect: Array | None, counts: Array | None, frames: Frames
    ) -> RunningMeanStd:
        layout = self._layout
        numbers = np.where(layout.is_image, np.float32(0), rows) if layout.images else rows
        updated = rms.update_without_outliers(numbers, is_suspect, counts)
        for column in layout.images:  # The last frame of each environment stands for all.
            ids = rows[..., column].ravel() if counts is None else rows[counts, column]
            pixels = frames.look_up(column, ids[-rows.shape[-2] :]).astype(np.float32)
            of_image = rms.merge(len(ids), pixels.mean(dtype=np.float64), pixels.var(dtype=np.float64))
            updated = of_image.where(layout.origins == column, updated)
        if self.reflection:
            updated = self.reflection.pool(updated)
        return updated.where(self._adapts, rms)

    def _mean_and_std(self, rms: RunningMeanStd) -> Array:
        xp = namespace(rms)
        std = xp.where(rms.samples > 0, rms.std, xp.sqrt(rms.variance))
        stats = xp.stack([rms.mean, xp.where(std, xp.sqrt(std**2 + self._epsilon), 1)])
        if self._inherited:
            places = np.arange(self._layout.width)
            places[self._inherited.columns] = self._layout.width + np.arange(len(self._inherited.columns))
            stats = xp.concat([stats, self._inherited.stats(rms)], axis=1)[:, places]
        return stats.astype(np.float32)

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
