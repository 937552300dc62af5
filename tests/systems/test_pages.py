"""The report and the evaluation's page in a real browser: on a desk and on a phone, light and dark."""

from pathlib import Path

import numpy as np
import pytest

import longrein
from commands import FIXTURES, wait_for
from evaluation.kit import pendulum_policy
from longrein_experiments.report import write_report
from report.made_run import add_trial, make_run
from systems.browser import browser
from systems.needs import needs

machine = needs(apt={"chromium": "chromium"})
COMMANDS = [[3, 0, 0], [0.5, 0, 0], [-0.5, 0.25, 0], [0, -3, 0.5]]  # The first and the last are too fast.

# Every word or number that leaves the window, and every number that is broken over two lines.
UNREADABLE = r"""(() => {
    const found = [], texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
    while (texts.nextNode()) {
        for (const word of texts.currentNode.data.matchAll(/\S+/g)) {
            const range = new Range();
            range.setStart(texts.currentNode, word.index);
            range.setEnd(texts.currentNode, word.index + word[0].length);
            const boxes = [...range.getClientRects()];
            const isOutside = boxes.some(box => box.left < 0 || box.right > document.documentElement.clientWidth);
            if (isOutside || (boxes.length > 1 && /^[\d.,]+$/.test(word[0]))) found.push(word[0]);
        }
    }
    return found;
})()"""
CENTRE_BAR = "document.querySelector('.scale rect:last-child').getBoundingClientRect().toJSON()"


def commands(folder):
    vary = {"command": COMMANDS}
    longrein.evaluate(FIXTURES / "go1-walk.safetensors", folder, vary=vary, episodes=2, max_steps=75)
    return folder / "index.html"


def grid(folder):
    vary = {"friction": [1, 0.02, 0.1, 0.5, 2], "command": COMMANDS}
    longrein.evaluate(FIXTURES / "go1-walk.safetensors", folder, vary=vary, episodes=1, videos=0, max_steps=75)
    return folder / "index.html"


def report(folder):
    run = make_run(folder / "a_sweep_with_a_long_name")
    for index, seed in np.ndindex(8, 2):
        policies = [pendulum_policy(seed=index, origin={"steps": steps}) for steps in (1000, 2000)]
        params = {"lr": 0.0003 * (index + 1), "env_kwargs.a_long_name_of_an_argument": index % 2}
        score, state = -12345.6 + 1500 * index + 700 * seed, "interrupted" if index == 7 else "done"
        add_trial(run, index, seed, score, policies, params, {"kl": index}, state=state, steps_per_second=123456)
    options = {"episodes": 1, "max_steps": 20}
    longrein.evaluate(run.location, run.location / "eval", **options)
    longrein.evaluate(run.location, run.location / "light", env_kwargs={"g": 2}, **options)
    return Path(write_report(run.location).path)


def policies(folder):
    run = make_run(folder / "run")
    for index in range(5):  # They tie in pairs.
        add_trial(run, index, 0, 1, [pendulum_policy(seed=index // 2, origin={"steps": 1000})])
    longrein.evaluate(run.location, folder, each="trial", vary={"g": [10, 2, 5]}, episodes=2, videos=0)
    return folder / "index.html"


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    with browser(tmp_path_factory.mktemp("profile"), "about:blank", scale=1) as opened:
        yield opened


@pytest.mark.parametrize("make", [commands, grid, report, policies])
def test_a_page_can_be_read_at_any_width_in_either_theme_and_its_videos_play(make, tab, tmp_path):
    page = make(tmp_path)
    for width, theme in [(1100, "light"), (360, "dark"), (780, "dark"), (940, "light")]:
        tab.show(page.as_uri(), width, theme)
        wait_for(lambda: tab.run("[...document.querySelectorAll('video')].every(one => one.videoWidth > 0)"), 60)
        picture = tab.screenshot(tmp_path / f"{width}-{theme}.png", whole=True).mean(axis=2)
        paper, bar = picture[2, 2], tab.run(CENTRE_BAR)
        assert paper > 240 if theme == "light" else paper < 40
        assert np.abs(picture[round(bar["y"] + 8), int(bar["x"]) :][:3] - paper).max() > 100
        tab.run("document.querySelectorAll('details').forEach(one => one.open = true)")
        assert tab.run(UNREADABLE) == []
        if make in (commands, grid):
            falls = tab.run("document.querySelector('figure').innerText")
            assert all(str(command) in falls for command in COMMANDS)
