"""Return against training time on HalfCheetah-v5, for Longrein's preset and its peers' defaults, as a plot.

python benchmarks/race.py ppo --seconds 40 --plot docs/images/race-ppo.png --set seeds=7,8,9
python benchmarks/race.py sac --seconds 800 --plot docs/images/race-sac.png

Each library has the same seconds and cores. A return is the mean of the last 32 training episodes.
SAC must reach 5,000 five times as soon as SBX's SAC. A peer that never does counts with the seconds that it was given.
"""

import argparse
import itertools
import json
import math
import multiprocessing
import time
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np
import pyarrow.parquet as pq
from matplotlib.figure import Figure
from targets import at_least, exit_on_a_miss

import longrein
from longrein_training.configure.text import read_assignments
from longrein_training.rollout.episodes import RECENT_EPISODES

ENV, SEED, MARK = "HalfCheetah-v5", 1, 5000
PEERS = {
    "ppo": {"SBX": "sbx.PPO", "Stable-Baselines3": "stable_baselines3.PPO"},
    "sac": {"SBX, SAC": "sbx.SAC", "SBX, TQC": "sbx.TQC"},
}
Curve = list[tuple[float, int, float]]  # Seconds, steps, return.


def peer(kind: str, algo: str, seconds: float, file: Path) -> None:
    """With its defaults, and for PPO the normalisation that its own docs ask for on MuJoCo."""
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    envs = make_vec_env(ENV, seed=SEED)
    model = resolve_name(kind)("MlpPolicy", VecNormalize(envs) if algo == "ppo" else envs, seed=SEED)
    curve: Curve = []
    start = time.perf_counter()

    def watch(*_: Any) -> bool:
        if model.num_timesteps % 1000 == 1 and model.ep_info_buffer:
            score = float(np.mean([episode["r"] for episode in model.ep_info_buffer][-RECENT_EPISODES:]))
            curve.append((time.perf_counter() - start, model.num_timesteps, score))
        return time.perf_counter() - start < seconds

    model.learn(10**8, watch)
    file.write_text(json.dumps(curve))


def seconds_to_mark(curve: Curve, otherwise: float) -> float:
    return next((seconds for seconds, _, score in curve if score >= MARK), otherwise)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algo", choices=PEERS)
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--plot", required=True)
    parser.add_argument("--out", type=Path, default="runs/race", help="Whatever is here already is not run again.")
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()
    given = {"env": ENV, "algo": args.algo, "seeds": SEED, **read_assignments(args.set)}
    curves: dict[str, Curve] = {}
    for trial in longrein.train(given, args.out / f"{args.algo}-{ENV}").trials:
        rows = [row for row in pq.read_table(trial.metrics).to_pylist() if row["return_mean"]]
        curves[f"Longrein, seed {trial.seed}"] = [(r["seconds"], int(r["steps"]), r["return_mean"]) for r in rows]
    for name, kind in PEERS[args.algo].items():
        if not (file := args.out / f"{kind}.json").exists():
            process = multiprocessing.get_context("spawn").Process(
                target=peer, args=(kind, args.algo, args.seconds, file)
            )
            process.start()
            process.join()
        curves[name] = json.loads(file.read_text())

    figure = Figure((6.4, 3.6), dpi=110, layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "Seconds of training", "ylabel": "Return"})
    dashes, colors = itertools.cycle(["-", "--", ":"]), iter(["C1", "C2"])
    for name, whole in curves.items():
        curve = [point for point in whole if point[0] <= args.seconds]
        style = {"color": "C0", "linestyle": next(dashes)} if name.startswith("Longrein") else {"color": next(colors)}
        axes.plot(*np.array(curve).T[::2], label=name, linewidth=2, **style)
        passed = next((f"after {t:,.0f} s and {n:,} steps" for t, n, score in curve if score >= MARK), "never")
        print("{}: {:,.0f} s, {:,} steps, return {:,.0f}; reached {:,} {}".format(name, *curve[-1], MARK, passed))
    axes.set(title=f"{args.algo.upper()} on {ENV}", xlim=(0, args.seconds))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(args.plot)
    if args.algo == "sac":
        slowest = max(seconds_to_mark(curve, math.inf) for name, curve in curves.items() if name.startswith("Longrein"))
        theirs = seconds_to_mark(curves["SBX, SAC"], curves["SBX, SAC"][-1][0])
        at_least(f"Times as soon at {MARK:,} as SBX's SAC", theirs / slowest, 5)


if __name__ == "__main__":
    main()
    exit_on_a_miss()
