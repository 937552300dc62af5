"""`longrein status`."""

import json
from dataclasses import asdict

import click

from longrein._cli.options import json_option
from longrein_experiments.console import printable


@click.command()
@click.argument("run")
@json_option
def status(run: str, as_json: bool) -> None:
    """Show where each trial of a run stands."""
    from longrein_experiments.runs.status import status as read_status

    result = read_status(run)
    if as_json:
        click.echo(json.dumps(asdict(result), indent=2))
        return

    from rich.console import Console
    from rich.table import Column, Table

    from longrein_experiments.launching.display import format_return

    column = result.objective.removeprefix("-")
    objective = [printable(column)] if column != "return_mean" else []
    numbers = (Column(title, justify="right") for title in ("steps", "return", *objective, "steps/s"))
    table = Table(Column("trial", overflow="fold"), "state", *numbers, box=None, pad_edge=False)
    for trial in result.trials:
        rate = "-" if trial.steps_per_second is None else f"{trial.steps_per_second:,.0f}"
        scores = [trial.return_mean, trial.score] if objective else [trial.return_mean]
        table.add_row(printable(trial.name), trial.state, f"{trial.steps:,}", *map(format_return, scores), rate)
    console = Console(markup=False, highlight=False)
    console.width = console.width if console.is_terminal else 200
    console.print(table)
    for trial in result.trials:
        for stage in trial.stages:
            span = f"steps {stage.start:,} to {stage.steps:,}, until a change to {', '.join(stage.ended_by)}"
            click.echo(printable(f"{trial.name}: stage {stage.number}, {span}"))
            click.echo(printable(f"  Last checkpoint: {stage.checkpoint or 'none is left'}"))
            click.echo(printable(f"  Best policy: {stage.best_policy or 'none is left'}"))
        if trial.diverged:
            click.echo(printable(f"{trial.name}: episodes that diverged: {trial.diverged:,}"))
        if trial.error:
            click.echo(printable(f"{trial.name}: {trial.error.splitlines()[-1]}"))
        if trial.name == result.best and trial.policy:
            best = f"Best trial: {trial.name}. " if len(result.trials) > 1 else ""
            click.echo(printable(f"{best}Policy: {trial.policy}"))
