"""Trains the examples of Walk and GetUp, and scores them on the maker's unsimplified model.

python benchmarks/legged.py go2 g1 go2_rough go2_get_up --models FOLDER --seeds 1 2

FOLDER has the model files that the examples name. Policies stay in --out, so the same command only scores them again.
Each flat Go2 is also scored on the obstacles, which it has never met.
"""

import argparse
import time
from pathlib import Path

import yaml

import longrein
from longrein_base.storage import Location
from longrein_policy.file import save_policy

EXAMPLES = Path(__file__).parents[1] / "examples"
FALLS = ["side", "back", None]
OBSTACLES = [{"blocks": 0.12}, {"stairs_up": 0.1}, {"stairs_down": 0.1}, {"slope_up": 20}, {"slope_down": 20}]


def train(example: str, models: Path, seed: int, file: Path) -> None:
    experiment = yaml.safe_load((EXAMPLES / f"{example}.yaml").read_text())
    experiment["env_kwargs"]["model"] = str(models.absolute() / experiment["env_kwargs"]["model"])
    wall, cpu = time.perf_counter(), time.process_time()
    with longrein.Trainer(experiment, seed) as trainer:
        while not trainer.done:
            trainer.step()
        save_policy(trainer.policy(), Location.parse(file))
        print(
            f"  {trainer.steps:,} steps in {time.perf_counter() - wall:.0f} s, {time.process_time() - cpu:.0f} s of CPU"
        )


def score(example: str, file: Path, episodes: int) -> None:
    def evaluate(name: str, vary: dict[str, list[object]], **env_kwargs: object) -> list:
        arguments = {"env_kwargs": {"simplify": False, **env_kwargs}, "episodes": episodes, "videos": 0, "seed": 10_000}
        result = longrein.evaluate(file, file.with_name(f"{file.stem}-{name}"), vary=vary, **arguments)
        return result.conditions or result.policies

    if example.endswith("get_up"):
        for onto, one in zip(FALLS, evaluate("falls", {"onto": FALLS}), strict=True):
            print(f"  dropped onto {onto or 'anything'}: {one.metrics['success_rate']:.0%} stood up")
        return
    on_flat = evaluate("flat", {"command": [None, [0, 0, 0]]}, terrain="flat")
    for name, one in zip(("random commands", "told to stand"), on_flat, strict=True):
        errors = f"{one.metrics['tracking_error']:.3f} m/s, {one.metrics['yaw_error']:.3f} rad/s"
        print(f"  {name}: {errors}, {one.termination_rate:.0%} fell", flush=True)
    if example.startswith("go2"):
        for obstacle, one in zip(
            OBSTACLES, evaluate("rough", {"terrain": OBSTACLES}, command=[0.6, 0, 0]), strict=True
        ):
            print(f"  {obstacle}: {one.metrics['success_rate']:.0%} crossed, {one.termination_rate:.0%} fell")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("examples", nargs="+", help="Names of experiment files in examples/.")
    parser.add_argument("--models", type=Path, required=True)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--episodes", type=int, default=100)
    parser.add_argument("--out", type=Path, default=Path("runs/legged"))
    args = parser.parse_args()
    for example in args.examples:
        for seed in args.seeds:
            print(f"{example}, seed {seed}", flush=True)
            file = args.out / f"{example}-{seed}.safetensors"
            if not file.exists():
                train(example, args.models, seed, file)
            score(example, file, args.episodes)


if __name__ == "__main__":
    main()
