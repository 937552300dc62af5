"""One trial's training: `step`, `snapshot`, `restore` and `policy`. Its caller owns the loop."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from typing import SupportsFloat

import numpy as np

from longrein_base.errors import DivergedError, LongreinError
from longrein_base.redaction import redacted_text
from longrein_policy.policy import Policy
from longrein_training import process
from longrein_training.checkpoint import Checkpoint, Snapshot, source_file
from longrein_training.configure.keys import flat_settings
from longrein_training.configure.memory import check_memory
from longrein_training.configure.trial import make_trial_spec, notes_on
from longrein_training.engines import open_engine
from longrein_training.envs.interface import EnvRequest
from longrein_training.envs.kinds import prepare_env
from longrein_training.health.rule import OVERFLOW_METRIC
from longrein_training.history import History, Row, is_row_due
from longrein_training.identity import Task, changes_between, identify, identify_anew
from longrein_training.identity.code import as_imported
from longrein_training.identity.stored import task_of
from longrein_training.learning_rate import LearningRate
from longrein_training.metrics import (
    ENV_PREFIX,
    LIMIT_WARNING,
    MetricNames,
    Total,
    Totals,
    column_of,
    means,
)
from longrein_training.state import Subtree
from longrein_training.streams import seed_global_generators

_LONG_EPISODE = 5000  # Steps.


class Training:
    def __init__(self, request: EnvRequest, sources: Mapping[str, Policy], tell: Callable[[str], None]) -> None:
        """The settings are the request's, with one seed, and `sources` the policies that they name, by key.

        `tell` shows the user a note or a warning.
        """
        self.settings, self._tell = request.settings, tell
        (self.seed,) = self.settings.seeds
        if self.settings.engine == "jax":  # Making an MJX environment starts JAX.
            process.prepare_jax(self.settings.resources.learner_threads)
        seed_global_generators(self.seed)
        prepared = prepare_env(request, identify)
        self.trial = make_trial_spec(self.settings, prepared.spec, sources)
        check_memory(self.trial)
        seed_global_generators(self.seed)  # Again, as the first check runs for as many steps as fit its time.
        self.engine = open_engine(self.trial, prepared, request)
        self.history, self._lr = History(), LearningRate(self.settings)
        self._metric_names = MetricNames.of_columns([], self.settings.objective)
        self._seconds_before, self._started = 0.0, math.nan
        self._warned: set[str] = set()
        self._is_recording = False  # Whether the engine has made an iteration that the history lacks.
        self._task, self._identify_anew = (
            as_imported(prepared.spec.task),
            partial(identify_anew, self.settings, request.maker),
        )
        self._stages: list[tuple[int, list[str]]] = []  # After the first: each one's first step, and what had changed.
        self._trained_on: Task = self._task
        self._changes: list[str] = []  # From `_trained_on` to `_task`.

    @property
    def steps(self) -> int:
        return self.engine.steps

    @property
    def done(self) -> bool:
        return self.steps >= self.settings.steps

    @property
    def seconds(self) -> float:
        """Wall time since the first step, with that of earlier launches."""
        return self._seconds_before + (0 if math.isnan(self._started) else time.monotonic() - self._started)

    def describe(self, gpus: float = 0) -> None:
        """Tell the user what runs where, and warn if the trial holds `gpus` that it cannot use."""
        for note in [*self.engine.notes(gpus), *notes_on(self.trial)]:
            self._tell(note)

    def progress(self) -> Row:
        statistics = self.engine.statistics() | {"diverged": self.engine.divergences.count}
        return {"steps": self.steps, "seconds": self.seconds, **statistics}

    def step(self) -> Row:
        """One iteration, and its metrics. If too many episodes diverge, it raises after the whole iteration."""
        self._check_whole()
        if math.isnan(self._started):
            self._started = time.monotonic()
        if self._changes:
            self._start_stage()
        steps_before, lr = self.steps, self._lr.at(self.steps)
        if self.trial.env.uses_global_generators:
            seed_global_generators(self.seed, self.steps)
        metrics = self.engine.iterate(lr)
        self._is_recording = True
        try:
            latest, totals = self._record(metrics, steps_before, lr)
        except Exception:  # Such as a metric of the wrong shape, which leaves the state whole. An interrupt may not.
            self._is_recording = False
            raise
        self._is_recording = False
        self.engine.divergences.check(self.settings.health.max_diverged)
        self._warn_of_health(latest)
        return latest | means(totals)

    def policy(self) -> Policy:
        score = self.engine.statistics()["return_mean"]
        origin = {"tool": "longrein", "tool_version": version("longrein"), "algo": self.settings.algo}
        progress = {"seed": self.seed, "steps": self.steps, "return_mean": None if math.isnan(score) else score}
        if self._stages:
            progress["stage_start"] = self._stages[-1][0]
        if self.settings.asked_physics != "auto":
            origin["physics"] = self.settings.asked_physics
        return replace(self.engine.policy(), origin=origin | progress)

    def snapshot(self) -> Snapshot:
        """Write it before the next step, which changes some of its arrays."""
        self._check_whole()
        arrays, policy = self.engine.save(), self.policy()
        for name, array in Subtree(arrays, "learner").items():
            if not name.startswith("replay/") and not np.isfinite(array).all():
                raise DivergedError(f"{name} is not finite.")
        sources = self.trial.sources
        settings = flat_settings(self.settings) | {key: source_file(key) for key in sources}
        details = {key: policy.origin[key] for key in ("algo", "seed", "steps", "return_mean")}
        details["diverged"] = self.engine.divergences.count
        details |= {
            "stage_start": policy.origin.get("stage_start", 0),
            "stages": self._stages,
            "task": self._trained_on,
        }
        details |= {"seconds": self.seconds, "settings": settings}
        return Snapshot(self.history.save() | self._lr.save() | arrays, policy, details, sources)

    def restore(self, checkpoint: Checkpoint) -> None:
        """Go on from a checkpoint. If the task has changed, the next step starts a stage and drops the buffer."""
        saved, self._is_recording = checkpoint.arrays(), False
        self.history.restore(saved)
        self._lr.restore(saved)
        self._metric_names = MetricNames.of_columns(self.history.names, self.settings.objective)
        trained_on = task_of(checkpoint, self.settings.env)
        self._changes = changes_between(trained_on, self._task, self._identify_anew)
        self._trained_on = trained_on if self._changes else self._task
        self._stages = [(start, changes) for start, changes in checkpoint.manifest.get("stages", ())]
        self._seconds_before, self._started = checkpoint.manifest["seconds"], math.nan
        for warning in self.engine.restore(saved):
            self._tell(f"Warning: {warning}")

    def close(self) -> None:
        self.engine.close()

    def _record(self, metrics: Mapping[str, SupportsFloat], steps_before: int, lr: float) -> tuple[Row, Totals]:
        """Add an iteration to the history. Give its columns that are not averaged, and those that are."""
        # JAX runs the update in the background, so whatever does not need its result comes first.
        env_totals, latest = self._env_metrics(), self.progress()
        values = {name: float(value) for name, value in metrics.items()}
        self._lr.observe(values)
        totals = {name: _single(value) for name, value in values.items()} | env_totals
        latest |= {"seconds": self.seconds, "lr": lr}
        self.history.add(totals)
        if self.done or is_row_due(steps_before, self.steps):
            self.history.end_row(latest)
        return latest, totals

    def _check_whole(self) -> None:
        if self._is_recording or not self.engine.is_whole:
            raise LongreinError(
                "The last iteration was cut off while it was learning, so this trainer can neither save nor go on. "
                "Load its last checkpoint."
            )

    def _start_stage(self) -> None:
        if self.trial.env.uses_global_generators:
            seed_global_generators(self.seed, self.steps)
        self.engine.start_stage()
        self._tell(f"The task has changed ({', '.join(self._changes)}), so a new stage starts.")
        self._stages = [*(stage for stage in self._stages if stage[0] < self.steps), (self.steps, self._changes)]
        self._trained_on, self._changes = self._task, []

    def _warn_once(self, subject: str, warning: str) -> None:
        if subject not in self._warned:
            self._warned.add(subject)
            self._tell(f"Warning: {redacted_text(warning, self.settings.env_kwargs)}")

    def _warn_of_health(self, row: Row) -> None:
        if first := self.engine.divergences.first:
            self._warn_once(
                "diverged",
                "an episode diverged. Such episodes end there, nothing is learnt from that step, and `diverged` counts "
                f"them. Trainer.load(...).first_diverged gives this one. {first}",
            )
        if warning := self._lr.warning:
            self._warn_once("kl", warning)
        is_endless = not (self.trial.env.has_time_limit or row["episodes"] or row["diverged"])
        if is_endless and (self.done or self.steps >= _LONG_EPISODE * self.settings.num_envs):
            self._warn_once(
                "endless",
                f"no episode has ended in {self.steps // self.settings.num_envs:,} steps of each environment, so there "
                "is no return to show. If it has no end of its own, set env_kwargs.max_episode_steps.",
            )

    def _env_metrics(self) -> Totals:
        reported = self.engine.take_env_metrics()
        if reported.get(OVERFLOW_METRIC, Total(0, 0))[0]:
            self._warn_once(
                "overflow",
                "Warp ran out of room for contacts or constraints and dropped some, so bodies may sink in. "
                f"Raise the task's naconmax or njmax. `{ENV_PREFIX}{OVERFLOW_METRIC}` shows how often it happens.",
            )
        admitted = self._metric_names.admit(reported)
        if self._metric_names.overflowed:
            self._warn_once("metrics", LIMIT_WARNING)
        return {column_of(name): total for name, total in admitted.items()}


def _single(value: float) -> Total:
    """NaN stands for a metric that this iteration does not have, such as a loss during SAC's warm-up."""
    return Total(0, 0) if math.isnan(value) else Total(value, 1)
