"""Sends our messages to stderr, and Ray's chatter to a log file."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any, TextIO

_diverted: list[TextIO] = []


class _IgnoringErrors(io.FileIO):
    """A closed terminal or a full disk must not cost a save, so what cannot be written is dropped."""

    def write(self, data: Any) -> int:
        with suppress(OSError):
            return super().write(data)
        return len(data)


def _text_stream(descriptor: int, *, closefd: bool) -> TextIO:
    raw = _IgnoringErrors(descriptor, "w", closefd=closefd)
    return io.TextIOWrapper(io.BufferedWriter(raw), errors="backslashreplace", line_buffering=True)


def terminal() -> TextIO:
    """Give the user's stderr, also while `chatter_to` is in force."""
    return _diverted[0] if _diverted else sys.stderr


def printable(text: str) -> str:
    """Escape a text's control characters, which a file's content could use to drive the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text)


def say(text: str) -> None:
    try:
        print(printable(text), file=terminal(), flush=True)
    except OSError:  # The terminal is closed. Python's last flush would fail too, and change the exit code.
        sys.stderr = _text_stream(2, closefd=False)


@contextmanager
def chatter_to(log: Path) -> Iterator[None]:
    """Send all other output, that of C++ code and child processes too, to the file."""
    log.parent.mkdir(parents=True, exist_ok=True)
    sys.stdout.flush()
    sys.stderr.flush()
    with ExitStack() as stack:
        # Never closed: Ray's logging handlers keep hold of the stream that they saw first.
        file = _text_stream(1, closefd=False)
        # A notebook's stderr is not a file descriptor, and stays usable as it is.
        is_descriptor = sys.stderr is sys.__stderr__
        user = stack.enter_context(_text_stream(os.dup(2), closefd=True)) if is_descriptor else sys.stderr
        _diverted.append(user)
        stack.callback(_diverted.pop)
        with log.open("ab") as target:
            for descriptor in (1, 2):
                saved = os.dup(descriptor)
                stack.callback(os.close, saved)
                stack.callback(os.dup2, saved, descriptor)
                os.dup2(target.fileno(), descriptor)
        stack.callback(file.flush)
        stack.enter_context(redirect_stdout(file))
        stack.enter_context(redirect_stderr(file))
        yield
