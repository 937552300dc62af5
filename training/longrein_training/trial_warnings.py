"""Warns of trouble while a trial trains. Each warning is given once."""

from collections.abc import Callable

from longrein_base.redaction import redacted_text
from longrein_training.health.rule import OVERFLOW_METRIC, DivergedEpisode
from longrein_training.history import Row
from longrein_training.metrics import ENV_PREFIX, Total, Totals
from longrein_training.trial_spec import TrialSpec

_LONG_EPISODE = 5000  # Steps.


class TrialWarnings:
    def __init__(self, trial: TrialSpec, tell: Callable[[str], None]) -> None:
        self._trial, self._tell = trial, tell
        self._subjects: set[str] = set()

    def warn_once(self, subject: str, warning: str) -> None:
        if subject not in self._subjects:
            self._subjects.add(subject)
            self._tell(f"Warning: {redacted_text(warning, self._trial.settings.env_kwargs)}")

    def check_episodes(self, progress: Row, first_diverged: DivergedEpisode | None) -> None:
        """Warn if an episode has diverged, or if none has ended for long."""
        if first_diverged:
            self.warn_once(
                "diverged",
                "an episode diverged. Such episodes end there, nothing is learnt from that step, and `diverged` counts "
                f"them. Trainer.load(...).first_diverged gives this one. {first_diverged}",
            )
        settings, steps = self._trial.settings, int(progress["steps"])
        is_endless = not (self._trial.env.has_time_limit or progress["episodes"] or progress["diverged"])
        if is_endless and steps >= min(settings.steps, _LONG_EPISODE * settings.num_envs):
            self.warn_once(
                "endless",
                f"no episode has ended in {steps // settings.num_envs:,} steps of each environment, so there "
                "is no return to show. If it has no end of its own, set env_kwargs.max_episode_steps.",
            )

    def check_env_metrics(self, reported: Totals) -> None:
        """Warn if the environments report that Warp has dropped contacts."""
        if reported.get(OVERFLOW_METRIC, Total(0, 0)).sum:
            self.warn_once(
                "overflow",
                "Warp reached one of its fixed limits, such as the contacts of one geom with a height field, and "
                f"dropped some contacts. `{ENV_PREFIX}{OVERFLOW_METRIC}` shows how often it happens.",
            )
