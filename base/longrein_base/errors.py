"""Expected errors. The command line prints them without a traceback."""

import difflib
from collections.abc import Iterable


class LongreinError(Exception):
    """Something failed for a reason that the message explains. Exit code 1."""


class InputError(LongreinError, ValueError):
    """A file, setting or observation from the user is wrong. Exit code 2."""


class DivergedError(LongreinError):
    """Training has made weights that are not finite. A retry from the same checkpoint would do the same."""

    def __str__(self) -> str:
        return f"Training diverged: {super().__str__()} Resume from the last checkpoint with a lower lr."


class ProcessLostError(LongreinError):
    """A process that a trial needs has died. A retry may succeed."""


class Interrupted(KeyboardInterrupt):
    """A signal ended the work after it was saved. Exit code 128 plus the signal."""

    def __init__(self, signal: int) -> None:
        super().__init__(signal)
        self.signal = signal


def missing_extra(purpose: str, extra: str) -> InputError:
    return InputError(f"{purpose} needs the {extra} extra. In Longrein's source folder, run: pip install '.[{extra}]'")


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Suggest the nearest known word, as a sentence to append to an error. It is empty if no word is near."""
    by_lower = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(word.lower()[:200], by_lower, n=1)
    return f" Did you mean {by_lower[nearest[0]]!r}?" if nearest else ""
