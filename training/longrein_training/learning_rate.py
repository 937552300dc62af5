"""The learning rate of each iteration, by `lr_schedule`, and a watch on how far the updates move the policy."""

from collections.abc import Mapping

import numpy as np

from longrein_base.arrays import Array
from longrein_training.settings.schema import Settings

_FACTOR = 1.5
_LOWEST, _HIGHEST = 1e-5, 1e-2  # Of an adaptive rate, unless `lr` itself is beyond them.
_FAR_ABOVE, _FOR_ITERATIONS = 8, 20


class LearningRate:
    def __init__(self, settings: Settings, can_adapt: bool = True) -> None:
        """`can_adapt` tells whether a warning may advise the adaptive schedule."""
        self._can_adapt = can_adapt
        self._settings, self._target_kl = settings, settings.algorithm.kl_target
        self._adapted = settings.lr
        self._high_kls: list[float] = []

    def at(self, steps: int) -> float:
        if self._settings.lr_schedule == "adaptive":
            return self._adapted
        if self._settings.lr_schedule == "linear":
            return self._settings.lr * max(1 - steps / self._settings.steps, 0)
        return self._settings.lr

    def observe(self, metrics: Mapping[str, float]) -> None:
        """Take in an iteration's KL divergence, and move the adaptive rate toward its target."""
        if self._target_kl is None or "kl" not in metrics:
            return
        kl, lr = metrics["kl"], self._settings.lr
        self._high_kls = [*self._high_kls, kl][-_FOR_ITERATIONS:] if kl > _FAR_ABOVE * self._target_kl else []
        if kl > 2 * self._target_kl:
            self._adapted = max(self._adapted / _FACTOR, min(_LOWEST, lr))
        elif kl < self._target_kl / 2:
            self._adapted = min(self._adapted * _FACTOR, max(_HIGHEST, lr))

    @property
    def warning(self) -> str | None:
        """Give a warning if the KL divergence has long been far above its target."""
        if len(self._high_kls) < _FOR_ITERATIONS:
            return None
        algo = self._settings.algo
        if self._settings.lr_schedule == "adaptive":
            remedy = f"Lower '{algo}.epochs'"
        else:
            remedy = "Set lr_schedule=adaptive, or lower 'lr'" if self._can_adapt else "Lower 'lr'"
        return (
            f"the KL divergence of {_FOR_ITERATIONS} updates in a row was about {np.median(self._high_kls):.2g}, far "
            f"above the {self._target_kl:g} of '{algo}.target_kl'. Such steps can end exploration early. {remedy}."
        )

    def save(self) -> dict[str, Array]:
        if self._settings.lr_schedule != "adaptive":
            return {}
        return {"lr/first": np.array(self._settings.lr), "lr/adapted": np.array(self._adapted)}

    def restore(self, saved: Mapping[str, Array]) -> None:
        """Go on with the adapted rate, unless the resume gives another `lr`."""
        goes_on = "lr/first" in saved and saved["lr/first"] == self._settings.lr
        self._adapted = float(saved["lr/adapted"]) if goes_on else self._settings.lr
