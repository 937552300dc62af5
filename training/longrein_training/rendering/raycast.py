"""Draws frames with no GL library: MuJoCo casts rays at the geoms, and NumPy shades them over a chequered floor."""

import mujoco
import numpy as np

from longrein_training.rendering.camera import HAZE, SIZE, TO_SUN, ZENITH, camera_for, groups_of_geoms, shown_groups
from longrein_training.rendering.simulation import Simulation

_FLOOR = np.array([118, 136, 156], np.float32)
_SHADOW_CELLS = 96


class RayCaster:
    """Draws frames of a simulation, and never changes it."""

    def __init__(self, simulation: Simulation, full_quality: bool) -> None:
        model = simulation.model
        self._simulation, self._camera, self._scene = simulation, camera_for(simulation), mujoco.MjvScene(model, 0)
        self._samples = 2 if full_quality else 1  # Along each side of a pixel.
        self._tints, self._groups = _texture_tints(model), shown_groups(model)
        visible = self._groups[groups_of_geoms(model)].astype(bool)
        self._floor = floor_of(simulation)
        self._shapes = visible & (np.arange(model.ngeom) != self._floor)
        self._tile = 2.0 ** round(np.log2(np.clip(model.stat.meansize * 2, 0.02, 1)))

    def frame(self) -> np.ndarray:
        model, data = self._simulation.model, self._simulation.data
        mujoco.mjv_updateCamera(model, data, self._camera, self._scene)
        eye, axes, ticks, rays = self._rays(mujoco.mjv_averageCamera(*self._scene.camera))
        image, depth = self._background(eye, rays)
        rows, columns = np.nonzero(self._near_shapes(eye, axes, ticks))
        directions = rays[:, rows, columns].T.astype(float, order="C")
        geoms, distances, normals = self._cast(eye, directions)
        hit = (geoms >= 0) & (geoms != self._floor) & (distances < depth[rows, columns])
        colours = _colours(model, self._tints)
        image[:, rows[hit], columns[hit]] = _shade(colours[geoms[hit]], normals[hit], directions[hit]).T
        if self._samples > 1:
            image = np.mean([image[:, y::2, x::2] for y in (0, 1) for x in (0, 1)], axis=0)
        return np.stack(list(image.astype(np.uint8)), axis=-1)

    def backdrop(self, view: mujoco.MjvGLCamera) -> tuple[np.ndarray, np.ndarray]:
        """Draw the sky and the shadowed floor [y, x, 3] for another renderer, and give the floor's depth."""
        eye, _, _, rays = self._rays(view)
        image, depth = self._background(eye, rays)
        return np.stack(list(image.astype(np.uint8)), axis=-1), depth

    def _rays(self, view: mujoco.MjvGLCamera) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Compute the eye, its axes, the pixels' offsets along them, and each pixel's direction [3, y, x]."""
        eye, axes = view.pos.astype(float), np.array([np.cross(view.forward, view.up), view.up, view.forward])
        ticks = np.linspace(-1, 1, SIZE * self._samples, dtype=np.float32) * view.frustum_top / view.frustum_near
        rays = np.stack([right * ticks + (forward - up * ticks)[:, None] for right, up, forward in axes.T])
        return eye, axes, ticks, rays

    def _cast(self, origin: np.ndarray, directions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Find each ray's geom (-1 for none), its distance in lengths of the ray, and the normal there."""
        count = len(directions)
        geoms, distances, normals = np.empty(count, np.int32), np.empty(count), np.empty(3 * count)
        if count:
            scene = self._simulation.model, self._simulation.data
            rays = origin, directions.ravel(), self._groups, True, -1
            mujoco.mj_multiRay(*scene, *rays, geoms, distances, normals, count, mujoco.mjMAXVAL)
        return geoms, distances, normals.reshape(count, 3)

    def _near_shapes(self, eye: np.ndarray, axes: np.ndarray, ticks: np.ndarray) -> np.ndarray:
        """Mark the pixels that some geom's bounding box covers. Only those need a ray."""
        model, data = self._simulation.model, self._simulation.data
        signs = np.indices((2, 2, 2)).reshape(3, 8).T * 2 - 1
        boxes = model.geom_aabb[self._shapes, None]
        corners = (boxes[..., :3] + boxes[..., 3:] * signs) @ data.geom_xmat[self._shapes].reshape(-1, 3, 3).mT
        seen = (corners + data.geom_xpos[self._shapes, None] - eye) @ axes.T  # [geom, corner, right/up/forward]
        mask = np.zeros((len(ticks), len(ticks)), bool)
        for right, up, forward in seen[(seen[..., 2] > 0).any(axis=1)].mT:
            if forward.min() <= 0:  # It reaches behind the camera.
                return ~np.zeros_like(mask)
            left, top, end, bottom = np.searchsorted(
                ticks, [extreme(side / forward) for extreme in (np.min, np.max) for side in (right, -up)]
            )
            mask[top:bottom, left:end] = True
        return mask

    def _background(self, eye: np.ndarray, rays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Draw the sky and the floor [3, y, x], and give how far the floor is along each ray."""
        level = self._simulation.data.geom_xpos[self._floor, 2] if self._floor >= 0 else np.inf
        if eye[2] <= level:
            height = np.linspace(0.7, 0, rays.shape[1], dtype=np.float32)[:, None] + np.zeros_like(rays[2])
            return HAZE[:, None, None] + (ZENITH - HAZE)[:, None, None] * height, np.full_like(height, np.inf)
        image = HAZE[:, None, None] + (ZENITH - HAZE)[:, None, None] * np.clip(rays[2] * 2, 0, 1)
        depth = np.float32(eye[2] - level) / np.maximum(-rays[2], 1e-4)
        below = (rays[2] < 0).any(axis=1)
        if below.sum() > 1:
            x, y = rays[:2, below] * depth[below] + eye[:2, None, None].astype(np.float32)
            across, along = x / self._tile, y / self._tile
            # Even tiles alone seem to stand still or run backwards under a fast robot; broad patches do not.
            light = 1 + 0.2 * _stripes(across) * _stripes(along) + 0.06 * (np.sin(across / 2) + np.sin(along / 2))
            light *= 1 - 0.45 * self._shadow(x, y, level)
            clearness = 1 / (1 + np.square(depth[below] / (30 * self._tile)))
            image[:, below] += (_FLOOR[:, None, None] * light - image[:, below]) * clearness
        return image, depth

    def _shadow(self, x: np.ndarray, y: np.ndarray, level: float) -> np.ndarray:
        """Estimate from a coarse grid of rays how much sun the moving geoms hide from these points of the floor."""
        model, data = self._simulation.model, self._simulation.data
        moving, shadow = self._shapes & (model.body_weldid[model.geom_bodyid] > 0), np.zeros_like(x)
        if not moving.any():
            return shadow
        centres, radii = data.geom_xpos[moving], 1.3 * model.geom_rbound[moving, None]
        spots = centres[:, :2] - (centres[:, 2:] - level) * TO_SUN[:2] / TO_SUN[2]
        low, high = (spots - radii).min(axis=0), (spots + radii).max(axis=0)
        grid = np.meshgrid(*np.linspace(low, high, _SHADOW_CELLS).T, level, indexing="ij")
        points = np.stack(grid, axis=-1).reshape(-1, 3)
        sun = points.mean(axis=0) + TO_SUN * 100 * model.stat.extent
        geoms = self._cast(sun, points - sun)[0]
        cover = np.pad(((geoms >= 0) & moving[geoms]).reshape(_SHADOW_CELLS, -1).astype(np.float32), 2)
        for _ in range(2):  # A blur along each axis.
            cover = ((cover[:-2] + cover[1:-1] + cover[2:]) / 3).T
        inside = (x > low[0]) & (x < high[0]) & (y > low[1]) & (y < high[1])
        cells = (np.stack([x[inside], y[inside]], axis=-1) - low) / (high - low) * (_SHADOW_CELLS - 1) + 1
        (u, v), (i, j) = (cells % 1).T, cells.astype(int).T
        near, far = (cover[row, j] * (1 - v) + cover[row, j + 1] * v for row in (i, i + 1))
        shadow[inside] = near * (1 - u) + far * u
        return shadow


def floor_of(simulation: Simulation) -> int:
    """Find the first geom that is a level plane, or -1."""
    planes = simulation.model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE.value
    floors = np.flatnonzero(planes & (simulation.data.geom_xmat[:, 8] > 0.999))
    return int(floors[0]) if len(floors) else -1


def _stripes(position: np.ndarray) -> np.ndarray:
    """Make a square wave from -1 to 1, softened by each pixel's width so that distant tiles do not flicker."""
    width = sum(np.abs(slope) for slope in np.gradient(position)) + np.float32(1e-6)
    half = position / 2
    triangle = 2 * np.abs(half - np.floor(half) - 0.5) - 0.5
    return np.clip(2 * triangle / width, -1, 1) * np.clip(1.5 - width, 0, 1)


def _shade(colours: np.ndarray, normals: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """Light the colours by the sun with a highlight, a headlight and ambient light."""
    to_eye = -directions / np.linalg.norm(directions, axis=1, keepdims=True)
    halfway = to_eye + TO_SUN
    halfway /= np.linalg.norm(halfway, axis=1, keepdims=True)
    light = 0.27 + 0.65 * np.maximum(normals @ TO_SUN, 0) + 0.3 * np.abs(np.vecdot(normals, to_eye))
    highlight = 0.25 * np.maximum(np.vecdot(normals, halfway), 0) ** 32
    return 255 * np.minimum(colours * light[:, None] + highlight[:, None], 1)


def _colours(model: mujoco.MjModel, tints: np.ndarray) -> np.ndarray:
    """Find each geom's colour [geom, 3], which a task may change at any step."""
    colours, users = model.geom_rgba[:, :3].copy(), model.geom_matid >= 0
    own, materials = colours[users], model.geom_matid[users]
    is_default = (own == 0.5).all(axis=1, keepdims=True)  # A geom's own colour wins.
    colours[users] = np.where(is_default, model.mat_rgba[materials, :3], own) * tints[materials]
    return colours


def _texture_tints(model: mujoco.MjModel) -> np.ndarray:
    """Reduce each material's texture to its mean [material, 3], or to white if it has none."""
    tints = np.ones((model.nmat, 3))
    for material, texture in enumerate(model.mat_texid[:, mujoco.mjtTextureRole.mjTEXROLE_RGB]):
        if texture >= 0:
            start, channels = model.tex_adr[texture], model.tex_nchannel[texture]
            size = model.tex_width[texture] * model.tex_height[texture] * channels
            tints[material] = model.tex_data[start : start + size].reshape(-1, channels)[::7, :3].mean(axis=0) / 255
    return tints
