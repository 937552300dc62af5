"""Import TorchScript, scripted or traced, as legged_gym, Isaac Lab and rsl_rl export it. Its code is never run."""

import math
from typing import Any

import numpy as np

from longrein_base.errors import InputError
from longrein_policy.importers.actor import Actor
from longrein_policy.importers.conversion import Conversion
from longrein_policy.importers.readers.torch_files import Script
from longrein_policy.importers.robots import with_robot
from longrein_policy.importers.tracing.graph import Signal
from longrein_policy.importers.tracing.programs import Followed, nameless
from longrein_policy.importers.tracing.script import Program
from longrein_policy.importers.tracing.signals import MisfitError

TOOL = "TorchScript"
_MAX_WIDTHS = 40


def recognises(tree: Any) -> bool:
    return isinstance(tree, Script)


def convert(tree: Any, job: Conversion) -> Actor:
    followed = _follow(Program(tree), job)
    action, states = followed.action_and_states(job)
    actor = followed.actor(action, states, [name for name in followed.inputs if name not in states], job)
    return with_robot(nameless(actor), job)


def _follow(program: Program, job: Conversion) -> Followed:
    """Follow `forward` with the inputs' shapes: those given, else those that it was traced with, else by a search."""
    if given := job.take("input_sizes"):
        found = _attempt(program, [(1, *shape) if len(shape) == 1 else shape for shape in given])
    elif program.script.traced_shapes:
        found = _with_examples(program, program.script.traced_shapes)
    else:
        found = _with_any_width(program, job)
    if isinstance(found, Exception):
        raise InputError(
            f"its shapes do not fit for one observation ({str(found)[:200]}). Give the right --input-sizes."
        )
    return found


def _attempt(program: Program, shapes: list[tuple[int, ...]]) -> Followed | Exception:
    """Follow `forward`, or return the error that says why these shapes do not fit."""
    try:
        return program.follow(shapes)
    except InputError:
        raise
    except (ValueError, IndexError) as error:
        return error
    except (TypeError, AttributeError, KeyError) as error:
        raise InputError(f"its forward has a form that Longrein cannot follow ({repr(error)[:200]}).") from None


def _with_examples(program: Program, shapes: list[tuple[int, ...]]) -> Followed | Exception:
    """Follow one row of the examples, unless their first axis turns out to be no batch."""
    batch = shapes[0][0] if len(shapes[0]) > 1 else 1
    if batch == 1:
        return _attempt(program, shapes)

    def with_rows(rows: int) -> Followed | Exception:
        places = [shape.index(batch) if batch in shape[:-1] else None for shape in shapes]
        resized = (
            tuple(rows if axis == place else n for axis, n in enumerate(shape))
            for shape, place in zip(shapes, places, strict=True)
        )
        return _attempt(program, list(resized))

    one, two = with_rows(1), with_rows(2)
    is_batch = isinstance(one, Followed) and isinstance(two, Followed) and _output_size(two) == 2 * _output_size(one)
    return one if is_batch else _attempt(program, shapes)


def _with_any_width(program: Program, job: Conversion) -> Followed | Exception:
    """Find the first input's width, from the weights' sizes and from how far each attempt is off."""
    sizes = {size for array in program.arrays for size in array.shape[-2:]} - {0}
    widths = sorted(sizes, key=lambda size: (size == 1, size))  # 1 is last: it always broadcasts.
    errors: dict[int, Exception] = {}
    while widths and len(errors) < _MAX_WIDTHS:
        if (width := widths.pop(0)) in errors:
            continue
        if isinstance(found := _attempt(program, [(1, width)]), Followed):
            _check_width(program, found, width, job)
            return found
        errors[width] = found
        if isinstance(found, MisfitError) and 1 < width + found.missing < 2**16 and len(errors) % 4:
            widths.insert(0, width + found.missing)
    if not errors:
        raise InputError("it holds no weights.")
    return next(iter(errors.values()))


def _check_width(program: Program, found: Followed, width: int, job: Conversion) -> None:
    """Refuse a width if another one fits too, unless that only adds values which the network does not read."""
    for other in (width - 1, width + 1, 2 * width):
        rival = _attempt(program, [(1, other)]) if other > 1 else None
        if not isinstance(rival, Followed) or _output_size(rival) != _output_size(found):
            continue
        if other < width or _columns_read(rival) != _columns_read(found):
            found.signal(next(iter(found.outputs)))  # If this refuses the output, its message is the more helpful one.
            raise InputError(
                f"it does not store the size of its input, and both {width} and {other} fit. Give --input-sizes."
            )
        job.assumptions.append(
            f"The observation has {width} values, as the network reads no later ones. If not, give --input-sizes."
        )


def _output_size(followed: Followed) -> int:
    return sum(math.prod(x.shape) for x in followed.outputs.values() if isinstance(x, Signal))


def _columns_read(followed: Followed) -> list[int]:
    first = next(iter(followed.inputs.values()))
    results = [x.elements.ravel() for x in followed.outputs.values() if isinstance(x, Signal)]
    elements = np.concatenate(
        [first.elements.ravel()[:0], *results, *(x.elements.ravel() for _, x in followed.buffers)]
    )
    return np.flatnonzero(first.graph.is_read(elements, first.graph.needed(elements))[first.values]).tolist()
