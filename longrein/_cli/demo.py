"""`longrein demo`."""

import click

from longrein._cli.options import address_option


@click.command()
@click.option("--out", metavar="DIR", help="A new folder for the run, policy and video. Default: one in runs/.")
@click.option("--steps", type=click.IntRange(min=50_000), default=400_000, show_default=True, help="Steps to train.")
@address_option
def demo(out: str | None, steps: int, address: str | None) -> None:
    """Train a running robot, interrupt and resume it, then export, serve and evaluate it."""
    from longrein._demo import run_demo

    click.echo(run_demo(out, steps, address))
