"""Records the data files and the modules that an environment loads, which its source alone does not show."""

import hashlib
import json
import math
import os
import sys
import sysconfig
import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from longrein_base.redaction import redacted

_CONFIG_PARSERS: dict[str, Callable[[str], object]] = {
    ".json": json.loads,
    ".toml": tomllib.loads,
    ".yaml": yaml.safe_load,
    ".yml": yaml.safe_load,
}
_DATA_SUFFIXES = (*_CONFIG_PARSERS, ".csv", ".tsv", ".txt", ".npy", ".npz", ".pkl", ".pt", ".pth", ".safetensors")
_MAX_CONFIG_BYTES = 100_000  # A larger file is compared by its bytes, which is quicker.
_recording: ContextVar[tuple["OpenedFiles", ...]] = ContextVar("recording", default=())


@dataclass
class Reads:
    files: dict[str, str] = field(default_factory=dict)  # A digest of each data file, by its name.
    modules: list[str] = field(default_factory=list)  # Those that were imported for the first time.


class OpenedFiles:
    """Notes the data files that this thread opens in some blocks of code."""

    def __init__(self) -> None:
        self.read, self.written = set[str](), set[str]()
        self._digests: dict[str, str | None] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        _add_audit_hook()
        token = _recording.set((*_recording.get(), self))
        try:
            yield
        finally:
            _recording.reset(token)

    def digests(self, older_than: float = math.inf) -> dict[str, str]:
        """Give each file's digest by its name. One that was written too, or is not older than a time, is left out."""
        files = [file for file in map(Path, self.read - self.written) if file.is_file()]
        names = [_name_of(file) for file in files if file.stat().st_mtime < older_than]
        self._digests = {name: self._digests.get(name) or digest_of(name) for name in names}
        return {name: digest for name, digest in self._digests.items() if digest}


@contextmanager
def recording_reads() -> Iterator[Reads]:
    """Record what the block loads. The result is filled in when the block ends."""
    reads, opened, imported = Reads(), OpenedFiles(), set(sys.modules)
    with opened.recording():
        yield reads
    reads.modules += [name for name in list(sys.modules) if name not in imported]
    reads.files = opened.digests()


def digest_of(name: str) -> str | None:
    """Hash a data file, unless it is missing or a library's."""
    file = Path(name)
    is_hidden = any(part.startswith(".") for part in file.parts)  # Libraries keep caches and logins there.
    return _digest(file) if file.is_file() and not (is_installed(file.absolute()) or is_hidden) else None


def _name_of(file: Path) -> str:
    """Name a file from the working folder, of which each of Ray's workers has its own copy."""
    return (file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file).as_posix()


def is_installed(file: Path) -> bool:
    """Tell whether a file belongs to Python or to an installed package."""
    return bool({"site-packages", "dist-packages"} & {*file.parts}) or file.is_relative_to(sysconfig.get_path("stdlib"))


@cache
def _add_audit_hook() -> None:
    def note_open(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or isinstance(arguments[0], int):
            return
        file, flags = os.fsdecode(arguments[0]), arguments[2]
        if file.lower().endswith(_DATA_SUFFIXES):
            for opened in _recording.get():
                (opened.read if flags & os.O_ACCMODE == os.O_RDONLY else opened.written).add(os.path.realpath(file))

    sys.addaudithook(note_open)


def _digest(file: Path) -> str:
    """Hash a file. In a config, the formatting, the comments and the secrets do not count."""
    parse = _CONFIG_PARSERS.get(file.suffix.lower())
    if parse and file.stat().st_size <= _MAX_CONFIG_BYTES:
        with suppress(ValueError, TypeError, RecursionError, yaml.YAMLError):  # The task may have its own parser.
            content = json.dumps(redacted(parse(file.read_text("utf-8"))))
            return hashlib.sha256(content.encode()).hexdigest()[:16]
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:16]
