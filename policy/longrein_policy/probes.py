"""Probes are a few observations stored with their right actions, so that any machine can verify a policy."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from longrein_base.arrays import Array
from longrein_base.errors import InputError
from longrein_policy.heads import BoxHead, Head
from longrein_policy.inputs import Input, Normalizer
from longrein_policy.policy import Policy, Probes

# How far each probe lies from the mean, in deviations. The last ones pass the observation clip and saturate the head.
_SPREADS = np.array([0, 0.3, 1, 1, 1, 3, 10, 100], np.float32)
TOLERANCE = 1e-3  # Relative to an action's scale: far above rounding between machines, far below any real fault.


def probe_observations(inputs: Sequence[Input], normalizer: Normalizer | None, history: int = 1) -> dict[str, Array]:
    """Draw seeded raw observations by input name, from typical to far out. A normaliser's width overrides `history`."""
    rng = np.random.default_rng(0)
    width = sum(spec.width for spec in inputs)
    history = len(normalizer.mean) // width if normalizer else history
    spreads = np.concatenate([np.ones(history - 1, np.float32), _SPREADS])  # The extra rows fill the history.
    count, start, observations = len(spreads), (history - 1) * width, {}
    for spec in inputs:
        if spec.categories:
            values: Array = rng.integers(spec.categories, size=(count, spec.size)) + spec.start
        else:
            values = rng.standard_normal((count, spec.size), np.float32) * spreads[:, None]
            if normalizer:
                part = slice(start, start + spec.size)
                values = normalizer.mean[part] + values * normalizer.std[part]
        observations[spec.name] = values.reshape(count, *spec.shape)
        start += spec.width
    return observations


def episode_actions(policy: Policy, observations: Mapping[str, Array]) -> Array:
    """Feed the rows to the policy as one episode, and return its actions."""
    state, actions = None, []
    for row in zip(*observations.values(), strict=True):
        action, state = policy.step(dict(zip(observations, row, strict=True)), state)
        actions.append(action)
    return np.array(actions)


def with_own_probes(policy: Policy) -> Policy:
    """Add probes whose actions come from this runtime, for weights whose trainer is not at hand."""
    observations = probe_observations(policy.inputs, policy.normalizer, policy.history)
    return replace(policy, probes=Probes(observations, episode_actions(policy, observations)))


def allowed_error(head: Head, actions: Array) -> Array:
    """Compute how far another runtime's result may be from each of these actions."""
    if not isinstance(head, BoxHead):
        return np.zeros(actions.shape)
    size, rounding = np.abs(actions.astype(np.float64)), np.dtype(head.dtype)
    last_place = float(np.finfo(rounding).eps) * size if rounding.kind == "f" else 1
    return TOLERANCE * (np.maximum(head.affine[0].reshape(head.shape), 1) + size) + last_place


def check_actions(policy: Policy, actions: Array, runtime: str) -> None:
    """Refuse `actions`, which `runtime` gave for the policy's probe observations, unless they are the right ones."""
    if policy.probes is None:
        raise InputError("The policy has no probes, so it cannot be verified.")
    expected = policy.probes.actions.astype(np.float64)
    if actions.shape != expected.shape:
        raise InputError(f"{runtime} gives probe actions of shape {actions.shape}, not {expected.shape}.")
    error = np.abs(actions - expected)
    if not (error <= allowed_error(policy.head, expected)).all():
        raise InputError(f"{runtime} does not reproduce the policy's probe actions (off by {error.max():.3g}).")


def verify(policy: Policy) -> None:
    """Refuse a policy that does not give its probes' actions on this machine."""
    check_actions(policy, episode_actions(policy, policy.probes.observations if policy.probes else {}), "This machine")
