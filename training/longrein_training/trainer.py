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
from longrein_policy.policy import Policy
from longrein_training import process
from longrein_training.checkpoint import Checkpoint, Snapshot, source_file
from longrein_training.configure.keys import flat_settings
from longrein_training.configure.memory import check_memory
from longrein_training.configure.resolve import in_stage
from longrein_training.configure.schedule import describe_stage
from longrein_training.configure.trial import make_trial_spec, notes_on
from longrein_training.engines import ENGINES, open_engine
from longrein_training.envs.interface import EnvRequest
from longrein_training.history import History, Row, is_row_due
from longrein_training.identity import identify_anew, prepare_task
from longrein_training.learning_rate import LearningRate
from longrein_training.metrics import LIMIT_WARNING, Totals, as_totals, means
from longrein_training.rollout.workers import OwnProcess, Workers
from longrein_training.stages import Stages
from longrein_training.state import Subtree
from longrein_training.streams import seed_global_generators
from longrein_training.trial_warnings import TrialWarnings


class Training:
    """Steps an engine, and keeps the learning rate, history, stages and warnings in step with it."""

    def __init__(
        self,
        request: EnvRequest,
        sources: Mapping[str, Policy],
        tell: Callable[[str], None],
        workers: Workers | None = None,
    ) -> None:
        """Open the trial of the request's settings, which have one seed.

        `sources` are the policies that the settings name, by key. `tell` shows the user a note or a warning. Without
        `workers`, the shards run in this process.
        """
        self.settings, self._tell = request.settings, tell
        (self.seed,) = self.settings.seeds
        if ENGINES[self.settings.engine].uses_jax:  # Making an MJX environment starts JAX.
            process.prepare_jax(self.settings.learner_threads)
        self._request, self._sources, self._workers = request, sources, workers or OwnProcess(request.cpus)
        self._open(0)
        self.history = History(self.settings.objective)
        self._warnings = TrialWarnings(self.trial, tell)
        self._seconds_before, self._started = 0.0, math.nan
        self._is_recording = False  # Whether the engine has made an iteration that the history lacks.

    @property
    def steps(self) -> int:
        return self.engine.steps

    @property
    def done(self) -> bool:
        return self.steps >= self.settings.steps

    @property
    def seconds(self) -> float:
        """Give the wall time since the first step, with that of earlier launches."""
        return self._seconds_before + (0 if math.isnan(self._started) else time.monotonic() - self._started)

    def describe(self, gpus: float = 0) -> None:
        """Tell the user what runs where, and warn if the trial holds `gpus` that it cannot use."""
        for note in [*self.engine.notes(gpus), *notes_on(self.trial), *describe_stage(self.settings, self._planned)]:
            self._tell(note)

    def progress(self) -> Row:
        """Give the counters, and the statistics of the recent episodes."""
        statistics = self.engine.statistics() | {"diverged": self.engine.divergences.count}
        return {"steps": self.steps, "seconds": self.seconds, **statistics}

    def step(self) -> Row:
        """Run one iteration and give its metrics. If too many episodes diverge, raise after the whole iteration."""
        self._check_whole()
        if math.isnan(self._started):
            self._started = time.monotonic()
        if (planned := self.settings.stage_at(self.steps)) != self._planned:
            self._move_on(planned)
        if self._stages.changes:
            self._start_stage()
        steps_before, lr = self.steps, self._lr.at(self.steps)
        with self._stages.opened.recording():
            metrics = self.engine.iterate(lr)
        self._is_recording = True
        try:
            latest, totals = self._record(metrics, steps_before, lr)
        except Exception:  # Such as a metric of the wrong shape, which leaves the state whole. An interrupt may not.
            self._is_recording = False
            raise
        self._is_recording = False
        self.engine.divergences.check(self.settings.health.max_diverged)
        self._warn(latest)
        return latest | means(totals)

    def policy(self) -> Policy:
        """Give the deterministic policy as it is now, with a record of where it comes from."""
        score = self.engine.statistics()["return_mean"]
        origin = {"tool": "longrein", "tool_version": version("longrein"), "algo": self.settings.algo}
        progress = {"seed": self.seed, "steps": self.steps, "return_mean": None if math.isnan(score) else score}
        if self._stages.latest_start is not None:
            progress["stage_start"] = self._stages.latest_start
        if self.settings.asked_physics != "auto":
            origin["physics"] = self.settings.asked_physics
        if self.trial.env.no_robot:
            origin["no_robot"] = self.trial.env.no_robot
        return replace(self.engine.policy(), origin=origin | progress)

    def snapshot(self) -> Snapshot:
        """Give what a checkpoint holds. Write it before the next step, which changes some of its arrays."""
        self._check_whole()
        arrays, policy = self.engine.save(), self.policy()
        for name, array in Subtree(arrays, "learner").items():
            if not name.startswith("replay/") and not np.isfinite(array).all():
                raise DivergedError(f"{name} is not finite.")
        sources = self.trial.sources
        settings = flat_settings(self.settings) | {key: source_file(key) for key in sources}
        details = {key: policy.origin[key] for key in ("algo", "seed", "steps", "return_mean")}
        details["diverged"] = self.engine.divergences.count
        details |= self._stages.save() | {"seconds": self.seconds, "settings": settings}
        return Snapshot(self.history.save() | self._lr.save() | arrays, policy, details, sources)

    def restore(self, checkpoint: Checkpoint) -> None:
        """Go on from a checkpoint. If the task has changed, the next step starts a stage and drops the buffer."""
        planned = self.settings.stage_before(checkpoint.steps)
        if planned != self._planned:
            self._reopen(planned)
        saved, self._is_recording = checkpoint.arrays(), False
        self.history.restore(saved)
        self._lr.restore(saved)
        self._stages.restore(checkpoint, self.settings.env)
        self._seconds_before, self._started = checkpoint.manifest["seconds"], math.nan
        for warning in self.engine.restore(saved):
            self._tell(f"Warning: {warning}")

    def close(self) -> None:
        try:
            self.engine.close()
        finally:
            self._workers.close()

    def _open(self, planned: int) -> None:
        """Open the environments and the engine, with the settings that hold after so many of the `stages`."""
        settings = in_stage(self.settings, planned)
        request = replace(self._request, settings=settings)
        seed_global_generators(self.seed)
        prepared = prepare_task(request)
        self.trial = make_trial_spec(settings, prepared.spec, self._sources)
        check_memory(self.trial)
        seed_global_generators(self.seed)  # Again, as the first check runs for as many steps as fit its time.
        self.engine = open_engine(self.trial, prepared, request, self._workers)
        self._lr = LearningRate(settings, ENGINES[settings.engine].adaptive_lr)
        self._stages = Stages(prepared.spec.task, partial(identify_anew, settings, request.maker))
        self._planned = planned

    def _reopen(self, planned: int) -> None:
        self._is_recording = True  # Until the state is restored, it is not whole.
        self.engine.close()
        told = notes_on(self.trial)
        with process.global_generators_kept():
            self._open(planned)
        warnings = [note for note in notes_on(self.trial) if note.startswith("Warning") and note not in told]
        for note in [*describe_stage(self.settings, planned), *warnings]:
            self._tell(note)

    def _move_on(self, planned: int) -> None:
        """Go on with the settings of another of the `stages`, just as a resume with those would."""
        saved, stages = self._lr.save() | self.engine.save(), self._stages.save()
        self._reopen(planned)
        self._lr.restore(saved)
        self._stages.go_on_from(stages)
        warnings = self.engine.restore(saved)
        if not self._stages.changes:  # Otherwise new episodes start anyway.
            for warning in warnings:
                self._tell(f"Warning: {warning}")
        self._is_recording = False

    def _record(self, metrics: Mapping[str, SupportsFloat], steps_before: int, lr: float) -> tuple[Row, Totals]:
        """Add an iteration to the history. Give its columns that are not averaged, and those that are."""
        # JAX runs the update in the background, so whatever does not need its result comes first.
        reported, latest = self.engine.take_env_metrics(), self.progress()
        self._warnings.check_env_metrics(reported)
        env_totals = self.history.admit(reported)
        values = {name: float(value) for name, value in metrics.items()}
        self._lr.observe(values)
        totals = as_totals(values) | env_totals
        latest |= {"seconds": self.seconds, "lr": lr}
        self.history.add(totals)
        ends_stage = self.settings.stage_at(self.steps) != self._planned
        if self.done or ends_stage or is_row_due(steps_before, self.steps):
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
        self._tell(f"The task has changed ({', '.join(self._stages.changes)}), so a new stage starts.")
        self._stages.start(self.steps)

    def _warn(self, progress: Row) -> None:
        self._warnings.check_episodes(progress, self.engine.divergences.first)
        for warning in self.engine.take_warnings():
            self._warnings.warn_once("unrestored", warning)
        if self._lr.warning:
            self._warnings.warn_once("kl", self._lr.warning)
        if self.history.has_dropped_metrics:
            self._warnings.warn_once("metrics", LIMIT_WARNING)
