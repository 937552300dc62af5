"""The part of a running script or notebook that a task uses."""

import dis
import inspect
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from longrein_training.identity.syntax import parsed

SCRIPT = "__main__"


def script_code(objects: Iterable[object]) -> tuple[dict[str, bytes], list[str]]:
    """Give what the objects use of the running script or notebook, and the other modules that define them.

    The script as a whole is no part of the task, since it also holds the training loop.
    """
    definitions: dict[str, tuple[bytes, dict[str, object]]] = {}
    assigned: set[str] = set()
    modules: list[str] = []
    waiting: list[Any] = list(objects)
    waiting += [held for one in waiting for held in getattr(one, "__dict__", {}).values()]
    seen: dict[int, object] = {}
    while waiting:
        if id(one := waiting.pop()) in seen:
            continue
        seen[id(one)] = one
        if isinstance(one, ModuleType):
            modules.append(one.__name__)
        elif isinstance(one, partial):
            waiting.append(one.func)
        elif isinstance(one, MethodType | staticmethod | classmethod):
            waiting.append(one.__func__)
        elif isinstance(one, property):
            waiting.append(one.fget)
        elif not isinstance(one, type | FunctionType):
            waiting.append(type(one))
        else:
            modules.append(one.__module__ or "")
            waiting += one.__bases__ if isinstance(one, type) else []
            if one.__module__ == SCRIPT:
                syntax, imported, used = _definition(one)
                definitions[one.__qualname__] = syntax, used
                assigned |= _assigned_by(one, used) if isinstance(one, FunctionType) else set()
                modules += imported
                waiting += used.values()
    parts = {}
    for name, (syntax, used) in definitions.items():  # What the code assigns to is its state, and no part of the task.
        constants = {key: value if _is_constant(value) else None for key, value in used.items() if key not in assigned}
        parts[name] = syntax + ascii(sorted(constants.items())).encode()
    return parts, modules


def _definition(defined: type | FunctionType) -> tuple[bytes, list[str], dict[str, object]]:
    """Give the syntax of a class or function, what it imports, and its members or the outer names that it reads."""
    if isinstance(defined, type):
        members = vars(defined).items()
        return b"", [], {f".{name}": value for name, value in members if name == "__init__" or name[:2] != "__"}
    read = (name for operation, name in _operations(defined.__code__) if operation == "LOAD_GLOBAL")
    used = {name: defined.__globals__[name] for name in read if name in defined.__globals__}
    used |= inspect.getclosurevars(defined).nonlocals
    if defined.__name__ == "<lambda>":  # Its source would be the whole statement around it.
        return b"", [], used
    try:
        source = inspect.getsource(defined).encode()
    except OSError:  # It was typed at the prompt.
        return b"", [], used
    return *parsed(b"if 1:\n" + source if source[:1].isspace() else source, ""), used


def _assigned_by(function: FunctionType, used: Mapping[str, object]) -> set[str]:
    """Name the variables that a function may change, and the attributes, with a dot in front."""
    stores = [(operation, name) for operation, name in _operations(function.__code__) if operation.startswith("STORE")]
    names = {name for operation, name in stores if operation in ("STORE_GLOBAL", "STORE_DEREF")}
    names |= {f".{name}" for operation, name in stores if operation == "STORE_ATTR"}
    if any(operation == "STORE_SUBSCR" for operation, _ in stores):
        names |= {name for name, value in used.items() if isinstance(value, dict)}
    return names


def _operations(code: CodeType) -> Iterator[tuple[str, Any]]:
    for instruction in dis.get_instructions(code):
        yield instruction.opname, instruction.argval
        if isinstance(instruction.argval, CodeType):
            yield from _operations(instruction.argval)


def _is_constant(value: object) -> bool:
    if isinstance(value, dict):
        value = tuple(value.items())
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return isinstance(value, str | int | float)
