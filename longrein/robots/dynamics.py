"""Randomises a legged robot's friction, payload, delay and gains, so that its policy can leave the simulator."""

from collections.abc import Sequence
from numbers import Real

import numpy as np

from longrein.robots.joints import Joints
from longrein_base.arrays import Array
from longrein_base.errors import InputError
from longrein_training.envs.tasks.simulations import Simulations

MAX_DELAY = 0.05  # Seconds.


def check_number(value: object, argument: str, low: float, high: float) -> None:
    """Refuse a task's argument that is neither None nor a number from `low` to `high`."""
    if value is not None and not (isinstance(value, Real) and low <= float(value) <= high):
        raise InputError(f"{argument!r} must be a number from {low:g} to {high:g}, not {value!r}.")


def check_numbers(values: object, argument: str, count: int, meaning: str) -> None:
    """Refuse a task's argument that is neither None nor so many finite numbers."""
    items = list(values) if isinstance(values, list | tuple | np.ndarray) else []
    are_numbers = all(isinstance(one, Real) and abs(float(one)) < 1e6 for one in items)
    if values is not None and not (are_numbers and len(items) == count):
        raise InputError(f"{argument!r} must be [{meaning}], not {values!r}.")


class Dynamics:
    """Draws for each episode the friction of `geoms`, a payload on `body`, the motors' delay, and factors on kp and kd.

    `payloads` is the payload's range in kg. Of the first three, those in `given` that are not None are fixed.
    With `slippery`, training draws a low friction far more often than evaluation does.
    """

    def __init__(
        self,
        geoms: Sequence[int],
        body: int,
        payloads: tuple[float, float],
        given: Sequence[float | None],
        slippery: bool = False,
    ) -> None:
        check_number(given[0], "friction", 0, 100)
        check_number(given[1], "payload", -1e6, 1e6)
        check_number(given[2], "delay", 0, MAX_DELAY)
        self._geoms, self._body, self._given, self._slippery = list(geoms), body, given, slippery
        self._low, self._high = [0.4, payloads[0], 0, 0.85, 0.7], [1.2, payloads[1], 0.02, 1.15, 1.5]

    def randomize(self, sim: Simulations, ids: Array, rng: np.random.Generator, joints: Joints) -> Array:
        """Set the dynamics of these simulations, and return the five values of each."""
        values = rng.uniform(self._low, self._high, (len(ids), 5))
        if self._slippery and sim.training:
            values[:, 0] = 0.35 + (self._high[0] - 0.35) * rng.random(len(ids)) ** 2
        for column, value in enumerate(self._given):
            if value is not None:
                values[:, column] = value
        friction, payload, delay, stiffness, damping = values.T[..., None]
        sim.expand("geom_friction")[ids[:, None], self._geoms, 0] = friction
        sim.expand("body_mass")[ids, self._body] = sim.model.body_mass[self._body] + payload[:, 0]
        joints.randomize(sim, ids, stiffness, damping, delay)
        return values
