"""Proximal policy optimisation (Schulman et al., 2017)."""

from typing import TYPE_CHECKING, Any

import numpy as np

from longrein_base.errors import InputError
from longrein_policy.heads import BoxHead
from longrein_policy.layers import Dense
from longrein_training.algorithms.ppo.gpu_preset import gpu_preset
from longrein_training.algorithms.ppo.settings import PPOSettings
from longrein_training.algorithms.protocol import AlgorithmSpec
from longrein_training.settings.schema import Settings

if TYPE_CHECKING:
    from longrein_training.trial_spec import TrialSpec


def _check_brax(trial: "TrialSpec") -> None:
    head, env, advice = trial.head, trial.settings.env, "Use ppo.objective=standard."
    if not (isinstance(head, BoxHead) and head.dtype[0] == "f" and np.isfinite([head.low, head.high]).all()):
        raise InputError(f"ppo.objective=brax needs bounded continuous actions, and {env} has others. {advice}")
    if trial.init_policy and not isinstance(trial.init_policy.layers[-1], Dense):
        raise InputError(f"ppo.objective=brax can go on only from an actor that ends in a dense layer. {advice}")


def _variant(settings: Settings) -> dict[str, Any]:
    if settings.section(PPOSettings).objective == "standard" or settings.engine != "jax":
        return {}
    return {"implementation": f"{__name__}.brax:BraxPPO", "squash": "tanh", "actor_metrics": (), "check": _check_brax}


SPEC = AlgorithmSpec(
    f"{__name__}.algorithm:PPO",
    PPOSettings,
    discrete_actions=True,
    unbounded_actions=True,
    recurrent=True,
    several_devices=True,
    actor_metrics=("actor_loss", "entropy", "kl"),
    gpu_preset=gpu_preset,
    variant=_variant,
)
