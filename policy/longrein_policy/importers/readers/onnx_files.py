"""Read an ONNX model, with the weights that it keeps in side files. This needs the onnx extra."""

from pathlib import PurePosixPath
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from longrein_base.arrays import Array
from longrein_base.storage import Location
from longrein_policy.importers.readers.files import LFS_ADVICE, LFS_POINTER
from longrein_policy.importers.readers.trees import MAX_BYTES, MAX_DEPTH, Unreadable, array_from, expansion_limit

_MAX_FIELDS = 500_000  # A node takes about 25.
_FIXED_SIZES, _LENGTH_DELIMITED = {1: 8, 5: 4}, 2  # Protobuf's wire types.


def read_model(data: bytes, location: Location) -> onnx.ModelProto:
    _count_fields(data)
    try:
        model = onnx.load_model_from_string(data)
    except DecodeError:
        raise Unreadable("is damaged ONNX") from None
    if not model.graph.node or not model.opset_import:
        raise Unreadable("is ONNX that is cut short")
    side_files: dict[str, bytes] = {}
    unpacked = 0
    for tensor in model.graph.initializer:
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            continue
        place = {entry.key: entry.value for entry in tensor.external_data}
        if (name := place["location"]) not in side_files:
            side_files[name] = _read_side_file(name, location, MAX_BYTES - sum(map(len, side_files.values())))
        start = int(place.get("offset", 0))
        end = start + int(place["length"]) if "length" in place else len(side_files[name])
        if not 0 <= start <= end <= len(side_files[name]):
            raise Unreadable(f"keeps its weights in {name[:200]}, which is cut short")
        unpacked += end - start
        if unpacked > (limit := min(expansion_limit(sum(map(len, side_files.values()))), MAX_BYTES)):
            raise Unreadable(f"unpacks to more than the limit of {limit:,} bytes")
        tensor.raw_data = side_files[name][start:end]
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")
    return model


def array_of(tensor: onnx.TensorProto) -> Array:
    """Convert a tensor to an array. Unlike `numpy_helper.to_array`, this opens no file and trusts no claimed shape."""
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    if dtype.name not in ("float32", "float64", "int32", "int64", "bool"):
        raise Unreadable(f"holds {dtype.name} weights. Export it in float32, without quantisation")
    listed = getattr(tensor, onnx.helper.tensor_dtype_to_field(tensor.data_type))
    data = tensor.raw_data or np.array(listed, dtype).tobytes()
    return array_from(data, dtype.str, list(tensor.dims))


def _read_side_file(name: str, model: Location, limit: int) -> bytes:
    path = PurePosixPath(name)
    file = model.parent / name
    # In a download cache, both files are symbolic links into one other folder.
    folders = {folder.path.rstrip("/") + "/" for folder in (model.parent.absolute(), model.absolute().parent)}
    if path.is_absolute() or ".." in path.parts or not file.absolute().path.startswith(tuple(folders)):
        raise Unreadable(f"keeps its weights in {name[:200]}, outside its own folder")
    if not file.is_file():
        raise Unreadable(f"keeps its weights in {name[:200]}, which is missing. Put that file beside it")
    data = file.read_bytes(limit=limit)
    if data.startswith(LFS_POINTER):
        raise Unreadable(f"keeps its weights in {name[:200]}, which {LFS_ADVICE}")
    return data


def _count_fields(data: bytes) -> None:
    """Refuse a file of countless tiny messages, for each of which protobuf would allocate a hundred times its size."""
    position = count = 0

    def varint() -> int:
        nonlocal position
        value = 0
        for shift in range(0, 70, 7):
            byte, position = data[position], position + 1
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise Unreadable("is damaged ONNX")

    def message(kind: Any, end: int, depth: int) -> None:
        nonlocal position, count
        while position < end:
            count += 1
            if count > _MAX_FIELDS or depth > MAX_DEPTH:
                raise Unreadable(f"is past the limit of {_MAX_FIELDS:,} fields or {MAX_DEPTH} levels")
            number, wire_type = divmod(varint(), 8)
            if wire_type in _FIXED_SIZES:
                size = _FIXED_SIZES[wire_type]
            else:
                value = varint()
                size = value if wire_type == _LENGTH_DELIMITED else 0
            field, stop = kind.fields_by_number.get(min(number, 2**29)), position + size
            if stop > len(data):
                raise IndexError
            if wire_type == _LENGTH_DELIMITED and field and field.message_type:
                message(field.message_type, stop, depth + 1)
            position = stop

    try:
        message(onnx.ModelProto.DESCRIPTOR, len(data), 0)
    except IndexError:
        raise Unreadable("is ONNX that is cut short") from None
