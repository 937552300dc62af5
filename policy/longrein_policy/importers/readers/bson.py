"""Read what Julia's BSON.jl writes. A struct becomes an `Instance` whose arguments are its fields, by position."""

import re
import struct
from typing import Any

from longrein_policy.importers.readers.trees import MAX_DEPTH, MAX_VALUES, Instance, Unreadable, array_from, settle

CLOSURE = "closure"  # The name of every anonymous function.
_FIXED_SIZE = {0x01: "<d", 0x08: "<?", 0x10: "<i", 0x12: "<q"}
_STRING, _DOCUMENT, _LIST, _BINARY, _NULL = 0x02, 0x03, 0x04, 0x05, 0x0A
_DTYPES = {"Core.Float16": "<f2", "Core.Float32": "<f4", "Core.Float64": "<f8"}


def read_bson(data: bytes) -> Any:
    if int.from_bytes(data[:4], "little") > len(data):
        raise Unreadable("is cut short")
    root = _parse(data)
    shared = root.pop("_backrefs", [])
    # Keyed by id, so that a value that several places refer to stays one object.
    built: dict[int, Any] = {}

    def follow(node: Any) -> Any:
        return shared[node["ref"] - 1] if isinstance(node, dict) and node.get("tag") == "backref" else node

    def type_name(node: Any) -> str:
        node = follow(node)
        if node["tag"] == "jl_anonymous":
            return CLOSURE
        # Some versions of Julia write each name from the top module: Main.Core.Float32.
        return re.sub(r"^Main\.(Base\.(?=Core\.))?(?=.*\.)", "", ".".join(follow(node.get("name", [])))[:200])

    def build(node: Any) -> Any:
        node = follow(node)
        if not isinstance(node, dict | list):
            return node
        if id(node) in built:
            return built[id(node)]
        built[id(node)] = None  # A reference back to a parent.
        value: Any
        if isinstance(node, list):
            value = [build(part) for part in node]
        elif "tag" not in node:
            value = {key: build(part) for key, part in node.items()}
        elif node["tag"] == "array" and (dtype := _DTYPES.get(type_name(node["type"]))):
            value = array_from(follow(node["data"]), dtype, follow(node["size"]), "F")
        elif node["tag"] == "struct":
            parts = build(node["data"])
            value = Instance(type_name(node["type"]), parts if isinstance(parts, list) else [])
        else:
            value = build(node.get("data"))
        built[id(node)] = value
        return value

    return settle(build(root), len(data))


def _parse(data: bytes) -> Any:
    position = count = 0

    def take(layout: str) -> Any:
        nonlocal position
        (value,) = struct.unpack_from(layout, data, position)
        position += struct.calcsize(layout)
        return value

    def value(kind: int, depth: int) -> Any:
        nonlocal position, count
        count += 1
        if count > MAX_VALUES or depth > MAX_DEPTH:
            raise Unreadable(f"is past the limit of {MAX_VALUES:,} values or {MAX_DEPTH} levels")
        if kind in _FIXED_SIZE:
            return take(_FIXED_SIZE[kind])
        if kind == _NULL:
            return None
        if kind not in (_STRING, _DOCUMENT, _LIST, _BINARY):
            raise Unreadable("is damaged BSON")
        size = take("<I")
        if kind == _STRING:
            return take(f"{size}s")[:-1].decode(errors="replace")
        if kind == _BINARY:
            return take(f"x{size}s")
        items = {}
        while inner := take("B"):
            end = data.index(0, position)
            name, position = data[position:end].decode(errors="replace"), end + 1
            items[name] = value(inner, depth + 1)
        return items if kind == _DOCUMENT else list(items.values())

    return value(_DOCUMENT, 0)
