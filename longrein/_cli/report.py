"""`longrein report`."""

import click

from longrein_experiments.console import printable


@click.command()
@click.argument("run")
@click.option("--evaluation", metavar="DIR", help="Take videos from here. Default: evaluation folders inside RUN.")
def report(run: str, evaluation: str | None) -> None:
    """Write a run's curves, ranking and videos as one page, RUN/report.html."""
    from longrein_experiments.report import write_report

    click.echo(printable(str(write_report(run, evaluation))))
