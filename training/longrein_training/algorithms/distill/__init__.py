"""Distillation: a student acts, and learns what a teacher would have done (DAgger; Ross et al., 2011)."""

from typing import TYPE_CHECKING

from longrein_base.errors import InputError
from longrein_training.algorithms.distill.settings import TEACHER, DistillSettings
from longrein_training.algorithms.protocol import AlgorithmSpec

if TYPE_CHECKING:
    from longrein_training.trial_spec import TrialSpec


def _check(trial: "TrialSpec") -> None:
    if TEACHER not in trial.sources:
        raise InputError(f"algo=distill needs {TEACHER}=SOURCE: a run, a policy file or another tool's checkpoint.")
    trial.obs.view_for(trial.sources[TEACHER], TEACHER)
    trial.check_actions_of(TEACHER)


SPEC = AlgorithmSpec(
    f"{__name__}.algorithm:Distill",
    DistillSettings,
    discrete_actions=True,
    unbounded_actions=True,
    recurrent=True,
    check=_check,
)
