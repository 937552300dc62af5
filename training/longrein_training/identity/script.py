"""Finds the part of a running script or notebook that a task uses."""

import ast
import dis
import inspect
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache, partial
from itertools import pairwise
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from longrein_base.redaction import redacted
from longrein_training.identity.syntax import parsed
from longrein_training.identity.values import SCRIPT, fields_of, plain_value

Definition = type | FunctionType
_ATTRIBUTE_READS = ("LOAD_ATTR", "LOAD_METHOD")
_CHANGING_METHODS = ("add", "append", "clear", "extend", "fill", "insert", "pop", "remove", "setdefault", "update")


def script_code(objects: Iterable[object]) -> tuple[dict[str, bytes], list[str]]:
    """Give what the objects use of the running script or notebook, and the other modules that define them.

    The script as a whole is no part of the task, since it also holds the training loop.
    """
    definitions, modules = _reachable_from(objects)
    steps_of = {one: list(_instructions(one.__code__)) for one in definitions if isinstance(one, FunctionType)}
    steps = [step for own in steps_of.values() for step in own]
    state = _changed_by(steps)  # What the code changes is no part of the task.
    attributes = {step.argval for step in steps if step.opname in _ATTRIBUTE_READS and f".{step.argval}" not in state}

    @cache
    def options_of(kind: type) -> set[str]:
        """Name the attributes that count in an object of this class. Its own methods keep state in the others."""
        prefixes = tuple(f"{base.__qualname__}." for base in kind.__mro__)
        methods = [function for function in steps_of if function.__qualname__.startswith(prefixes)]
        return attributes.difference(*(_state_of_self(method, steps_of[method]) for method in methods))

    contents: defaultdict[str, list[bytes]] = defaultdict(list)  # Lambdas share a name.
    for defined in definitions:
        data = {name: plain_value(value, options_of) for name, value in _used_by(defined).items() if name not in state}
        syntax, _ = _syntax(defined)
        contents[defined.__qualname__].append(syntax + json.dumps(redacted(data), sort_keys=True).encode())
    return {name: b"".join(sorted(parts)) for name, parts in contents.items()}, modules


def _reachable_from(objects: Iterable[object]) -> tuple[list[Definition], list[str]]:
    """Find the script's classes and functions that the objects are, hold or use, and the modules of all others."""
    definitions: list[Definition] = []
    modules: list[str] = []
    waiting: list[Any] = list(objects)
    waiting += [held for one in waiting for held in getattr(one, "__dict__", {}).values()]
    seen: dict[int, object] = {}
    while waiting:
        one = waiting.pop()
        if isinstance(one, str | int | float) or id(one) in seen:
            continue
        seen[id(one)] = one
        if isinstance(one, ModuleType):
            modules.append(one.__name__)
        elif not isinstance(one, type | FunctionType):
            waiting += _parts_of(one)
        else:
            modules.append(one.__module__ or "")
            waiting += one.__bases__ if isinstance(one, type) else []
            if one.__module__ == SCRIPT:
                definitions.append(one)
                modules += _syntax(one)[1]
                waiting += _used_by(one).values()
    return definitions, modules


def _parts_of(value: object) -> list[object]:
    """List whatever in a value may be or hold code."""
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, MethodType | staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, dict):
        return [type(value), *value.values()]
    if isinstance(value, list | tuple):
        return [type(value), *value]
    return [type(value), *fields_of(value).values()]


def _used_by(defined: Definition) -> dict[str, object]:
    """Give a class's members, with a dot in front, or a function's defaults and the outer variables that it reads."""
    if isinstance(defined, type):
        members = vars(defined).items()
        return {f".{name}": value for name, value in members if name in ("__init__", "__call__") or name[:2] != "__"}
    read = (step.argval for step in _instructions(defined.__code__) if step.opname == "LOAD_GLOBAL")
    variables = {name: defined.__globals__[name] for name in read if name in defined.__globals__}
    defaults = {name: parameter.default for name, parameter in inspect.signature(defined).parameters.items()}
    return defaults | variables | dict(inspect.getclosurevars(defined).nonlocals)


def _syntax(defined: Definition) -> tuple[bytes, list[str]]:
    """Give a function's syntax and the modules that it imports. A class has none beside its members'."""
    if isinstance(defined, type):
        return b"", []
    try:
        source = _lambdas_beside(defined) if defined.__name__ == "<lambda>" else inspect.getsource(defined)
    except (OSError, SyntaxError):  # It was typed at the prompt, or in a notebook's cell that is not plain Python.
        return b"", []
    is_indented = source[:1].isspace()
    return parsed(f"if 1:\n{source}".encode() if is_indented else source.encode(), "")


def _lambdas_beside(function: FunctionType) -> str:
    """Give the source of the lambdas on this one's line. `inspect.getsource` would give the whole statement."""
    lines, _ = inspect.findsource(function)
    lambdas = (node for node in ast.walk(ast.parse("".join(lines))) if isinstance(node, ast.Lambda))
    return "\n".join(ast.unparse(node) for node in lambdas if node.lineno == function.__code__.co_firstlineno)


def _changed_by(steps: list[dis.Instruction]) -> set[str]:
    """Name the variables that the instructions assign or change in place, and the attributes, with a dot in front.

    An assignment to `self.name` is left out, since it says nothing about another object's attribute of that name.
    """

    def start(step: dis.Instruction) -> object:
        return step.positions and (step.positions.lineno, step.positions.col_offset)

    def changes_in_place(step: dis.Instruction) -> bool:
        return step.opname == "STORE_SUBSCR" or (step.opname in _ATTRIBUTE_READS and step.argval in _CHANGING_METHODS)

    # In `a.b[c] = d` and `a.b.append(c)`, the reads of `a` and `b` start where the change does, and that of `c` not.
    starts = {start(step) for step in steps if changes_in_place(step)}
    names = set()
    for previous, step in pairwise(steps):
        is_changed = (step.opname.startswith("STORE") and not _assigns_to_self(previous, step)) or start(step) in starts
        if is_changed and step.opname.endswith(("_GLOBAL", "_DEREF")):
            names.add(step.argval)
        elif is_changed and step.opname.endswith("_ATTR"):
            names.add(f".{step.argval}")
    return names


def _state_of_self(method: FunctionType, steps: list[dis.Instruction]) -> set[str]:
    """Name the attributes that a method assigns to `self`, except those that a constructor makes from its arguments."""
    arguments = set(inspect.signature(method).parameters) - {"self"} if method.__name__ == "__init__" else set()
    names, is_given = set(), False
    for previous, step in pairwise(steps):
        is_given |= not arguments.isdisjoint(_locals_read(previous))
        if _assigns_to_self(previous, step):
            if not is_given:
                names.add(step.argval)
            is_given = False
    return names


def _assigns_to_self(previous: dis.Instruction, step: dis.Instruction) -> bool:
    return step.opname == "STORE_ATTR" and _locals_read(previous)[-1:] == ["self"]


def _locals_read(step: dis.Instruction) -> list[str]:
    """Name the local variables that an instruction reads. Since Python 3.13, one instruction may read two."""
    return step.argrepr.split(", ") if step.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) else []


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield the instructions of a function and of those inside it."""
    for instruction in dis.get_instructions(code):
        yield instruction
        if isinstance(instruction.argval, CodeType):
            yield from _instructions(instruction.argval)
