"""Training on this machine's GPU beside its CPU: rates, copies, and whether a resume is exact. It starts no Ray.

python benchmarks/gpu.py
python benchmarks/gpu.py --playground Go1JoystickFlatTerrain Go1Getup

Without a GPU, the CPU takes both parts. Exits 1 if a case fails or the time runs out; an inexact resume is a result.
"""

import argparse
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import longrein
from longrein_base.storage import Location
from longrein_experiments.console import chatter_to
from longrein_policy.file import read_policy
from longrein_policy.probes import verify
from longrein_training.checkpoint import Checkpoint
from longrein_training.process import SHARED_GPU, usable_cpus

LIMIT_SECONDS = 1200
ITERATIONS = 3  # Before the checkpoint, and again after it.

Figures = dict[str, str]


class Case(NamedTuple):
    needs: str  # A module, without which it is left out.
    settings: dict[str, Any]
    stages: tuple[str, ...] = ("train", "on_cpu", "resume", "recompile")


CHEETAH_SAC = {"env": "HalfCheetah-v5", "algo": "sac", "sac.warmup": 64}
CASES = {
    "PPO, HalfCheetah": Case("mujoco", {"env": "HalfCheetah-v5"}),
    "PPO, 4 shards on CPUs": Case("mujoco", {"env": "HalfCheetah-v5", "shards": 4, "overlap": True}, ("train",)),
    "SAC, HalfCheetah": Case("mujoco", CHEETAH_SAC),
    "SAC, 1,024 wide": Case("mujoco", CHEETAH_SAC | {"network.hidden": [1024, 1024], "sac.batch": 512}),
    "PPO, MJX cartpole": Case(
        "mujoco_playground", {"env": "playground:CartpoleBalance", "num_envs": 2048, "ppo.minibatch": 8192}
    ),
}
TINY = {"env": "Pendulum-v1", "num_envs": 2, "network.hidden": [4], "ppo.rollout": 4, "ppo.minibatch": 8}
TINY_CASES = {"PPO, tiny": Case("gymnasium", TINY)}


def playground_case(task: str) -> Case:
    """It trains on Warp, and its CPU stage takes the checkpoint to the engine that suits a CPU."""
    return Case("mujoco_playground", {"env": f"playground:{task}", "preset": "gpu"})


def go1_cases(gpus: int) -> dict[str, Case]:
    """Give Playground's Go1 on one GPU, beside Brax, and on all of them. A CPU would take too long."""
    go1 = playground_case("Go1JoystickFlatTerrain")
    cases = {"PPO, Go1": go1._replace(stages=("train", "brax"))} if gpus else {}
    if gpus > 1:
        shared_by = 2 ** (gpus.bit_length() - 1)  # They must share 8,192 environments evenly.
        cases[f"PPO, Go1, {shared_by} GPUs"] = Case(go1.needs, go1.settings | {"resources.gpus": shared_by}, ("train",))
    return cases


def gpu_count() -> int:
    """Count JAX's GPUs in another process, so that this one holds none."""
    code = "import jax; print(jax.device_count() * (jax.default_backend() == 'gpu'))"
    return int(subprocess.check_output([sys.executable, "-c", code], env=os.environ | SHARED_GPU).split()[-1])


def train(settings: dict[str, Any], folder: Path, seconds: float) -> Figures:
    """The unbroken run, which leaves the checkpoints that the other stages start from and compare with."""
    start = time.perf_counter()
    with longrein.Trainer(settings | {"steps": 1e9}, seed=0) as trainer:
        advance(trainer)
        figures = {"Seconds to start and compile": f"{time.perf_counter() - start:.1f}"}
        trainer.save(folder / "half")
        advance(trainer)
        trainer.save(folder / "unbroken")
        size = sum(file.stat().st_size for file in (folder / "half").iterdir())
        figures["Steps/s on the device"] = rate(trainer, seconds)
        figures["Host's ms in an iteration"] = f"{host_time(trainer):.1f}"
        return figures | copies_in_iteration(trainer, folder) | {"MB in a checkpoint": f"{size / 1e6:.1f}"}


def resume(settings: dict[str, Any], folder: Path, seconds: float) -> Figures:
    with longrein.Trainer.load(folder / "half") as trainer:
        advance(trainer)
        return {"Resumed in a new process": difference(trainer, folder / "unbroken")}


def recompile(settings: dict[str, Any], folder: Path, seconds: float) -> Figures:
    """A GPU's kernels are chosen by timing them, so a second compilation can round differently."""
    (result,) = resume(settings, folder, seconds).values()
    return {"Resumed and compiled anew": result}


def on_cpu(settings: dict[str, Any], folder: Path, seconds: float) -> Figures:
    verify(read_policy(Checkpoint.open(Location.parse(folder / "half")).policy))
    with longrein.Trainer.load(folder / "half") as trainer:
        figures = {"Restored on the CPU": difference(trainer, folder / "half")}
        advance(trainer)
        figures["Resumed on the CPU"] = difference(trainer, folder / "unbroken")
        return figures | {"Steps/s on the CPU": rate(trainer, seconds)}


def brax(settings: dict[str, Any], folder: Path, seconds: float) -> Figures:
    """Time Brax's PPO on the same task, with Playground's settings, for four stretches of some iterations."""
    from brax_curves import configured, measure, with_brax

    task = settings["env"].removeprefix("playground:")
    config = configured(task, {"num_timesteps": 6_000_000, "num_evals": 5, "num_resets_per_eval": 1})
    _, steps_per_second = measure(partial(with_brax, task, config, 0))
    return {"Steps/s of Brax": f"{steps_per_second:,.0f}"}


STAGES = {stage.__name__: stage for stage in (train, on_cpu, resume, recompile, brax)}


def advance(trainer: longrein.Trainer) -> None:
    for _ in range(ITERATIONS):
        trainer.step()  # It reads the update's metrics, and so waits for the device.


def rate(trainer: longrein.Trainer, seconds: float) -> str:
    start, steps = time.perf_counter(), trainer.steps
    while trainer.steps == steps or time.perf_counter() < start + seconds:
        trainer.step()
    return f"{(trainer.steps - steps) / (time.perf_counter() - start):,.0f}"


def host_time(trainer: longrein.Trainer, iterations: int = ITERATIONS) -> float:
    """Give this thread's CPU time in ms. Waiting for the device takes none, and stepping environments here does."""
    times = []
    for _ in range(iterations):
        start = time.thread_time()
        trainer.step()
        times.append(time.thread_time() - start)
    return 1000 * statistics.median(times)


def difference(trainer: longrein.Trainer, checkpoint: Path) -> str:
    """Between the trainer's whole state and the checkpoint's."""
    trainer.save(checkpoint.with_name("found"))
    found, expected = (Checkpoint.open(Location.parse(p)).arrays() for p in (checkpoint.with_name("found"), checkpoint))
    names = [name for name in expected if not name.startswith("history/")]  # The history holds the clock.
    if all(found[name].tobytes() == expected[name].tobytes() for name in names):
        return "exact"
    largest = max(np.abs(found[name] - expected[name]).max() for name in names if "/params/" in name)
    return f"differs; weights by {largest:.0e}"


def copies_in_iteration(trainer: longrein.Trainer, folder: Path) -> Figures:
    """A direction whose one known copy is not logged is not counted: NumPy reads a CPU's arrays in place."""
    import jax

    known = logged_copies(lambda: np.asarray(jax.device_put(np.ones(3)) + 1), folder / "known.log")
    found = logged_copies(trainer.step, folder / "iteration.log")
    return {f"Copies in an iteration, {way}": str(found[way]) if known[way] else "not counted" for way in found}


def logged_copies(call: Callable[[], object], log: Path) -> dict[str, int]:
    import jax

    with chatter_to(log), jax.transfer_guard("log_explicit"):
        call()
    return {way: log.read_text().count(f"{way} transfer") for way in ("host-to-device", "device-to-host")}


def run_stage(stage: str, cases: dict[str, Case], folder: Path, seconds: float) -> None:
    """Each case's figures are written at once, so that they outlast a later failure or the time limit."""
    for name, case in cases.items():
        if stage not in case.stages:
            continue
        print(f"{stage}: {name}", file=sys.stderr)
        (folder / name).mkdir(exist_ok=True)
        try:
            figures = STAGES[stage](case.settings, folder / name, seconds)
        except Exception:
            traceback.print_exc()
        else:
            (folder / name / f"{stage}.json").write_text(json.dumps(figures))
    if stage == "train":
        import jax

        print(f"Device: {jax.devices()[0].device_kind}. CPU: {usable_cpus()} cores of {platform.machine()}.")
        print(f"Python {platform.python_version()}, JAX {version('jax')}. XLA_FLAGS={os.environ.get('XLA_FLAGS', '')}")


def run_stages(folder: Path, cases: dict[str, Case], gpus: int) -> None:
    """A process for each, since JAX chooses its device once. Only `resume` finds the code that `train` compiled."""
    deadline = time.monotonic() + LIMIT_SECONDS
    for stage in STAGES:
        if not any(stage in case.stages for case in cases.values()):
            continue
        env = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
        env["XDG_CACHE_HOME"] = str(folder / f"cache-{'train' if stage == 'resume' else stage}")
        env["TF_CPP_MIN_LOG_LEVEL"] = "1"  # Copies are logged as warnings.
        if stage == "on_cpu":
            env["JAX_PLATFORMS"] = "cpu"
        command = [sys.executable, *sys.argv, "--stage", stage, "--folder", str(folder), "--gpus", str(gpus)]
        with suppress(subprocess.TimeoutExpired):
            subprocess.run(command, env=env, timeout=deadline - time.monotonic())
        if time.monotonic() > deadline:
            print(f"The {LIMIT_SECONDS} s ran out in the stage {stage}. Try --only.", file=sys.stderr)
            return


def print_table(columns: dict[str, Figures]) -> None:
    print(f"\n| | {' | '.join(columns)} |\n" + "|---" * (len(columns) + 1) + "|")
    for row in dict.fromkeys(row for figures in columns.values() for row in figures):
        print(f"| {row} | {' | '.join(figures.get(row, '') for figures in columns.values())} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the cases whose name holds this text, such as SAC or MJX")
    parser.add_argument("--playground", nargs="+", metavar="TASK", help="these tasks instead, with preset=gpu")
    parser.add_argument("--tiny", action="store_true", help="one toy case, which only shows that the benchmark runs")
    parser.add_argument("--stage", choices=STAGES, help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--gpus", type=int, default=0, help=argparse.SUPPRESS)
    args = parser.parse_args()
    gpus = args.gpus if args.stage or args.tiny else gpu_count()
    offered = {task: playground_case(task) for task in args.playground or ()}
    offered = offered or (TINY_CASES if args.tiny else CASES | go1_cases(gpus))
    chosen = {name: case for name, case in offered.items() if args.only in name}
    cases = {name: case for name, case in chosen.items() if find_spec(case.needs)}
    if args.stage:
        run_stage(args.stage, cases, args.folder, 0 if args.tiny else 5)
        return
    for name in chosen.keys() - cases.keys():
        print(f"Left out: {name}, as {chosen[name].needs} is not installed.", flush=True)
    if not cases:
        parser.error("No case is left to run.")
    with tempfile.TemporaryDirectory() as folder:
        run_stages(Path(folder), cases, gpus)
        columns: dict[str, Figures] = {name: {} for name in cases}
        is_whole = True
        for name, case in cases.items():
            for stage in case.stages:
                if (path := Path(folder, name, f"{stage}.json")).exists():
                    columns[name] |= json.loads(path.read_text())
                else:
                    is_whole = False
                    columns[name]["Failed"] = f"{columns[name].get('Failed', '')} {stage}".strip()
    print_table(columns)
    sys.exit(0 if is_whole else 1)


if __name__ == "__main__":
    main()
