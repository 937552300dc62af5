"""Refuses a trial that is too large, before it starts."""

import math
from itertools import pairwise

import psutil

from longrein_base.errors import InputError
from longrein_policy.file import MAX_BYTES
from longrein_training.obs.encoders import convolutions
from longrein_training.obs.view import View
from longrein_training.settings.schema import Settings
from longrein_training.trial_spec import TrialSpec

_BYTES_PER_WEIGHT = 32  # The weight, Adam's moments, its gradient, and the copies that an update and a save make.


def check_policy_size(trial: TrialSpec) -> None:
    """Refuse a new actor that a policy file cannot hold."""
    weights = _actor_weights(trial)
    if not trial.init_policy and 4 * weights > MAX_BYTES:
        raise InputError(
            f"The actor would have {weights:,} weights, and a policy file holds {MAX_BYTES // 4:,}. "
            "Lower 'network.hidden'."
        )


def check_memory(trial: TrialSpec, available: float | None = None) -> None:
    """Refuse a rollout, a replay buffer or networks that the memory cannot hold."""
    settings, obs, available = trial.settings, trial.obs, available or psutil.virtual_memory().total
    critic_widths = [*settings.network.critic_widths, 1]
    frame_bytes = sum(image.nbytes for image in obs.layout.images.values())
    # A rollout is held several times over, and the critic runs on all of it at once.
    step_bytes = 16 * trial.transition_width + 4 * max(len(obs.critic.columns), *critic_widths) + 4 * frame_bytes
    weights = _actor_weights(trial) + _weights(obs.critic, settings, critic_widths)
    # A gradient step holds each convolution's patches and their gradients.
    layers = [*convolutions(obs.actor, settings)[0], *convolutions(obs.critic, settings)[0]]
    patches = sum(math.prod(layer.output_shape[:2]) * layer.weight[..., 0].size for layer in layers)
    needs = {
        f"'num_envs' or '{settings.algo}.rollout'": settings.iteration_steps * step_bytes,
        f"'{settings.algo}.buffer'": settings.algorithm.buffer_size * (4 * trial.transition_width + frame_bytes),
        "'network.hidden' or 'network.critic_hidden'": _BYTES_PER_WEIGHT * weights,
        "the size of a batch, or 'network.conv'": 12 * patches * settings.algorithm.batch_size,
    }
    if (needed := sum(needs.values())) > 0.9 * available:
        raise InputError(
            f"Each trial would need {needed / 1e9:,.1f} GB, and there are {available / 1e9:,.1f} GB of memory. "
            f"Lower {max(needs, key=needs.__getitem__)}."
        )


def _actor_weights(trial: TrialSpec) -> int:
    return _weights(trial.obs.actor, trial.settings, [*trial.settings.network.hidden, trial.head.width])


def _weights(view: View, settings: Settings, later_widths: list[int]) -> int:
    layers, width = convolutions(view, settings)
    gates, widths = {"none": 0, "gru": 3, "lstm": 4}[settings.network.memory], [width, *later_widths]
    dense = sum((inputs + 1) * outputs for inputs, outputs in pairwise(widths))
    return sum(layer.weight.size + layer.bias.size for layer in layers) + dense + 2 * gates * widths[-2] ** 2
