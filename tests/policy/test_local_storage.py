"""Folders on a local disk."""

import errno
import fcntl
import os

import pytest

from longrein_base.storage import Location

LITTER = [".DS_Store", "._checkpoint.json", "Thumbs.db", "Desktop.ini", "lost+found", f".{'a' * 32}.partial"]
THE_USERS = [".gitignore", "DS_Store", "Thumbs.db.txt", "film.partial", "notes.txt"]


def test_a_folders_contents_leave_out_only_the_litter(tmp_path):
    for name in LITTER + THE_USERS:
        (tmp_path / name).touch()
    assert [child.name for child in Location.parse(tmp_path).contents()] == THE_USERS


@pytest.mark.parametrize("is_supported", [True, False])
def test_writes_are_flushed_past_the_drives_cache_where_the_system_can(tmp_path, monkeypatch, is_supported):
    calls = []

    def control(descriptor, command):
        if not is_supported:
            raise OSError(errno.ENOTSUP, "A network file system")
        calls.append(command)

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    monkeypatch.setattr(os, "fsync", lambda descriptor: calls.append("fsync"))
    (Location.parse(tmp_path) / "file").write_bytes(b"data")
    Location.parse(tmp_path).sync()  # The file again, its folder, and the folder above.
    assert calls == [51 if is_supported else "fsync"] * 4
