"""List the commands, and turn their errors into messages and exit codes."""

import sys
from importlib import import_module

import click

from longrein_base.errors import InputError, Interrupted, LongreinError, did_you_mean
from longrein_experiments.console import say
from longrein_experiments.signals import interrupt, on_stop_signal

# Each command and its module, in the order of the help page.
_COMMANDS = {
    "check": "check",
    "train": "train",
    "resume": "train",
    "status": "status",
    "report": "report",
    "export": "convert",
    "inspect": "convert",
    "evaluate": "evaluate",
    "view": "view",
    "serve": "serve",
    "doctor": "doctor",
    "demo": "demo",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, name: str) -> click.Command:
        if name not in _COMMANDS:
            ctx.fail(f"No such command {name!r}.{did_you_mean(name, _COMMANDS)}")
        return getattr(import_module(f"{__package__}.{_COMMANDS[name]}"), name)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="longrein")
def cli() -> None:
    """Train a control policy on any cluster, stop it anywhere and lose nothing, run it on any CPU."""


def run() -> None:
    try:
        with on_stop_signal(interrupt):
            sys.exit(cli.main(prog_name="longrein", standalone_mode=False))
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except click.Abort as error:  # click wraps every KeyboardInterrupt in this.
        sys.exit(128 + (error.__cause__.signal if isinstance(error.__cause__, Interrupted) else 2))
    except LongreinError as error:
        say(f"Error: {error}")
        sys.exit(2 if isinstance(error, InputError) else 1)
