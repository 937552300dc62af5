"""Keeps the browsers' scene and cameras in step with a simulation."""

from typing import Any

import mujoco
import numpy as np
from mjviser import ViserMujocoScene

from longrein_base.arrays import Array
from longrein_experiments.viewing.live import Live
from longrein_training.rendering.camera import camera_for, shown_groups
from longrein_training.rendering.simulation import Simulation

_FOLLOW, _STAY = "Follow the robot", "Stay in place"
_DEGREES_IN_VIEW = 60
_SCENERY = (  # mjviser reads these only when it builds the scene.
    *("body_pos", "body_quat", "hfield_data", "mat_rgba", "geom_dataid", "geom_matid"),
    *(f"{kind}_{field}" for kind in ("geom", "site") for field in ("pos", "quat", "size", "rgba")),
)


class Scene(ViserMujocoScene):
    """Follows the robot, where mjviser would follow the first body, and stays with a camera of the model."""

    def __init__(self, server: Any, live: Live) -> None:
        super().__init__(server, live.model, num_envs=1)
        self._live, self._tracked_body_id = live, live.robot
        self._scenery = self._scenery_now()
        if (groups := shown_groups(live.model).astype(bool).tolist()) != self.geom_groups_visible:
            self.geom_groups_visible = groups
            self.rebuild_visual_handles()
        self._cameras = {live.model.camera(index).name or f"camera {index}": index for index in range(live.model.ncam)}
        self._view = camera_for(Simulation(live.model, live.data))
        self._placed: dict[int, str] = {}  # The choice that each browser's camera was last set for.

    def add_camera_choice(self) -> None:
        own = [_FOLLOW, _STAY] if self._live.robot else [_STAY]
        self._choice = self.server.gui.add_dropdown("Camera", [*own, *self._cameras])

    def draw(self) -> None:
        model, data, robot, choice = self._live.model, self._live.data, self._live.robot, self._choice.value
        camera = self._cameras.get(choice)
        travels = choice == _FOLLOW or (camera is not None and model.body_rootid[model.cam_bodyid[camera]] == robot)
        self.camera_tracking_enabled = bool(travels)  # The scene then moves, so that the robot is at its origin.
        origin = data.xpos[robot] if travels else np.zeros(3)
        with self.server.atomic():
            for number, client in self.server.get_clients().items():
                if camera is not None:
                    _, up, backward = data.cam_xmat[camera].reshape(3, 3).T
                    eye = data.cam_xpos[camera] - origin
                    _place(client.camera, eye, eye - backward, up, model.cam_fovy[camera])
                elif self._placed.get(number) != choice:
                    target = (data.xpos[robot] if robot else self._view.lookat) - origin
                    _place(client.camera, target - _offset(self._view), target, np.array([0, 0, 1]), _DEGREES_IN_VIEW)
                self._placed[number] = choice
            self.update_from_mjdata(data)

    def renew_scenery(self) -> None:
        """Build the scene again if the task has changed the model, as by moving a goal or choosing other terrain."""
        if (scenery := self._scenery_now()) != self._scenery:
            self._scenery = scenery
            self.rebuild_visual_handles()

    def _scenery_now(self) -> list[bytes]:
        return [getattr(self._live.model, name).tobytes() for name in _SCENERY]


def _offset(view: mujoco.MjvCamera) -> Array:
    """Compute the vector from a free camera to the point that it looks at."""
    azimuth, elevation = np.radians([view.azimuth, view.elevation])
    return view.distance * np.cos(elevation) * np.array([np.cos(azimuth), np.sin(azimuth), np.tan(elevation)])


def _place(camera: Any, eye: Array, target: Array, up: Array, degrees: float) -> None:
    camera.position, camera.look_at, camera.up_direction, camera.fov = eye, target, up, np.radians(degrees)
