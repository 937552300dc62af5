"""`evaluate --vary`."""

import json
import re
from pathlib import Path

import gymnasium
import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from evaluation.kit import CORRIDOR, by_hand, corridor_policy, pendulum_policy, saved
from longrein import InputError, LongreinError, evaluate
from longrein._cli.group import cli
from longrein_experiments.evaluation.conditions import applied, grid, read_vary
from longrein_experiments.evaluation.plots import plots_of
from longrein_experiments.evaluation.scores import ConditionScore
from longrein_policy.heads import BoxHead
from longrein_policy.inputs import Input
from policies import random_policy
from report.made_run import add_trial, make_run
from report.pages import Page


@pytest.fixture(autouse=True)
def in_this_process(here, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")  # The command sets it, and this takes it back.


def page():
    return Path("out/index.html").read_text()


def test_each_condition_is_evaluated_on_the_same_seeds(capsys):
    policy = pendulum_policy(env_kwargs={"g": 1, "max_episode_steps": 20})
    command = ["evaluate", saved(policy, "p.safetensors"), "--out", "out", "--episodes", "2", "--videos", "0", "--json"]
    cli([*command, "--vary", "g=5,12", "--vary", "max_episode_steps=3,6,9"], standalone_mode=False)
    result = json.loads(capsys.readouterr().out)
    conditions = [{"g": g, "max_episode_steps": steps} for g in (5, 12) for steps in (3, 6, 9)]
    returns = [
        [by_hand(policy, gymnasium.make("Pendulum-v1", **one), seed)[0] for seed in (0, 1)] for one in conditions
    ]
    assert [score["condition"] for score in result["conditions"]] == conditions
    assert [score["return_mean"] for score in result["conditions"]] == pytest.approx(np.mean(returns, 1))
    assert (result["episodes"], result["return_mean"]) == (12, pytest.approx(np.mean(returns)))
    assert list(map(json.loads, pq.read_table("out/episodes.parquet")["condition"].to_pylist()))[::2] == conditions
    falls, shown_returns = (Page("out/index.html").words(title, "</figure>") for title in ("Falls</", "Return</"))
    assert falls.endswith("max_episode_steps g 3 6 9 5 0 0 0 12 0 0 0")
    cells = np.array(shown_returns.split()[-8:], float).reshape(2, 4)[:, 1:]
    assert cells.ravel() == pytest.approx(np.mean(returns, 1), rel=1e-3)


def test_falls_are_the_episodes_that_the_environment_ends_and_each_policy_has_a_column():
    run = make_run("run")
    for index in range(2):
        add_trial(run, index, 0, 1, [corridor_policy(seed=index)])
    result = evaluate("run", "out", each="trial", vary={"length": np.array([3, 9])}, max_steps=5, episodes=2, videos=0)
    rates = {(score.name, score.condition["length"]): score.termination_rate for score in result.conditions}
    assert rates == {("c0-s0", 3): 1, ("c1-s0", 3): 1, ("c0-s0", 9): 0, ("c1-s0", 9): 0}
    assert re.search(r"length c\d-s0 c\d-s0 3 1 1 9 0 0$", Page("out/index.html").words("Falls</", "</figure>"))


def test_the_page_leads_with_the_conditions_that_fall_and_shows_them_all_in_order():
    saved(corridor_policy(), "p.safetensors")
    evaluate("p.safetensors", "out", env=CORRIDOR, vary={"length": [10, 2, 9, 3]}, max_steps=5, episodes=2, videos=0)
    page = Page("out/index.html")
    assert re.findall("<h2>(.*?)<", page.text)[0] == "Where it falls"
    assert "It falls under 2 of 4 conditions: length=2: 2 of 2 episodes length=3: 2 of 2 episodes" in page.words()
    assert page.words("Falls</", "</figure>") == "Falls length 2 1 3 1 9 0 10 0"


def test_what_is_bad_has_the_deep_colour_and_a_missing_condition_an_empty_cell():
    def score(command, friction, falls):
        condition = {"friction": friction, "command": command}
        return ConditionScore("p", condition, 1, 0, 100 - 100 * falls, 0, falls, (), {"success_rate": 1 - falls})

    plots = plots_of([score([10, 0], 1, 1), score([2, 0], 1, 0), score([2, 0], 0.5, 0.5)], ["p"])
    assert (plots.down, plots.rows, plots.columns) == ("command", ["[2, 0]", "[10, 0]"], ["0.5", "1"])
    assert [plot.title for plot in plots.plots] == ["Falls", "Return", "success_rate"]
    for plot in plots.plots:
        assert [[cell.depth for cell in row] for row in plot.cells] == [[0.5, 0], [0, 1]]
        assert plot.cells[1][0].value is None


def test_an_episode_that_ends_in_success_is_no_fall():
    saved(random_policy((Input((1,)),), (2,), BoxHead("clip", [-1], [1])), "p.safetensors")
    result = evaluate("p.safetensors", "out", env="toy_envs:Reporter", vary={"names": [[]]}, episodes=8, videos=0)
    assert set(pq.read_table("out/episodes.parquet")["ending"].to_pylist()) == {"terminated"}
    assert 0 < result.conditions[0].termination_rate == 1 - result.metrics["success_rate"] < 1


def test_a_condition_that_diverges_counts_as_falls_and_spares_the_others():
    options = {"env": CORRIDOR, "episodes": 1, "seed": 1, "videos": 0}
    saved(corridor_policy(), "p.safetensors")
    healthy, broken = evaluate("p.safetensors", "out", vary={"trouble": ["<i>", "reward"]}, **options).conditions
    assert (healthy.diverged, healthy.termination_rate, broken.diverged, broken.termination_rate) == (0, 1, 1, 1)
    assert "of seed 1 with trouble=reward" in page()
    assert "trouble=&lt;i&gt;" in page()
    assert "<i>" not in page()
    with pytest.raises(LongreinError, match="2 of 2 episodes diverged"):
        evaluate("p.safetensors", "out", vary={"trouble": ["observation", "reward"]}, **options)


@pytest.mark.parametrize("word", ["command=[0.5,0,0]", "command=(0.5, 0, 0)"])
def test_one_list_is_one_condition(word, capsys):
    assert grid(read_vary([word])) == [{"command": [0.5, 0, 0]}]
    assert "For several values, leave out the brackets" in capsys.readouterr().err


@pytest.mark.parametrize("word", ["g=0.5,1e1", " g = 0.5, 10, ", "env_kwargs.g=.5,10"])
def test_values_are_read_as_people_type_them(word):
    assert read_vary([word]) == {"g": [0.5, 10]}


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.integers(-99, 9999) | st.booleans() | st.lists(st.floats(-9, 9), max_size=3), min_size=1))
def test_any_values_come_back_as_they_were_written(values):
    assert read_vary(["a.b=" + ",".join(map(json.dumps, values))]) == {"a.b": values}


def test_a_dotted_name_changes_one_entry_of_a_nested_argument():
    (condition,) = grid({"weights.torque": [2]})
    assert applied({"weights": {"torque": 1, "slip": 3}}, condition) == {"weights": {"torque": 2, "slip": 3}}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["g"], "NAME=VALUE"),
        (["g=1,2", "g=3"], "names 'g' twice"),
        (["g=1,1.0"], "gives g=1.0 twice"),
        (["g=[1,2"], "Cannot read --vary"),
        (["gg=1,2"], "Did you mean 'env_kwargs.g'"),
        (["g=5,'7'"], "Write it without quotes"),
        ([f"{name}=1,2,3,4" for name in "abcde"], "1,024 conditions, and the limit is 1,000"),
    ],
)
def test_a_bad_grid_is_refused_before_anything_is_written(words, message):
    with pytest.raises(InputError, match=message):
        evaluate(saved(pendulum_policy(), "p.safetensors"), "out", vary=read_vary(words))
    assert not Path("out").exists()
