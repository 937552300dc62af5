"""`longrein check`."""

import re

import pytest

from commands import longrein
from longrein.robots import Go1Walk
from longrein_base.errors import InputError
from longrein_experiments.checking import check

CART = {"env": "toy_tasks:Cart", "num_envs": 2}


def rows(folder):
    """Give the page's table rows by their first cell."""
    found = (re.findall(r"<td.*?>(.*?)</td>", row) for row in (folder / "index.html").read_text().split("<tr>"))
    return {cells[0]: cells[1:] for cells in found if cells}


@pytest.mark.slow
def test_the_command_shows_a_robot_and_never_loads_ray(tmp_path):
    (tmp_path / "ray.py").write_text("raise SystemExit('Ray was imported')")
    settings = "env=longrein.robots:Go1Walk", "env_kwargs.max_episode_steps=6", "num_envs=4"
    longrein("check", *settings, "--actions", "random", "--out", "out", cwd=tmp_path)
    page, cells = (tmp_path / "out/index.html").read_text(), rows(tmp_path / "out")
    assert (tmp_path / "out/check.mp4").stat().st_size > 1000
    assert re.search(r"Mirror: it holds.*12 actuators.*Time: [1-9][\d,]* µs", page, re.DOTALL)
    assert float(cells["last_action"][1]) < -0.9 < 0.9 < float(cells["last_action"][2])
    assert cells["11"][:6] == ["RL_calf_joint", "position", "0.6", "-1.6", "30", "0.7"]


def test_terms_endings_and_reasons_are_the_tasks_own(tmp_path):
    findings = "\n".join(check(None, CART, "zero", str(tmp_path)))
    assert rows(tmp_path)["effort"] == ["-2", "0", "-2", "-2"]
    assert "7 (truncated)" in findings
    assert "Cart has no mirror" in findings
    assert "no description, because action 0 sets" in findings


class Slower(Go1Walk):
    def terminated(self, sim):
        return super().terminated(sim) | (sim.time > 10)


def test_a_mirror_that_training_would_not_trust_is_not_said_to_hold(tmp_path, monkeypatch):
    monkeypatch.setattr("longrein_experiments.checking.can_render", lambda env: False)
    given = {"env": f"{__name__}:Slower", "env_kwargs.max_episode_steps": 2, "num_envs": 2}
    assert "will not tie the weights: Slower changes terminated()" in check(None, given, "zero", str(tmp_path))[0]


def test_discrete_actions_start_from_the_first_choice(tmp_path):
    findings = "\n".join(check(None, {"env": "FrozenLake-v1", "env_kwargs.is_slippery": False}, "zero", str(tmp_path)))
    assert findings.count("100 (truncated)") == 5  # It walks into the left wall.


def test_a_page_that_is_not_ours_is_kept(tmp_path):
    (tmp_path / "index.html").write_text("mine")
    with pytest.raises(InputError, match="did not write it"):
        check(None, CART, "zero", str(tmp_path))
