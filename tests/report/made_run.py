"""A run folder with known numbers, written by the same code that training writes with."""

from pathlib import Path

from longrein_base.storage import Location
from longrein_experiments.runs.metrics import MetricFiles
from longrein_experiments.runs.records import Run, Trial
from longrein_training.checkpoint import Snapshot

SETTINGS = {"env": "Pendulum-v1", "algo": "ppo"}


def make_run(folder):
    launch = {"started": "2026-01-02T03:04:05Z", "changes": {}, "versions": {"jax": "0.10.2"}}
    run = Run(Location.parse(folder), {}, SETTINGS, launches=[launch, launch | {"changes": {"lr": 0.00012345}}])
    run.save()
    return run


def add_trial(run, configuration, seed, score, policies, params=None, columns=None, **fields):
    """It saved each of `policies`, 1,000 steps apart, and its return rose evenly to `score`."""
    steps = 1000 * len(policies)
    fields = {"state": "done", "steps": steps, "saved_steps": steps, "return_mean": score} | fields
    trial = Trial(f"c{configuration}-s{seed}", configuration, seed, params or {}, SETTINGS, **fields)
    run.save_trial(trial)
    for index, policy in enumerate(policies):
        folder = Path(run.checkpoints_folder.path, f"{trial.name}.0.0", f"checkpoint_{index:06}")
        if not folder.exists():
            folder.mkdir(parents=True)
            Snapshot({}, policy, {"steps": 1000 * (index + 1), "return_mean": score}).write(folder)
    metrics = MetricFiles(run.metrics(trial))
    metrics.rows = [
        {"steps": n, "seconds": n / 500, "return_mean": score * n / steps, **(columns or {})}
        for n in range(250, steps + 1, 250)
    ]
    metrics.write()
    return trial
