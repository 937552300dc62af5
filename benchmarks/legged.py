"""Times `longrein train` on the examples of Walk and GetUp, and scores them on the maker's unsimplified model.

python benchmarks/legged.py go2 a2 g1 h1 go2_rough go2_get_up --models FOLDER --seeds 1 2

FOLDER has the model files that the examples name. The runs stay in --out, so the same command only scores them again.
The flat Go2 is also scored on the obstacles, which it has never met. It exits 1 if a run misses a target. The times are
meant for two quiet cores.
"""

import argparse
from pathlib import Path

import yaml
from checkouts import THIS, timed_train
from targets import at_least, at_most, exit_on_a_miss

import longrein

MINUTES = {"go2": 3, "a2": 3, "g1": 8, "h1": 15, "go2_rough": 10, "go2_get_up": 10}
QUADRUPED = {"m/s": 0.15, "rad/s": 0.15, "falls": 0.02}
ON_FLAT = {
    "go2": QUADRUPED,
    "a2": QUADRUPED,
    "g1": {"m/s": 0.22, "rad/s": 0.2, "falls": 0.02},
    "h1": {"m/s": 0.25, "falls": 0.05},
}
FALLS = ["side", "back"]
OBSTACLES = [{"blocks": 0.12}, {"stairs_up": 0.1}, {"stairs_down": 0.1}, {"slope_up": 20}, {"slope_down": 20}]


def score(example: str, run: Path, episodes: int) -> None:
    def evaluate(name: str, vary: dict[str, list[object]], **env_kwargs: object) -> list:
        arguments = {"env_kwargs": {"simplify": False, **env_kwargs}, "episodes": episodes, "videos": 0, "seed": 10_000}
        return longrein.evaluate(run, run / name, vary=vary, **arguments).conditions

    if example == "go2_get_up":
        for onto, one in zip(FALLS, evaluate("falls", {"onto": FALLS}), strict=True):
            at_least(f"{run.name}, the share that stood up from its {onto}", one.metrics["success_rate"], 0.95)
        return
    on_flat = evaluate("flat", {"command": [None, [0, 0, 0]]}, terrain="flat")
    for name, one in zip(("random commands", "told to stand"), on_flat, strict=True):
        found = {"m/s": one.metrics["tracking_error"], "rad/s": one.metrics["yaw_error"], "falls": one.termination_rate}
        print(f"{run.name}, {name}:", ", ".join(f"{value:.3f} {unit}" for unit, value in found.items()))
        for unit, limit in ON_FLAT.get(example, {}).items():
            at_most(f"{run.name}, {name}, {unit}", found[unit], limit)
    if example.startswith("go2"):
        on_rough = evaluate("rough", {"terrain": OBSTACLES}, command=[0.6, 0, 0])
        for obstacle, one in zip(OBSTACLES, on_rough, strict=True):
            crossed = one.metrics["success_rate"]
            print(f"{run.name}, {obstacle}: {crossed:.0%} crossed, {one.termination_rate:.0%} fell")
            if example == "go2_rough":
                at_least(f"{run.name}, {obstacle}", crossed, 0.9)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("examples", nargs="+", choices=MINUTES, help="Names of experiment files in examples/.")
    parser.add_argument("--models", type=Path, required=True)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--episodes", type=int, default=50)
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE")
    parser.add_argument("--out", type=Path, default=Path("runs/legged"))
    args = parser.parse_args()
    for example in args.examples:
        file = THIS / "examples" / f"{example}.yaml"
        model = args.models.absolute() / yaml.safe_load(file.read_text())["env_kwargs"]["model"]
        for seed in args.seeds:
            run = args.out / f"{example}-{seed}"
            seconds = timed_train(THIS, [str(file), f"env_kwargs.model={model}", f"seeds={seed}", *args.set], run)
            at_most(f"{run.name}, seconds of training", seconds, 60 * MINUTES[example])
            score(example, run, args.episodes)


if __name__ == "__main__":
    main()
    exit_on_a_miss()
