import json
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import gymnasium
import pyarrow.parquet as pq
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import longrein as api
from commands import FIXTURES, longrein, wait_for
from evaluation.kit import by_hand
from launches_without_ray import TINY, working_in
from longrein_base.errors import InputError, Interrupted
from longrein_base.storage import Location
from longrein_experiments.evaluation.periodic import Outcome, evaluate_policy
from longrein_experiments.runs.edits import set_scores_apart
from longrein_experiments.runs.evaluations import Evaluations, Result
from longrein_experiments.runs.reading import open_run, read_trials
from longrein_experiments.runs.stored_settings import checkpoint_at
from longrein_policy.file import read_policy, to_bytes
from longrein_training.configure.resolve import resolve
from trainers import trainer
from watch.driven import EVALUATE, Driven, launch, new_run, policy_at, settle

RETURN = "eval/return_mean"


def by_plain_loop(steps):
    with gymnasium.make("Pendulum-v1", max_episode_steps=5) as env:
        return sum(by_hand(policy_at(steps), env, seed)[0] for seed in (0, 1)) / 2


def evaluated(run, index=0):
    rows = pq.read_table(run.metrics(read_trials(run)[index]).path).to_pylist()
    return [(row["steps"], row[RETURN]) for row in rows if row.get(RETURN) is not None]


def test_results_become_columns_and_the_best_is_the_policy_that_was_evaluated(tmp_path):
    supervisor = launch(run := new_run(tmp_path, evaluate=EVALUATE, objective=f"-{RETURN}"))
    trial = Driven(supervisor)
    for steps in range(100, 900, 100):
        trial.reach(steps, evaluate=steps % 200 == 0)
    settle(supervisor)
    expected = {steps: by_plain_loop(steps) for steps in (200, 400, 600, 800)}
    assert dict(evaluated(run)) == pytest.approx(expected)
    assert read_policy(run.best_policy(read_trials(run)[0])).origin["steps"] == min(expected, key=expected.get) != 800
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

    second = launch(open_run(run.location))
    trial = Driven(second)
    assert run.evaluations(read_trials(run)[0]).policies() == [200, 400]
    for steps in (640, 800):
        trial.reach(steps, evaluate=True)
    settle(second)
    assert second.executor.steps == [400, 640, 800]
    assert evaluated(run) == [(steps, pytest.approx(by_plain_loop(steps))) for steps in (200, 400, 640, 800)]


def test_optuna_waits_for_the_last_evaluation_of_a_trial(tmp_path):
    sweep = {"params": {"gamma": {"uniform": [0, 1]}}, "search": "optuna", "samples": 2}
    supervisor = launch(new_run(tmp_path, evaluate=EVALUATE, objective=RETURN, sweep=sweep))
    Driven(supervisor).reach(800, evaluate=True)
    for _ in range(2):  # A suggestion would be ready by the second time.
        assert (supervisor.next_assignment("b"), supervisor.is_finished) == (None, False)
        supervisor.recorder.background.wait()
    settle(supervisor)
    assert supervisor.next_assignment("b").name.startswith("001_")


def test_optuna_does_not_wait_for_evaluations_that_it_does_not_optimise(tmp_path):
    sweep = {"params": {"gamma": {"uniform": [0, 1]}}, "search": "optuna", "samples": 2}
    supervisor = launch(new_run(tmp_path, evaluate=EVALUATE, sweep=sweep))
    Driven(supervisor).reach(800, evaluate=True)
    assert Driven(supervisor).assignment.name.startswith("001_")


def test_the_first_format_of_results_opens_a_damaged_file_is_played_again_and_a_newer_one_is_refused(tmp_path):
    shutil.copy(FIXTURES / "periodic-v1/results.json", tmp_path)
    (tmp_path / "256.safetensors").touch()
    evaluations, file = Evaluations(Location.parse(tmp_path)), tmp_path / "results.json"
    result = evaluations.results()[256]
    assert (result.columns["eval/length_mean"], result.videos[0].length) == (5, 5)
    assert evaluations.unevaluated(evaluations.results()) == []
    text = file.read_text()
    for damaged in (*(text[:length] for length in range(0, len(text), 37)), "[]", text.replace("5.0", '"x"')):
        file.write_text(damaged)
        assert evaluations.unevaluated(evaluations.results()) == [256]
    file.write_text(text.replace('"format_version": 1', '"format_version": 2'))
    with pytest.raises(InputError, match="newer Longrein"):
        evaluations.results()


def test_the_second_format_of_results_opens_beside_the_first_and_both_are_rewound(tmp_path):
    for file in (FIXTURES / "periodic-v1/results.json", FIXTURES / "periodic-v2/768.json"):
        shutil.copy(file, tmp_path)
    evaluations, file = Evaluations(Location.parse(tmp_path)), tmp_path / "768.json"
    results, text = evaluations.results(), file.read_text()
    assert (list(results), results[768].columns[RETURN], results[768].videos[0].length) == ([256, 512, 768], -2.5, 5)
    for damaged in (*(text[:length] for length in range(0, len(text), 37)), "[]", text.replace("-2.5", '"x"')):
        file.write_text(damaged)
        assert list(evaluations.results()) == [256, 512]
    file.write_text(text.replace('"format_version": 2', '"format_version": 3'))
    with pytest.raises(InputError, match="newer Longrein"):
        evaluations.results()
    file.write_text(text)
    assert evaluations.rewind(300) == evaluations.results() == {256: results[256]}


def test_a_result_is_stored_before_it_is_shown_and_costs_no_more_than_the_first(tmp_path, monkeypatch):
    supervisor = launch(run := new_run(tmp_path, evaluate=EVALUATE, objective=RETURN))
    trial, evaluations, written, shown = Driven(supervisor), run.evaluations(read_trials(run)[0]), [], []
    write, outcome = Location.write_bytes, Outcome(Result({RETURN: 1.0}))
    monkeypatch.setattr("longrein_experiments.evaluation.periodic.evaluate_policy", lambda *_: outcome)
    monkeypatch.setattr(Location, "write_bytes", lambda file, data: (written.append(len(data)), write(file, data)))
    monkeypatch.setattr(supervisor._display, "note", lambda _: shown.append(len(evaluations.results())))
    for pause in ("_RECORD_SECONDS", "_METRICS_SECONDS"):
        monkeypatch.setattr(f"longrein_experiments.launching.recorder.{pause}", 10**6)
    costs = []
    for steps in range(1, 41):
        trial.reach(steps, evaluate=True)
        written.clear()
        settle(supervisor)
        costs.append(sum(written))
    assert shown == list(range(1, 41))
    assert costs[-1] < costs[10] + 50
    supervisor.close()
    assert len(evaluated(run)) == 40


def test_results_that_a_kill_kept_out_of_the_metrics_are_brought_in_by_a_resume(tmp_path):
    supervisor = launch(run := new_run(tmp_path, evaluate=EVALUATE))
    Driven(supervisor).reach(800, evaluate=True)
    metrics = run.metrics(read_trials(run)[0])
    before = metrics.read_bytes()
    settle(supervisor)
    metrics.write_bytes(before)
    api.resume(tmp_path)
    assert evaluated(run) == [(800, pytest.approx(by_plain_loop(800)))]


def test_a_run_stands_for_its_best_evaluated_policy_and_goes_on_from_its_newest_checkpoint(tmp_path):
    best, fair, worst = 200, 600, 400
    assert by_plain_loop(best) > by_plain_loop(fair) > by_plain_loop(worst)
    supervisor = launch(new_run(tmp_path, evaluate=EVALUATE, objective=RETURN, seeds=[0, 1]))
    for evaluated_at in ([fair], [best, worst]):
        trial = Driven(supervisor)
        for steps in evaluated_at:
            trial.reach(steps, evaluate=True)
        trial.reach(800)
        settle(supervisor)
    status = api.status(tmp_path)
    assert status.trials[1].score < status.trials[0].score  # By their last evaluations, the other seed is ahead.
    for source in (tmp_path, tmp_path / "trials/seed-1", status.trials[1].policy):
        assert api.load_policy(source).origin["steps"] == best
    assert checkpoint_at(Location.parse(tmp_path)).steps == 800

    record = json.loads((file := tmp_path / "trials/seed-1/trial.json").read_text())
    file.write_text(json.dumps({key: value for key, value in record.items() if key != "best_score"}))  # As released.
    assert api.load_policy(tmp_path).origin["steps"] == best


def test_a_policy_that_was_evaluated_only_after_an_edit_does_not_displace_the_best(tmp_path):
    run = new_run(tmp_path, evaluate=EVALUATE, objective="eval/length_mean")  # Of equals, the latest is the best.
    trial = Driven(first := launch(run))
    trial.reach(200, evaluate=True)
    settle(first)
    trial.reach(400, evaluate=True, save=True)
    first.close()
    set_scores_apart(run, read_trials(run)[0], ["the model"])
    Driven(second := launch(run))
    settle(second)
    assert (second.executor.steps, api.load_policy(tmp_path).origin["steps"]) == ([400], 200)


@pytest.mark.parametrize("was_judged", [False, True])
def test_a_trial_that_is_killed_at_a_rung_stops_there_after_a_resume(tmp_path, was_judged):
    run = new_run(tmp_path, objective="env/skill", sweep={"params": {"lr": [1, 2]}, "early_stop": "asha"})
    Driven(first := launch(run)).reach(800, {"env/skill": 9})
    behind = Driven(first, "b")
    assert behind.reach(100, {"env/skill": 1})
    record = replace(read_trials(run)[1], state="running")
    run.save_trial(record if was_judged else replace(record, rungs={}, stops_at=None))
    resumed = Driven(launch(run))
    assert resumed.assignment.is_stopped if was_judged else resumed.assignment.undecided == [100]
    assert resumed.reach(100, {"env/skill": 1})
    assert read_trials(run)[1].state == "stopped"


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
    assert evaluated(open_run(Location.parse(tmp_path / "run")), 2) == [(64, 2), (128, 2)]


IMPORTS = "import os, time\nfrom toy_envs import Toy\n"
# An evaluation of skill 1 lasts as long as the file does.
SLOW_EXAM = """
class SlowExam(Exam):
    def reward(self, action):
        while self.is_exam and self.skill == 1 and os.path.exists(BROKEN):
            time.sleep(0.05)
        return super().reward(action)
"""


def test_a_trial_that_is_interrupted_at_a_rung_waits_there_after_a_resume(tmp_path):
    slow = tmp_path / "slow"
    (tmp_path / "exam.py").write_text(f"{IMPORTS}BROKEN = {str(slow)!r}\n{EXAM}{SLOW_EXAM}")
    slow.touch()
    experiment = {"env": "exam:SlowExam", "steps": 512, "objective": RETURN, **TINY}
    experiment["evaluate"] = {"every": "1h", "episodes": 1, "videos": 0, "env_kwargs": {"is_exam": True}}
    experiment["sweep"] = {"params": {"env_kwargs.skill": [3, 1]}, "early_stop": "asha"}

    def interrupt():
        try:
            wait_for((tmp_path / "run/trials/001_skill-1_seed-0/eval/64.safetensors").exists, 60)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            wait_for(lambda: api.status(tmp_path / "run").trials[1].state == "interrupted", 60)
        finally:
            slow.unlink()

    with working_in(tmp_path), ThreadPoolExecutor(1) as user:
        pressed = user.submit(interrupt)
        with pytest.raises(Interrupted):
            api.train(experiment, "run")
        pressed.result()
        assert api.status("run").trials[1].steps == 64
        outcomes = [(trial.state, trial.steps) for trial in api.resume("run").trials]
    assert outcomes == [("done", 512), ("stopped", 64)]


def test_the_last_policy_is_evaluated_when_a_trial_is_stopped_early_or_ends_without_a_step(tmp_path):
    (tmp_path / "exam.py").write_text(f"{IMPORTS}BROKEN = ''\n{EXAM}")
    experiment = {"env": "exam:Exam", "steps": 512, "checkpoint": {"every": 64, "keep": 2}, **TINY}
    experiment["evaluate"] = {"every": "1h", "episodes": 1, "videos": 0}
    experiment["sweep"] = {"params": {"env_kwargs.skill": [1, 3]}, "early_stop": "asha"}
    with working_in(tmp_path):
        api.train(experiment, "run")
    run = open_run(Location.parse(tmp_path / "run"))
    assert (read_trials(run)[1].state, evaluated(run, 1)) == ("stopped", [(64, -3)])

    run.checkpoints(read_trials(run)[0])[0].location.remove()  # As if it had been killed after step 448.
    run.save_trial(replace(read_trials(run)[0], state="running", saved_steps=448))
    with working_in(tmp_path):
        api.resume("run", {"steps": 448})
    assert (read_trials(run)[0].state, evaluated(run)[-1]) == ("done", (448, -1))


def test_an_evaluations_entry_of_a_nested_argument_keeps_the_others_that_the_policy_was_trained_with():
    given = {"env": "toy_tasks:Cart", "env_kwargs.weights": {"effort": 1, "goal": 5}}
    given["stages"] = [{"until": 99, "env_kwargs.weights.effort": 2}]
    given |= {"evaluate.videos": 0, "evaluate.env_kwargs.weights": {"alive": 3, "goal": 0}}
    running = trainer(resolve(given))
    outcome = evaluate_policy(to_bytes(running.policy()), running.settings)
    assert outcome.result.columns[RETURN] == 7 * (2 * 4 + 3)


def test_where_the_best_evaluated_policy_was_deleted_the_next_takes_its_place(tmp_path):
    supervisor = launch(run := new_run(tmp_path, evaluate=EVALUATE, objective=RETURN))
    trial = Driven(supervisor)
    for steps in (200, 400, 600, 800):
        trial.reach(steps, evaluate=True)
    settle(supervisor)
    lowest, second, *_ = sorted((200, 400, 600, 800), key=by_plain_loop)
    run.evaluations(read_trials(run)[0]).policy(lowest).remove()
    api.resume(tmp_path, {"objective": f"-{RETURN}"})
    assert read_policy(run.best_policy(read_trials(run)[0])).origin["steps"] == second
