"""Shows the trials' progress, as bars on a terminal and as plain lines anywhere else."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn

from longrein_experiments.console import printable, say, terminal
from longrein_experiments.runs.objective import DEFAULT, Objective
from longrein_experiments.runs.records import Trial

_LINE_SECONDS = 10


class Display:
    def __init__(self, progress: Progress | None) -> None:
        self._progress = progress
        self._bars: dict[str, TaskID] = {}
        self._last_line: dict[str, float] = {}
        self._said: set[str] = set()

    def note(self, text: str) -> None:
        if self._progress:
            self._progress.console.print(printable(text), markup=False, highlight=False, emoji=False, soft_wrap=True)
        else:
            say(text)

    def note_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self.note(text)

    def update(self, trial: Trial, budget: int) -> None:
        details = f"{trial.steps:,}/{budget:,}  {summary(trial)}"
        if trial.steps_per_second:
            details += f"  {timedelta(seconds=round(max(budget - trial.steps, 0) / trial.steps_per_second))} left"
        if self._progress:
            if trial.name not in self._bars:
                self._bars[trial.name] = self._progress.add_task(trial.name, total=budget, details="")
            self._progress.update(self._bars[trial.name], completed=trial.steps, details=details)
        elif time.monotonic() - self._last_line.get(trial.name, -_LINE_SECONDS) >= _LINE_SECONDS:
            self._last_line[trial.name] = time.monotonic()
            say(f"{trial.name}: {details}")

    def remove(self, trial: Trial) -> None:
        if self._progress and trial.name in self._bars:
            self._progress.remove_task(self._bars.pop(trial.name))


def summary(trial: Trial) -> str:
    rate = "-" if trial.steps_per_second is None else f"{trial.steps_per_second:,.0f}"
    column = Objective(trial.objective).column
    score = "" if column == DEFAULT else f"  {column} {format_return(trial.score)}"
    return f"{rate} steps/s  return {format_return(trial.return_mean)}{score}"


def format_return(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


@contextmanager
def displaying() -> Iterator[Display]:
    if not terminal().isatty():
        yield Display(None)
        return
    details = TextColumn("{task.fields[details]}", markup=False)
    columns = (TextColumn("{task.description}"), BarColumn(bar_width=None), details)
    console = Console(file=terminal())
    with Progress(
        *columns, console=console, refresh_per_second=2, redirect_stdout=False, redirect_stderr=False, transient=True
    ) as progress:
        yield Display(progress)
