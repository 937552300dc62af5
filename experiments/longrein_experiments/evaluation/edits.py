"""Hashes the files that episodes read, so that an interrupted evaluation never goes on across an edit.

Training's `identity` asks whether a task is the same on any machine, and so leaves out whatever may differ
harmlessly. Here any byte of any file counts, because a false alarm only costs some episodes.
"""

import hashlib
import math
import os
import sys
import sysconfig
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

Digests = dict[str, str]  # By path. Paths in the working folder are relative, as Ray's workers have a copy of it.
_NOT_THE_USERS = ("/proc/", "/sys/", "/dev/", sysconfig.get_path("stdlib"))
_INSTALLED_OR_DERIVED = {"site-packages", "dist-packages", "__pycache__", ".cache"}
_opened: set[str] = set()
_started = time.time()


@cache
def watch_reads() -> None:
    """Note every file that Python opens for reading from now on. This cannot be undone, so it is for workers."""

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not isinstance(arguments[0], int) and arguments[2] & os.O_ACCMODE == os.O_RDONLY:
            _opened.add(os.fsdecode(arguments[0]))

    sys.addaudithook(note)


def files_read() -> Digests:
    """Hash the modules and data files that this process has read, other than those of installed packages."""
    modules = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    entries = map(_first_seen, _opened | {file for file in modules if isinstance(file, str)})
    return dict(filter(None, entries))


def are_unchanged(files: Mapping[str, str]) -> bool:
    return all(_digest(Path(path)) == digest for path, digest in files.items())


def installed_packages() -> list[str]:
    """List each package with its version, as the name of its metadata folder has them."""
    return sorted({folder.name for entry in sys.path for folder in Path(entry).glob("*.dist-info")})


@cache
def _first_seen(file: str) -> tuple[str, str] | None:
    path = Path(file).absolute()
    is_ignored = str(path).startswith(_NOT_THE_USERS) or _INSTALLED_OR_DERIVED.intersection(path.parts)
    if is_ignored or not (digest := _digest(path, _started)):
        return None
    name = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    return str(name), digest


def _digest(path: Path, unchanged_since: float = math.inf) -> str | None:
    """Hash a file, or return "edited" if it changed after `unchanged_since`, as an episode may have read it before."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()[:16]
            return digest if path.stat().st_mtime <= unchanged_since else "edited"
    return None
