"""A checkpoint: a folder of named host arrays, a policy file, and a manifest with checksums. See docs/resume.md."""

import hashlib
import json
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from longrein_policy.file import from_bytes, to_bytes
from longrein_policy.layers import Array
from longrein_policy.policy import Policy
from longrein_policy.shared.errors import InputError
from longrein_policy.shared.storage import Location, MissingFileError
from longrein_training.migrations import FORMAT_VERSION, Flat, upgrade_arrays, upgrade_settings

MANIFEST, POLICY = "checkpoint.json", "policy.safetensors"
_OUR_FILES = re.compile(r"checkpoint\.json|(policy|init|teacher|state-\d+)\.safetensors|\.[0-9a-f]{32}\.partial")
_FILE_BYTES = 2**24  # Arrays are spread over files of about this size, so only one file is in memory at a time.
_QUICK_BYTES = 2**22


class DamagedCheckpointError(InputError):
    pass


def source_file(key: str) -> str:
    """The name of the copy, in a run or a checkpoint, of the policy that this setting names."""
    return f"{key.rpartition('.')[2].removesuffix('_from')}.safetensors"


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _canonical(manifest: Mapping[str, Any]) -> bytes:
    return json.dumps(manifest, sort_keys=True).encode()


@dataclass(frozen=True)
class Snapshot:
    """What a checkpoint is written from."""

    arrays: Mapping[str, Array]
    policy: Policy
    details: Mapping[str, Any]  # JSON for the manifest, with at least `steps`.
    sources: Mapping[str, Policy] = field(default_factory=dict)  # The policies that settings name, by key.

    def write(self, folder: Path) -> None:
        """Into an empty folder that nothing reads yet."""
        for name, data in self._files(taken=()):
            (folder / name).write_bytes(data)

    def replace(self, folder: Location) -> None:
        """Into a new folder, or over an earlier checkpoint, whose state stays whole until the manifest is replaced."""
        present = [child.name for child in folder.children()]
        ours = [name for name in present if _OUR_FILES.fullmatch(name)]
        is_checkpoint = any(name.startswith("state-") for name in ours)
        if folder.is_file() or (not is_checkpoint and any(not name.endswith(".partial") for name in present)):
            raise InputError(f"{folder} exists and is not a checkpoint. Give a new or empty folder.")
        stale = set(ours)
        for name, data in self._files(taken=ours):
            (folder / name).write_bytes(data)
            stale.discard(name)
        for name in stale:
            (folder / name).remove()

    def _files(self, taken: Collection[str]) -> Iterator[tuple[str, bytes]]:
        """One at a time, with the manifest last. No file of the state has a name that is `taken`."""
        entries: dict[str, Any] = {}

        def listed(name: str, data: bytes, arrays: list[str]) -> tuple[str, bytes]:
            entries[name] = {"bytes": len(data), "sha256": _checksum(data), "arrays": arrays}
            return name, data

        free_names = (name for index in count() if (name := f"state-{index:03d}.safetensors") not in taken)
        for group in self._groups():
            data = safetensors.numpy.save({name: np.asarray(self.arrays[name], order="C") for name in group})
            yield listed(next(free_names), data, group)
        yield listed(POLICY, to_bytes(self.policy), [])
        for key, policy in self.sources.items():
            yield listed(source_file(key), to_bytes(policy), [])
        manifest = {"format_version": FORMAT_VERSION, **self.details, "files": entries}
        yield MANIFEST, json.dumps({**manifest, "sha256": _checksum(_canonical(manifest))}, indent=1).encode()

    def _groups(self) -> list[list[str]]:
        groups: list[list[str]] = [[]]
        size = 0
        for name, array in self.arrays.items():
            if size and size + array.nbytes > _FILE_BYTES:
                groups.append([])
                size = 0
            groups[-1].append(name)
            size += array.nbytes
        return groups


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
    def version(self) -> int:
        return int(self.manifest["format_version"])

    @property
    def settings(self) -> Flat | None:
        """Version 1 holds none. Its run does."""
        stored = self.manifest.get("settings")
        return upgrade_settings(stored, self.version) if stored else None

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

    def source(self, key: str) -> Policy:
        """The policy that this setting named."""
        if (name := source_file(key)) not in self.manifest["files"]:
            raise DamagedCheckpointError(f"The checkpoint {self.location} is damaged: it lists no {name}.")
        return from_bytes(self.read(name), str(self.location / name))

    def arrays(self) -> Mapping[str, Array]:
        """By the names that they have now, whichever version saved them."""
        return upgrade_arrays(_Arrays(self), self.version)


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
