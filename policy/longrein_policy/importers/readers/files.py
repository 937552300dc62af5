"""Read any supported file as a tree. The content decides the format, since extensions are unreliable."""

import io
import json
import re
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import msgpack
import numpy as np
import safetensors
import yaml

from longrein_base.arrays import Array
from longrein_base.errors import InputError
from longrein_base.storage import Location
from longrein_policy.importers.readers.bson import read_bson
from longrein_policy.importers.readers.pickles import read_pickle
from longrein_policy.importers.readers.torch_files import (
    LEGACY_MAGIC,
    read_torch_legacy,
    read_torch_zip,
    read_torchscript,
)
from longrein_policy.importers.readers.trees import (
    MAX_BYTES,
    MAX_VALUES,
    Unreadable,
    array_from,
    expansion_limit,
    settle,
)

START_BYTES = 512  # A file's first bytes, which tell its format.
LFS_POINTER = b"version https://git-lfs"
LFS_ADVICE = "is a Git LFS pointer, not the file itself. Fetch it with `git lfs pull`"
STABLE_BASELINES_2 = "is a model of Stable Baselines 2, for TensorFlow 1, which Longrein does not read"
_MAX_SETTINGS_BYTES = 2**20
# Indexing and arithmetic raise these on a tree that is not laid out as expected.
MALFORMED = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError, struct.error)
DAMAGED = (*MALFORMED, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, safetensors.SafetensorError)


@dataclass(frozen=True)
class OnnxFile:
    """Holds an ONNX file unparsed, because parsing it needs the onnx extra."""

    data: bytes = field(repr=False)


@contextmanager
def reading(location: Location) -> Iterator[None]:
    """Turn a reader's failure into an error that names the file and the cause."""
    try:
        yield
    except InputError:
        raise
    except Unreadable as error:
        raise InputError(f"{location} {error}.") from None
    except (*DAMAGED, yaml.YAMLError) as error:
        raise InputError(f"{location} is damaged or cut short ({' '.join(str(error)[:200].split())}).") from None


def read_file(location: Location) -> Any:
    """Read a file's tree. Return None if its format is unknown."""
    return read_content(location.read_bytes(limit=MAX_BYTES), location)


def read_content(data: bytes, location: Location) -> Any:
    reader = reader_for(data[:START_BYTES])
    with reading(location):
        return reader(data) if reader else None


def reader_for(start: bytes) -> Callable[[bytes], Any] | None:
    if start.startswith(LFS_POINTER):
        return _refuse_pointer
    if start.startswith(b"PK\x03\x04"):
        return _read_zip
    if start[4:9] == b"\0\0\0\0{":
        return _read_safetensors
    if b"\x02tag\0" in start:  # BSON is tested early, as the size that it starts with can look like anything.
        return read_bson
    if re.match(rb"\x08[\x03-\x20][\x12\x1a\x22\x28\x32\x3a\x42]", start):  # ONNX's version, then another field.
        return OnnxFile
    if re.match(rb"\x80[\x02-\x05]", start):
        return read_torch_legacy if LEGACY_MAGIC in start[:32] else read_pickle
    if re.match(rb"(?s)([\x81-\x8f]|\xde..)[\xa1-\xbf\xc0\xc4\xd9]", start):  # A map with a name as its first key.
        return _read_msgpack
    return read_bson if re.match(rb"(?s)...[\0-\x3f][\x01-\x05\x08\x10\x12][^\0-\x20]{1,80}\0", start) else None


def _refuse_pointer(data: bytes) -> None:
    raise Unreadable(LFS_ADVICE)


def _read_zip(data: bytes, is_inner: bool = False) -> Any:
    """Read a torch file, TorchScript, NumPy's .npz, or the `data` and any `policy.pth` of Stable-Baselines3 or SBX."""
    try:
        archive = zipfile.ZipFile(io.BytesIO(data))
    except zipfile.BadZipFile:
        raise Unreadable("is a zip archive that is cut short") from None
    members, limit = archive.infolist(), min(expansion_limit(len(data)), MAX_BYTES)
    if sum(info.file_size for info in members) > limit:
        raise Unreadable(f"unpacks to more than the limit of {limit:,} bytes")
    if any(info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for info in members):
        raise Unreadable("uses an unusual zip compression. Unpack it first")

    def member(name: str) -> bytes:
        with archive.open(name) as file:
            return file.read(archive.getinfo(name).file_size + 1)

    names = archive.namelist()
    folders = {name.rpartition("/")[2]: name[: name.rfind("/") + 1] for name in names}
    if "archive_format" in folders or "serialized_exported_program.json" in folders:
        raise Unreadable("is a .pt2 of torch.export, which Longrein does not read. Export the model to ONNX")
    if "constants.pkl" in folders:
        top = folders["constants.pkl"]
        return read_torchscript(lambda name: member(top + name), (name.removeprefix(top) for name in names), len(data))
    if "data.pkl" in folders:
        return read_torch_zip(lambda name: member(folders["data.pkl"] + name), len(data))
    if "policy.pth" in folders and not is_inner:
        weights = member(folders["policy.pth"] + "policy.pth")
        tensors = _read_zip(weights, is_inner=True) if weights.startswith(b"PK") else read_torch_legacy(weights)
        return {"data": json.loads(member(folders["policy.pth"] + "data")), "policy.pth": tensors}
    if {"data", "parameter_list"} <= folders.keys():
        raise Unreadable(STABLE_BASELINES_2)
    if {"data", "pytorch_variables.pth"} <= folders.keys() and not is_inner:
        return {"data": json.loads(member(folders["data"] + "data"))}
    if all(name.endswith(".npy") for name in names):
        return {name.removesuffix(".npy"): read_npy(member(name)) for name in names}
    return None


def read_npy(data: bytes) -> Array:
    """Read a .npy file. Unlike `np.load`, this allocates nothing for the shape that a header claims."""
    stream, npy = io.BytesIO(data), np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    try:
        shape, is_fortran, dtype = read_header(stream)
    except Exception:  # NumPy lets its tokenizer's errors through.
        raise Unreadable("holds an array with a damaged header") from None
    return array_from(stream.read(), dtype.str, shape, "F" if is_fortran else "C")


def _read_safetensors(data: bytes) -> Any:
    def dtype(name: str) -> str:
        return {"BF16": "bfloat16", "BOOL": "?"}.get(name) or f"<{name[0].lower()}{int(name[1:]) // 8}"

    tensors = sorted(safetensors.deserialize(data), key=lambda pair: pair[0])
    return {name: array_from(tensor["data"], dtype(tensor["dtype"]), tensor["shape"]) for name, tensor in tensors}


def _read_msgpack(data: bytes) -> Any:
    count = 0

    def counted(container: Any) -> Any:
        nonlocal count
        count += 1 + len(container)
        if count > MAX_VALUES:
            raise Unreadable(f"holds more than the limit of {MAX_VALUES:,} values")
        if isinstance(container, dict) and b"nd" in container:  # An array or a number, as RLlib writes them.
            return array_from(container[b"data"], container[b"type"], container.get(b"shape", ()))
        return container

    def flax_array(code: int, payload: bytes) -> Array | None:
        if code not in (1, 3):
            return None
        shape, dtype, buffer = msgpack.unpackb(payload, max_array_len=32, max_map_len=0, list_hook=counted)
        return array_from(buffer, dtype, shape)

    hooks = {"ext_hook": flax_array, "object_hook": counted, "list_hook": counted}
    limits = {"max_array_len": 2**16, "max_map_len": 2**16}
    return settle(msgpack.unpackb(data, strict_map_key=False, **hooks, **limits), len(data))


class _InertYaml(yaml.SafeLoader):
    """Reads a Python object's tag as the plain data under it."""

    def construct_tagged(self, tag: str, node: yaml.Node) -> Any:
        if isinstance(node, yaml.MappingNode):
            return self.construct_mapping(node, deep=True)
        if isinstance(node, yaml.SequenceNode):
            parts = self.construct_sequence(node, deep=True)
            return dict(parts[0]) if tag.endswith("OrderedDict") and parts else parts
        return node.value

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        super().flatten_mapping(node)
        if len(node.value) > 10_000:  # Merge keys can double a mapping on each line.
            raise Unreadable("has a mapping of more than 10,000 keys")


_InertYaml.add_multi_constructor("", _InertYaml.construct_tagged)


def read_settings(location: Location) -> Any:
    """Read a small side file: JSON, YAML or any of the binary formats."""
    data = location.read_bytes(limit=16 * _MAX_SETTINGS_BYTES)
    if reader_for(data[:START_BYTES]):
        return read_content(data, location)
    with reading(location):
        if len(data) > _MAX_SETTINGS_BYTES:
            raise Unreadable(f"is larger than the limit of {_MAX_SETTINGS_BYTES:,} bytes")
        try:
            tree = json.loads(data)
        except ValueError:
            if location.name.endswith(".json"):
                raise
            # Text that was pasted from a web page has no-break spaces, which YAML does not take for spaces.
            tree = yaml.load(data.replace("\N{NO-BREAK SPACE}".encode(), b" "), _InertYaml)
        if not isinstance(tree, dict | list):
            raise Unreadable("holds no keys and values")
        return settle(tree, len(data))
