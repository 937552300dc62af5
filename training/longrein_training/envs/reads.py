"""Records the data files and the modules that an environment loads, which its source alone does not show."""

import hashlib
import json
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
# For each block that this thread is in, the files that it has read and those that it has written.
_recording: ContextVar[tuple[tuple[set[str], set[str]], ...]] = ContextVar("recording", default=())


@dataclass
class Reads:
    files: dict[str, str] = field(default_factory=dict)  # A digest of each data file, by its name.
    modules: list[str] = field(default_factory=list)  # Those that were imported for the first time.


@contextmanager
def recording_reads() -> Iterator[Reads]:
    """Record what the block loads. The result is filled in when the block ends.

    A file that the block also writes, such as a log or a cache, is left out, and so are the files of libraries.
    """
    _add_audit_hook()
    reads, read, written, imported = Reads(), set[str](), set[str](), set(sys.modules)
    token = _recording.set((*_recording.get(), (read, written)))
    try:
        yield reads
    finally:
        _recording.reset(token)
    reads.modules += [name for name in list(sys.modules) if name not in imported]
    for file in map(Path, read - written):
        # Each of Ray's workers has its own copy of the working folder.
        name = file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file
        is_hidden = any(part.startswith(".") for part in name.parts)  # Libraries keep caches and logins there.
        if file.is_file() and not (is_installed(file) or is_hidden):
            reads.files[name.as_posix()] = _digest(file)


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
            for read, written in _recording.get():
                (read if flags & os.O_ACCMODE == os.O_RDONLY else written).add(os.path.realpath(file))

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
