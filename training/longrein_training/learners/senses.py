"""What actor and critic see: their columns of the features, normalised."""

from typing import Any

import numpy as np

from longrein_policy.inputs import Normalizer
from longrein_policy.layers import Array
from longrein_training.learners.moments import Moments
from longrein_training.plan import Plan

_CLIP = 10.0
_INHERITED_SAMPLES = 1e6  # An inherited normaliser weighs this much, so that the first batches do not replace it.


class Senses:
    def __init__(self, plan: Plan) -> None:
        spec, start = plan.spec, plan.start
        self.policy_columns, most = spec.columns(plan.actor_inputs), plan.settings.network.first_features
        self.actor_columns = self.policy_columns[: None if start else most]
        self.critic_columns = spec.columns(plan.critic_inputs)[:most]
        self.clip = _CLIP if plan.settings.normalize_observations else None
        if start:
            self.clip = start.normalizer.clip if start.normalizer else None
        # One-hot features stay as they are: standardising a rare one would make it huge.
        self._adapts = np.repeat([not one.categories for one in spec.inputs], [one.width for one in spec.inputs])
        self._adapts &= plan.settings.normalize_observations
        self.first_moments = Moments.empty(spec.width)
        if start and start.normalizer:
            self.first_moments.samples[self.actor_columns] = _INHERITED_SAMPLES
            self.first_moments.mean[self.actor_columns] = start.normalizer.mean
            self.first_moments.variance[self.actor_columns] = start.normalizer.std.astype(np.float64) ** 2
        elif start:
            self._adapts[self.actor_columns] = False
        # An inherited actor has its deviations' epsilon already, and some are as small as 1e-6.
        self._epsilon = np.full(spec.width, 1e-8)
        self._epsilon[self.actor_columns] = 1e-14 if start else 1e-8

    def learn(self, moments: Moments, features: Array) -> Moments:
        if not self._adapts.any():
            return moments
        pairs = zip(moments.including(features), moments, strict=True)
        return Moments(*(np.where(self._adapts, new, old) for new, old in pairs))

    def scale(self, moments: Moments) -> Array:
        """[(mean, deviation), width], for `normalized`."""
        return np.array([moments.mean, np.sqrt(moments.variance + self._epsilon)], np.float32)

    def normalized(self, features: Any, scale: Any) -> Any:
        """What `normalizer` does, for JAX to trace."""
        seen = (features - scale[0]) / scale[1]
        return seen.clip(-self.clip, self.clip) if self.clip else seen

    def normalizer(self, moments: Moments, columns: Array | slice = slice(None)) -> Normalizer:
        mean, deviation = self.scale(moments)[:, columns]
        return Normalizer(mean, deviation, self.clip)
