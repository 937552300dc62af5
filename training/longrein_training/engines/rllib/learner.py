"""Defines the functions that run inside an RLlib learner."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch

from longrein_base.arrays import Array
from longrein_base.errors import InputError
from longrein_training import process
from longrein_training.algorithms.sac.buffer import Transitions
from longrein_training.engines.rllib import private
from longrein_training.state import Subtree, flatten

_OPTIMIZERS = {"policy": "actor_lr", "qf": "critic_lr", "qf_twin": "critic_lr", "alpha": "alpha_lr"}


def on_learners(learners: Any, function: Callable[..., Any], **arguments: Any) -> list[Any]:
    """Call a function, such as one of those below, on each learner of a group."""
    results = list(learners.foreach_learner(partial(function, **arguments)))
    for result in results:
        if not result.ok:
            raise result.get()
    return [result.get() for result in results]


def _module(learner: Any) -> Any:
    return learner.module[DEFAULT_MODULE_ID].unwrapped()


def _host(tensors: Mapping[Any, Any]) -> dict[Any, Any]:
    """Copy nested tensors to NumPy arrays."""
    return {
        name: _host(value) if isinstance(value, Mapping) else value.detach().cpu().numpy().copy()
        for name, value in tensors.items()
    }


def use_threads(learner: Any, count: int) -> None:
    torch.set_num_threads(count)


def set_std(learner: Any, std: float) -> None:
    """Set the standard deviation of PPO's actions, if they are continuous."""
    if (log_std := private.log_std(_module(learner))) is not None:
        log_std.data.fill_(math.log(std))


def prepare(learner: Any, lr: float, own_rates: list[str], seed: int) -> None:
    """Seed an iteration and set its learning rates, but for `own_rates`, which the user has set in RLlib's options."""
    torch.manual_seed(seed)
    process.seed_global_generators(seed)
    for name, optimizer in learner.get_optimizers_for_module(DEFAULT_MODULE_ID):
        if _OPTIMIZERS.get(name) not in own_rates:
            for group in optimizer.param_groups:
                group["lr"] = lr


def update_sac(learner: Any, batches: Transitions[Array], steps: int) -> Any:
    """Take a gradient step on each batch of [update, sample, ...]. RLlib moves the targets once in each `update`."""
    ones = np.ones(batches.reward.shape[1], np.float32)
    for obs, next_obs, action, reward, terminated in zip(*batches, strict=True):
        columns = {Columns.OBS: obs, Columns.NEXT_OBS: next_obs, Columns.ACTIONS: action}
        columns |= {Columns.REWARDS: reward[:, 0], Columns.TERMINATEDS: terminated[:, 0]}
        batch = SampleBatch({**columns, "weights": ones, "n_step": ones})
        results = learner.update(
            batch=MultiAgentBatch({DEFAULT_MODULE_ID: batch}, len(ones)),
            timesteps={"num_env_steps_sampled_lifetime": steps},
        )
    return results


def weights(learner: Any) -> dict[str, Array]:
    return _host(_module(learner).state_dict())


def save(learner: Any) -> dict[str, Array]:
    optimizers = learner.get_optimizers_for_module(DEFAULT_MODULE_ID)
    moments = {name: optimizer.state_dict()["state"] for name, optimizer in optimizers}
    return flatten(
        _host({"weights": _module(learner).state_dict(), "optimizers": moments, **private.coefficients(learner)})
    )


def restore(learner: Any, saved: Mapping[str, Array]) -> InputError | None:
    """Load a saved state, or give an error if its weights do not fit."""
    tensors = {name: torch.tensor(array) for name, array in saved.items()}
    try:
        _module(learner).load_state_dict(dict(Subtree(tensors, "weights")))
    except RuntimeError as error:
        return InputError(f"The checkpoint's weights do not fit. Has the environment or RLlib changed? {error}")
    for name, coefficient in private.coefficients(learner).items():
        coefficient.data.copy_(tensors[name])
    for name, optimizer in learner.get_optimizers_for_module(DEFAULT_MODULE_ID):
        moments: dict[int, dict[str, Any]] = {}
        for key, tensor in Subtree(tensors, f"optimizers/{name}").items():
            index, moment = key.split("/")
            moments.setdefault(int(index), {})[moment] = tensor
        optimizer.load_state_dict({**optimizer.state_dict(), "state": moments})
    return None
