"""What environments report, and how it reaches a trial's history."""

import math
from functools import partial

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import longrein
from longrein_base.storage import Location
from longrein_experiments.runs.metrics import MetricFiles
from longrein_policy.inputs import Input
from longrein_training.checkpoint import Snapshot
from longrein_training.envs.gym.vector import GymEnvs
from longrein_training.envs.kinds import make_env
from longrein_training.envs.loading import load
from longrein_training.history import History, to_columns
from longrein_training.metrics import (
    MAX_METRICS,
    MetricLog,
    MetricNames,
    Total,
    episode_success,
    means,
    totals_of,
)
from policies import random_policy
from released_envs import Slider
from trainers import advance, assert_same_state, opened, restored, saved, settings, source_of, trainer

TINY = "num_envs=4 ppo.rollout=8 ppo.minibatch=32 ppo.epochs=1 network.hidden=4"
POLICY = random_policy(hidden=())


def env_columns(row):
    return {name.removeprefix("env/"): value for name, value in row.items() if name.startswith("env/")}


class Measured(Slider):
    max_steps = 4

    def metrics(self, sim):
        steps = np.rint(sim.time / 0.01)
        return {"age": steps, "success": (steps == 4) & (np.arange(sim.nsim) == 0), "height": sim.xipos[:, 1, 2]}


@pytest.fixture
def measured(monkeypatch):
    monkeypatch.setattr(longrein, "Measured", Measured, raising=False)
    return "longrein:Measured"


def test_the_numbers_in_gymnasiums_info_become_columns():
    row = trainer(f"env=toy_envs:Reporter {TINY}").step()
    rate = row["success_rate"]
    assert 0 < rate < 1
    expected = {"age": 2.5, "costs/torque": 0.25, "cue": 2 * rate - 1, "is_success": rate / 4, "sometimes": 7}
    assert env_columns(row) == pytest.approx(expected)


def test_a_tasks_metrics_become_columns_and_reach_its_single_environment(measured):
    row = trainer(f"env={measured} {TINY}").step()
    assert (env_columns(row), row["success_rate"]) == ({"age": 2.5, "height": 0, "success": 1 / 16}, 0.25)
    env = make_env(measured, {})
    env.reset(seed=0)
    assert env.step(np.zeros(1))[4] == {"age": 1, "height": 0, "success": 0}


def test_playgrounds_metrics_become_columns_and_reach_its_single_environment():
    row = trainer(f"env=toy_mjx:Counter env_kwargs.episode_length=3 {TINY} ppo.rollout=6").step()
    assert (env_columns(row), row["success_rate"]) == (pytest.approx({"age": 2, "success": 1 / 3, "sometimes": 7}), 1)
    env = make_env("toy_mjx:Counter", {})
    env.reset(seed=0)
    assert env.step(np.zeros(1))[4]["age"] == 1


def test_a_task_that_gains_a_metric_still_resumes_exactly(measured, monkeypatch):
    monkeypatch.setattr(Slider, "max_steps", 4)
    plain, later = (source_of(env, {}, 2, 1).open(0) for env in ("released_envs:Slider", measured))
    plain.reset()
    plain.step(actions := np.ones((2, 1)))
    later.restore(plain.save(), 2)
    np.testing.assert_array_equal(later.step(actions).obs, plain.step(actions).obs)


def test_a_metric_may_be_one_number(monkeypatch):
    monkeypatch.setattr(Slider, "max_steps", 4)
    monkeypatch.setattr(Slider, "metrics", lambda self, sim: {"success": 0.5})
    running = trainer(f"env=released_envs:Slider {TINY}")
    row = running.step()
    assert (env_columns(row), row["success_rate"]) == ({"success": 0.5}, 0.5)


def test_what_is_no_number_is_passed_over():
    log, info = MetricLog(), {"hash": 10**400, "is_success": None, "success": True}
    log.add_info(info)
    assert (list(log.take()), episode_success(info)) == (["success"], 1)


def test_metrics_do_not_depend_on_the_number_of_processes():
    totals = []
    for processes in (1, 2):
        envs = GymEnvs(partial(load, "toy_envs:Reporter", {"length": 7}), [Input((1,))], 5, 0, processes)
        envs.reset()
        for _ in range(30):
            envs.step(np.zeros((5, 1), np.float32))
        totals.append(envs.take_metrics())
        envs.close()
    assert totals[0] == totals[1]
    assert totals[0]["age"].samples == 150


def test_a_late_metric_gets_a_column_that_is_null_before(tmp_path):
    running = advance(trainer(f"env=toy_envs:Reporter env_kwargs.late=72 {TINY} steps=768"))
    files = MetricFiles(Location.parse(tmp_path / "metrics.parquet"))
    files.rows = running.history.rows
    files.write()
    assert pq.read_table(tmp_path / "metrics.parquet")["env/late"].to_pylist() == [None, 5, 5]
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in board.Scalars("env/late")] == [(512, 5), (768, 5)]
    assert [event.step for event in board.Scalars("success_rate")] == [256, 512, 768]


def test_a_row_is_the_mean_of_its_iterations_also_across_a_resume(tmp_path):
    text = f"env=toy_envs:Reporter env_kwargs.length=5 {TINY} steps=256"
    unbroken = trainer(text)
    iterations = [unbroken.step() for _ in range(3)]
    resumed = restored(trainer(text), saved(unbroken, tmp_path / "third"))
    iterations += [unbroken.step() for _ in range(5)]
    (row,) = unbroken.history.rows
    for name in ("critic_loss", "env/age"):
        assert row[name] == pytest.approx(np.mean([iteration[name] for iteration in iterations]))
        assert row[name] != iterations[-1][name]
    assert_same_state(saved(advance(resumed), tmp_path / "resumed"), saved(unbroken, tmp_path / "unbroken"))


def test_the_number_of_metrics_is_bounded_with_one_warning_also_across_a_resume(tmp_path):
    names = ["a" * 251, *(f"m{index:04}" for index in range(5000))]
    given = settings(f"env=toy_envs:Reporter {TINY}").model_copy(update={"env_kwargs": {"names": names, "late": 16}})
    running = advance(trainer(given), 64)
    (warning,) = running.told
    assert "Only 4,096 of an environment's metrics are kept" in warning
    kept = env_columns(running.step())
    assert len(kept) == MAX_METRICS
    assert kept.keys().isdisjoint({"a" * 251, "late"})
    running.restore(saved(running, tmp_path / "checkpoint"))
    assert env_columns(running.step()).keys() == kept.keys()


def test_thousands_of_metrics_reach_the_rows_and_outlast_a_checkpoint(tmp_path):
    names = [*(f"reward/term_{index}" for index in range(2000)), "tracking_error"]
    given = settings(f"env=toy_envs:Reporter {TINY}").model_copy(update={"env_kwargs": {"names": names}})
    columns = {*names[:-1], "env/tracking_error"}
    running = trainer(given)
    assert running.step().keys() >= columns
    resumed = advance(restored(trainer(given), saved(running, tmp_path / "first")), 256)
    assert {resumed.history.rows[-1][column] for column in columns} == {1}


@pytest.mark.parametrize(("objective", "name"), [("-env/tracking_error", "tracking_error"), ("reward/z", "reward/z")])
def test_the_objectives_metric_is_kept_past_the_limit(objective, name):
    reported = dict.fromkeys([*(f"a{index}" for index in range(MAX_METRICS)), "other", name], Total(1, 1))
    assert MetricNames.of_columns([], objective).admit(reported).keys() & {name, "other"} == {name}


@given(st.dictionaries(st.text(st.characters(), max_size=8) | st.integers(), st.floats(-1e9, 1e9), max_size=4))
def test_any_name_survives_a_checkpoint_and_the_metrics_files(tmp_path_factory, info):
    log, history, folder = MetricLog(), History(), tmp_path_factory.mktemp("names")
    log.add_info(info)
    totals = {f"env/{name}": total for name, total in MetricNames().admit(totals_of(log.take())).items()}
    history.add(totals)
    history.end_row({"steps": 1, "seconds": 1})
    history.add(totals)
    Snapshot(history.save(), POLICY, {"steps": 1}).write(folder)
    history.restore(opened(folder).arrays())
    history.end_row({"steps": 2, "seconds": 2})
    files = MetricFiles(Location.parse(folder / "metrics.parquet"))
    files.rows = history.rows
    files.write()
    table = pq.read_table(folder / "metrics.parquet").to_pydict()
    assert table == {"steps": [1, 2], "seconds": [1, 2], **{name: [mean] * 2 for name, mean in means(totals).items()}}
    assert len(totals) == len(set(map(str, info)))


def test_an_info_that_is_none_or_holds_itself_does_no_harm():
    log, info = MetricLog(), {"x": 1}
    info["self"] = info
    log.add_info(None)
    log.add_info(info)
    assert list(log.take()) == ["x", "self/x", "self/self/x"]


def test_iterations_without_a_value_do_not_count():
    history = History()
    for total in (Total(0, 0), Total(3, 1), Total(0, 0), Total(9, 3)):
        history.add({"loss": total, "never": Total(0, 0)})
    history.end_row({"steps": 4})
    assert to_columns(history.rows)["loss"] == [3]
    assert math.isnan(history.rows[0]["never"])


def test_a_metric_that_is_one_number_for_all_simulations_outlasts_a_divergence():
    envs = source_of("toy_tasks:Cart", {}, 2, 1).open(0)
    envs.reset()
    for force in (0, 1e12, 0):
        envs.step(np.array([[0], [force]]))
    assert envs.take_metrics()["training"] == Total(5, 5)
