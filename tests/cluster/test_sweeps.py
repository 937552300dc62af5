import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import longrein as api
from commands import FIXTURES, longrein, wait_for
from launches_without_ray import TINY, working_in
from longrein_base.errors import InputError
from longrein_base.storage import Location
from longrein_cluster.runtime.connect import connect
from longrein_cluster.runtime.nodes import Node, node_of
from longrein_cluster.tuning.placement import allocate
from longrein_experiments.launching.judge import falls_behind
from longrein_experiments.launching.search import missing_trials, suggested_trials
from longrein_experiments.runs.checkpoints import history_of
from longrein_experiments.runs.objective import Objective
from longrein_experiments.runs.ranking import best_trial
from longrein_experiments.runs.reading import open_run, read_trials
from longrein_experiments.runs.records import Run, Trial
from longrein_training.checkpoint import Checkpoint
from longrein_training.configure.keys import dotted, flat_settings
from longrein_training.configure.resolve import resolve
from longrein_training.settings.schema import ResourceSettings


def planned(**given):
    given = dotted({"env": "Pendulum-v1", **given})
    return Run(Location("nowhere"), given, flat_settings(resolve(given)))


def scored(configuration, seed, score, state="done"):
    return Trial(
        f"{configuration}-{seed}", configuration, seed, {}, {}, state, 9, score, saved_steps=9, rungs={"3": score}
    )


def test_trials_have_readable_names_and_only_missing_ones_are_added():
    run = planned(seeds=[0, 1], sweep={"params": {"lr": [1e-4, 0.003], "network.hidden": [[8, 8]]}})
    trials = list(missing_trials(run, []))
    assert [trial.name for trial in trials[1:3]] == [
        "000_lr-0.0001_hidden-8x8_seed-1",
        "001_lr-0.003_hidden-8x8_seed-0",
    ]
    assert list(missing_trials(run, trials[1:])) == trials[:1]


def test_a_swept_algorithm_gets_its_own_preset():
    ppo, sac = missing_trials(planned(sweep={"params": {"algo": ["ppo", "sac"]}}), [])
    assert (ppo.settings["lr_schedule"], sac.settings["lr_schedule"]) == ("linear", "constant")


def test_the_best_configuration_is_not_that_of_one_lucky_seed():
    lucky, steady = [scored(0, 0, 100), scored(0, 1, 0)], [scored(1, 0, 60), scored(1, 1, 70)]
    cut_short = [scored(2, 0, 90), scored(2, 1, None, "failed")]
    assert best_trial(lucky + steady + cut_short, Objective()).name == "1-1"


def test_early_stopping_judges_a_configuration_by_its_seeds_against_the_median():
    trials = [scored(0, 0, 5), scored(1, 0, 9), scored(1, 1, 3), scored(2, 0, 4)]
    assert [falls_behind(trial, 3, trials, Objective()) for trial in trials] == [False, False, False, True]


@pytest.mark.parametrize("optimum", [0.1, 0.9])
def test_optuna_closes_in_on_the_optimum_from_the_records_alone(optimum):
    space = {"gamma": {"uniform": [0, 1]}, "network.hidden": [[4], [8, 8]], "ppo.epochs": {"randint": [1, 3]}}
    run, trials = planned(sweep={"params": space, "search": "optuna", "samples": 30}), []
    while new := suggested_trials(run, trials):
        new[0].state, new[0].return_mean = "done", -abs(new[0].params["gamma"] - optimum)
        trials += new
    assert len(trials) == 30
    assert sum(trial.return_mean for trial in trials[-10:]) / 10 > -0.2  # Random draws give -0.41.
    assert suggested_trials(run, trials[:20])[0].params == trials[20].params


def test_optuna_is_not_steered_by_the_scores_of_trials_that_were_stopped_in_an_easier_stage():
    sweep = {"params": {"gamma": {"uniform": [0, 1]}}, "search": "optuna", "samples": 30, "early_stop": "asha"}
    run, trials = planned(sweep=sweep, stages=[{"until": 50_000, "env_kwargs.g": 1}]), []
    while new := suggested_trials(run, trials):
        (trial,), trials = new, trials + new
        is_bad = trial.params["gamma"] < 0.5
        trial.state, trial.steps = ("stopped", 25_000) if is_bad else ("done", 200_000)
        trial.return_mean = trial.params["gamma"] + 10 * is_bad
    assert sum(trial.state == "done" for trial in trials[-10:]) >= 8


def test_optuna_never_repeats_a_configuration():
    run, trials = planned(sweep={"params": {"lr": [1, 2, 3, 4]}, "search": "optuna", "samples": 4}), []
    while new := suggested_trials(run, trials):
        trials += new
    assert sorted(trial.params["lr"] for trial in trials) == [1, 2, 3, 4]


def test_a_value_for_a_swept_key_is_refused_instead_of_ignored(tmp_path):
    with pytest.raises(InputError, match="The sweep sets 'lr'"):
        api.train({"env": "Pendulum-v1", "sweep.params.lr": [1, 2]}, tmp_path, overrides={"lr": 3})


def test_auto_takes_only_the_cores_that_are_free():
    assert allocate(ResourceSettings(), 1, [Node(8, 0)], strict=True, free=7).cpus == 7
    assert allocate(ResourceSettings(cpus=16), 1, [Node(16, 0), Node(8, 1)], strict=True).bundles == [
        {"CPU": 16, "GPU": 0}
    ]


@pytest.mark.parametrize(
    ("wanted", "trials", "live", "expected"),
    [
        ({}, 1, [Node(8, 0)], (8, 0, 1)),
        ({}, 3, [Node(8, 0)], (2, 0, 4)),
        ({}, 200, [Node(8, 0), Node(0, 0)], (1, 0, 8)),
        ({}, 1, [Node(32, 0), Node(4, 1)], (4, 1, 1)),
        ({}, 6, [Node(3, 1), Node(3, 1)], (1, 0.3333, 6)),
        ({"gpus": 0}, 1, [Node(4, 1)], (4, 0, 1)),
        ({"gpus": 0.5, "cpus": 1}, 9, [Node(4, 1)], (1, 0.5, 2)),
        ({}, 1, [node_of({"CPU": 8, "GPU": 1, "accelerator_type:M3-Pro": 1})], (8, 0, 1)),
        ({}, 1, [node_of({"CPU": 8, "GPU": 1, "accelerator_type:M60": 1})], (8, 1, 1)),
    ],
)
def test_trials_pack_onto_the_cluster(wanted, trials, live, expected):
    allocation = allocate(ResourceSettings(**wanted), trials, live, strict=True)
    assert (allocation.cpus, allocation.gpus, allocation.at_once) == expected


@pytest.mark.parametrize("wanted", [{"gpus": 1}, {"cpus": 64}])
def test_a_request_that_can_never_be_met_fails_at_first_and_is_lowered_on_a_resume(wanted):
    with pytest.raises(InputError, match=f"'resources.{next(iter(wanted))}'"):
        allocate(ResourceSettings(**wanted), 1, [Node(4, 0)], strict=True)
    allocation = allocate(ResourceSettings(**wanted), 1, [Node(4, 0)], strict=False)
    assert (allocation.cpus, allocation.gpus) == (4, 0)


def test_a_sweep_stops_weak_trials_survives_a_failing_one_and_keeps_both_on_resume(tmp_path):
    (tmp_path / "paid.py").write_text(
        "from toy_envs import Toy\n"
        "class Paid(Toy):\n"
        "    def __init__(self, pay): self.length, self.truncates, self.pay, self.calls = 1, False, pay, 0\n"
        "    def reward(self, action):\n"
        "        self.calls += 1\n"
        "        return self.pay or 1 // (self.calls < 25)\n"
    )
    sweep = {"params": {"env_kwargs.pay": [2, 0, 3, 1]}, "early_stop": "asha"}
    with working_in(tmp_path), pytest.raises(api.LongreinError, match="1 of 4 trials failed") as failure:
        api.train({"env": "paid:Paid", "steps": 512, "sweep": sweep, **TINY}, "run")
    assert 'paid.py", line' in str(failure.value)
    before = api.status(tmp_path / "run")
    assert [(t.state, t.steps) for t in before.trials] == [
        ("done", 512),
        ("failed", 32),
        ("done", 512),
        ("stopped", 64),
    ]
    assert before.best == "002_pay-3_seed-0"
    assert "ZeroDivisionError" in longrein("status", tmp_path / "run").stdout

    copy = open_run(Location.parse(shutil.copytree(tmp_path / "run", tmp_path / "copy")))
    rungs = [trial.rungs for trial in read_trials(copy)]
    for record in tmp_path.glob("copy/trials/*/trial.json"):
        record.unlink()
    assert [trial.rungs for trial in read_trials(copy)] == rungs
    assert [len(scores) for scores in rungs] == [3, 0, 3, 1]

    (tmp_path / "paid.py").write_text((tmp_path / "paid.py").read_text().replace("1 // (self.calls < 25)", "9"))
    with working_in(tmp_path):
        after = api.resume("run")
    assert [after.trials[index] for index in (0, 2, 3)] == [before.trials[index] for index in (0, 2, 3)]
    assert after.best == "001_pay-0_seed-0"


@pytest.mark.ray
def test_a_tuner_of_ones_own_restores_a_released_checkpoint_and_shows_warnings(tmp_path, ray_address):
    """Tune runs a Trainable as an actor, and passes on what that writes to stderr."""
    run = open_run(Location.parse(FIXTURES / "runs-v1/ppo-gru"))
    script = f"""
import ray, longrein
from longrein_cluster.runtime.connect import connect
with connect({ray_address!r}, ship_folder=True):
    actor = ray.remote(longrein.Trainable).remote({run.given | {"sac.tau": 1}})
    ray.get(actor.load_checkpoint.remote({run.checkpoints(read_trials(run)[0])[-1].location.path!r}))
    print("steps", ray.get(actor.step.remote())["steps"] > 64, flush=True)
    input()
"""
    changed = (FIXTURES.parent / "released_envs.py").read_text().replace("0.25 *", "0.5 *")
    (tmp_path / "released_envs.py").write_text(changed)
    with (tmp_path / "said").open("w") as said:
        options = {"cwd": tmp_path, "stdin": subprocess.PIPE, "stdout": said, "stderr": said}
        with subprocess.Popen([sys.executable, "-c", script], **options) as process:
            expected = ["nothing reads 'sac.tau'", "4 of 4 environments could not be restored", "steps True"]
            wait_for(
                lambda: process.poll() is not None or all(text in Path(said.name).read_text() for text in expected)
            )
            assert process.poll() is None, Path(said.name).read_text()
            process.communicate(b"\n")


@pytest.mark.ray
def test_python_users_can_train_start_from_a_policy_and_use_a_tuner_of_their_own(tmp_path, ray_address):
    from ray import tune

    with connect(ray_address):
        config = {"env": "Pendulum-v1", "steps": 64, "lr": tune.grid_search([1e-3]), **TINY}
        tuner = tune.Tuner(api.Trainable, param_space=config, run_config=tune.RunConfig(storage_path=str(tmp_path)))
        result = tuner.fit().get_best_result("steps", "max")
        assert result.metrics["steps"] == 64

        search = {"params": {"gamma": {"uniform": [0.9, 1]}}, "search": "optuna", "samples": 2}
        again = config | {"lr": 0, "init_from": result.checkpoint.path, "sweep": search, "resources.cpus": 4}
        run = api.train(again, tmp_path / "run")
        record = (tmp_path / "run/run.json").read_text()
        with pytest.raises(InputError, match="the cluster has no GPU"):
            api.resume(run, {"resources.gpus": 1, "steps": 128, "seeds": [0, 1]})
        assert ((tmp_path / "run/run.json").read_text(), api.status(run)) == (record, run)
    assert [trial.state for trial in run.trials] == ["done", "done"]
    first, second = api.load_policy(result.checkpoint.path), api.load_policy(run)
    assert (second.layers[0].weight == first.layers[0].weight).all()


@pytest.mark.ray
def test_tunes_population_based_training_copies_a_checkpoint_and_goes_on_with_another_lr(tmp_path, ray_address):
    train_population = runpy.run_path(Path(__file__).parents[2] / "examples/pbt.py")["train_population"]
    with connect(ray_address):
        results = train_population({"env": "Pendulum-v1", "steps": 1024, **TINY}, 2, 512, tmp_path)
    assert not results.errors

    # A checkpoint holds its whole history, with a row for each 256 steps.
    histories = [history_of(Checkpoint.open(Location.parse(result.checkpoint.path))) for result in results]
    first, second = ([(row["lr"], row["critic_loss"]) for row in history] for history in histories)
    assert (len(first), first[:2]) == (4, second[:2])  # Both hold the stronger trial's first half.
    last_rates = [first[-1][0], second[-1][0]]
    assert last_rates == [result.config["lr"] for result in results]
    assert last_rates.count(first[0][0]) == 1  # Only the stronger one has kept its rate.
