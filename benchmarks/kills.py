"""Does one harm after another to a run, and compares its end with an unbroken run's. Exits 1 on any difference.

python benchmarks/kills.py ppo --faults 100
python benchmarks/kills.py sac --faults 100
python benchmarks/kills.py ppo --faults 100 --sharded

The faults and their moments are seeded. A run takes 25, and then the next one begins. A full disk needs root, to mount
a small one; without it, that fault is left out. A sharded run has four shards, every other one has `overlap`, and each
new command has another number of workers. The unbroken run has one.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
from processes import LONGREIN, is_trial, is_worker

from longrein_base.storage import Location
from longrein_experiments.runs.reading import open_run, read_trials

ITERATIONS = {"ppo": 512, "sac": 128}
SETTINGS = {
    "ppo": "num_envs=16 ppo.rollout=32 ppo.epochs=2",
    "sac": "algo=sac num_envs=16 sac.rollout=8 sac.warmup=256 sac.buffer=20000 network.hidden=32,32",
}
FAULTS_IN_A_RUN = 25
KILLS = ["kill the driver", "kill the trial", "kill all of Ray"]
WORKER_HARMS = {"kill a worker": signal.SIGKILL, "freeze a worker": signal.SIGSTOP}
TEARS = {
    "tear a checkpoint": "checkpoints/*/checkpoint_*/state-000.safetensors",
    "tear run.json": "run.json",
    "tear trial.json": "trials/*/trial.json",
    "tear metrics.parquet": "trials/*/metrics.parquet",
}
# Hopper, whose next step hangs when the file `hang` appears.
ENV = """
import os, time, gymnasium

class Hanging(gymnasium.Wrapper):
    def step(self, action):
        if os.path.exists("hang"):
            os.remove("hang")
            time.sleep(1000)
        return self.env.step(action)

def make():
    return Hanging(gymnasium.make("Hopper-v5"))
"""


class Victim:
    def __init__(self, folder: Path, algo: str, seed: int, sharded: bool) -> None:
        self.folder, self.run, self.driver = folder, folder / "disk" / "run", None
        self.settings = ["env=hanging:make", *SETTINGS[algo].split(), "lr_schedule=constant", f"seeds={seed}"]
        self.settings += [f"checkpoint.every={ITERATIONS[algo]}", "health.hang_timeout=5s", "resources.cpus=1"]
        self.settings += ["shards=4", f"overlap={seed % 2 == 0}"] * sharded
        self.sharded, self.workers = sharded, 2
        (folder / "hanging.py").write_text(ENV)

    def start(self, *words: object) -> psutil.Popen:
        with (self.folder / "said.txt").open("a") as said:
            return psutil.Popen([LONGREIN, *map(str, words)], cwd=self.folder, stdout=said, stderr=said)

    def wait(self, condition: Callable[[], object], pause: float = 0.02) -> None:
        deadline = time.monotonic() + 300
        while not condition():
            if self.driver.poll() is not None or time.monotonic() > deadline:
                self.fail("The run did not survive.")
            time.sleep(pause)

    def fail(self, problem: str) -> None:
        raise SystemExit(f"{problem}\n{(self.folder / 'said.txt').read_text()[-3000:]}")

    def saved_steps(self) -> int:
        with suppress(OSError, ValueError):
            return json.loads(next(self.run.glob("trials/*/trial.json"), self.run).read_text())["saved_steps"]
        return 0

    def is_saving(self) -> bool:
        """Tell whether the trial is copying a checkpoint into the run, or the driver is pruning one."""
        with suppress(OSError):
            return any(len(list(folder.iterdir())) < 3 for folder in self.run.glob("checkpoints/*/checkpoint_*"))
        return True

    def go_on(self) -> psutil.Popen:
        """Start the run or resume it. Its budget is set once the faults are over, so it cannot finish before them."""
        if self.sharded and any(self.run.glob("checkpoints/*/checkpoint_*/checkpoint.json")):
            self.workers = {2: 3, 3: 4, 4: 2}[self.workers]
            return self.start("resume", self.run, f"resources.workers={self.workers}")
        workers = ["resources.workers=2"] * self.sharded
        return self.start("train", *self.settings, *workers, "steps=1e9", "--out", self.run)

    def suffer(self, fault: str, moment: str, rng: random.Random) -> None:
        self.driver = self.driver or self.go_on()
        if moment == "at start-up":
            time.sleep(rng.uniform(0, 8))
        else:
            for _ in range(3):  # A torn record reads as 0, so its mending is not yet a new checkpoint.
                before = self.saved_steps()
                self.wait(lambda before=before: self.saved_steps() not in (before, 0))
            time.sleep(rng.uniform(0, 0.5))
        family = self.driver.children(recursive=True)
        trials = [process for process in family if is_trial(process)]
        if moment == "in a save":
            self.wait(self.is_saving, pause=0)

        if fault in WORKER_HARMS:
            rng.choice([process for process in family if is_worker(process)]).send_signal(WORKER_HARMS[fault])
        if fault == "hang":
            (self.folder / "hang").touch()
        if fault == "hang" or fault in WORKER_HARMS:
            return self.wait(lambda: not any(process.is_running() for process in trials))
        if fault == "SIGHUP":
            self.driver.send_signal(signal.SIGHUP)
        elif fault == "fill the disk":
            while self.driver.poll() is None:
                subprocess.run(
                    "cat /dev/zero >> disk/filler; sleep 0.05", shell=True, cwd=self.folder, capture_output=True
                )
            (self.folder / "disk/filler").unlink()
        else:
            chosen = {"kill the trial": trials, "kill the driver": [self.driver]}.get(fault, [*family, self.driver])
            for process in chosen:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        if fault == "kill the trial":
            return time.sleep(1)  # A save that was complete may still be recorded.
        self.driver.wait()
        self.driver = None
        if fault in TEARS:
            file = max(self.run.glob(TEARS[fault]), key=lambda file: file.stat().st_mtime)
            os.truncate(file, rng.randrange(max(file.stat().st_size // 2, 1)))
        return None

    def differences(self, iteration: int) -> list[str]:
        """Finishes the run, and names the arrays in which it differs from an unbroken one."""
        if self.driver:
            self.driver.terminate()
            self.driver.wait()
        folder = open_run(Location.parse(self.run))
        steps, unbroken = (
            f"steps={folder.checkpoints(read_trials(folder)[0])[0].steps + 10 * iteration}",
            self.folder / "u",
        )
        straight = ["train", *self.settings, steps, "checkpoint.every=1h", "resources.workers=1", "--out", unbroken]
        if self.start("resume", self.run, steps).wait() or self.start(*straight).wait():
            self.fail("A run failed.")
        runs = [open_run(Location.parse(path)) for path in (self.run, unbroken)]
        found, expected = (dict(run.checkpoints(read_trials(run)[0])[0].arrays()) for run in runs)
        del expected["history/seconds"]
        return [name for name in expected if not np.array_equal(found[name], expected[name], equal_nan=True)]


@contextmanager
def small_disk(folder: Path) -> Iterator[bool]:
    """Yields whether it could be mounted."""
    folder.mkdir()
    mounted = not subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "small", folder]).returncode
    try:
        yield mounted
    finally:
        if mounted:
            subprocess.run(["umount", "--lazy", folder], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algo", choices=SETTINGS)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sharded", action="store_true")
    args = parser.parse_args()
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # Under nohup, the runs would rightly ignore it too.
    rng, done, exact = random.Random(f"{args.algo} {args.seed}"), Counter[str](), []
    while done.total() < args.faults:
        with tempfile.TemporaryDirectory() as scratch, small_disk(Path(scratch, "disk")) as can_fill:
            victim = Victim(Path(scratch), args.algo, len(exact), args.sharded)
            for _ in range(min(FAULTS_IN_A_RUN, args.faults - done.total())):
                faults = [*KILLS * 2, "hang", "SIGHUP", *TEARS] + ["fill the disk"] * can_fill
                fault = rng.choice(faults + (["kill a worker"] * 20 + ["freeze a worker"] * 4) * args.sharded)
                may_be_early = victim.driver is None and fault in ("kill the driver", "kill all of Ray", "SIGHUP")
                moment = rng.choice(["in training", "in a save"] * 2 + ["at start-up"] * may_be_early)
                victim.suffer(fault, moment, rng)
                done[fault] += 1
                print(f"{done.total():3}  {fault} {moment}, with step {victim.saved_steps():,} saved", flush=True)
            different = victim.differences(ITERATIONS[args.algo])
            exact.append(not different)
            print(f"Arrays that differ from an unbroken run's: {', '.join(different) or 'none'}", flush=True)
    print(dict(sorted(done.items())))
    print(f"After {done.total()} faults, {sum(exact)} of {len(exact)} runs ended with an unbroken run's weights.")
    sys.exit(not all(exact))


if __name__ == "__main__":
    main()
