"""`longrein train` and `longrein resume`."""

import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

import click

from longrein._cli.options import address_option
from longrein_experiments.console import say
from longrein_training import process

if TYPE_CHECKING:
    from longrein_experiments.runs.status import RunStatus


def _list_settings(context: click.Context, _: click.Parameter, wanted: bool) -> None:
    if wanted:
        from longrein_training.configure.defaults import describe_default
        from longrein_training.configure.keys import FIELDS

        for key, field in FIELDS.items():
            click.echo(f"{key} ({describe_default(key)})\n    {field.description}")
        context.exit()


@click.command()
@click.argument("arguments", nargs=-1, metavar="[EXPERIMENT.yaml] [KEY=VALUE]...")
@click.option(
    "--out", metavar="RUN", help="A folder, s3:// or gs:// URI. Default: one in runs/, named by the settings."
)
@address_option
@click.option(
    "--settings", is_flag=True, is_eager=True, expose_value=False, callback=_list_settings, help="List every setting."
)
def train(arguments: tuple[str, ...], out: str | None, address: str | None) -> None:
    """Train one trial or a sweep. Repeating the command resumes the run.

    \b
    longrein train env=HalfCheetah-v5 steps=1e6 --out runs/cheetah
    longrein train experiment.yaml lr=1e-3 seeds=0,1,2
    """
    from longrein import _train
    from longrein_training.configure.text import read_assignments

    process.keep_jax_on_cpu()  # Checking an MJX environment starts JAX, which would hold every GPU.
    file, assignments = split_experiment(arguments)
    overrides = read_assignments(assignments)
    _finish(_train.train({} if file is None else file, out, overrides=overrides, address=address))


@click.command()
@click.argument("run")
@click.argument("changes", nargs=-1, metavar="[KEY=VALUE]...")
@address_option
def resume(run: str, changes: tuple[str, ...], address: str | None) -> None:
    """Go on with a run, extend it, or move it to other hardware.

    \b
    longrein resume runs/cheetah steps=2e6
    """
    from longrein import _train
    from longrein_training.configure.text import read_assignments

    process.keep_jax_on_cpu()  # Checking an MJX environment starts JAX, which would hold every GPU.
    _finish(_train.resume(run, read_assignments(changes), address=address))


def split_experiment(arguments: tuple[str, ...]) -> tuple[str | None, tuple[str, ...]]:
    """Take the experiment file, if there is one, from the KEY=VALUE words that follow it."""
    return (arguments[0], arguments[1:]) if arguments and _names_a_file(arguments[0]) else (None, arguments)


def _names_a_file(word: str) -> bool:
    """Tell a file from KEY=VALUE. A URI's query or a file's name may hold an equals sign too."""
    is_on_disk = os.path.isfile(word)  # noqa: PTH113 (Path's raises for a long word.)
    return "=" not in word or "://" in word.partition("=")[0] or is_on_disk


def _finish(run: "RunStatus") -> None:
    here = Path.cwd()
    path = str(Path(run.path).relative_to(here)) if Path(run.path).is_relative_to(here) else run.path
    if len(run.trials) > 1:
        say(f"Best trial: {run.best}")
    commands = ("evaluate {} --out eval --videos 3", "export {} -o policy.safetensors", "serve {}", "report {}")
    say("\n  longrein ".join(["Next:", *(command.format(shlex.quote(path)) for command in commands)]))
    click.echo(path)
