"""The exchange of left and right, for a task's values, for a stored row and for what a network reads of it."""

from typing import Any, NamedTuple

import numpy as np

from longrein_base.arrays import Array
from longrein_base.errors import InputError
from longrein_training.obs.layout import Layout
from longrein_training.obs.statistics import RunningMeanStd


class Reflection(NamedTuple):
    """A permutation with signs that is its own inverse. The image of `x` is `sign * x[source]`."""

    source: Array
    sign: Array  # float32

    @staticmethod
    def identity(width: int) -> "Reflection":
        return Reflection(np.arange(width), np.ones(width, np.float32))

    @staticmethod
    def joined(*parts: "Reflection") -> "Reflection":
        """Give the reflection of several vectors that lie side by side."""
        starts = np.cumsum([0, *(len(part.source) for part in parts)])
        sources = [part.source + start for part, start in zip(parts, starts, strict=False)]
        return Reflection(np.concatenate(sources), np.concatenate([part.sign for part in parts]))

    @property
    def unsigned(self) -> "Reflection":
        """Give the reflection of the values' sizes, such as their standard deviations."""
        return self._replace(sign=np.abs(self.sign))

    def __call__(self, values: Any, axis: int = -1) -> Any:
        """Reflect one axis of an array of NumPy or of JAX."""
        later_axes = values.ndim - 1 - axis % values.ndim
        return values.take(self.source, axis, mode="clip") * self.sign.reshape(-1, *[1] * later_axes)

    def pool(self, rms: RunningMeanStd) -> RunningMeanStd:
        """Give the statistics of the samples together with their mirror images."""
        image = self(rms.mean)
        variance = (rms.variance + self.unsigned(rms.variance)) / 2 + ((rms.mean - image) / 2) ** 2
        return RunningMeanStd(rms.samples, (rms.mean + image) / 2, variance)


class Mirror(NamedTuple):
    """A task's `mirror`, as numbers."""

    obs: Reflection  # Of all groups, flattened side by side.
    action: Reflection
    groups: dict[str, range]  # Where each group lies in `obs`.

    def name_of(self, index: int) -> str:
        return next(f"{name}[{index - span.start}]" for name, span in self.groups.items() if index in span)

    def of_columns(self, layout: Layout, columns: Array) -> Reflection:
        """Give the reflection of some columns of a row, or refuse them if they lack the mirror image of one."""
        stored = np.concatenate([self.groups[group.name] for group in layout.groups + layout.noisy])
        is_noisy = layout.origins[columns] >= sum(group.size for group in layout.groups)
        values = stored[layout.origins[columns]]
        # A value's mirror image is of the same step, and has noise if the value has.
        copies = list(zip(layout.ages[columns].tolist(), is_noisy.tolist(), strict=True))
        places = {key: place for place, key in enumerate(zip(values.tolist(), copies, strict=True))}
        source = [places.get(key, -1) for key in zip(self.obs.source[values].tolist(), copies, strict=True)]
        if -1 in source:
            value = values[source.index(-1)]
            read, image = self.name_of(value), self.name_of(self.obs.source[value])
            raise InputError(f"a network reads {read}, but not its mirror image {image}.")
        return Reflection(np.array(source), self.obs.sign[values])


class Reflections(NamedTuple):
    """How mirroring acts on what a trial with tied weights stores, reads and gives."""

    row: Reflection
    actor: Reflection
    critic: Reflection
    action: Reflection
