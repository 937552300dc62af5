"""Read pickles without running them. Whatever a pickle would import or call becomes an `Instance`.

Python's own unpickler is not used, even with `find_class` replaced: it allocates whatever sizes a file states, and
hashes keys of any depth.
"""

import io
import pickletools
import re
from collections.abc import Callable
from typing import IO, Any

import numpy as np

from longrein_policy.importers.readers.trees import (
    Instance,
    Unreadable,
    array_from,
    fields_of,
    kind_of,
    settle,
)

_MAX_OPERATIONS = 500_000  # An array of any size takes about 25.
_LITERALS = {op.name for op in pickletools.opcodes if re.search("INT|LONG[14]?$|FLOAT|STRING|UNICODE|BYTE", op.name)}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


def read_pickle(data: bytes) -> Any:
    return settle(parse(io.BytesIO(data)), len(data), simplify)


def parse(stream: IO[bytes]) -> Any:
    """Parse the stream's next pickle, which `settle` must then check. A persistent id is an Instance `persistent`."""
    machine = _Machine()
    try:
        for count, (op, argument, _) in enumerate(pickletools.genops(stream)):
            if count > _MAX_OPERATIONS:
                raise Unreadable(f"is a pickle of more than {_MAX_OPERATIONS:,} operations, which is the limit")
            machine.run(op.name, argument)
        return machine.stack.pop()
    except Unreadable:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
        raise Unreadable("is a damaged pickle" if stream.read(1) else "is cut short") from None


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self.marked: list[list[Any]] = []
        self.memo: dict[int, Any] = {}

    def run(self, op: str, argument: Any) -> None:
        stack = self.stack
        if op in _LITERALS or op in _CONSTANTS:
            stack.append(_CONSTANTS.get(op, argument))
        elif op == "MEMOIZE" or op.endswith("PUT"):
            self.memo[len(self.memo) if argument is None else argument % 2**32] = stack[-1]
        elif op.endswith("GET"):
            stack.append(self.memo[argument])
        elif op == "MARK":
            self.marked.append(stack)
            self.stack = []
        elif op in ("TUPLE", "LIST", "FROZENSET", "DICT", "SETITEMS", "APPENDS", "ADDITEMS", "POP_MARK"):
            self.stack = self.marked.pop()
            self._collect(op, stack)
        elif op in ("TUPLE1", "TUPLE2", "TUPLE3"):
            self._collect("TUPLE", self._pop(int(op[-1])))
        elif op in ("APPEND", "SETITEM"):
            self._collect(f"{op}S", self._pop(1 if op == "APPEND" else 2))
        elif op in ("EMPTY_LIST", "EMPTY_SET", "EMPTY_DICT"):
            stack.append({} if op == "EMPTY_DICT" else [])
        elif op in ("GLOBAL", "STACK_GLOBAL"):
            parts = argument.split(" ") if op == "GLOBAL" else self._pop(2)
            stack.append(Instance(".".join(part[:200] for part in parts)))
        elif op in ("REDUCE", "NEWOBJ", "NEWOBJ_EX"):
            stack.append(_call(*self._pop(3 if op == "NEWOBJ_EX" else 2)[:2]))
        elif op == "BUILD":
            state = stack.pop()
            stack[-1].state = state
        elif op == "BINPERSID":
            stack.append(Instance("persistent", [stack.pop()]))
        elif op == "DUP":
            stack.append(stack[-1])
        elif op == "POP":
            if stack:
                stack.pop()
            else:  # The top of the stack is a mark.
                self.stack = self.marked.pop()
        elif op not in ("PROTO", "FRAME", "STOP", "READONLY_BUFFER"):
            raise Unreadable(f"uses the pickle operation {op}, which no checkpoint needs")

    def _pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _collect(self, op: str, values: list[Any]) -> None:
        if op in ("DICT", "SETITEMS"):
            if op == "DICT":
                self.stack.append({})
            target = self.stack[-1]
            (target.items if isinstance(target, Instance) else target).update(_pairs(values[::2], values[1::2]))
        elif op in ("APPENDS", "ADDITEMS"):
            target = self.stack[-1]
            (target.args if isinstance(target, Instance) else target).extend(values)
        elif op != "POP_MARK":
            self.stack.append(tuple(values) if op == "TUPLE" else values)


def _pairs(keys: list[Any], values: list[Any]) -> dict[Any, Any]:
    """Build a dict whose keys are cheap to hash and to print. Any other key is replaced by a number."""

    def is_plain(key: Any) -> bool:
        return key is None or (isinstance(key, str) and len(key) < 1000) or (isinstance(key, int) and abs(key) < 2**60)

    def checked(key: Any) -> Any:
        parts = key if isinstance(key, tuple) and len(key) < 32 else (key,)
        return key if all(map(is_plain, parts)) else id(key)

    return {checked(key): value for key, value in zip(keys, values, strict=True)}


def _call(function: Instance, args: tuple[Any, ...]) -> Instance:
    if kind_of(function) == "_make_skeleton_class":  # A class that cloudpickle stored by value.
        return Instance(f"__main__.{args[1][:200] if isinstance(args[1], str) else ''}")
    if "cloudpickle" in function.name or "dill" in function.name:
        return Instance("__main__.function")
    if kind_of(function) in ("_reconstructor", "__newobj__"):
        function, args = args[0], args[1:]
    return Instance(function.name, [*args[:64]])


def simplify(node: Instance) -> Any:
    """Replace a call that would build an array, a number, bytes or a dict with that value."""
    builder = _BUILDERS.get(f"{node.name.partition('.')[0]}.{kind_of(node)}")
    if builder and node.args:
        return builder(node)
    if node.name in ("__builtin__.bytes", "builtins.bytes") and not node.args:  # Empty bytes in protocol 2.
        return b""
    if kind_of(node) in ("OrderedDict", "FrozenDict", "DotMap", "ConfigDict") or node.items:
        content = node.args[0] if node.args else None
        if isinstance(content, list):
            content = _pairs([pair[0] for pair in content], [pair[1] for pair in content])
        inner = (fields_of(fields_of(node).get(name)) for name in ("_dict", "_map", "_fields"))
        return node.items or fields_of(content) or next(filter(None, inner), {})
    return node


def _array(node: Instance, data: Any, dtype: Any, shape: Any, order: str = "C") -> Any:
    code = dtype.args[0]
    if kind_of(code) == "bfloat16":
        return array_from(data, "bfloat16", shape, order)
    if not (isinstance(code, str) and re.fullmatch(r"[fiub][1248]", code)):
        return node  # Objects, text and records are never weights.
    data = data.encode("latin-1") if isinstance(data, str) else data
    return array_from(data, (">" if dtype.state[1] == ">" else "<") + code, shape, order)


def _array_from_state(node: Instance, state: Any) -> Any:
    shape, dtype, is_fortran, data = state[-4:]
    return _array(node, data, dtype, shape, "F" if is_fortran else "C")


def _scalar(node: Instance) -> Any:
    value = _array(node, node.args[-1], node.args[0], ())
    return value.item() if isinstance(value, np.ndarray) else value


def _from_buffer(node: Instance) -> Any:
    data, dtype, shape, order, *axes = node.args
    array = _array(node, data, dtype, shape, "F" if order == "F" else "C")
    return array.transpose(axes[0]) if order == "K" and isinstance(array, np.ndarray) else array


# By top-level package and function, since NumPy and JAX have moved these between modules.
_BUILDERS: dict[str, Callable[[Instance], Any]] = {
    "numpy._reconstruct": lambda node: _array_from_state(node, node.state),
    "numpy._frombuffer": _from_buffer,
    "numpy.scalar": _scalar,
    "jax._reconstruct_array": lambda node: _array_from_state(node, node.args[2]),
    "jax.reconstruct_device_array": lambda node: _array_from_state(node, node.args[2]),
    "_codecs.encode": lambda node: node.args[0].encode("latin-1"),
}
