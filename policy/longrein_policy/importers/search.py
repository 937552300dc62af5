"""Find the checkpoints below a folder, and read one, whether it is a file or a folder itself."""

import io
import json
import re
import zipfile
from contextlib import suppress
from typing import Any

from longrein_base.errors import InputError
from longrein_base.storage import Location
from longrein_policy.file import MAX_BYTES, is_policy_file
from longrein_policy.importers.ordering import natural_key, step_in
from longrein_policy.importers.readers import orbax
from longrein_policy.importers.readers.files import DAMAGED, START_BYTES, read_file, reader_for, reading
from longrein_policy.importers.tools import rllib

_MAX_ENTRIES = 50_000
_MAX_DEPTH = 10
_MAX_JSON_BYTES = 2**26
# Side files, logs and media, which need not be opened.
_NOT_CHECKPOINTS = re.compile(
    r"(?i)^\.|obs_moments|vec_?normalize|replay_buffer|tfevents|_logs\.pkl$|orbax-checkpoint-tmp|__pycache__"
    r"|^(best_)?(value|critic|target_(critic|policy|q_network))[_\d]*\.pt$"  # skrl's other models.
    r"|\.(json|ya?ml|csv|txt|md|log|py|png|jpg|gif|mp4|onnx[._]data|pt2)$"
)


def _folder_kind(names: set[str]) -> str | None:
    """Tell which tool's checkpoint a folder with these files is, if any."""
    if names & orbax.MARKERS or ("checkpoint" in names and any(name.endswith(".kernel") for name in names)):
        return "orbax"
    if any(map(rllib.MARKER.fullmatch, names)):
        return "rllib"
    return "sb3" if "data" in names and names & {"policy.pth", "pytorch_variables.pth"} else None


def whole_checkpoint(file: Location) -> Location:
    """Return the file's folder if the file is one part of a checkpoint folder, or else the file."""
    is_part = file.name in (*orbax.MARKERS, "policy.pth", "data", "checkpoint") or rllib.MARKER.fullmatch(file.name)
    return file.parent if is_part and _folder_kind({child.name for child in file.parent.children()}) else file


def read_checkpoint(location: Location) -> Any:
    if not location.is_dir():
        start = location.read_start(START_BYTES)
        return read_file(location) if reader_for(start) and not is_policy_file(start) else None
    kind = _folder_kind({child.name for child in location.children()})
    if kind == "sb3":
        with reading(location / "data"):
            data = json.loads((location / "data").read_bytes(limit=_MAX_JSON_BYTES))
        weights = location / "policy.pth"  # SBX has none.
        return {"data": data, "policy.pth": read_file(weights)} if weights.is_file() else {"data": data}
    return orbax.read_orbax(location) if kind == "orbax" else rllib.FOLDER


def candidates(root: Location) -> list[Location]:
    """List whatever may be a checkpoint in or below the folder, highest step first."""
    return sorted(candidates_in(root), key=lambda place: (_step(place), natural_key(place.path)), reverse=True)


def candidates_in(root: Location) -> list[Location]:
    """List whatever may be a checkpoint in or below the folder, in no order and without reading any file."""
    found, folders, seen = [], [(root, 0)], 0
    for folder, depth in folders:
        children = folder.children()
        seen += len(children)
        if seen > _MAX_ENTRIES:
            raise InputError(f"{root} holds more than {_MAX_ENTRIES:,} files. Name a folder nearer to the checkpoint.")
        if _folder_kind({child.name for child in children}):
            found.append(folder)
            continue
        for child in (child for child in children if not _NOT_CHECKPOINTS.search(child.name)):
            if child.is_file():
                found.append(child)
            elif depth < _MAX_DEPTH and child.is_dir():
                folders.append((child, depth + 1))
    return found


def _step(location: Location) -> int:
    if location.name.endswith(".zip"):  # Stable-Baselines3's final and best models have no number in their names.
        with suppress(*DAMAGED):
            file = location.path if location.is_local else io.BytesIO(location.read_bytes(limit=MAX_BYTES))
            with zipfile.ZipFile(file) as archive, archive.open("data") as data:
                return int(json.loads(data.read(_MAX_JSON_BYTES))["num_timesteps"])
    return step_in(location.name)
