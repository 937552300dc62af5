"""Seconds for a whole evaluation of three short episodes, in local processes and on a Ray that is started for it.

    python benchmarks/evaluate.py [--repeats 3]

The two take turns, each in a new Python, so that imports count.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import longrein

EVALUATE = "longrein.evaluate(sys.argv[1], sys.argv[2], episodes=3, videos=0)"
WAYS = {
    "local processes": EVALUATE,
    "embedded Ray": f"from longrein_cluster.runtime.connect import connect\nwith connect(): {EVALUATE}",
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=3)
    repeats, seconds = parser.parse_args().repeats, {way: [] for way in WAYS}
    with tempfile.TemporaryDirectory() as folder:
        with longrein.Trainer({"env": "Pendulum-v1", "steps": 1e4}) as trainer:
            trainer.save(policy := Path(folder, "checkpoint"))
        for repeat in range(repeats):
            for way, code in WAYS.items():
                start, out = time.perf_counter(), Path(folder, f"{way} {repeat}")
                command = [sys.executable, "-c", f"import sys, longrein\n{code}", policy, out]
                subprocess.run(command, check=True, capture_output=True)
                seconds[way].append(time.perf_counter() - start)
    for way, times in seconds.items():
        print(f"{way:16}{median(times):6.1f} s   ({min(times):.1f} to {max(times):.1f})")


if __name__ == "__main__":
    main()
