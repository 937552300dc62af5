import json
import shutil
from pathlib import Path

import gymnasium
import pyarrow.parquet as pq
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import longrein as api
from commands import FIXTURES, longrein
from evaluation.kit import by_hand
from longrein_cluster.runs.evaluations import Evaluations
from longrein_cluster.runs.records import Run
from longrein_policy.file import read_policy
from longrein_policy.shared.errors import InputError
from longrein_policy.shared.storage import Location
from watch.driven import EVALUATE, Driven, launch, new_run, policy_at, settle

RETURN = "eval/return_mean"


def by_plain_loop(steps):
    with gymnasium.make("Pendulum-v1", max_episode_steps=5) as env:
        return sum(by_hand(policy_at(steps), env, seed)[0] for seed in (0, 1)) / 2


def evaluated(run, index=0):
    rows = pq.read_table(run.metrics(run.trials()[index]).path).to_pylist()
    return [(row["steps"], row[RETURN]) for row in rows if row.get(RETURN) is not None]


def test_results_become_columns_and_the_best_is_the_policy_that_was_evaluated(tmp_path):
    supervisor = launch(run := new_run(tmp_path, evaluate=EVALUATE, objective=f"-{RETURN}"))
    trial = Driven(supervisor)
    for steps in range(100, 900, 100):
        trial.reach(steps, evaluate=steps % 200 == 0)
    settle(supervisor)
    expected = {steps: by_plain_loop(steps) for steps in (200, 400, 600, 800)}
    assert dict(evaluated(run)) == pytest.approx(expected)
    assert read_policy(run.best_policy(run.trials()[0])).origin["steps"] == min(expected, key=expected.get) != 800
    assert api.status(tmp_path).trials[0].score == pytest.approx(expected[800])
    board = EventAccumulator(str(tmp_path / "trials/seed-0/tensorboard")).Reload()
    assert [(event.step, event.value) for event in board.Scalars("eval/length_mean")] == [(at, 5) for at in expected]

    (tmp_path / "trials/seed-0/metrics.parquet").write_text("torn")
    api.resume(tmp_path)
    assert dict(evaluated(run)) == pytest.approx(expected)


def test_after_a_kill_no_result_is_lost_and_none_is_there_twice(tmp_path):
    """At the kill, 200 has a result, 400 has only its policy, and 600 lies beyond the checkpoint."""
    first = launch(run := new_run(tmp_path, evaluate=EVALUATE))
    trial = Driven(first)
    trial.reach(200, evaluate=True)
    settle(first)
    trial.reach(400, evaluate=True, save=True)
    trial.reach(600, evaluate=True)
    first.close()

    second = launch(Run.open(run.location))
    trial = Driven(second)
    assert run.evaluations(run.trials()[0]).policies() == [200, 400]
    for steps in (640, 800):
        trial.reach(steps, evaluate=True)
    settle(second)
    assert second.pool.played == [400, 640, 800]
    assert evaluated(run) == [(steps, pytest.approx(by_plain_loop(steps))) for steps in (200, 400, 640, 800)]


def test_optuna_waits_for_the_last_evaluation_of_a_trial(tmp_path):
    sweep = {"params": {"gamma": {"uniform": [0, 1]}}, "search": "optuna", "samples": 2}
    supervisor = launch(new_run(tmp_path, evaluate=EVALUATE, objective=RETURN, sweep=sweep))
    Driven(supervisor).reach(800, evaluate=True)
    assert (supervisor.next_assignment("b"), supervisor.is_finished) == (None, False)
    settle(supervisor)
    assert supervisor.next_assignment("b").name.startswith("001_")


def test_the_first_format_of_results_opens_a_damaged_file_is_played_again_and_a_newer_one_is_refused(tmp_path):
    shutil.copy(FIXTURES / "periodic-v1/results.json", tmp_path)
    (tmp_path / "256.safetensors").touch()
    evaluations, file = Evaluations(Location.parse(tmp_path)), tmp_path / "results.json"
    result = evaluations.results()[256]
    assert (result.columns["eval/length_mean"], result.videos[0].length) == (5, 5)
    assert evaluations.unplayed(evaluations.results()) == []
    text = file.read_text()
    for damaged in (*(text[:length] for length in range(0, len(text), 37)), "[]", text.replace("5.0", '"x"')):
        file.write_text(damaged)
        assert evaluations.unplayed(evaluations.results()) == [256]
    file.write_text(text.replace('"format_version": 1', '"format_version": 2'))
    with pytest.raises(InputError, match="newer Longrein"):
        evaluations.results()


# In training, a higher `skill` pays less, and in an evaluation more. Evaluations of skill 2 crash until it is mended.
EXAM = """
class Exam(Toy):
    def __init__(self, skill, is_exam=False):
        self.length, self.truncates, self.skill, self.is_exam = 1, False, skill, is_exam

    def reward(self, action):
        if self.is_exam and self.skill == 2 and os.path.exists(BROKEN):
            os._exit(1)
        return self.skill if self.is_exam else -self.skill
"""


@pytest.mark.ray
def test_a_sweep_is_judged_by_evaluations_and_one_that_crashes_costs_no_training(tmp_path, ray_address):
    toys, broken = Path(__file__).parents[1] / "toy_envs.py", tmp_path / "broken"
    (tmp_path / "exam.py").write_text(f"{toys.read_text()}\nBROKEN = {str(broken)!r}\n{EXAM}")
    broken.touch()
    experiment = {"env": "exam:Exam", "steps": 128, "num_envs": 2, "network.hidden": [], "resources.cpus": 4}
    experiment |= {"ppo": {"rollout": 32, "minibatch": 64, "epochs": 1}, "objective": RETURN}
    experiment["evaluate"] = {"every": "1h", "episodes": 1, "env_kwargs": {"is_exam": True}}
    experiment["sweep"] = {"params": {"env_kwargs.skill": [3, 1, 2]}, "early_stop": "asha"}
    (tmp_path / "sweep.yaml").write_text(json.dumps(experiment))
    options = {"cwd": tmp_path, "env": {"RAY_ADDRESS": ray_address}}
    said = longrein("train", "sweep.yaml", "--out", "run", **options).stderr
    assert "002_skill-2_seed-0: the evaluation at step 64 failed" in said
    status = api.status(tmp_path / "run")
    outcomes = [(trial.state, trial.steps, trial.return_mean, trial.score) for trial in status.trials]
    assert outcomes == [("done", 128, -3, 3), ("stopped", 64, -1, 1), ("done", 128, -2, None)]
    assert status.best == "000_skill-3_seed-0"

    broken.unlink()
    assert "resuming" not in longrein("resume", "run", **options).stderr
    assert evaluated(Run.open(Location.parse(tmp_path / "run")), 2) == [(64, 2), (128, 2)]


def test_an_evaluations_entry_of_a_nested_argument_keeps_the_others(tmp_path):
    given = {"env_kwargs.weights.a": 1, "env_kwargs.weights.b": 2, "evaluate.env_kwargs.weights.b": 3}
    assert new_run(tmp_path, **given).settings.evaluation_changes == {"weights": {"a": 1, "b": 3}}


def test_where_the_best_evaluated_policy_was_deleted_the_next_takes_its_place(tmp_path):
    supervisor = launch(run := new_run(tmp_path, evaluate=EVALUATE, objective=RETURN))
    trial = Driven(supervisor)
    for steps in (200, 400, 600, 800):
        trial.reach(steps, evaluate=True)
    settle(supervisor)
    lowest, second, *_ = sorted((200, 400, 600, 800), key=by_plain_loop)
    run.evaluations(run.trials()[0]).policy(lowest).remove()
    api.resume(tmp_path, {"objective": f"-{RETURN}"})
    assert read_policy(run.best_policy(run.trials()[0])).origin["steps"] == second
