"""Read Orbax folders through tensorstore alone. Orbax's own restore insists on the devices that saved them."""

import json
import tempfile
from pathlib import Path
from typing import Any

from longrein_base.storage import Location
from longrein_policy.importers.readers.files import LFS_ADVICE, LFS_POINTER, read_file, reading
from longrein_policy.importers.readers.trees import MAX_BYTES, Unreadable, fields_of, walk

MARKERS = {"_METADATA", "_sharding", "manifest.ocdbt", "ocdbt.process_0"}  # Any one of them marks such a folder.
_MAX_ARRAYS = 5000
_PLACEHOLDER = "PLACEHOLDER://"
_PARTIAL = "is an incomplete or damaged Orbax checkpoint: {}. Copy the whole folder again"


def read_orbax(location: Location) -> dict[str, Any]:
    """Read a checkpoint as nested dicts of arrays. A tuple's positions become the keys "0", "1" and so on."""
    with tempfile.TemporaryDirectory() as scratch, reading(location):
        folder = location.download(Path(scratch)).resolve()
        for file in folder.rglob("*"):
            if file.is_file() and file.stat().st_size < 1024 and file.read_bytes().startswith(LFS_POINTER):
                raise Unreadable(f"holds {file.relative_to(folder)}, which {LFS_ADVICE}")
        leaves, metadata = _list_leaves(Location(str(folder)))
        if len(leaves) > _MAX_ARRAYS:
            raise Unreadable(f"holds more than the limit of {_MAX_ARRAYS:,} arrays")
        tree: dict[str, Any] = {}
        room = MAX_BYTES
        for keys, value in sorted(leaves.items()):
            if value is None:
                value = _read_array(folder, ".".join(keys), metadata, room)
                room -= value.nbytes
            parent = tree
            for key in keys[:-1]:
                parent = parent.setdefault(key, {})
            parent[keys[-1]] = value
        return tree


def _list_leaves(folder: Location) -> tuple[dict[tuple[str, ...], Any], dict[str, Any]]:
    """Return the leaves by their keys, and the folder's metadata. A leaf that is in the array store is None."""
    leaves: dict[tuple[str, ...], Any] = {}
    metadata = {}
    if (folder / "checkpoint").is_file():  # Older versions keep the tree, and its small leaves, in this msgpack file.
        for path, node in walk(read_file(folder / "checkpoint")):
            for key, value in fields_of(node).items():
                if hasattr(value, "shape") or (isinstance(value, str) and value.startswith(_PLACEHOLDER)):
                    leaves[*path, str(key)] = None if isinstance(value, str) else value
    if (folder / "_METADATA").is_file():
        metadata = json.loads((folder / "_METADATA").read_bytes(limit=2**24))
        for entry in metadata["tree_metadata"].values():
            about = entry["value_metadata"]
            if not about.get("skip_deserialize") and about.get("value_type") != "string":
                leaves[tuple(str(part["key"]) for part in entry["key_metadata"][:32])] = None
    if not leaves:
        raise Unreadable(_PARTIAL.format("_METADATA is missing"))
    return leaves, metadata


def _read_array(folder: Path, name: str, metadata: dict[str, Any], room: int) -> Any:
    import tensorstore

    if ".." in name.split("/"):
        raise Unreadable("names an array outside the folder")
    store: dict[str, Any] = {"driver": "file", "path": f"{folder}/{name}/"}
    if not (folder / name).is_dir():
        if not (folder / "manifest.ocdbt").is_file():
            raise Unreadable(_PARTIAL.format("manifest.ocdbt is missing"))
        store = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{folder}/"}, "path": f"{name}/"}
    is_zarr3 = metadata.get("use_zarr3", False)
    # A lost chunk would read as zeros. Only older zarr3 checkpoints leave chunks of zeros out on purpose.
    omits_zeros = is_zarr3 and not metadata.get("store_array_data_equal_to_fill_value")
    spec = {"driver": "zarr3" if is_zarr3 else "zarr", "kvstore": store, "fill_missing_data_reads": bool(omits_zeros)}
    try:
        array = tensorstore.open(spec, read=True).result()
        fits = 8 * array.size <= room
        values = array.read().result() if fits else None
    except ValueError:
        lacks_data = store["driver"] == "ocdbt" and not (folder / "ocdbt.process_0").is_dir()
        cause = "ocdbt.process_0 is missing" if lacks_data else f"the array {name[:100]} cannot be read"
        raise Unreadable(_PARTIAL.format(cause)) from None
    if values is None:
        raise Unreadable(f"holds more than the limit of {MAX_BYTES:,} bytes")
    return values if values.dtype.kind in "fiub" else values.astype("float32")
