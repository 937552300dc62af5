"""Training speed beside Stable-Baselines3 and SBX, one after another at equal settings.

python benchmarks/train.py ppo
python benchmarks/train.py sac
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from statistics import median

import pyarrow.parquet as pq
from processes import LONGREIN, Measured, measure
from targets import at_least, at_most, exit_on_a_miss

SETTINGS = {
    "ppo": "num_envs=64 ppo.rollout=64 ppo.minibatch=512 ppo.epochs=5 network.hidden=64,64",
    "sac": "num_envs=1 sac.updates_per_step=1 sac.batch=256 sac.warmup=1000 network.hidden=256,256 "
    "network.activation=relu",
}
STEPS = {"ppo": (102_400, 8192), "sac": (4096, 1024)}  # In all, and left out of the steady rate.
# Times the faster peer.
TARGETS = {
    ("ppo", "HalfCheetah-v5"): 5.5,
    ("ppo", "Hopper-v5"): 5.2,
    ("ppo", "Ant-v5"): 4,
    ("sac", "HalfCheetah-v5"): 1.3,
}
PEERS = {"Stable-Baselines3": "stable_baselines3", "SBX": "sbx"}


def longrein(algo: str, env: str, steps: int, skip: int, group: int) -> tuple[float, Measured]:
    """The whole command, through Tune. The rate is by the wall clock, so it includes reports and checkpoints."""
    with tempfile.TemporaryDirectory() as folder:
        settings = f"env={env} algo={algo} preset=none steps={steps} checkpoint.every=5s"
        settings += f" sac.rollout={group}" if algo == "sac" else ""
        run = measure([LONGREIN, "train", *settings.split(), *SETTINGS[algo].split(), "--out", folder])
        rows = pq.read_table(Path(folder, "trials/seed-0/metrics.parquet")).to_pylist()
    first, last = next(row for row in rows if row["steps"] >= skip), rows[-1]
    return (last["steps"] - first["steps"]) / (last["seconds"] - first["seconds"]), run


def peer(library: str, *arguments: object) -> tuple[float, Measured]:
    run = measure([sys.executable, str(Path(__file__).with_name("train_peer.py")), library, *map(str, arguments)])
    return json.loads(run.stdout.splitlines()[-1]), run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algo", choices=SETTINGS)
    parser.add_argument("--env", default="HalfCheetah-v5")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--rounds", type=int, default=1, help="The median of this many is reported.")
    parser.add_argument("--group", type=int, default=1, help="SAC takes this many steps, then as many updates.")
    args = parser.parse_args()
    job = args.algo, args.env, args.steps or STEPS[args.algo][0], STEPS[args.algo][1], args.group

    results: dict[str, list[tuple[float, Measured]]] = {}
    for _ in range(args.rounds):
        results.setdefault("Longrein", []).append(longrein(*job))
        for name, library in (PEERS | {"Physics alone": "physics"} if args.algo == "ppo" else PEERS).items():
            results.setdefault(name, []).append(peer(library, *job))

    rates = {name: median(rate for rate, _ in runs) for name, runs in results.items()}
    fastest = max(rates[name] for name in PEERS)
    print(f"{args.algo.upper()} on {args.env}, {job[2]:,} steps")
    print(f"{'':18} {'steps/s':>8} {'ratio':>6} {'command s':>10} {'peak MB':>8}  each round")
    for name, runs in results.items():
        seconds, peak = median(run.seconds for _, run in runs), max(run.peak_mb for _, run in runs)
        each = " ".join(f"{rate:,.0f}" for rate, _ in runs)
        print(f"{name:18} {rates[name]:8,.0f} {rates[name] / fastest:6.2f} {seconds:10.1f} {peak:8,.0f}  {each}")
    at_most("The trial's peak memory, MB", max(max(run.trial_mb) for _, run in results["Longrein"]), 1500)
    at_least("Times the faster peer", rates["Longrein"] / fastest, TARGETS.get((args.algo, args.env), 1))


if __name__ == "__main__":
    main()
    exit_on_a_miss()
