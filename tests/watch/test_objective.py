import pytest

import longrein as api
from commands import FIXTURES
from longrein_base.storage import Location
from longrein_experiments.launching.objective_check import check_objective, why_missing
from longrein_experiments.launching.search import suggested_trials
from longrein_experiments.report.changes import changes_of
from longrein_experiments.runs.metrics import read_rows
from longrein_experiments.runs.reading import open_run, read_trials
from longrein_policy.file import read_policy
from trainers import settings
from watch.driven import Driven, launch, new_run

ERROR = "env/error"


def best_steps(run):
    return [read_policy(run.best_policy(trial)).origin["steps"] for trial in read_trials(run)]


def two_seeds(folder, objective):
    """Seed 1 ends with the lower error, and each has its lowest halfway. Only the last checkpoints are kept."""
    run = new_run(folder, objective=objective, seeds=[0, 1], checkpoint={"keep": 2})
    supervisor = launch(run)
    for last in (5, 4):
        trial = Driven(supervisor)
        for steps, error in ((200, 9), (400, 1), (600, 3), (800, last)):
            trial.reach(steps, {ERROR: error}, save=steps < 800)
    return run


def test_the_objective_chooses_the_best_policy_and_the_trial_that_a_run_stands_for(tmp_path, capsys):
    run = two_seeds(tmp_path, f"-{ERROR}")
    assert best_steps(run) == [400, 400]
    status = api.status(tmp_path)
    assert (status.best, status.objective, [trial.score for trial in status.trials]) == ("seed-1", f"-{ERROR}", [5, 4])
    api.load_policy(tmp_path)
    assert f"Using trial seed-1, the best of 2 trials by -{ERROR}," in capsys.readouterr().err
    (tmp_path / "trials/seed-1/trial.json").write_text("")
    assert api.status(tmp_path).best == "seed-1"


def test_a_resume_ranks_by_another_objective_and_refuses_one_that_the_metrics_lack(tmp_path):
    run = two_seeds(tmp_path, "return_mean")
    assert (api.status(tmp_path).best, best_steps(run)) == ("seed-0", [800, 800])
    assert (api.resume(tmp_path, {"objective": f"-{ERROR}"}).best, best_steps(run)) == ("seed-1", [600, 600])
    with pytest.raises(api.InputError, match=f"'env/eror', which the run does not have. The nearest: {ERROR}"):
        api.resume(tmp_path, {"objective": "env/eror"})
    assert (open_run(run.location).objective.text, api.status(tmp_path).best) == (f"-{ERROR}", "seed-1")
    assert (api.resume(tmp_path, {"objective": ERROR}).best, best_steps(run)) == ("seed-0", [800, 800])


def test_stored_records_keep_their_scores_evaluations_and_the_step_of_a_change():
    run = open_run(Location.parse(FIXTURES / "records-v2"))
    (trial,) = read_trials(run)
    (change,) = changes_of(run, [trial], None)
    assert (trial.last_score(run.objective), change.text, change.steps) == (
        4,
        "lr from 0.001 to 0.125",
        {"seed-0": 800},
    )
    assert [(row[ERROR], row["eval/length_mean"]) for row in read_rows(run, trial)] == [(9, 5), (4, 5)]


def test_early_stopping_follows_the_objective_and_not_the_return(tmp_path):
    sweep = {"params": {"lr": [1, 2, 3]}, "early_stop": "asha"}
    supervisor = launch(new_run(tmp_path, objective=f"-{ERROR}", sweep=sweep))
    assert [Driven(supervisor, str(error)).reach(100, {ERROR: error}) for error in (5, 2, 9)] == [False, False, True]


def test_optuna_minimises_what_has_a_minus_sign(tmp_path):
    sweep = {"params": {"gamma": {"uniform": [0, 1]}}, "search": "optuna", "samples": 25}
    run, trials = new_run(tmp_path, objective=f"-{ERROR}", sweep=sweep), []
    while new := suggested_trials(run, trials):
        gamma = new[0].params["gamma"]
        new[0].state, new[0].score, new[0].return_mean = "done", abs(gamma - 0.1), gamma
        trials += new
    assert sum(trial.score for trial in trials[-10:]) / 10 < 0.2  # Random draws give 0.41.


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"objective": "retrun_mean"}, "The nearest: return_mean"),
        ({"objective": "return"}, "The nearest: return_mean"),
        ({"objective": "eval/return_maen", "evaluate.every": 64}, "The nearest: eval/return_mean"),
        ({"objective": "evaluation/return_mean"}, "The nearest: .*eval/return_mean"),
        ({"objective": "eval/return_mean"}, "Set evaluate.every"),
        ({"objective": "-"}, "expected the name of a column"),
        ({"sweep.params.objective": ["kl", "-kl"]}, "cannot be swept"),
        ({"evaluate": {"every": 64, "episodes": 2, "videos": 3}}, "at most 2"),
        ({"evaluate": {"every": 64, "env_kwargs": {"gravity": 1}}}, "With 'evaluate.env_kwargs'.*gravity"),
        ({"track": ["mlfow"]}, "Did you mean 'mlflow'"),
    ],
)
def test_what_can_be_known_to_be_wrong_is_refused_before_a_folder_is_made(tmp_path, given, message):
    with pytest.raises(api.InputError, match=message):
        api.train({"env": "Pendulum-v1", **given}, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", ["-loss", "env/return_mean", "reward/alive", "eval/yaw_error", "-eval/diverged"])
def test_a_column_of_ones_own_is_let_through_and_refused_once_it_fails_to_appear(name):
    given = settings(f"env=Pendulum-v1 num_envs=4 evaluate.every=1k objective={name}")
    check_objective(given)
    row = {"steps": 6400, "episodes": 32, "eval/return_mean": 1}
    assert "which the run does not have" in why_missing(given, [row])
    assert why_missing(given, [row | {name.removeprefix("-"): float("nan")}]) is None


def test_an_environments_column_has_until_episodes_have_ended_and_then_stops_the_launch(tmp_path):
    supervisor = launch(new_run(tmp_path, objective="env/eror", num_envs=4, seeds=[0, 1]))
    trial = Driven(supervisor)
    assert [trial.reach(steps, {ERROR: 1, "episodes": steps / 10}) for steps in (310, 320)] == [False, True]
    assert f"The nearest: {ERROR}" in supervisor.judge.refusal
    assert (supervisor.next_assignment("b"), read_trials(supervisor.run)[0].saved_steps) == (None, 320)


@pytest.mark.parametrize("text", ["track=wandb,MLflow", "track=[wandb,mlflow,wandb]", "track='wandb,mlflow'"])
def test_the_settings_are_read_as_people_type_them(text):
    given = settings(f"env=X {text} evaluate.every=off objective=-kl evaluate.env_kwargs.push=1,5")
    assert (given.track, given.evaluate.every, given.objective) == (["wandb", "mlflow"], None, "-kl")
    assert given.evaluate.env_kwargs == {"push": "1,5"}


def test_the_best_policy_is_of_the_task_as_it_is_now(tmp_path):
    Driven(launch(run := new_run(tmp_path, objective=f"-{ERROR}"))).reach(400, {ERROR: 1}, save=True)
    harder = run.with_changes({"env_kwargs.g": 20})
    harder.launches.append({"changes": harder.changes, "changed_at": {"seed-0": 400}})
    trial = Driven(launch(harder))
    for steps, error in ((600, 3), (800, 5)):
        trial.reach(steps, {ERROR: error}, save=steps < 800)
    assert best_steps(run) == [600]


def test_a_best_policy_that_is_the_only_copy_outlasts_a_change_of_objective(tmp_path, monkeypatch):
    def refuse(*_):
        raise api.InputError("The cluster is too small.")

    run = two_seeds(tmp_path, f"-{ERROR}")
    monkeypatch.setattr("longrein_experiments.launching.experiment.launch", refuse)
    with pytest.raises(api.InputError, match="too small"):
        api.resume(tmp_path, {"objective": "eval/return_mean", "evaluate.every": 200})
    assert best_steps(run) == [400, 400]
    assert run.evaluations(read_trials(run)[0]).policies() == [400, 800]
