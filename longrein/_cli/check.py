"""`longrein check`."""

from typing import Any

import click

from longrein._cli.train import split_experiment
from longrein_experiments.console import printable, say
from longrein_training import process


@click.command()
@click.argument("arguments", nargs=-1, metavar="[EXPERIMENT.yaml] [KEY=VALUE]...")
@click.option(
    "--actions", type=click.Choice(["zero", "random"]), default="zero", show_default=True, help="The actions to take."
)
@click.option("--out", required=True, metavar="DIR", help="The folder for the page and its video.")
def check(arguments: tuple[str, ...], actions: Any, out: str) -> None:
    """Look at an environment before training it.

    One page shows a video, the range of each observation, the size of each reward term, how episodes end, the robot's
    description, whether its mirror holds, and the time for a step. It takes the settings of `train`.

    \b
    longrein check env=Hopper-v5 --actions random --out checks/hopper
    """
    from longrein_experiments import checking
    from longrein_training.configure.text import read_assignments

    process.keep_jax_on_cpu()
    file, assignments = split_experiment(arguments)
    for finding in checking.check(file, read_assignments(assignments), actions, out):
        say(finding)
    click.echo(printable(f"{out.rstrip('/')}/{checking.PAGE}"))
