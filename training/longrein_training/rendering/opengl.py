"""Draws frames off screen with MuJoCo's own renderer. Run as a module, it tries the backend that is named."""

import copy
import sys
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import Any

import mujoco
import numpy as np

from longrein_training.rendering.camera import HAZE, SIZE, TO_SUN, ZENITH, camera_for, follows, shown_groups
from longrein_training.rendering.meshes import coarsen_meshes
from longrein_training.rendering.raycast import RayCaster, floor_of
from longrein_training.rendering.simulation import Simulation

_SKY = (HAZE + (ZENITH - HAZE) * np.linspace(-0.8, 0.8, SIZE).clip(0)[:, None, None]).astype(np.uint8)  # Bottom up.
_DEFAULT_HEADLIGHT = 0.4
_FOG = mujoco.mjtRndFlag.mjRND_FOG
# The model's fields that decide how things look. A task may change them within an episode.
_LOOKS = ("geom_rgba", "geom_size", "geom_matid", "geom_dataid", "site_rgba", "site_size", "mat_rgba", "tendon_rgba")


@cache
def _context(backend: str) -> Any:
    """Make one GL context for the life of the process, because freeing one can turn another's frames black."""
    return import_module(f"mujoco.{backend}").GLContext(SIZE, SIZE)


class OpenGL:
    """Draws frames of a simulation, and never changes it."""

    def __init__(self, simulation: Simulation, backend: str, full_quality: bool) -> None:
        self._simulation, self._camera, self._gl = simulation, camera_for(simulation), _context(backend)
        self._model = model = copy.copy(simulation.model)
        model.vis.global_.offwidth = model.vis.global_.offheight = SIZE
        self._scene, self._options = mujoco.MjvScene(model, model.ngeom + model.nsite + 1000), mujoco.MjvOption()
        self._options.geomgroup = shown_groups(model)
        model.vis.map.znear = min(model.vis.map.znear, model.stat.meansize / model.stat.extent / 2)  # On wide terrain.
        is_followed, floor = follows(model, self._camera), floor_of(simulation)
        self._needs_sun = not model.nlight or (is_followed and _has_only_lamps(model))
        self._backdrop, self._floor = None, floor
        if is_followed and floor >= 0 and model.geom_matid[floor] < 0:  # Over a blank floor, a robot seems to stay put.
            self._backdrop = RayCaster(simulation, full_quality=False).backdrop
            model.vis.quality.offsamples = 0  # Smoothed edges would keep a dark fringe.
        self._depth = None if full_quality and not self._backdrop else np.empty((SIZE, SIZE), np.float32)
        self._scene.flags[mujoco.mjtRndFlag.mjRND_SKYBOX] = self._depth is None  # With depths, we paint the sky.
        if not full_quality:
            _simplify(model, self._scene)
        self._gl.make_current()
        self._buffers = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_50)
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._buffers)

    def frame(self) -> np.ndarray:
        geoms = self._update_scene()
        pixels = self._render(self._depth)
        if self._depth is not None:
            self._paint_behind(pixels, self._depth, any(geom.rgba[3] < 1 for geom in geoms))
        return pixels[::-1]

    def _update_scene(self) -> Sequence[mujoco.MjvGeom]:
        model, data = self._model, self._simulation.data
        planes = model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE.value
        plane_sizes = model.geom_size[planes]  # `_simplify` may have set these.
        for name in _LOOKS:
            setattr(model, name, getattr(self._simulation.model, name))
        model.geom_size[planes] = plane_sizes
        if self._backdrop:
            model.geom_rgba[self._floor] = 0
        mujoco.mjv_updateScene(model, data, self._options, None, self._camera, mujoco.mjtCatBit.mjCAT_ALL, self._scene)
        geoms = self._scene.geoms[: self._scene.ngeom]
        if self._camera.type != mujoco.mjtCamera.mjCAMERA_FREE:
            _bring_the_scenery_along(model, self._scene, geoms)
        if self._needs_sun:
            _add_sun(self._scene)
        return geoms

    def _render(self, depth: np.ndarray | None) -> np.ndarray:
        """Draw the scene over black, bottom up."""
        pixels, viewport = np.empty((SIZE, SIZE, 3), np.uint8), mujoco.MjrRect(0, 0, SIZE, SIZE)
        self._gl.make_current()
        mujoco.mjr_render(viewport, self._scene, self._buffers)
        mujoco.mjr_readPixels(pixels, depth, viewport, self._buffers)
        return pixels

    def _render_over_white(self) -> np.ndarray:
        """Draw the scene again, without fog, in front of a far wall that shines white."""
        scene, view = self._scene, mujoco.mjv_averageCamera(*self._scene.camera)
        wall, far = scene.geoms[scene.ngeom], 0.9 * view.frustum_far
        axes = np.column_stack([np.cross(view.up, view.forward), view.up, view.forward])
        shape = mujoco.mjtGeom.mjGEOM_BOX, far * np.array([9, 9, 0.01]), view.pos + far * view.forward, axes.ravel()
        mujoco.mjv_initGeom(wall, *shape, np.ones(4, np.float32))
        wall.emission, wall.category, scene.ngeom = 1, mujoco.mjtCatBit.mjCAT_DECOR, scene.ngeom + 1
        has_fog, scene.flags[_FOG] = scene.flags[_FOG], False
        pixels = self._render(None)
        scene.flags[_FOG] = has_fog
        return pixels

    def _paint_behind(self, pixels: np.ndarray, depth: np.ndarray, has_translucent: bool) -> None:
        """Paint the sky, or the whole backdrop, where nothing opaque was drawn in front of it."""
        image, is_empty = _SKY, depth == 1
        is_behind = is_empty
        if self._backdrop:
            view = mujoco.mjv_averageCamera(*self._scene.camera)
            image, floor_depth = (array[::-1] for array in self._backdrop(view))
            is_below = floor_depth * (1 - depth * (1 - view.frustum_near / view.frustum_far)) < view.frustum_near
            is_behind = is_empty | is_below
        if has_translucent:  # They leave no depth. A second picture, over white, tells how much they let through.
            through = (self._render_over_white().astype(np.float32) - pixels).clip(0) / 255
            image = np.where(is_empty[..., None], (pixels + through * image).astype(np.uint8), image)
        np.copyto(pixels.view("V3"), image.view("V3"), where=is_behind[..., None])  # Much faster as three-byte items.

    def close(self) -> None:
        self._gl.make_current()
        self._buffers.free()


def _has_only_lamps(model: mujoco.MjModel) -> bool:
    """Tell whether all lights are lamps, which leave a robot that walks away in the dim default headlight."""
    has_sun = mujoco.mjtLightType.mjLIGHT_DIRECTIONAL.value in model.light_type
    return not has_sun and np.allclose(model.vis.headlight.diffuse, _DEFAULT_HEADLIGHT)


def _add_sun(scene: mujoco.MjvScene) -> None:
    sun = scene.lights[scene.nlight]
    sun.type, sun.dir, sun.headlight, sun.castshadow = mujoco.mjtLightType.mjLIGHT_DIRECTIONAL, -TO_SUN, 0, 0
    sun.ambient, sun.diffuse, sun.specular = np.full(3, 0.15), np.full(3, 0.5), np.full(3, 0.3)
    scene.nlight += 1


def _simplify(model: mujoco.MjModel, scene: mujoco.MjvScene) -> None:
    """Leave out what software GL is slow at: second passes, and finely divided shapes."""
    coarsen_meshes(model)
    for effect in ("SHADOW", "REFLECTION"):
        scene.flags[getattr(mujoco.mjtRndFlag, f"mjRND_{effect}")] = False
    quality = model.vis.quality
    quality.offsamples, quality.shadowsize, quality.numslices, quality.numstacks, quality.numquads = 0, 0, 16, 8, 2
    reach = max(20, 10 * model.stat.extent)
    for plane in np.flatnonzero(model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE.value):
        size, material = model.geom_size[plane], model.geom_matid[plane]
        if not size[:2].any():  # MuJoCo draws an endless plane as 40,000 squares.
            size[:2] = reach
            if material >= 0:
                model.mat_texuniform[material] = True  # Keeps the tiles' size.
        size[2] = max(size[2], size[:2].max() / 12)
    scene.flags[_FOG] = True  # It hides the floor's edge, and distant flicker.
    model.vis.rgba.fog = (*HAZE / 255, 1)
    model.vis.map.fogstart, model.vis.map.fogend = np.array([0.25, 1]) * max(20 / model.stat.extent, 8)


def _bring_the_scenery_along(model: mujoco.MjModel, scene: mujoco.MjvScene, geoms: Sequence[mujoco.MjvGeom]) -> None:
    """Move a wide floor under the camera by whole tiles, which cannot be seen, and the sun's shadows with it.

    A plane is endless to the physics but is drawn finite, and a good HalfCheetah leaves it within seconds.
    """
    eye = scene.camera[0].pos
    for geom in geoms:
        if geom.type == mujoco.mjtGeom.mjGEOM_PLANE and geom.size[:2].min() >= 2 and geom.mat[2, 2] > 0.999:
            tile = np.ones(2)
            if geom.matid >= 0:
                span = 1 if model.mat_texuniform[geom.matid] else geom.size[:2]
                tile = 2 * span / np.maximum(model.mat_texrepeat[geom.matid], 1e-3)
            axes = geom.mat[:, :2]
            geom.pos += axes @ (np.round((eye - geom.pos) @ axes / tile) * tile)
    for light in scene.lights[: scene.nlight]:
        if light.type == mujoco.mjtLightType.mjLIGHT_DIRECTIONAL and not light.headlight:
            in_view = eye + scene.camera[0].forward * min(model.stat.extent, 3)
            light.pos[:2] = in_view[:2] - light.dir[:2] * light.pos[2]


def _try(backend: str) -> None:
    model = mujoco.MjModel.from_xml_string('<mujoco><worldbody><geom size="1" rgba="1 0 0 1"/></worldbody></mujoco>')
    simulation = Simulation(model, mujoco.MjData(model))
    mujoco.mj_forward(model, simulation.data)
    red, green, _ = OpenGL(simulation, backend, full_quality=False).frame()[SIZE // 2, SIZE // 2]
    if red <= green:
        raise RuntimeError("it draws an empty picture")


if __name__ == "__main__":
    try:
        _try(sys.argv[1])
    except Exception as error:
        print(" ".join(str(error).split())[:200])
        sys.exit(1)
