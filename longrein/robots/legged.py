"""Rotations and foot sensors for the tasks of legged robots, for many simulations at once."""

from collections.abc import Mapping, Sequence

import mujoco
import numpy as np
from numpy.typing import ArrayLike

from longrein_base.arrays import Array
from longrein_base.errors import InputError
from longrein_training.envs.tasks.simulations import Simulations

# A contact sensor's fields, its way to reduce the contacts, and its number of slots.
_COUNT, _NET_FORCE = (1, 0, 1), (2, 3, 1)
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
    """Reads the contacts, positions and velocities of feet: the named geoms, and then the named bodies.

    `bodies` may map each name to the point of that body to follow, such as the middle of its sole. With `forces`, it
    reads those too. It adds sensors to `spec`, so make it before compiling.
    """

    def __init__(
        self,
        spec: mujoco.MjSpec,
        geoms: Sequence[str] = (),
        bodies: Sequence[str] | Mapping[str, ArrayLike] = (),
        forces: bool = False,
    ) -> None:
        start, kinds = spec.compile().nsensordata, mujoco.mjtObj
        points = bodies if isinstance(bodies, Mapping) else dict.fromkeys(bodies, (0, 0, 0))
        touching = [*((kinds.mjOBJ_GEOM, name) for name in geoms), *((kinds.mjOBJ_XBODY, name) for name in points)]
        if missing := [name for name in geoms if not spec.geom(name)] + [
            name for name in points if not spec.body(name)
        ]:
            raise InputError(f"The model has no foot named {missing[0]!r}.")
        sites = [spec.body(name).add_site(name=f"foot {name}", pos=point, group=5) for name, point in points.items()]
        moving = [*touching[: len(geoms)], *((kinds.mjOBJ_SITE, site.name) for site in sites)]
        for part, (kind, name) in zip(touching, moving, strict=True):
            _add_contact_sensor(spec, *part, _COUNT)
            spec.add_sensor(type=mujoco.mjtSensor.mjSENS_FRAMEPOS, objtype=kind, objname=name)
            spec.add_sensor(type=mujoco.mjtSensor.mjSENS_FRAMELINVEL, objtype=kind, objname=name)
        for part in touching if forces else ():
            _add_contact_sensor(spec, *part, _NET_FORCE)
        end = start + 7 * len(touching)
        self._columns, self._forces = slice(start, end), slice(end, end + 3 * len(touching)) if forces else None

    def contact(self, sim: Simulations) -> Array:
        """Tell which feet touch something, as [simulations, feet] of bool."""
        return self._read(sim)[..., 0] > 0

    def position(self, sim: Simulations) -> Array:
        """Give the feet's positions [simulations, feet, 3], in the world's frame."""
        return self._read(sim)[..., 1:4]

    def velocity(self, sim: Simulations) -> Array:
        """Give the feet's velocities [simulations, feet, 3], in the world's frame."""
        return self._read(sim)[..., 4:]

    def force(self, sim: Simulations) -> Array:
        """Give the net contact force on each foot [simulations, feet, 3], in the world's frame."""
        if self._forces is None:
            raise InputError("To read the feet's forces, make them with Feet(..., forces=True).")
        return -sim.sensordata[:, self._forces].reshape(sim.nsim, -1, 3)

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


def _add_contact_sensor(spec: mujoco.MjSpec, kind: mujoco.mjtObj, name: str, form: tuple[int, int, int]) -> None:
    spec.add_sensor(type=mujoco.mjtSensor.mjSENS_CONTACT, objtype=kind, objname=name).intprm[:3] = form
