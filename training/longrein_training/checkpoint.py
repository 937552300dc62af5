"""A checkpoint: a folder of named host arrays, a policy file, and a manifest with checksums. See docs/resume.md."""

import hashlib
import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from longrein_base.arrays import Array
from longrein_base.errors import InputError
from longrein_base.storage import Location, MissingFileError, is_litter
from longrein_policy.file import from_bytes, to_bytes
from longrein_policy.policy import Policy
from longrein_training.migrations import FORMAT_VERSION, Flat, upgrade_arrays, upgrade_settings, with_legacy_of

MANIFEST, POLICY = "checkpoint.json", "policy.safetensors"
NEXT = "checkpoint.next.json"  # The manifest of a save that is under way, or was cut short.
_FILE_BYTES = 2**24  # Arrays are spread over files of about this size, so only one file is in memory at a time.
_QUICK_BYTES = 2**22
Manifest = dict[str, Any]


class DamagedCheckpointError(InputError):
    pass


def source_file(key: str) -> str:
    """Name the file in which a run or a checkpoint keeps its copy of the policy that this setting names."""
    return f"{key.rpartition('.')[2].removesuffix('_from')}.safetensors"


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _canonical(manifest: Mapping[str, Any]) -> bytes:
    return json.dumps(manifest, sort_keys=True).encode()


def _sealed(manifest: Mapping[str, Any]) -> bytes:
    """Encode a manifest with its own checksum."""
    return json.dumps({**manifest, "sha256": _checksum(_canonical(manifest))}, indent=1).encode()


def _read_manifest(file: Location) -> Manifest | None:
    """Give the manifest in the file, or None if that is missing, changed or not ours."""
    try:
        manifest: Manifest = json.loads(file.read_bytes(limit=2**26))
        if manifest.pop("sha256") != _checksum(_canonical(manifest)):
            return None
    except (MissingFileError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return None
    if manifest["format_version"] > FORMAT_VERSION:
        raise InputError(f"The checkpoint {file.parent} is from a newer Longrein. Upgrade Longrein.")
    return manifest


def _entry(data: bytes, arrays: list[str]) -> dict[str, Any]:
    return {"bytes": len(data), "sha256": _checksum(data), "arrays": arrays}


def _free_names(stem: str, taken: Collection[str]) -> Iterator[str]:
    return (name for index in count() if (name := f"{stem}-{index:03d}.safetensors") not in taken)


def _stored_files(manifest: Manifest | None) -> dict[str, Any]:
    """Give the manifest's entries by the names that their files have in the folder."""
    return {entry.get("file", name): entry for name, entry in manifest["files"].items()} if manifest else {}


def _has_size(file: Location, entry: Mapping[str, Any]) -> bool:
    return file.is_file() and file.stat()[0] == entry["bytes"]


def _holds(file: Location, entry: Mapping[str, Any]) -> bool:
    """Tell whether a file has the content that a manifest's entry describes."""
    return _has_size(file, entry) and _checksum(file.read_bytes()) == entry["sha256"]


def _current_manifest(folder: Location) -> Manifest | None:
    """Give the manifest that counts, which is NEXT from the moment when all its files are there."""
    upcoming = _read_manifest(folder / NEXT)
    if upcoming and all(_holds(folder / name, entry) for name, entry in reversed(_stored_files(upcoming).items())):
        return {key: value for key, value in upcoming.items() if key != "replaces"}
    return _read_manifest(folder / MANIFEST)


def _settle(folder: Location) -> None:
    """Finish a save that was cut short after it had written all its files, or else undo it."""
    if not (folder.is_dir() and (upcoming := _read_manifest(folder / NEXT))):
        return
    if current := _current_manifest(folder):
        _commit(folder, current)
    written = [name for name, entry in _stored_files(upcoming).items() if _holds(folder / name, entry)]
    _remove_unlisted(folder, [*written, *upcoming["replaces"]], current)


def _commit(folder: Location, manifest: Manifest) -> None:
    """Write the manifest. Even a loss of power keeps what came before it, and what comes after, in order."""
    folder.sync(names_only=True)
    (folder / MANIFEST).write_bytes(_sealed(manifest))
    folder.sync(names_only=True)


def _remove_unlisted(folder: Location, ours: Iterable[str], manifest: Manifest | None) -> None:
    """End a save: remove those of our files that the manifest does not list, what killed writes left, and then NEXT."""
    stale = set(ours) - _stored_files(manifest).keys()
    for child in folder.children():
        if child.name in stale or (is_litter(child.name) and child.name.endswith(".partial")):
            child.remove()
    (folder / NEXT).remove()


@dataclass(frozen=True)
class Snapshot:
    """What a checkpoint is written from."""

    arrays: Mapping[str, Array]
    policy: Policy
    details: Mapping[str, Any]  # JSON for the manifest, with at least `steps`.
    sources: Mapping[str, Policy] = field(default_factory=dict)  # The policies that settings name, by key.

    def write(self, folder: Path) -> None:
        """Write the checkpoint into an empty folder that nothing reads yet."""
        entries = {}
        for name, data, arrays in self._files(taken=()):
            (folder / name).write_bytes(data)
            entries[name] = _entry(data, arrays)
        (folder / MANIFEST).write_bytes(_sealed(self._manifest(entries)))

    def replace(self, folder: Location) -> None:
        """Save into a new folder or over an earlier checkpoint. Stopped anywhere, this leaves the old or the new.

        The new manifest comes first, under the name NEXT, so that all files of an unfinished save are known as ours.
        The others take free names. The policy cannot, so it comes last, and replacing it is what makes NEXT count.
        """
        _settle(folder)
        present = {child.name for child in folder.contents()}
        earlier = _read_manifest(folder / MANIFEST) if present else None
        if folder.is_file() or (present and not earlier):
            found = f" It holds {min(present)}, which no valid {MANIFEST} lists." if present else ""
            raise InputError(f"{folder} exists and is not a checkpoint.{found} Give a new or empty folder.")
        # The files are made twice, as only one fits in memory at a time.
        entries = {name: _entry(data, arrays) for name, data, arrays in self._files(present)}
        for key in self.sources:
            if (name := source_file(key)) in present:
                entries[name]["file"] = next(_free_names(Path(name).stem, present))
        manifest = self._manifest(entries)
        (folder / NEXT).write_bytes(_sealed(manifest | {"replaces": list(_stored_files(earlier))}))
        for name, data, _ in self._files(present):
            if name == POLICY:
                folder.sync(names_only=True)
            (folder / entries[name].get("file", name)).write_bytes(data)
        _commit(folder, manifest)
        _remove_unlisted(folder, _stored_files(earlier), manifest)

    def _files(self, taken: Collection[str]) -> Iterator[tuple[str, bytes, list[str]]]:
        """Give each file's name, bytes and arrays, with the policy last. The state's names are not among `taken`."""
        for name, group in zip(_free_names("state", taken), self._groups(), strict=False):
            yield name, safetensors.numpy.save({key: np.asarray(self.arrays[key], order="C") for key in group}), group
        for key, policy in self.sources.items():
            yield source_file(key), to_bytes(policy), []
        yield POLICY, to_bytes(self.policy), []

    def _manifest(self, entries: Mapping[str, Any]) -> Manifest:
        return {"format_version": FORMAT_VERSION, **self.details, "files": entries}

    def _groups(self) -> list[list[str]]:
        """Share the arrays' names out among files of about `_FILE_BYTES`."""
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
    def is_at(location: Location) -> bool:
        return (location / MANIFEST).is_file() or (location / NEXT).is_file()

    @staticmethod
    def open(location: Location) -> "Checkpoint":
        """Open a checkpoint, and read and check only its manifest."""
        if not (manifest := _current_manifest(location)):
            raise DamagedCheckpointError(f"The checkpoint {location} is damaged: {MANIFEST} is missing or changed.")
        return Checkpoint(location, manifest)

    @property
    def steps(self) -> int:
        return int(self.manifest["steps"])

    @property
    def version(self) -> int:
        return int(self.manifest["format_version"])

    @property
    def settings(self) -> Flat | None:
        """Give the upgraded settings, or None in format 1, where only the run holds them."""
        stored = self.manifest.get("settings")
        return upgrade_settings(stored, self.version) if stored else None

    @property
    def policy(self) -> Location:
        return self.location / POLICY

    def with_own_legacy(self, resolved: Flat) -> Flat:
        """Add to settings that come from elsewhere whatever this checkpoint keeps of an older format."""
        if self.settings:
            return with_legacy_of(self.settings, resolved)
        return upgrade_settings(resolved, self.version)

    def check(self, *, quick: bool = False) -> None:
        """Refuse a torn or changed checkpoint. A quick check takes large files by size: it is only for listings."""
        for name, entry in self.manifest["files"].items():
            is_taken_by_size = quick and entry["bytes"] > _QUICK_BYTES
            if not (is_taken_by_size and _has_size(self._file(name), entry)):
                self.read(name)

    def read(self, name: str) -> bytes:
        """Read one of the checkpoint's files, and refuse it if it is not as the manifest says."""
        entry = self.manifest["files"][name]
        try:
            data = self._file(name).read_bytes()
        except MissingFileError:
            raise self._damaged(f"{name} is missing") from None
        if len(data) != entry["bytes"]:
            raise self._damaged(f"{name} is cut short")
        if _checksum(data) != entry["sha256"]:
            raise self._damaged(f"{name} does not match its checksum")
        return data

    def source(self, key: str) -> Policy:
        """Read the copy of the policy that this setting named."""
        if (name := source_file(key)) not in self.manifest["files"]:
            raise self._damaged(f"it lists no {name}")
        return from_bytes(self.read(name), str(self.location / name))

    def arrays(self) -> Mapping[str, Array]:
        """Give the arrays by the names that they have now, whichever version saved them."""
        return upgrade_arrays(_Arrays(self), self.version)

    def _file(self, name: str) -> Location:
        return self.location / Path(self.manifest["files"][name].get("file", name)).name

    def _damaged(self, problem: str) -> DamagedCheckpointError:
        return DamagedCheckpointError(f"The checkpoint {self.location} is damaged: {problem}.")


class _Arrays(Mapping[str, Array]):
    """A checkpoint's arrays, read as they are asked for, with one file in memory at a time."""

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
