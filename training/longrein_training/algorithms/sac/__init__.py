"""Soft actor-critic (Haarnoja et al., 2018), with twin critics and a temperature that tunes itself."""

from typing import TYPE_CHECKING

from longrein_base.errors import InputError
from longrein_policy.layers import Dense
from longrein_training.algorithms.protocol import AlgorithmSpec
from longrein_training.algorithms.sac.settings import SACSettings

if TYPE_CHECKING:
    from longrein_training.trial_spec import TrialSpec

_MAX_FRAMES = 4_000_000  # Frame ids wrap around, and none may be reused while a transition holds it.


def _check(trial: "TrialSpec") -> None:
    if trial.init_policy and not isinstance(trial.init_policy.layers[-1], Dense):
        raise InputError("SAC can go on only from an actor that ends in a dense layer. Use algo=ppo.")
    if trial.obs.layout.images and trial.settings.algorithm.buffer_size > _MAX_FRAMES:
        raise InputError(f"With images, 'sac.buffer' can be at most {_MAX_FRAMES:,}.")


SPEC = AlgorithmSpec(f"{__name__}.algorithm:SAC", SACSettings, squash="tanh", check=_check)
