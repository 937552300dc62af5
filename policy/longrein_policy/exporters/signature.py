"""Define the inputs and outputs of every exported graph, and check that a graph gives the policy's probe actions."""

import json
from collections.abc import Callable, Sequence

import numpy as np

from longrein_base.arrays import Array
from longrein_base.errors import InputError, LongreinError
from longrein_policy.exporters.summary import summarize
from longrein_policy.heads import BoxHead, Head
from longrein_policy.inputs import Input
from longrein_policy.policy import Policy
from longrein_policy.probes import check_actions

GUARD = "longrein_guard"  # Begins the name of each ONNX node that replaces a result for an unusable observation.
METADATA_KEY = "longrein"  # Under it, an ONNX graph holds the summary of its policy.
CONTROLLER_KEY = "longrein_controller"  # An ONNX graph with this metadata has a controller's inputs and outputs.
FIXED = "longrein_fixed"  # Begins the name of each ONNX node that takes an array of a layer with nothing to train.


def metadata(policy: Policy) -> str:
    return json.dumps(summarize(policy))


def names(policy: Policy) -> tuple[list[str], list[str]]:
    """Return the names of the graph's inputs and of its outputs."""
    inputs = [spec.name for spec in policy.inputs]

    def free(name: str) -> str:
        return free(f"{name}_") if name in inputs else name

    if policy.state_size:
        return [*inputs, free("state")], [free("action"), free("next_state")]
    return inputs, [free("action")]


def example(policy: Policy, batch: int, row: int = 0) -> list[Array]:
    """Build the graph's inputs for an episode's start, by repeating one probe `batch` times."""
    if policy.probes is None:
        raise InputError("The policy has no probes, so its export cannot be verified.")
    probes = ((policy.probes.observations[spec.name][row : row + 1], spec) for spec in policy.inputs)
    inputs = [np.repeat(probe, batch, 0).astype(np.int64 if spec.categories else np.float32) for probe, spec in probes]
    return [*inputs, np.zeros((batch, policy.state_size), np.float32)] if policy.state_size else inputs


def one_hot_table(spec: Input) -> tuple[Array, Array]:
    """Return, for each feature of a discrete input, which element it reads and the value at which it is 1."""
    values = [np.arange(low, low + count) for low, count in zip(spec.start, spec.categories, strict=True)]
    return np.repeat(np.arange(spec.size), spec.categories), np.concatenate(values)


def invalid_action(head: Head) -> Array:
    """Choose what a graph gives for an unusable observation: NaN, or a whole number that no action can be.

    Its type is that of the graph's action, which is int64 if the actions leave no value of their own type free.
    """
    if np.dtype(head.dtype).kind == "f":
        return np.array(np.nan, head.dtype)
    if isinstance(head, BoxHead):
        low, high = np.rint(head.low.min()), np.rint(head.high.max())
    else:
        low, high = min(head.start), np.add(head.start, head.categories).max() - 1
    limits = np.iinfo(head.dtype)
    if limits.min < low:
        return np.array(limits.min, head.dtype)
    if high < limits.max < 2**63:
        return np.array(limits.max, head.dtype)
    return np.array(-(2**63), np.int64)


def check_graph(policy: Policy, run: Callable[[list[Array]], Sequence[Array]], runtime: str) -> None:
    """Run the probes through a graph as one episode, at two batch sizes, neither of which it was built with."""
    for batch in (1, 3):
        state, actions = example(policy, batch)[len(policy.inputs) :], []
        for row in range(len(policy.probes.actions) if policy.probes else 0):
            action, *state = run([*example(policy, batch, row)[: len(policy.inputs)], *state])
            actions.append(action[-1])
        check_export(policy, np.array(actions), runtime)


def check_export(policy: Policy, actions: Array, runtime: str) -> None:
    """Fail an export that gives other actions than the probes'. That is our fault, and not the input's."""
    try:
        check_actions(policy, actions, runtime)
    except InputError as error:
        raise LongreinError(f"{error} Nothing was written.") from None
