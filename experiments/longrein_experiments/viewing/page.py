"""Serves mjviser's scene and a panel of controls. The browser draws, so this process needs no OpenGL."""

import io
import logging
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from queue import SimpleQueue
from typing import Any

import mujoco
import numpy as np
import viser

from longrein_experiments.evaluation.conditions import condition_text
from longrein_experiments.evaluation.targets import EvalTarget
from longrein_experiments.viewing.following import describe
from longrein_experiments.viewing.live import Live
from longrein_experiments.viewing.number_field import NumberField
from longrein_experiments.viewing.scene import Scene

_PUSHES = {"Ahead": (1, 0), "Back": (-1, 0), "Left": (0, 1), "Right": (0, -1)}
_COMMAND_LIMITS = {"Forward m/s": 1.5, "Sideways m/s": 1.0, "Yaw rad/s": 1.5}
FIRST_PUSH = 0.4  # In m/s. A walking policy has usually been trained to withstand that.


class _Server(viser.ViserServer):
    def request_share_url(self, verbose: bool = True) -> None:
        """Do nothing, since any client could otherwise open a public tunnel to this server."""


class Page:
    """Shows a `Live`. viser calls back on threads of its own, so buttons only queue their work for `take_input`."""

    def __init__(self, live: Live, target: EvalTarget, host: str, port: int) -> None:
        self.is_paused, self.trial, self._live = False, target.trial, live
        self._queued: SimpleQueue[Callable[[], None]] = SimpleQueue()
        # It would log a traceback for each spare connection that a browser opens and never uses.
        logging.getLogger("websockets.server").setLevel(logging.CRITICAL)
        with redirect_stdout(io.StringIO()):  # Its banner.
            self.server = _Server(host, port, label=target.name, verbose=False)
        gui: Any = self.server.gui  # viser declares that the values of its fields cannot be set.
        gui.configure_theme(control_layout="collapsible", show_logo=False, show_share_button=False)
        self._scene = Scene(self.server, live)
        self._mouse, self._announced_falls = self._scene.enable_perturbation(), 0

        self._pause = self._on_click(gui.add_button("Pause"), self._toggle_pause)
        self._on_click(gui.add_button("Reset"), live.reset)
        # Text fields, not Markdown, so that a name stays text.
        self._fields = {name: gui.add_text(name, text, disabled=True) for name, text in self._status(1).items()}
        if target.changes:
            gui.add_text("Changed", condition_text(target.changes), multiline=True, disabled=True)
        self._scene.add_camera_choice()
        self._speeds: list[NumberField] = []
        if live.command() is not None:
            with gui.add_folder("Command"):
                self._steer = gui.add_checkbox("Steer", False, hint="Take the command over from the task.")
                self._speeds = [NumberField(gui, name, -limit, limit) for name, limit in _COMMAND_LIMITS.items()]
                self._on_click(gui.add_button("Stand still"), self._stand_still)
        with gui.add_folder("Push"):
            self._strength = NumberField(gui, "Strength m/s", 0, 5, FIRST_PUSH)
            pushes = gui.add_button_group("Direction", list(_PUSHES))
            pushes.on_click(lambda _: self._queued.put(partial(self._push, pushes.value)))
            gui.add_markdown("Or hold Ctrl or Cmd, and drag a body with the right button.")

    def take_input(self) -> None:
        """Apply what the user has done. Call this before each step, and now and then during a pause."""
        self._mouse.step(self._live.data, paused=False)  # With `paused`, it would move bodies in our copy alone.
        self._strength.read()
        while not self._queued.empty():
            self._queued.get()()
        if self._speeds:
            self._live.steer(np.array([speed.read() for speed in self._speeds]) if self._steer.value else None)

    def draw(self) -> None:
        self._scene.draw()

    def show_status(self, pace: float) -> None:
        """Update the panel, and any scenery that has moved. `pace` is the simulated seconds in a real one."""
        for name, text in self._status(pace).items():
            if self._fields[name].value != text:
                self._fields[name].value = text
        if (command := self._live.command()) is not None:
            for speed, value in zip(self._speeds, command, strict=True):
                speed.enable(self._steer.value)
                if not self._steer.value:
                    speed.show(value)
        if self._live.falls > self._announced_falls:
            self._announced_falls = self._live.falls
            for client in self.server.get_clients().values():
                client.add_notification("The robot fell", "A new episode has begun.", auto_close_seconds=3, color="red")
        self._scene.renew_scenery()

    def _status(self, pace: float) -> dict[str, str]:
        live = self._live
        status = {"Trial": self.trial} if self.trial else {}
        status |= {
            "Policy": describe(live.policy),
            "Episode": f"seed {live.seed}, {live.seconds:.1f} s",
            "Return": f"{live.total_reward:,.1f}",
            "Last ending": live.last_ending,
            "Last return": "" if live.last_return is None else f"{live.last_return:,.1f}",
            "Real time": "paused" if self.is_paused else f"{pace:.0%}",
        }
        if live.robot:
            mujoco.mj_subtreeVel(live.model, live.data)
            status["Speed"] = f"{np.hypot(*live.data.subtree_linvel[live.robot, :2]):.2f} m/s"
        return status

    def _on_click(self, button: Any, work: Callable[[], None]) -> Any:
        button.on_click(lambda _: self._queued.put(work))
        return button

    def _toggle_pause(self) -> None:
        self.is_paused = not self.is_paused
        self._pause.label = "Play" if self.is_paused else "Pause"

    def _stand_still(self) -> None:
        self._steer.value = True
        for speed in self._speeds:
            speed.show(0)

    def _push(self, direction: str) -> None:
        self._live.push(*(self._strength.read() * part for part in _PUSHES[direction]))
