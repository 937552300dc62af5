"""Reports of real sweeps, an evaluation on several nodes, and steering one of Playground's robots."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import longrein as api
from clusters import new_cluster
from commands import SHARED, longrein
from evaluation.kit import assert_shows_motion, puck_policy, saved
from launches_without_ray import TINY, working_in
from longrein_experiments.report import write_report
from longrein_experiments.viewing.live import Live
from longrein_policy.heads import BoxHead
from longrein_policy.inputs import Input
from longrein_training.envs.kinds import make_env
from policies import random_policy
from report.pages import Page

# An episode is one step, which earns `pay` and costs `10 - pay`. With no pay, it breaks in training.
PAID = """
from toy_envs import Toy

class Paid(Toy):
    def __init__(self, pay=1.0):
        self.length, self.truncates, self.pay, self.calls = 1, False, pay, 0

    def reward(self, action):
        self.calls += 1
        return self.pay or 1 // (self.calls < 25)

    def step(self, action):
        return *super().step(action)[:4], {"cost": 10 - self.pay}
"""


def ranking(page):
    """The label, the score and the states of each configuration."""
    return [(row[1], row[2], row[4]) for row in page.rows if len(row) == 6 and row[0].isdigit()]


def test_the_report_of_an_asha_sweep_shows_who_stopped_who_failed_and_why(tmp_path):
    (tmp_path / "paid.py").write_text(PAID)
    sweep = {"params": {"env_kwargs.pay": [2, 0, 3, 1]}, "early_stop": "asha"}
    with working_in(tmp_path), pytest.raises(api.LongreinError, match="1 of 4 trials failed"):
        api.train({"env": "paid:Paid", "steps": 512, "sweep": sweep, **TINY}, "run")
    page = Page(write_report(tmp_path / "run"))
    assert ranking(page)[:2] == [("env_kwargs.pay=3", "3", "1 done"), ("env_kwargs.pay=2", "2", "1 done")]
    assert {(label, states) for label, _, states in ranking(page)[2:]} == {
        ("env_kwargs.pay=1", "1 stopped"),
        ("env_kwargs.pay=0", "1 failed"),
    }
    for text in ("Trials done 3 of 4", "ZeroDivisionError", "env_kwargs.pay=0 | 1 | 2 | 3", "sweep.early_stop=asha"):
        assert text in page.words()


def test_the_report_of_an_optuna_sweep_ranks_a_minimised_objective_from_the_lowest(tmp_path):
    (tmp_path / "paid.py").write_text(PAID)
    sweep = {"params": {"env_kwargs.pay": {"uniform": [1, 9]}}, "search": "optuna", "samples": 3}
    with working_in(tmp_path):
        status = api.train({"env": "paid:Paid", "steps": 64, "sweep": sweep, "objective": "-env/cost", **TINY}, "run")
        api.resume("run", {"steps": 128, "gamma": 0.5})
    page = Page(write_report(tmp_path / "run"))
    costs = sorted(10 - trial.params["env_kwargs.pay"] for trial in status.trials)
    assert [float(score) for _, score, _ in ranking(page)] == pytest.approx(costs, rel=1e-3)
    assert f"The objective is the lowest env/cost . longrein export takes the trial {status.best}." in page.words()
    assert all(text in page.words() for text in ("At step 64: ", "steps from 64 to 128", "gamma from 0.99 to 0.5"))


def test_an_evaluation_on_several_nodes_gives_the_scores_and_the_video_of_one_machine(tmp_path):
    shutil.copy(Path(__file__).parents[1] / "evaluation/own_envs.py", tmp_path)
    saved(puck_policy(), tmp_path / "p.safetensors")
    command = ["evaluate", "p.safetensors", "--env", "own_envs:Puck", "--vary", "grip=2,20", "--episodes", 3, "--json"]
    alone = json.loads(longrein(*command, "--out", "alone", "--videos", 0, cwd=tmp_path).stdout)
    with new_cluster(token=True) as cluster:
        cluster.start_head()  # It has no CPU, so the episodes must go to the others.
        for name in ("first", "second"):
            cluster.start_worker(name)
        options = {"cwd": tmp_path, "env": cluster.env}
        spread = json.loads(longrein(*command, "--out", "spread", "--address", cluster.address, **options).stdout)
    returns = [pq.read_table(tmp_path / folder / "episodes.parquet")["return"] for folder in ("alone", "spread")]
    assert returns[0] == returns[1]
    assert spread["conditions"][0]["return_mean"] < spread["conditions"][1]["return_mean"]
    assert (alone["episodes"], len(spread["videos"])) == (6, 2)
    assert_shows_motion((tmp_path / spread["videos"][1]).read_bytes())


@pytest.mark.skipif(not (SHARED / "menagerie").is_dir(), reason="needs Menagerie's Go1 in ../shared")
def test_playgrounds_joystick_task_is_steered_and_gets_its_own_command_back(monkeypatch):
    monkeypatch.setenv("MENAGERIE_ROOT", str(SHARED / "menagerie"))
    env = make_env("playground:Go1JoystickFlatTerrain", {}, physics="native")
    stands = random_policy((Input((48,), ("state",)),), head=BoxHead("clip", np.zeros(12), np.zeros(12)))
    live = Live(stands, env, seed=0)

    def observed_command():
        for _ in range(3):
            live.step()
        return np.asarray(env.state.obs["state"])[-3:].tolist()

    own = observed_command()
    live.steer(np.array([-0.5, 0.25, 1]))
    assert observed_command() == [-0.5, 0.25, 1] != own
    live.steer(None)
    assert (observed_command(), live.seed) == (own, 0)
