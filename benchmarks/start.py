"""Seconds from the command to the end of PPO's first update, beside Stable-Baselines3 and SBX at train.py's settings.

python benchmarks/start.py
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from processes import LONGREIN
from targets import at_most, exit_on_a_miss
from train import PEERS, SETTINGS

ONE_UPDATE = 64 * 64


def seconds_until(sign: str, command: list[str], cache: str) -> float:
    """Until the command prints a line that holds `sign`."""
    start, env = time.perf_counter(), {**os.environ, "XDG_CACHE_HOME": cache}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=env) as process:
        lines = [(time.perf_counter() - start, line) for line in process.stdout or ()]
    if process.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{''.join(line for _, line in lines)}")
    return next(seconds for seconds, line in lines if sign in line)


def longrein(env: str, cache: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        settings = f"env={env} preset=none steps={ONE_UPDATE} {SETTINGS['ppo']}".split()
        # The line that names the environment's path comes with the trial's first report.
        return seconds_until("runs through", [LONGREIN, "train", *settings, "--out", folder], cache)


def trainer(env: str, cache: str) -> float:
    settings = dict(word.split("=") for word in f"env={env} preset=none {SETTINGS['ppo']}".split())
    script = f"import longrein; longrein.Trainer({settings}).step(); print('updated', flush=True)"
    return seconds_until("updated", [sys.executable, "-c", script], cache)


def peer(library: str, env: str, cache: str) -> float:
    script = str(Path(__file__).with_name("train_peer.py"))
    counts = 2 * ONE_UPDATE, ONE_UPDATE, 1
    return seconds_until("warm", [sys.executable, script, library, "ppo", env, *map(str, counts)], cache)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="HalfCheetah-v5")
    parser.add_argument("--rounds", type=int, default=3, help="The median of this many is reported.")
    args = parser.parse_args()
    results: dict[str, list[float]] = {}
    for _ in range(args.rounds):
        for name, run in {"longrein.Trainer": trainer, "longrein train": longrein}.items():
            with tempfile.TemporaryDirectory() as cache:
                for when in ("first run", "compiled before"):
                    results.setdefault(f"{name}, {when}", []).append(run(args.env, cache))
        with tempfile.TemporaryDirectory() as cache:
            for name, library in PEERS.items():
                results.setdefault(name, []).append(peer(library, args.env, cache))
    fastest = min(median(results[name]) for name in PEERS)
    print(f"{'':34} {'seconds':>8} {'ratio':>6}  each round")
    for name, rounds in results.items():
        each = " ".join(f"{seconds:.1f}" for seconds in rounds)
        print(f"{name:34} {median(rounds):8.1f} {median(rounds) / fastest:6.2f}  {each}")
    for when in ("first run", "compiled before"):
        ratio = median(results[f"longrein.Trainer, {when}"]) / median(results["Stable-Baselines3"])
        at_most(f"longrein.Trainer, {when}, times as long as Stable-Baselines3", ratio, 1)


if __name__ == "__main__":
    main()
    exit_on_a_miss()
