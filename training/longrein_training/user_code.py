"""Shows the errors of a user's environment with the user's own traceback."""

import signal
import traceback
from bdb import BdbQuit
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from longrein_base.errors import InputError, LongreinError

_OUR_FRAMES = {"longrein_training", "gymnasium", "importlib", "contextlib.py"}


@contextmanager
def user_code(doing: str) -> Iterator[None]:
    """Turn an error in the block into an InputError that says what was being done.

    A call of `sys.exit` counts as an error too: it would end the command without a word, perhaps with code 0.
    """
    try:
        yield
    except (LongreinError, BdbQuit):  # The second is how a debugger quits.
        raise
    except (Exception, SystemExit) as error:
        if not isinstance(error, SystemExit):
            failure = InputError(f"{doing} failed:\n{describe_error(error)}")
        elif _is_from_signal_handler(error):
            raise
        else:
            *_, (frame, line) = traceback.walk_tb(error.__traceback__)
            place = f"{frame.f_code.co_filename}, line {line}"
            failure = InputError(f"{doing} failed: sys.exit({error.code!r}) was called in {place}.")
        raise failure.with_traceback(error.__traceback__) from error  # A post-mortem starts in the user's frame.


def describe_error(error: BaseException) -> str:
    """Format an error's traceback without Longrein's own frames."""
    report = traceback.TracebackException.from_exception(error)
    theirs = [
        frame
        for frame in report.stack
        if not frame.filename.startswith("<frozen") and _OUR_FRAMES.isdisjoint(Path(frame.filename).parts[-4:])
    ]
    report.stack = traceback.StackSummary.from_list(theirs)
    return "".join(report.format()).rstrip()


def _is_from_signal_handler(error: BaseException) -> bool:
    """Tell whether a signal handler raised the error. Ray's workers and many scripts exit that way."""
    handlers = {getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()}
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))
