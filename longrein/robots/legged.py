"""Rotations and foot sensors for the tasks of legged robots, for many simulations at once."""

from collections.abc import Sequence

import mujoco
import numpy as np

from longrein_base.arrays import Array
from longrein_training.envs.tasks.simulations import Simulations

_SENSORS = {  # For each foot, with 1, 3 and 3 values.
    "contact": mujoco.mjtSensor.mjSENS_CONTACT,
    "position": mujoco.mjtSensor.mjSENS_FRAMEPOS,
    "velocity": mujoco.mjtSensor.mjSENS_FRAMELINVEL,
}
_NEXT, _PREVIOUS = np.array([[1, 2, 0], [2, 0, 1]])  # Of each axis.
# Gravity's direction is (2wy - 2xz, -2wx - 2yz, 2xx + 2yy - 1). As a matrix product, that takes few NumPy calls.
_FACTORS = np.array([0, 1, 0, 2, 1, 2]), np.array([2, 3, 1, 3, 1, 2])  # Of wy, xz, wx, yz, xx and yy.
_GRAVITY_TERMS = np.array([[2.0, 0, 0], [-2, 0, 0], [0, -2, 0], [0, -2, 0], [0, 0, 2], [0, 0, 2]])
_UP = np.array([0.0, 0, 1])


def to_local(quaternion: Array, vector: Array) -> Array:
    """Express a world vector [..., 3] in the frame of a body whose orientation is `quaternion` [..., 4], w first."""
    w, axis = quaternion[..., :1], quaternion[..., 1:]
    turned = 2 * _cross(np.asarray(vector), axis)
    return vector + w * turned + _cross(turned, axis)


def _cross(a: Array, b: Array) -> Array:
    """Compute `np.cross`, which takes several times as long for few simulations."""
    return a.take(_NEXT, -1) * b.take(_PREVIOUS, -1) - a.take(_PREVIOUS, -1) * b.take(_NEXT, -1)


def gravity_direction(quaternion: Array) -> Array:
    """Give the direction of gravity in the body's frame, as an IMU does. It is (0, 0, -1) while the body is level."""
    products = quaternion.take(_FACTORS[0], -1) * quaternion.take(_FACTORS[1], -1)
    return products.dot(_GRAVITY_TERMS) - _UP


class Feet:
    """Reads the contacts, positions and velocities of the named geoms.

    It adds sensors to `spec`, so make it before compiling.
    """

    def __init__(self, spec: mujoco.MjSpec, geoms: Sequence[str]) -> None:
        start = spec.compile().nsensordata
        for geom in geoms:
            for name, kind in _SENSORS.items():
                sensor = spec.add_sensor(type=kind, objtype=mujoco.mjtObj.mjOBJ_GEOM, objname=geom)
                if name == "contact":
                    sensor.intprm[:3] = 1, 0, 1  # The number of contacts; not reduced; one slot.
        self._columns = slice(start, start + 7 * len(geoms))

    def contact(self, sim: Simulations) -> Array:
        """Tell which feet touch something, as [simulations, feet] of bool."""
        return self._read(sim)[..., 0] > 0

    def position(self, sim: Simulations) -> Array:
        """Give the feet's positions [simulations, feet, 3], in the world's frame."""
        return self._read(sim)[..., 1:4]

    def velocity(self, sim: Simulations) -> Array:
        """Give the feet's velocities [simulations, feet, 3], in the world's frame."""
        return self._read(sim)[..., 4:]

    def update_air_time(self, sim: Simulations, air_time: Array, seconds: float) -> Array:
        """Advance `air_time` [simulations, feet], an array of `sim.memory`, by a step of `seconds`.

        Return the time that each foot which has just landed was in the air, and 0 for the others.
        """
        contact = self.contact(sim)
        landed = air_time * contact
        air_time[:] = (air_time + seconds) * ~contact
        return landed

    def _read(self, sim: Simulations) -> Array:
        return sim.sensordata[:, self._columns].reshape(sim.nsim, -1, 7)
