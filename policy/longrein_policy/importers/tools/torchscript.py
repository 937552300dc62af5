"""Import TorchScript, scripted or traced, as legged_gym, Isaac Lab and rsl_rl export it. Its code is never run."""

from dataclasses import replace
from typing import Any

from longrein_base.errors import InputError
from longrein_policy.importers.actor import Actor
from longrein_policy.importers.conversion import Conversion
from longrein_policy.importers.readers.torch_files import Script
from longrein_policy.importers.robots import with_robot
from longrein_policy.importers.tracing.lowering import as_actor
from longrein_policy.importers.tracing.script import Call, Program, Unfollowed
from longrein_policy.importers.tracing.signals import source

TOOL = "TorchScript"
_MAX_WIDTHS = 32


def recognises(tree: Any) -> bool:
    return isinstance(tree, Script)


def convert(tree: Any, job: Conversion) -> Actor:
    takes, outputs = _follow(Program(tree), job)
    index = 0
    if job.options.network is not None:
        index = job.choose({f"output {number}": "" for number in range(len(outputs))})
    elif len(outputs) > 1:
        job.assumptions.append(f"The action is the first of its {len(outputs)} outputs. If not, give --network.")
    return with_robot(replace(_actor(outputs[index], takes), is_normalizer_a_layer=True), job)


def _actor(output: Any, takes: int) -> Actor:
    if isinstance(output, Unfollowed):
        raise output.refusal()
    return as_actor(output, takes)


def _follow(program: Program, job: Conversion) -> tuple[int, list[Any]]:
    """Find the observation's width and the outputs. The file does not store the width, so weights' sizes are tried."""
    misfits: list[Exception] = []

    def outputs(width: int) -> list[Any] | None:
        try:
            return Call(program).outputs(source((1, width)))
        except InputError:
            raise
        except (ValueError, IndexError) as error:
            misfits.append(error)
            return None

    sizes = {size for array in program.arrays for size in array.shape[-2:]} - {0}
    for width in sorted(sizes, key=lambda size: (size == 1, size))[:_MAX_WIDTHS]:  # 1 is last: it always broadcasts.
        if (found := outputs(width)) is None:
            continue
        if outputs(width + 1) is not None:
            if width > 2 and outputs(width - 1) is not None:
                _actor(found[0], width)  # If this refuses the output, its message is the more helpful one.
                raise InputError("it reads only a part of its input, and does not store that input's size.")
            job.assumptions.append(f"The observation has {width} values, as the network reads no later ones.")
        return width, found
    raise misfits[0] if misfits else InputError("it holds no weights.")
