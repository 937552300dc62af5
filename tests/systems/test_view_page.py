"""`longrein view` in a real browser."""

import shutil
import signal
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from commands import FIXTURES, longrein, start, wait_for
from evaluation.kit import puck_policy, saved
from longrein_policy.heads import BoxHead
from longrein_policy.inputs import Input
from policies import random_policy
from report.made_run import add_trial, make_run
from report.pages import Page
from stores import running
from systems.browser import SCALE, browser
from systems.needs import needs

machine = needs(apt={"chromium": "chromium"})
CTRL, RIGHT_BUTTON = 2, 2


def button(text):
    return f"[...document.querySelectorAll('button')].find(one => one.innerText == {text!r})"


def field(label):
    """The input in the row of that label."""
    return f"""(() => {{
        let row = [...document.querySelectorAll('label')].find(one => one.innerText == {label!r});
        while (row && !row.querySelector('input:not([type=hidden])')) row = row.parentElement;
        return row?.querySelector('input:not([type=hidden])');
    }})()"""


class Panel:
    def __init__(self, tab):
        self.tab = tab

    def shown(self, label):
        return self.tab.run(f"{field(label)}?.value")

    def until(self, label, wanted):
        """`wanted` is a text, or a test of one."""
        is_reached = wanted if callable(wanted) else wanted.__eq__
        try:
            wait_for(lambda: time.sleep(0.3) or ((text := self.shown(label)) and is_reached(text)), timeout=90)
        except AssertionError:
            pytest.fail(f"{label} stayed at {self.shown(label)!r}")

    def type_over(self, label, text):
        self.tab.run(f"{field(label)}.focus(); {field(label)}.select()")
        self.tab.type(text)

    def picture(self, path):
        """The scene fades in over several frames, which takes long without a GPU."""
        wait_for(lambda: self.tab.run("[...document.querySelectorAll('canvas')].some(one => one.style.opacity == 1)"))
        return self.tab.screenshot(path)

    def red_pixels(self, path):
        picture = self.picture(path)
        return np.nonzero(picture[..., 0] > picture[..., 1] + 100)


@contextmanager
def viewing(folder, *arguments, once_waiting=None):
    shutil.copy(Path(__file__).parents[1] / "evaluation/own_envs.py", folder)
    with start("view", *arguments, "--port", 0, cwd=folder, env={"MUJOCO_GL": "off"}) as process:
        try:
            if once_waiting:
                assert "does not exist yet. Waiting." in process.stderr.readline()
                once_waiting()
            url = process.stdout.readline().strip()
            assert url, process.stderr.read()
            with browser(folder / "profile", url, size=(700, 1000)) as tab:
                yield Panel(tab)
        finally:
            process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate(timeout=60)[1]


def test_the_robot_is_drawn_and_can_be_paused_reset_steered_pushed_dragged_and_followed(tmp_path):
    source = saved(puck_policy(origin={"steps": 1000}), tmp_path / "p.safetensors")
    with viewing(tmp_path, source, "--env", "own_envs:Puck", "--watch", "--env-kwargs", "{grip: 6}") as panel:
        tab, shown, until = panel.tab, panel.shown, panel.until
        until("Speed", "0.25 m/s")  # The task's own command.
        assert "p.safetensors" in tab.run("document.body.innerText")
        assert tab.run("document.querySelector('textarea').value") == "grip=6"
        tab.click(button("Pause"))
        until("Real time", "paused")
        seed = int(shown("Episode").split()[1].strip(","))
        tab.click(button("Reset"))
        until("Episode", f"seed {seed + 1}, 0.0 s")  # Which lasts only because it is paused.
        rows, columns = panel.red_pixels(tmp_path / "page.png")
        assert len(rows) > 1000  # The puck.

        tab.click(button("Stand still"))
        tab.click(button("Play"))
        until("Episode", lambda text: text.startswith(f"seed {seed + 1},") and float(text.split()[2]) > 3)
        assert shown("Speed") == "0.00 m/s"
        tab.click(button("Ahead"))
        until("Return", lambda text: float(text) > 4)  # It has slid a tenth of a metre.

        x, y = columns.mean() / SCALE, rows.mean() / SCALE
        held = {"button": "right", "buttons": RIGHT_BUTTON, "modifiers": CTRL}
        until("Speed", "0.00 m/s")
        before = float(shown("Return"))
        tab.mouse("Pressed", x, y, **held)
        for offset in (10, 60, 120):
            tab.mouse("Moved", x + offset, y, **held)
        until("Return", lambda text: abs(float(text) - before) > 1)
        tab.mouse("Released", x + 120, y, **held | {"buttons": 0})

        panel.type_over("Forward m/s", "0.8")
        until("Speed", "0.80 m/s")
        panel.type_over("Forward m/s", "-0.5")
        until("Speed", "0.50 m/s")
        before = float(shown("Return").replace(",", ""))
        until("Return", lambda text: float(text.replace(",", "")) < before - 5)  # It goes backwards.
        assert shown("Forward m/s") == "-0.5"
        panel.type_over("Forward m/s", "9")
        until("Forward m/s", "1.5")
        tab.click(field("Steer"))
        until("Forward m/s", "0.25")
        saved(puck_policy(3, origin={"steps": 2000}), source)
        until("Policy", "step 2,000")
        until("Speed", "0.75 m/s")


def test_the_models_camera_stays_with_the_go1_and_a_fall_is_announced(tmp_path):
    with viewing(tmp_path, FIXTURES / "go1-walk.safetensors", "--env-kwargs", "{command: [1, 0, 0]}") as panel:
        panel.until("Camera", "Follow the robot")
        panel.tab.click(field("Camera"))
        panel.tab.click("[...document.querySelectorAll('[role=option]')].find(one => one.innerText == 'track')")
        panel.until("Camera", "track")
        panel.tab.click(field("Steer"))
        panel.tab.click(button("Reset"))
        panel.until("Episode", lambda text: float(text.split()[2]) > 5)  # It is now five metres from its start.
        picture = panel.picture(tmp_path / "page.png")
        assert (picture[200:240, :180].max(2) < 235).mean() > 0.5  # Its trunk, where the floor would be white.
        panel.type_over("Strength m/s", "5")
        panel.tab.click(button("Left"))
        wait_for(lambda: "The robot fell" in panel.tab.run("document.body.innerText"), 90)
        panel.until("Last ending", lambda text: text.startswith("fell at"))


HILLS = """
import mujoco, numpy as np
from longrein import MujocoTask

class Hills(MujocoTask):
    def __init__(self):
        self.model = mujoco.MjModel.from_xml_string('''<mujoco><asset>
            <hfield name="far" nrow="2" ncol="2" size=".01 .01 .1 .1"/>
            <hfield name="wide" nrow="2" ncol="2" size="9 9 .1 .1"/>
            </asset><worldbody><geom type="hfield" hfield="far" rgba="0 .8 0 1"/>
            <geom type="box" size=".2 .2 .2" pos="-.3 .5 .2" rgba="0 0 .9 1"/>
            <body pos="9 9 1"><joint type="slide"/><geom size=".1"/></body>
            <body pos="0 0 .3"><joint type="slide" axis="1 0 0"/><site name="hub"/>
            <geom size=".2" group="3" rgba="1 0 0 1"/></body></worldbody>
            <actuator><motor site="hub" gear="1e-6 0 0 0 0 0"/></actuator></mujoco>''')

    def reset(self, sim, ids, rng):
        pass

    def after_step(self, sim):
        sim.expand("geom_dataid")[:, 0] = 1

    def observe(self, sim):
        return sim.qvel[:, 1:]

    def reward(self, sim, action):
        return np.zeros(sim.nsim)
"""


def test_the_terrain_that_a_task_chooses_shows_with_a_robot_in_group_3_after_a_payload(tmp_path):
    def shows_all_colours():
        picture = panel.picture(tmp_path / "page.png")[:, :150]  # Left of the panel.
        others = np.maximum(np.roll(picture, 1, 2), np.roll(picture, 2, 2))
        return ((picture > others + 60).sum((0, 1)) > [200, 10_000, 200]).all()

    (tmp_path / "hills.py").write_text(HILLS)
    source = saved(random_policy((Input((1,)),), head=BoxHead("clip", [-1], [1])), tmp_path / "p.safetensors")
    with viewing(tmp_path, source, "--env", "hills:Hills") as panel:
        panel.until("Camera", "Follow the robot")
        wait_for(shows_all_colours, 60)


def test_a_sweep_in_a_bucket_is_watched_from_before_its_start_and_reported(tmp_path, monkeypatch):
    run, uploaded = make_run(tmp_path / "sweep"), set()

    def finish_trial(configuration):
        policy = puck_policy(1 + configuration, origin={"steps": 1000})
        add_trial(run, configuration, 0, configuration, [policy], {"lr": 0.5**configuration})
        for file in sorted(set(filter(Path.is_file, Path(run.location.path).rglob("*"))) - uploaded):
            (remote / str(file.relative_to(run.location.path))).write_bytes(file.read_bytes())
            uploaded.add(file)

    with running("s3") as server:
        for name, value in server.variables.items():
            monkeypatch.setenv(name, value)
        remote = server.new_bucket() / "sweep"
        with viewing(tmp_path, remote, "--watch", once_waiting=lambda: finish_trial(0)) as panel:
            panel.until("Speed", "0.25 m/s")
            assert panel.shown("Trial") == "c0-s0"
            finish_trial(1)
            panel.until("Trial", "c1-s0")
            panel.until("Speed", "0.50 m/s")
        longrein("evaluate", remote, "--out", remote / "eval", "--episodes", 1, "--max-steps", 5, cwd=tmp_path)
        assert longrein("report", remote).stdout.strip() == f"{remote}/report.html"
        page = Page((remote / "report.html").download(tmp_path))
    assert [row[1:3] for row in page.rows[1:3]] == [["lr=0.5", "1"], ["lr=1", "0"]]
    assert page.captions("The run's result")[0].startswith("sweep, trial c1-s0 at step 1,000.")
