"""Lays the ground of a legged robot, and tells its height."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real

import mujoco
import numpy as np

from longrein_base.arrays import Array
from longrein_base.errors import InputError
from longrein_training.envs.tasks.simulations import Simulations

# At the last level: the heights of blocks and stairs as shares of a cell's width, and slopes in degrees.
HARDEST = {"blocks": 0.5, "stairs_up": 0.42, "stairs_down": 0.42, "slope_up": 25.0, "slope_down": 25.0}
LEVELS = 8
_KINDS = np.array([0, 1, 2, 3, 4, 0, 1, 3])  # In training, the three hardest kinds have twice the simulations.
_CELLS, _SAMPLES = 25, 5  # Along a tile's side, and along a cell's.
_START = 1.5  # The level square on which a robot starts reaches so many cells from the middle.
_SCAN = np.stack(np.meshgrid(np.linspace(-1.5, 1.5, 7), np.linspace(-1, 1, 5), indexing="ij"), -1).reshape(-1, 2)
_CORNER = np.array([[-0.5, -0.5], [-0.5, 0.5], [0.5, -0.5], [0.5, 0.5]])  # The cells that meet at a corner.
_NEIGHBOURS = np.array([[2, 3, 0, 1], [1, 0, 3, 2], [3, 2, 1, 0]])  # Of each of those: along x, along y, and across.
_ANYTHING = 2**31 - 1


class Terrain:
    """Adds the ground to `spec`. Make it before compiling.

    `kind` is "flat", "rough" or one obstacle, such as {"stairs_up": 0.1}, in metres or degrees. Rough ground has a
    tile for each kind of HARDEST and each level, and a simulation has one tile at a time, with its start in the middle.
    `cell` is the width of a block or a stair. With `boxes`, one obstacle has upright faces, which a height field lacks.
    `soles` lists each foot's geoms. They then meet upright faces on every tile, at little cost: see `follow`.
    """

    def __init__(
        self,
        spec: mujoco.MjSpec,
        kind: str | Mapping[str, float] = "flat",
        cell: float = 0.3,
        boxes: bool = False,
        soles: Sequence[Sequence[mujoco.MjsGeom]] = (),
    ) -> None:
        self.is_flat, self.cell = kind == "flat", cell
        self.reach = math.inf if self.is_flat else (_CELLS / 2 - 2) * cell  # A robot beyond this has crossed its tile.
        first, shapes = len(spec.worldbody.geoms), [] if self.is_flat else _shapes(kind, cell)
        self._tiles = np.array([_tile(*shape, cell, seed) for seed, shape in enumerate(shapes)], np.float32)
        self._tiles.flags.writeable = False
        self._first_field = len(spec.hfields)
        self._is_stepped = np.array(["slope" not in name for name, _ in shapes])
        self._followers = slice(0)  # Of the mocap bodies.
        if self.is_flat:
            _add_ground(spec.worldbody, type=mujoco.mjtGeom.mjGEOM_PLANE, size=[0, 0, 1])
        elif boxes and len(shapes) == 1 and self._is_stepped[0]:
            self._add_boxes(spec)
        else:
            self._add_fields(spec)
            if soles:
                self._add_followers(spec, soles)
        self.geoms = np.arange(first, len(spec.worldbody.geoms))  # The world's geoms come first in a model.

    def spawn(self, sim: Simulations, ids: Array, rng: np.random.Generator, level: Array) -> Array:
        """Give these simulations a tile at their `level`, from 0 to 1. Return the height of its middle.

        In training a simulation keeps to one kind, so that its level says how well it does on that kind.
        """
        if len(self._tiles) > 1:
            kind = _KINDS[ids % len(_KINDS)] if sim.training else rng.integers(len(HARDEST), size=len(ids))
            row = np.clip(level * LEVELS, 0, LEVELS - 1).astype(int)
            sim.expand("geom_dataid")[ids, self.geoms[0]] = self._first_field + kind * LEVELS + row
        if self._followers.stop:
            is_stepped = self._is_stepped[self._tile(sim)[ids, 0]]
            sim.expand("geom_conaffinity")[ids, self.geoms[0]] = np.where(is_stepped, 1, _ANYTHING)
        return self.height(sim, np.zeros((sim.nsim, 1, 2)))[ids, 0]

    def follow(self, sim: Simulations, feet: Array) -> None:
        """Move four unseen boxes to the cells around each of `feet` [simulations, soles, 3]. Call it before each step.

        On blocks and stairs the soles touch these and not the height field, up whose risers they could slide.
        """
        if self._followers.stop:
            corners = np.floor(feet[:, :, None, :2] / self.cell) + 0.5
            cells = self.cell * (corners + _CORNER)
            tops = self.height(sim, cells.reshape(sim.nsim, -1, 2)).reshape(cells.shape[:3])
            # A box reaches under neighbours that are no lower, or a foot that lands hard would stick between them.
            under_x, under_y, under_both = (tops[..., others] >= tops for others in _NEIGHBOURS)
            under = np.stack([under_x, under_y & (under_both | ~under_x)], -1)
            middles = self.cell * (corners + 2 * _CORNER * ~under)
            tops = np.where(self._is_stepped[self._tile(sim)][..., None], tops, -10 * self.cell)
            places = np.concatenate([middles, tops[..., None]], -1)
            sim.mocap_pos[:, self._followers] = places.reshape(sim.nsim, -1, 3)

    def height(self, sim: Simulations, points: Array) -> Array:
        """Give the ground's height [simulations, points] below points [simulations, points, 2 or 3]."""
        if self.is_flat:
            return np.zeros(points.shape[:2])
        side = _CELLS * _SAMPLES
        samples = np.clip(np.nan_to_num(points[..., :2]) * (_SAMPLES / self.cell) + side / 2, 0, side - 1).astype(int)
        return self._tiles[self._tile(sim), samples[..., 1], samples[..., 0]]

    def scan(self, sim: Simulations, position: Array, quaternion: Array) -> Array:
        """Give a body's height over a grid [simulations, 7, 5] that turns with it: back to front, right to left.

        The points are half a cell apart.
        """
        w, x, y, z = quaternion.T
        heading = np.exp(1j * np.arctan2(2 * (w * z + x * y), 1 - 2 * (y * y + z * z)))
        offsets = self.cell * heading[:, None] * (_SCAN @ [1, 1j])
        points = position[:, None, :2] + np.stack([offsets.real, offsets.imag], -1)
        return (position[:, 2:] - self.height(sim, points)).reshape(-1, 7, 5)

    def is_crossed(self, position: Array) -> Array:
        """Tell which positions [simulations, 2 or 3] are near their tile's edge, where an episode must be truncated."""
        return np.abs(position[:, :2]).max(1) > self.reach

    def _tile(self, sim: Simulations) -> Array:
        """Give the index of each simulation's tile [simulations, 1]."""
        if len(self._tiles) == 1:
            return np.zeros((sim.nsim, 1), int)
        return sim.expand("geom_dataid")[:, self.geoms[:1]] - self._first_field

    def _add_fields(self, spec: mujoco.MjSpec) -> None:
        side = _CELLS * _SAMPLES
        half = (side - 1) / 2 * self.cell / _SAMPLES
        for index, tile in enumerate(self._tiles):
            size = [half, half, tile.max(), self.cell]
            spec.add_hfield(name=f"terrain {index}", nrow=side, ncol=side, size=size, userdata=tile.ravel())
        tallest = self._tiles.max((1, 2)).argmax()  # The geom keeps the bounds of the field that it is compiled with.
        _add_ground(spec.worldbody, type=mujoco.mjtGeom.mjGEOM_HFIELD, hfieldname=f"terrain {tallest}")

    def _add_followers(self, spec: mujoco.MjSpec, soles: Sequence[Sequence[mujoco.MjsGeom]]) -> None:
        first, size = spec.compile().nmocap, self.cell * np.array([1, 1, 0.5])
        self._followers = slice(first, first + len(soles) * len(_CORNER))
        for index, sole in enumerate(soles):
            bit = 2 << index  # Each sole has boxes of its own, since those of two feet may be in one place.
            for geom in sole:
                geom.contype, geom.conaffinity = bit, 0
            for _ in _CORNER:
                body = spec.worldbody.add_body(mocap=True, pos=[0, 0, -self.cell])
                box = _add_ground(body, type=mujoco.mjtGeom.mjGEOM_BOX, size=size, pos=[0, 0, -size[2]], mass=0)
                box.contype, box.conaffinity, box.group = 0, bit, 5

    def _add_boxes(self, spec: mujoco.MjSpec) -> None:
        for (row, column), top in np.ndenumerate(self._tiles[0, ::_SAMPLES, ::_SAMPLES]):
            x, y = (np.array([column, row]) - _CELLS // 2) * self.cell
            size = np.array([self.cell, self.cell, top + self.cell]) / 2
            box = _add_ground(spec.worldbody, type=mujoco.mjtGeom.mjGEOM_BOX, size=size, pos=[x, y, top - size[2]])
            box.rgba[:3] *= 1 + 0.2 * math.sin(6 * top / self.cell)  # Level faces would all look alike.


def _add_ground(body: mujoco.MjsBody, **shape: object) -> mujoco.MjsGeom:
    """Add a geom that touches whatever touches anything, whatever the model's defaults are."""
    geom = body.add_geom(contype=_ANYTHING, conaffinity=_ANYTHING, condim=3, group=0, priority=0, **shape)
    geom.friction[0], geom.material, geom.rgba = 1, "", [0.55, 0.6, 0.66, 1]
    return geom


def _shapes(kind: object, cell: float) -> list[tuple[str, float]]:
    """List the kind and the size of each tile."""
    if kind == "rough":
        sizes = {name: size * (1 if "slope" in name else cell) for name, size in HARDEST.items()}
        return [(name, size * level / LEVELS) for name, size in sizes.items() for level in range(1, LEVELS + 1)]
    if isinstance(kind, Mapping) and len(kind) == 1:
        ((name, size),) = kind.items()
        if name in HARDEST and isinstance(size, Real) and 0 < float(size) <= (60 if "slope" in name else 2 * cell):
            return [(name, float(size))]
    raise InputError(
        f"'terrain' cannot be {kind!r}. It is flat, rough, or one of {', '.join(HARDEST)} with a size, as in "
        f"{{stairs_up: 0.1}}: up to {2 * cell:.2g} m, or 60 degrees."
    )


def _tile(kind: str, size: float, cell: float, seed: int) -> Array:
    """Make the heights [y, x] of one tile. The lowest is 0, as in a height field."""
    along = (np.arange(_CELLS * _SAMPLES) + 0.5) / _SAMPLES - _CELLS / 2
    out = np.maximum(np.maximum.outer(np.abs(along), np.abs(along)) - _START, 0)  # Cells beyond the start.
    if kind == "blocks":
        heights = np.random.default_rng(seed).uniform(0, size, (_CELLS, _CELLS))
        heights = np.where(out > 0, np.kron(heights, np.ones((_SAMPLES, _SAMPLES))), size / 2)
    else:
        rise = np.ceil(out) * size if "stairs" in kind else out * cell * math.tan(math.radians(size))
        heights = rise if kind.endswith("up") else -rise
    return heights - heights.min()
