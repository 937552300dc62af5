"""Gathers a run's records into report.html."""

from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass, replace

from longrein_base.redaction import redacted_text
from longrein_base.storage import Location, concurrently
from longrein_experiments.pages import MOST_CHARTS, check_replaceable, number, write_page
from longrein_experiments.report.changes import Change, changes_of
from longrein_experiments.report.charts import Series, chart
from longrein_experiments.report.configurations import Configuration, leader_of, ranked
from longrein_experiments.report.curves import SPEED, Curve, curves_of
from longrein_experiments.report.sections import by_section
from longrein_experiments.report.settings import applied_settings, change_texts
from longrein_experiments.report.videos import Clip, choose_videos, early_to_late
from longrein_experiments.runs.metrics import read_metrics
from longrein_experiments.runs.objective import DEFAULT, EVAL_PREFIX, Objective
from longrein_experiments.runs.ranking import scores_of
from longrein_experiments.runs.reading import open_run, read_trials
from longrein_experiments.runs.records import Run, Trial
from longrein_experiments.runs.sources import Pathlike
from longrein_experiments.runs.status import status

_WIDE, _LOW, _NARROW, _SMALL = (9.5, 3.4), (9.5, 2.4), (3.9, 2.8), (3.3, 2.1)  # Inches.


@dataclass(frozen=True)
class _Drawing:
    rows: Sequence[Configuration]  # Best first.
    curves: dict[str, dict[str, Curve]]  # By trial and column.
    marks: dict[int, str]

    def small(self, column: str) -> str | None:
        return self._image(column, _SMALL, [row for row in self.rows if row.has_colour], shows_resumes=False)

    def large(self, column: str) -> tuple[str, str | None] | None:
        """Draw a chart for a wide screen, and one for a narrow screen, where the first's text would be too small."""
        wide = self._image(column, _LOW if column == SPEED else _WIDE, self.rows, shows_resumes=True)
        return (wide, self._image(column, _NARROW, self.rows, shows_resumes=True)) if wide else None

    def _image(
        self, column: str, size: tuple[float, float], rows: Sequence[Configuration], shows_resumes: bool
    ) -> str | None:
        series = [
            Series(
                row.colour,
                [self.curves[trial.name][column] for trial in row.trials if column in self.curves[trial.name]],
                [steps for trial in row.trials for steps in trial.resumed_at if shows_resumes],
            )
            for row in sorted(rows, key=lambda row: not row.has_colour)
        ]
        drawing = chart(series, size, self.marks, from_zero=column == SPEED, dotted=column.startswith(EVAL_PREFIX))
        return _embedded("image/svg+xml", drawing) if drawing else None


def write_report(source: Pathlike, evaluation: Pathlike | None = None) -> Location:
    """Write the report of a run, which may still be training, and return its location.

    Videos come from `evaluation`, or else from evaluation folders inside the run.
    """
    run = open_run(Location.parse(source))
    file, objective = run.location / "report.html", run.objective
    check_replaceable(file)
    trials, best = _trials(run)
    progress = early_to_late(run, best) if best else []
    videos = choose_videos(run, None if evaluation is None else Location.parse(evaluation), progress)
    rows = ranked(trials, objective)
    curves = {trial.name: curves_of(read_metrics(run, trial)) for trial in trials}
    diverged = {name: int(curve["diverged"][1][-1]) if "diverged" in curve else 0 for name, curve in curves.items()}

    changes = changes_of(run, trials, best)
    drawing = _Drawing(rows, curves, _marks(changes, best))
    leading = dict.fromkeys([objective.column, EVAL_PREFIX + DEFAULT, DEFAULT])
    sections = by_section({column for trial in curves.values() for column in trial} - leading.keys())
    scores = scores_of(trials, objective)
    write_page(
        file,
        "report.html",
        title=run.location.absolute().name,
        run=run,
        objective=objective,
        trials=trials,
        best=best,
        rows=rows,
        low=min(scores, default=0),
        high=max(scores, default=0),
        learning={column: images for column in leading if (images := drawing.large(column))},
        changes=changes,
        speed=drawing.large(SPEED),
        sections={
            section: {column: image for column in columns[:MOST_CHARTS] if (image := drawing.small(column))}
            for section, columns in sections.items()
        },
        progress=_players(progress),
        result_videos=_players(videos.of_result),
        other_videos=_players(videos.others),
        videos_left_out=videos.left_out,
        diverged=diverged if any(diverged.values()) else None,
        warnings=[*_about_leader(rows, objective), *_warnings(run, trials, sum(diverged.values()), sections)],
        launch_changes=[change_texts(run, trials, index).values() for index in range(len(run.launches))],
        settings=applied_settings(run, trials),
    )
    return file


def _marks(changes: Sequence[Change], best: Trial | None) -> dict[int, str]:
    """Label the steps at which the best trial took each change. A line for every trial would hide the curves."""
    marks: dict[int, list[str]] = {}
    for change in changes:
        if best and best.name in change.steps:
            marks.setdefault(change.steps[best.name], []).append(change.mark)
    return {steps: ", ".join(labels) for steps, labels in marks.items()}


def _about_leader(rows: Sequence[Configuration], objective: Objective) -> list[str]:
    """Say why the best score is not final, or does not rank first."""
    leader = leader_of(rows, objective)
    if not leader or len(rows) == 1 or (leader is rows[0] and leader.is_finished):
        return []
    is_outdated = any(trial.is_outdated for trial in leader.trials)
    state = "is of an earlier task" if is_outdated else f"has not finished ({leader.states})"
    rank = "" if leader is rows[0] else f", so {rows[0].label} ranks first"
    return [f"The leader, {leader.label} with {number(leader.score)}, {state}{rank}."]


def _warnings(run: Run, trials: Sequence[Trial], diverged: int, sections: dict[str, list[str]]) -> list[str]:
    warnings = []
    if diverged:
        warnings.append(f"Episodes that diverged: {diverged:,}. They are in no return; the table of trials says where.")
    if left_out := sum(len(columns[MOST_CHARTS:]) for columns in sections.values()):
        warnings.append(f"Metrics without a chart here: {left_out:,}. Each trial's metrics.parquet has them all.")
    results = concurrently(lambda trial: run.evaluations(trial).results(), trials)
    if errors := [result.error for of_trial in results for result in of_trial.values() if result.error]:
        last_line = _shown(errors[-1], run).strip().splitlines()[-1]
        warnings.append(f"Evaluations that failed: {len(errors):,}. A resume tries them again. {last_line}")
    return warnings


def _trials(run: Run) -> tuple[list[Trial], Trial | None]:
    """Read the trials and the best one as `status` shows them, since a killed trial's record says that it runs."""
    recorded, now = {trial.name: trial for trial in read_trials(run)}, status(run.location)
    trials = [
        replace(recorded[trial.name], state=trial.state, steps=trial.steps, return_mean=trial.return_mean)
        for trial in now.trials
        if trial.name in recorded
    ]
    for trial in trials:
        trial.error = trial.error and _shown(trial.error, run)
    return trials, next((trial for trial in trials if trial.name == now.best), None)


def _shown(error: str, run: Run) -> str:
    return redacted_text(error, {"now": run.flat_settings, "launches": run.launches})


def _players(clips: Sequence[Clip]) -> list[tuple[str, str]]:
    return [(_embedded("video/mp4", clip.content), clip.caption) for clip in clips]


def _embedded(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{b64encode(content).decode()}"
