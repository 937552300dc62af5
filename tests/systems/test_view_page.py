"""`longrein view` in a real browser."""

import shutil
import signal
import time
from pathlib import Path

import numpy as np

from commands import start, wait_for
from evaluation.kit import puck_policy, saved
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


def test_the_robot_is_drawn_and_can_be_paused_reset_steered_pushed_dragged_and_followed(tmp_path):
    shutil.copy(Path(__file__).parents[1] / "evaluation/own_envs.py", tmp_path)
    source = saved(puck_policy(origin={"steps": 1000}), tmp_path / "p.safetensors")
    command = ["view", source, "--env", "own_envs:Puck", "--port", 0, "--watch", "--env-kwargs", "{grip: 6}"]
    with start(*command, cwd=tmp_path, env={"MUJOCO_GL": "off"}) as process:
        try:
            url = process.stdout.readline().strip()
            assert url, process.stderr.read()
            with browser(tmp_path / "profile", url) as tab:
                use(tab, source)
        finally:
            process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate(timeout=60)[1]


def use(tab, source):
    def shown(label):
        return tab.run(f"{field(label)}?.value")

    def until(label, is_reached):
        wait_for(lambda: time.sleep(0.3) or ((text := shown(label)) and is_reached(text)), timeout=60)

    until("Speed", "0.25 m/s".__eq__)  # The task's own command.
    tab.click(button("Pause"))
    until("Real time", "paused".__eq__)
    seed = int(shown("Episode").split()[1].strip(","))
    tab.click(button("Reset"))
    until("Episode", f"seed {seed + 1}, 0.0 s".__eq__)  # Which lasts only because it is paused.
    picture = tab.screenshot(source.with_name("page.png"))
    rows, columns = np.nonzero(picture[..., 0] > picture[..., 1] + 100)
    assert len(rows) > 1000  # The red puck.

    tab.click(button("Stand still"))
    tab.click(button("Play"))
    until("Episode", lambda text: text.startswith(f"seed {seed + 1},") and float(text.split()[2]) > 3)
    assert shown("Speed") == "0.00 m/s"
    tab.click(button("Ahead"))
    until("Return", lambda text: float(text) > 10)  # It has slid a third of a metre.

    x, y = columns.mean() / SCALE, rows.mean() / SCALE
    held = {"button": "right", "buttons": RIGHT_BUTTON, "modifiers": CTRL}
    until("Speed", "0.00 m/s".__eq__)
    before = float(shown("Return"))
    tab.mouse("Pressed", x, y, **held)
    for offset in (10, 60, 120):
        tab.mouse("Moved", x + offset, y, **held)
    until("Return", lambda text: abs(float(text) - before) > 1)
    tab.mouse("Released", x + 120, y, **held | {"buttons": 0})

    tab.run(f"{field('Forward m/s')}.select()")
    tab.call("Input.insertText", text="0.4")
    until("Speed", "0.40 m/s".__eq__)
    saved(puck_policy(2, origin={"steps": 2000}), source)
    until("Policy", "step 2,000".__eq__)
    until("Speed", "0.80 m/s".__eq__)
