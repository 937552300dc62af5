"""Whether a sweep's cost for each trial grows with its size: 20 tiny trials, then 200."""

import json
import subprocess
import sys
import tempfile
import time

TINY = {"env": "Pendulum-v1", "steps": 16, "num_envs": 1, "network.hidden": [], "ppo": {"rollout": 16, "epochs": 1}}


def one_sweep(trials: int) -> None:
    import resource

    import longrein

    sweep = {"params": {"lr": {"loguniform": [1e-4, 1e-2]}}, "samples": trials}
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        longrein.train({**TINY, "sweep": sweep}, folder)
        middle = time.perf_counter()
        longrein.status(folder)
        times = middle - start, time.perf_counter() - middle
    print(json.dumps([*times, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024]))


def main() -> None:
    print(f"{'trials':>6} {'s a trial':>10} {'status ms':>10} {'ms a trial':>11} {'driver MB':>10}")
    for trials in (20, 200):
        done = subprocess.run([sys.executable, __file__, str(trials)], capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(done.stderr[-2000:])
        seconds, status, memory = json.loads(done.stdout)
        print(f"{trials:6} {seconds / trials:10.2f} {1e3 * status:10.0f} {1e3 * status / trials:11.1f} {memory:10.0f}")


if __name__ == "__main__":
    one_sweep(int(sys.argv[1])) if sys.argv[1:] else main()
