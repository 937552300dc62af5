"""Tune a learning rate during training, with Ray Tune's own population based training.

python examples/pbt.py

At each interval, the worst trials take over the checkpoints of the best, and go on from them with a changed `lr`.
"""

from pathlib import Path

from ray import tune
from ray.tune.schedulers import PopulationBasedTraining

import longrein


def train_population(settings: dict, size: int, interval: int, folder: Path) -> tune.ResultGrid:
    """Train `size` trials, and compare them every `interval` steps of the environment."""
    rates = tune.loguniform(1e-5, 1e-2)
    scheduler = PopulationBasedTraining(
        time_attr="steps",
        perturbation_interval=interval,
        hyperparam_mutations={"lr": rates},
        synch=True,  # Compare the trials at equal steps, even if they cannot all run at once.
    )
    space = settings | {
        "lr": rates,
        "lr_schedule": "constant",  # The scheduler is the schedule.
        "seeds": tune.grid_search(list(range(size))),
        "checkpoint.every": interval,  # A trial also reports there, so it is compared at exactly those steps.
    }
    return tune.Tuner(
        longrein.Trainable,
        param_space=space,
        tune_config=tune.TuneConfig(metric="return_mean", mode="max", scheduler=scheduler, reuse_actors=True),
        run_config=tune.RunConfig(storage_path=str(folder.resolve())),
    ).fit()


if __name__ == "__main__":
    results = train_population({"env": "Pendulum-v1", "steps": 100_000}, 4, 20_000, Path("runs/pbt"))
    best = results.get_best_result()
    print(f"Return {best.metrics['return_mean']:.0f} with lr={best.config['lr']:.2g}: {best.checkpoint.path}")
