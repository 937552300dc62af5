"""Train a control policy on any cluster, stop it anywhere and lose nothing, run it on any CPU.

Names load on first use, so `load_policy` on a policy file needs only NumPy and safetensors.
"""

from importlib import import_module

TYPE_CHECKING = False  # Importing `typing` would delay the command line's handling of Ctrl-C.
if TYPE_CHECKING:
    from typing import Any

    from longrein._convert import export as export
    from longrein._convert import load_policy as load_policy
    from longrein._evaluate import evaluate as evaluate
    from longrein._serve import serve_app as serve_app
    from longrein._train import resume as resume
    from longrein._train import train as train
    from longrein._trainer import Trainer as Trainer
    from longrein_base.errors import InputError as InputError
    from longrein_base.errors import LongreinError as LongreinError
    from longrein_cluster.tuning.trainable import Trainable as Trainable
    from longrein_experiments.runs.status import status as status
    from longrein_policy.policy import Policy as Policy
    from longrein_serving.client import Client as Client
    from longrein_serving.guard import serve_guard as serve_guard
    from longrein_training.envs.tasks.simulations import Simulations as Simulations
    from longrein_training.envs.tasks.task import MujocoTask as MujocoTask

_HOMES = {
    "Client": "longrein_serving.client",
    "InputError": "longrein_base.errors",
    "LongreinError": "longrein_base.errors",
    "MujocoTask": "longrein_training.envs.tasks.task",
    "Policy": "longrein_policy.policy",
    "Simulations": "longrein_training.envs.tasks.simulations",
    "Trainable": "longrein_cluster.tuning.trainable",
    "Trainer": "longrein._trainer",
    "evaluate": "longrein._evaluate",
    "export": "longrein._convert",
    "load_policy": "longrein._convert",
    "resume": "longrein._train",
    "serve_app": "longrein._serve",
    "serve_guard": "longrein_serving.guard",
    "status": "longrein_experiments.runs.status",
    "train": "longrein._train",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> "Any":
    if name == "robots":
        return import_module("longrein.robots")
    if name not in _HOMES:
        raise AttributeError(f"module 'longrein' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
