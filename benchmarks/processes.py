"""Running a command while watching the time and memory of all its processes."""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

LONGREIN = str(Path(sys.executable).with_name("longrein"))


@dataclass(frozen=True)
class Measured:
    stdout: str
    seconds: float
    peak_mb: float  # All processes together, with shared pages counted once.
    trial_mb: list[float]  # The resident size of Longrein's trial process, each second.


def is_trial(process: psutil.Process) -> bool:
    """Ray names the process after our class while it is idle, and after Tune's subclass while it works."""
    return _is_named(process, "ray::RunTrial", "ray::ResourceTrainable")


def is_worker(process: psutil.Process) -> bool:
    return _is_named(process, "ray::ShardWorker")


def _is_named(process: psutil.Process, *starts: str) -> bool:
    with suppress(psutil.Error):
        return " ".join(process.cmdline()).startswith(starts)
    return False


def measure(command: list[str]) -> Measured:
    start, peak, trial = time.perf_counter(), 0.0, []
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        process = psutil.Popen(command, stdout=stdout, stderr=stderr)
        for tick in range(10**6):
            with suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                process.wait(1)
                break
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                trial += [p.memory_info().rss / 1e6 for p in family if is_trial(p)]
                if tick % 5 == 4:  # Reading this takes long enough to disturb the timing.
                    peak = max(peak, sum(p.memory_full_info().pss for p in family) / 1e6)
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode:
            raise SystemExit(f"{' '.join(command)} failed:\n{stderr.read()}")
        return Measured(stdout.read(), time.perf_counter() - start, peak, trial)
