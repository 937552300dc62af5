"""A checkpoint: a folder of named host arrays, a policy file, and a manifest with checksums. See docs/resume.md."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from longrein_policy.errors import InputError
from longrein_policy.file import to_bytes
from longrein_policy.layers import Array
from longrein_policy.policy import Policy
from longrein_policy.storage import Location, MissingFileError

FORMAT_VERSION = 1
MANIFEST, POLICY = "checkpoint.json", "policy.safetensors"
_FILE_BYTES = 2**24  # Arrays are spread over files of about this size, so only one file is in memory at a time.
_QUICK_BYTES = 2**22


class DamagedCheckpointError(InputError):
    pass


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _canonical(manifest: Mapping[str, Any]) -> bytes:
    return json.dumps(manifest, sort_keys=True).encode()


def write_checkpoint(folder: Path, arrays: Mapping[str, Array], policy: Policy, facts: Mapping[str, Any]) -> None:
    """`facts` is JSON, with at least `steps`."""
    files: dict[str, Any] = {}

    def write(name: str, data: bytes, holds: list[str]) -> None:
        (folder / name).write_bytes(data)
        files[name] = {"bytes": len(data), "sha256": _checksum(data), "arrays": holds}

    groups: list[list[str]] = [[]]
    size = 0
    for name, array in arrays.items():
        if size and size + array.nbytes > _FILE_BYTES:
            groups, size = [*groups, []], 0
        groups[-1].append(name)
        size += array.nbytes
    for index, names in enumerate(groups):
        data = safetensors.numpy.save({name: np.asarray(arrays[name], order="C") for name in names})
        write(f"state-{index:03d}.safetensors", data, names)
    write(POLICY, to_bytes(policy), [])
    manifest = {"format_version": FORMAT_VERSION, **facts, "files": files}
    (folder / MANIFEST).write_text(json.dumps({**manifest, "sha256": _checksum(_canonical(manifest))}, indent=1))


@dataclass(frozen=True)
class Checkpoint:
    location: Location
    manifest: Mapping[str, Any]

    @staticmethod
    def open(location: Location) -> "Checkpoint":
        """Reads and checks the manifest only."""
        try:
            manifest = json.loads((location / MANIFEST).read_bytes(limit=2**26))
            is_whole = manifest.pop("sha256") == _checksum(_canonical(manifest))
        except (MissingFileError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
            is_whole = False
        if not is_whole:
            raise DamagedCheckpointError(f"The checkpoint {location} is damaged: {MANIFEST} is missing or changed.")
        if manifest["format_version"] > FORMAT_VERSION:
            raise InputError(f"The checkpoint {location} is from a newer Longrein. Upgrade Longrein.")
        return Checkpoint(location, manifest)

    @property
    def steps(self) -> int:
        return int(self.manifest["steps"])

    @property
    def policy(self) -> Location:
        return self.location / POLICY

    def check(self, *, quick: bool = False) -> None:
        """Refuse a torn or changed checkpoint. A quick check takes large files by their size alone."""
        for name, entry in self.manifest["files"].items():
            self.read(name, size_only=quick and entry["bytes"] > _QUICK_BYTES)

    def read(self, name: str, *, size_only: bool = False) -> bytes:
        entry, file = self.manifest["files"][name], self.location / Path(name).name
        try:
            data = b"" if size_only else file.read_bytes()
            if (file.stat()[0] if size_only else len(data)) != entry["bytes"]:
                problem = "is cut short"
            elif size_only or _checksum(data) == entry["sha256"]:
                return data
            else:
                problem = "does not match its checksum"
        except MissingFileError:
            problem = "is missing"
        raise DamagedCheckpointError(f"The checkpoint {self.location} is damaged: {name} {problem}.")

    def arrays(self) -> Mapping[str, Array]:
        return _Arrays(self)


class _Arrays(Mapping[str, Array]):
    """Holds one file at a time."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._files = {name: file for file, entry in checkpoint.manifest["files"].items() for name in entry["arrays"]}
        self._loaded: dict[str, Array] = {}

    def __getitem__(self, name: str) -> Array:
        if name not in self._loaded:
            self._loaded = safetensors.numpy.load(self._checkpoint.read(self._files[name]))
        return self._loaded[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)
