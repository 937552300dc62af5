"""`longrein export` and `longrein inspect`, and the import flags of every command that takes a SOURCE."""

import functools
import json
from collections.abc import Callable
from typing import Any

import click

from longrein._cli.options import json_option
from longrein_experiments.console import printable

_IMPORT_FLAGS = {
    "activation": ("NAME", "The hidden layers' activation, such as tanh, relu, elu or swish."),
    "env": ("ID", "The environment. It supplies the spaces and action bounds that a file lacks."),
    "action_bounds": ("LOW,HIGH", "The action's bounds, as in --action-bounds=-1,1."),
    "head": ("clip|tanh|argmax|none", "How the network's output becomes the action."),
    "layers": ("A,B,C", "The names of the actor's layers, in order."),
    "network": ("N", "Which network to take, where a checkpoint holds several."),
    "obs_key": ("KEY", "The key of a dict observation that the actor reads."),
    "normalizer": ("FILE", "The file with the observation statistics, or `none`."),
    "input_sizes": ("N,N", "The size of each input of a TorchScript module, as in 225 or 45,3."),
}


def import_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Add the flags for what another tool's file does not hold. The command gets those given as `import_options`."""

    @functools.wraps(command)
    def with_options(*args: Any, **options: Any) -> None:
        import_options = {name: value for name in _IMPORT_FLAGS if (value := options.pop(name)) is not None}
        command(*args, import_options=import_options, **options)

    decorated: Callable[..., None] = with_options
    for name, (metavar, text) in reversed(_IMPORT_FLAGS.items()):
        decorated = click.option(f"--{name.replace('_', '-')}", metavar=metavar, help=text)(decorated)
    return decorated


@click.command()
@click.argument("source")
@click.option("-o", "--output", metavar="FILE", help="A .safetensors, .onnx, .pt2 or .c file. C also gets a .h.")
@click.option("--unitree", metavar="DIR", help="In place of a file, write the folder that Unitree's controller runs.")
@click.option("--motors", metavar="A,B,C", help="For --unitree: the joints, in the order of the motors' numbers.")
@import_flags
def export(
    source: str, output: str | None, unitree: str | None, motors: str | None, import_options: dict[str, Any]
) -> None:
    """Write a policy as a file that runs on any CPU.

    SOURCE is a run, a trial, a checkpoint, a policy file or another tool's checkpoint.
    """
    from longrein import _convert

    _convert.export(source, output, unitree=unitree, motors=motors, **import_options)
    click.echo(printable(f"Wrote {output or unitree}"))


@click.command()
@click.argument("source")
@json_option
@import_flags
def inspect(source: str, as_json: bool, import_options: dict[str, Any]) -> None:
    """Show a policy's inputs, layers, action and origin.

    SOURCE is a run, a trial, a checkpoint, a policy file or another tool's checkpoint.
    """
    from longrein._convert import load_policy
    from longrein_policy.exporters.summary import summarize, summary_text

    policy = load_policy(source, **import_options)
    click.echo(json.dumps(summarize(policy), indent=2) if as_json else printable(summary_text(policy)))
