"""`longrein view`."""

from typing import Any

import click

from longrein._cli.convert import import_flags


@click.command()
@click.argument("source")
@click.option("--port", type=click.IntRange(0, 65535), metavar="P", help="Default: the first free one from 8080.")
@click.option("--watch", is_flag=True, help="Follow the run or file, and swap in every new policy.")
@click.option("--seed", type=click.IntRange(min=0), default=0, metavar="N", help="The first episode's seed.")
@click.option("--env-kwargs", metavar="YAML", help="Changes to the environment's arguments, as in '{g: 5}'.")
@import_flags
def view(source: str, env_kwargs: str | None, **options: Any) -> None:
    """Show a MuJoCo policy live in a browser.

    SOURCE is a run, a trial, a checkpoint, a policy file or another tool's checkpoint. The page can pause, reset, push
    and steer the robot, and only this machine can open it. It needs the view extra.
    """
    from longrein_experiments.viewing.view import view
    from longrein_training import process
    from longrein_training.configure.text import parse_yaml

    process.keep_jax_to_one_core()
    changes = {} if env_kwargs is None else parse_yaml(env_kwargs, "--env-kwargs")
    view(source, changes, on_ready=click.echo, **options)
