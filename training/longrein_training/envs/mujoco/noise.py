"""Reads and checks the observation noise that a MujocoTask declares."""

from collections.abc import Sequence

import numpy as np

from longrein_base.arrays import Array
from longrein_base.errors import InputError, did_you_mean
from longrein_policy.inputs import Input
from longrein_training.envs.tasks.task import MujocoTask


def half_widths(task: MujocoTask, inputs: Sequence[Input]) -> dict[Input, Array]:
    """Give the noise's half-widths for each noisy array, in its shape. A group may be a dict of several arrays."""
    found = {}
    for group, half_width in task.noise.items():
        for member in _members(group, inputs):
            try:
                found[member] = np.broadcast_to(np.asarray(half_width, np.float64), member.shape)
            except (ValueError, TypeError):
                raise InputError(f"noise[{group!r}] must be a number, or an array of shape {member.shape}.") from None
    return {member: found[member] for member in inputs if member in found}


def check_noise(task: MujocoTask, inputs: Sequence[Input]) -> None:
    """Refuse noise for a group that is not among the arrays of the whole observation."""
    for group in task.noise:
        if not _members(group, inputs):
            hint = did_you_mean(str(group), [member.name for member in inputs])
            raise InputError(f"The task's `noise` names {group!r}, which the observation lacks.{hint}")


def _members(group: str, inputs: Sequence[Input]) -> list[Input]:
    return [member for member in inputs if f"{member.name}.".startswith(f"{group}.")]
