"""Read and write files on a local disk or in object storage, through one path type. Only URIs load pyarrow."""

import errno
import fcntl
import os
import re
import shutil
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, TypeVar
from urllib.parse import unquote, urlsplit

from longrein_base.errors import InputError, LongreinError

_SCHEMES = ("s3", "gs")
_REQUESTS_AT_ONCE = 16
_SPARE_BYTES = 2**20
_LITTER = re.compile(
    r"\.DS_Store|\._.*|\.localized|Icon\r|\.Spotlight-V100|\.fseventsd|\.Trashes|\.TemporaryItems"  # macOS
    r"|(eh)?Thumbs\.db|desktop\.ini|\$RECYCLE\.BIN|System Volume Information"  # Windows
    r"|lost\+found|\.directory|\.Trash-\d+|\.nfs[0-9a-f]+"  # Linux
    r"|\.[0-9a-f]{32}\.partial",  # A write of ours that was killed.
    re.IGNORECASE,
)
Item = TypeVar("Item")
Result = TypeVar("Result")


class StorageError(LongreinError):
    """A read or write failed."""


class MissingFileError(InputError):
    """The file is not there."""


@dataclass(frozen=True)
class Location:
    """Names a file or folder. Writes are atomic: a reader sees the old content or the new, never a part."""

    path: str  # Local: as the user gave it. Object storage: bucket/key.
    scheme: str = ""  # Empty, s3 or gs.
    options: str = ""  # The URI's query, such as endpoint_override=localhost:9000.

    @classmethod
    def parse(cls, text: "str | os.PathLike[str] | Location") -> "Location":
        if isinstance(text, Location):
            return text
        text = os.fspath(text)
        if not text or "\0" in text:
            raise InputError(f"{text!r} is not a path.")
        if not re.match(r"[A-Za-z][A-Za-z0-9+]*://", text):
            return cls(str(Path(os.path.expanduser(text))))  # noqa: PTH111 (Path.expanduser raises for ~runs.)
        uri = urlsplit(text)
        if uri.scheme == "file":
            return cls(unquote(uri.path))
        if uri.scheme not in _SCHEMES or not uri.netloc or "@" in uri.netloc:
            raise InputError("Give a path, s3://BUCKET/PATH or gs://BUCKET/PATH; credentials go in the environment.")
        return cls(f"{uri.netloc}{uri.path}".rstrip("/"), uri.scheme, uri.query)

    def __str__(self) -> str:
        query = f"?{self.options}" if self.options else ""
        return self.path if self.is_local else f"{self.scheme}://{self.path}{query}"

    def __truediv__(self, name: str) -> Self:
        return replace(self, path=f"{self.path}/{name}" if self.scheme else str(Path(self.path, name)))

    @property
    def is_local(self) -> bool:
        return not self.scheme

    @property
    def name(self) -> str:
        return Path(self.path).name

    @property
    def parent(self) -> Self:
        path = self.absolute().path if self.name in ("", "..") else self.path
        return replace(self, path=str(Path(path).parent))

    def absolute(self) -> Self:
        """Resolve a local path, so that it names the same place from any working folder."""
        # Path.resolve would raise for a loop of symbolic links.
        return replace(self, path=os.path.realpath(self.path)) if self.is_local else self

    @property
    def filesystem(self) -> Any:
        """Return the pyarrow filesystem of the bucket that `path` is in."""
        return _buckets().filesystem(self.scheme, self.path.split("/")[0], self.options)

    def is_file(self) -> bool:
        with self.explained("read"):
            return Path(self.path).is_file() if self.is_local else self._info().is_file

    def is_dir(self) -> bool:
        with self.explained("read"):
            return Path(self.path).is_dir() if self.is_local else self._info().type.name == "Directory"

    def exists(self) -> bool:
        with self.explained("read"):
            return Path(self.path).exists() if self.is_local else self._info().type.name != "NotFound"

    def stat(self) -> tuple[int, int]:
        """Return a file's size in bytes and its modification time in nanoseconds."""
        with self.explained("read"):
            if self.is_local:
                stat = Path(self.path).stat()
                return stat.st_size, stat.st_mtime_ns
            info = self._info()
            if not info.is_file:
                raise FileNotFoundError
            return info.size, info.mtime_ns

    def children(self) -> list[Self]:
        """List the folder's entries, sorted by name. A missing folder has none."""
        with self.explained("list"), suppress(FileNotFoundError, NotADirectoryError):
            if self.is_local:
                return [self / name for name in sorted(child.name for child in Path(self.path).iterdir())]
            return [self / name for name in sorted(_buckets().names_in(self.filesystem, self.path))]
        return []

    def contents(self) -> list[Self]:
        """List the folder's children without the litter, so that a folder with only `.DS_Store` counts as empty."""
        return [child for child in self.children() if not is_litter(child.name)]

    def read_start(self, most: int) -> bytes:
        """Read up to `most` bytes from the start of the file."""
        with self.explained("read"):
            if not self.is_local:
                return _buckets().read_start(self.scheme, self.path, self.options, most)
            with Path(self.path).open("rb") as file:
                return file.read(most)

    def read_bytes(self, limit: int | None = None) -> bytes:
        """Read the whole file. Refuse it if it has more than `limit` bytes."""

        def checked(size: int) -> int:
            if limit is not None and size > limit:
                raise InputError(f"{self} is larger than the limit of {limit:,} bytes.")
            return size

        if self.is_local:
            size = checked(self.stat()[0])  # A pipe's size is 0.
            with self.explained("read"), Path(self.path).open("rb") as file:
                data = file.read() if size or limit is None else file.read(limit + 1)
        else:
            asked = _SPARE_BYTES
            while len(data := self.read_start(asked)) == asked:  # A full answer may have been cut off.
                asked = max(checked(self.stat()[0]), asked) + _SPARE_BYTES
        checked(len(data))
        return data

    def write_bytes(self, data: bytes) -> None:
        with self.explained("write"):
            if not self.is_local:
                # pyarrow stores even a stream that Ctrl-C has cut short, and only the main thread takes signals.
                if threading.current_thread() is threading.main_thread():
                    concurrently(self._upload, [data])
                else:
                    self._upload(data)
                return
            path = Path(self.path)
            path.parent.mkdir(parents=True, exist_ok=True)
            partial = path.with_name(f".{uuid.uuid4().hex}.partial")
            try:
                with partial.open("wb") as file:
                    file.write(data)
                    file.flush()
                    _flush_to_disk(file.fileno())
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)

    def append_bytes(self, data: bytes) -> None:
        """Append to the file. On a local disk this is not atomic, so that a reader may keep the file open."""
        if self.is_local:
            with self.explained("write"), Path(self.path).open("ab") as file:
                file.write(data)
        else:
            self.write_bytes(self.read_bytes() + data)

    def sync(self, *, names_only: bool = False) -> None:
        """Make a local folder and its files survive a loss of power. After `write_bytes`, only the names need it."""
        if not self.is_local:
            return
        with self.explained("write"):
            for location in [self] if names_only else [*self.contents(), self, self.parent]:
                descriptor = os.open(location.path, os.O_RDONLY)
                try:
                    _flush_to_disk(descriptor)
                finally:
                    os.close(descriptor)

    def remove(self) -> None:
        """Delete the file or the whole folder, if it is there."""
        with self.explained("remove"), suppress(FileNotFoundError):
            if self.is_dir():
                delete = shutil.rmtree if self.is_local else self.filesystem.delete_dir
            else:
                delete = os.unlink if self.is_local else self.filesystem.delete_file
            delete(self.path)

    def download(self, folder: Path) -> Path:
        """Return a local path to this file or folder, copying it into `folder` if it is in object storage."""
        if self.is_local:
            return Path(self.path)
        target = folder / self.name
        if self.is_dir():
            target.mkdir(parents=True, exist_ok=True)
            for child in self.children():
                child.download(target)
        else:
            target.write_bytes(self.read_bytes())
        return target

    def _upload(self, data: bytes) -> None:
        try:
            with self.filesystem.open_output_stream(self.path, compression=None) as stream:
                stream.write(data)
        except FileNotFoundError:
            raise InputError(f"Cannot write {self}: there is no such bucket. Create it first.") from None

    def _info(self) -> Any:
        return self.filesystem.get_file_info(self.path)

    @contextmanager
    def explained(self, verb: str) -> Iterator[None]:
        """Turn an OSError from the block into a LongreinError that names this location."""
        try:
            yield
        except FileNotFoundError:
            raise MissingFileError(f"{self} does not exist.") from None
        except OSError as error:
            attempt = f"Cannot {verb} {self}"
            mistake = None if self.is_local else _buckets().mistake_in(error, self.scheme, attempt)
            raise mistake or _explain(error, attempt) from None


def concurrently(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Map a function over items in threads, since a request to storage may take tens of milliseconds."""
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return list(pool.map(function, items))


def is_litter(name: str) -> bool:
    """Tell whether a file of this name is one that an operating system, or a killed write, leaves in any folder."""
    return bool(_LITTER.fullmatch(name))


def _flush_to_disk(descriptor: int) -> None:
    """Wait until the drive has stored the file. On macOS, `fsync` leaves it in the drive's cache."""
    if full_sync := getattr(fcntl, "F_FULLFSYNC", None):
        with suppress(OSError):  # Network file systems lack this call.
            fcntl.fcntl(descriptor, full_sync)
            return
    os.fsync(descriptor)


def is_disk_full(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def _explain(error: OSError, attempt: str) -> LongreinError:
    if is_disk_full(error):
        return StorageError(f"{attempt}: the disk is full.")
    wrong_path = PermissionError | IsADirectoryError | NotADirectoryError | FileExistsError
    if isinstance(error, wrong_path) or error.errno == errno.ELOOP:
        return InputError(f"{attempt}: {(error.strerror or '').lower()}.")
    return StorageError(f"{attempt}: {error.strerror or error}")


def _buckets() -> Any:
    from longrein_base import buckets  # It loads pyarrow.

    return buckets
