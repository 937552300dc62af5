"""Runs Longrein from this checkout or another, for the benchmarks that compare them."""

import os
import subprocess
import sys
import time
from pathlib import Path

THIS = Path(__file__).resolve().parents[1]
FOLDERS = ("", "base", "cluster", "experiments", "policy", "training")


def environment_of(checkout: Path) -> dict[str, str]:
    """Give the variables with which a new Python imports Longrein from a checkout."""
    if not (checkout / "longrein").is_dir():
        sys.exit(f"{checkout} is no checkout of Longrein.")
    return {**os.environ, "PYTHONPATH": os.pathsep.join(str(checkout.absolute() / folder) for folder in FOLDERS)}


def timed_train(checkout: Path, arguments: list[str], run: Path) -> float:
    """Give the seconds of a whole `longrein train`. They are noted beside the run, which is trained only once."""
    note = run.with_name(f"{run.name}.seconds")
    if not note.exists():
        if run.exists():
            sys.exit(f"{run} was interrupted, so it cannot be timed. Delete it.")
        command = [sys.executable, "-P", "-m", "longrein", "train", *arguments, "--out", str(run.absolute())]
        start = time.perf_counter()
        # A trial imports from the working folder first.
        subprocess.run(command, env=environment_of(checkout), cwd=checkout, check=True, stdout=subprocess.DEVNULL)
        note.write_text(str(time.perf_counter() - start))
    return float(note.read_text())
