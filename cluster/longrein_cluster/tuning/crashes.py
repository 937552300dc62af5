"""Where a trial's process crashed or hung. It cannot say so itself, but Ray passes its stderr on to the log."""

import re
from contextlib import suppress
from pathlib import Path

from longrein_training.health.watchdog import HANG

_FORWARDED = re.compile(r"\(\w+ (pid=[^)]+)\) (.*)")
_COLOUR = re.compile(r"\x1b\[\d+m")
_TRACEBACK = re.compile(rf"^((?:Fatal Python error|{HANG}).*)\n+Stack .*\n((?:  File .*\n){{1,3}})", re.MULTILINE)


def start_marker(trial_name: str) -> str:
    """A trial prints this first, which ties the log's process ids to it."""
    return f"The trial {trial_name} runs in this process."


def crash_traceback(log: Path, trial_name: str) -> str | None:
    """The cause, and the innermost lines of the stack."""
    processes, lines = set(), []
    with suppress(OSError), log.open(errors="replace") as file:
        for line in file:
            if forwarded := _FORWARDED.match(_COLOUR.sub("", line)):
                process, text = forwarded.groups()
                if text == start_marker(trial_name):
                    processes.add(process)
                elif process in processes:
                    lines.append(f"{text}\n")
    found = _TRACEBACK.findall("".join(lines))
    return "\n".join(found[-1]).rstrip() if found else None
