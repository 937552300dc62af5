"""Read the zip and legacy containers of `torch.save`, without torch and whatever device saved them."""

import io
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from longrein_base.arrays import Array
from longrein_policy.importers.readers.pickles import parse, simplify
from longrein_policy.importers.readers.trees import Instance, Unreadable, array_from, kind_of, settle, walk

LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_MAX_CODE_BYTES = 2**18  # An LSTM, the longest of torch's modules, takes 8,000.
_TENSORS = ("_rebuild_tensor", "_rebuild_tensor_v2")
_DTYPES = {
    "FloatStorage": "<f4",
    "DoubleStorage": "<f8",
    "HalfStorage": "<f2",
    "BFloat16Storage": "bfloat16",
    "LongStorage": "<i8",
    "IntStorage": "<i4",
    "ShortStorage": "<i2",
    "CharStorage": "i1",
    "ByteStorage": "u1",
    "BoolStorage": "?",
}


@dataclass(frozen=True)
class Script:
    """Holds the content of a file from `torch.jit.save`."""

    module: Instance  # Its attributes are tensors, numbers and other modules.
    constants: list[Any]
    code: dict[str, bytes]  # By module name.
    traced_shapes: list[tuple[int, ...]]  # Of the tensors that it was traced with, which newer versions of torch store.


def read_torch_zip(member: Callable[[str], bytes], file_size: int) -> Any:
    """Read a `torch.save` archive. `member` reads one of its files, by the name below the top folder."""
    return _with_tensors(parse(io.BytesIO(member("data.pkl"))), lambda key: member(f"data/{key}"), file_size)


def read_torchscript(member: Callable[[str], bytes], names: Iterable[str], file_size: int) -> Script:
    """Read a TorchScript archive. `member` reads one of its files, and `names` lists them all."""
    code: dict[str, bytes] = {}
    size, names = 0, list(names)
    for name in names:
        if name.startswith("code/") and name.endswith(".py"):
            code[name[5:-3].replace("/", ".")] = text = member(name)
            size += len(text)
            if size > _MAX_CODE_BYTES:
                raise Unreadable(f"is TorchScript with more than the limit of {_MAX_CODE_BYTES:,} bytes of code")
    constants = parse(io.BytesIO(member("constants.pkl")))
    constants = _with_tensors(constants, lambda key: member(f"constants/{key}"), file_size)
    shapes = _shapes_in(member("traced_inputs.pkl"), file_size) if "traced_inputs.pkl" in names else []
    return Script(read_torch_zip(member, file_size), list(constants), code, shapes)


def _shapes_in(data: bytes, file_size: int) -> list[tuple[int, ...]]:
    """List the shapes of a pickle's tensors in order. Their values need not be stored."""
    root = settle(parse(io.BytesIO(data)), file_size, lambda node: node.args[0] if _is_wrapper(node) else node)
    return [tuple(map(int, node.args[2])) for _, node in walk(root) if kind_of(node) in _TENSORS and node.args]


def _is_wrapper(node: Instance) -> bool:
    """Tell whether a call only wraps its first argument."""
    is_parameter = kind_of(node) in ("_rebuild_parameter", "_rebuild_parameter_with_state")
    return bool(node.args) and (is_parameter or node.name.startswith("torch.jit._pickle."))


def read_torch_legacy(data: bytes) -> Any:
    stream = io.BytesIO(data)
    *_, root, keys = (parse(stream) for _ in range(5))  # Magic, version, system, object, storage keys.
    item_sizes = {}

    def note_storage(node: Instance) -> Instance:
        if node.name == "persistent" and node.args[0][0] == "storage":
            dtype = _DTYPES[kind_of(node.args[0][1])]
            item_sizes[node.args[0][2]] = 2 if dtype == "bfloat16" else np.dtype(dtype).itemsize
        return node

    settle([root, keys], len(data), note_storage)
    storages = {}
    for key in keys:
        header = stream.read(8)
        size = int.from_bytes(header, "little") * item_sizes[key]
        storages[key] = stream.read(min(size, len(data)))
        if len(header) < 8 or len(storages[key]) < size:
            raise Unreadable("is cut short")
    return _with_tensors(root, storages.__getitem__, len(data))


def _with_tensors(root: Any, read_storage: Callable[[str], bytes], file_size: int) -> Any:
    @cache
    def storage(key: str, dtype: str) -> Array:
        return array_from(read_storage(key), dtype)

    def build(node: Instance) -> Any:
        if _is_wrapper(node):
            return node.args[0]
        if kind_of(node) not in _TENSORS or not node.args:
            return simplify(node)
        source, offset, shape, strides = node.args[:4]
        _, storage_type, key, *_ = source.args[0]
        if kind_of(storage_type) not in _DTYPES:
            return node
        flat = storage(key, _DTYPES[kind_of(storage_type)])
        if 0 in shape:
            return np.zeros(0, flat.dtype)
        if not all(isinstance(n, int) and 0 <= n < 2**31 for n in (offset, *shape, *strides)):
            raise Unreadable("is damaged: a tensor has an impossible shape")
        if offset + sum((n - 1) * step for n, step in zip(shape, strides, strict=True)) >= flat.size:
            raise Unreadable("is damaged: a tensor reaches past the end of its storage")
        steps = [step * flat.itemsize for step in strides]
        return np.lib.stride_tricks.as_strided(flat[offset:], shape, steps, writeable=False)

    return settle(root, file_size, build)
