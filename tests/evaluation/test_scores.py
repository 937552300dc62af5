"""Scores that are known to be right: after an edit, with failures, in long episodes, and with secrets."""

import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from commands import FIXTURES
from evaluation.kit import decode, saved
from longrein import InputError, LongreinError, Trainer, evaluate, export
from longrein_experiments.evaluation.episodes import run_episode
from longrein_experiments.evaluation.periodic import evaluate_policy
from longrein_experiments.report import write_report
from longrein_experiments.runs.reading import read_trials
from longrein_experiments.tracking.uploader import Uploader
from longrein_policy.heads import BoxHead
from longrein_policy.inputs import Input
from longrein_training.checkpoint import Snapshot
from longrein_training.configure.keys import dotted, flat_settings
from longrein_training.configure.resolve import resolve
from longrein_training.envs.kinds import make_env
from policies import random_policy
from report import made_run

MODULE, RETURN = "evaluation.scored_envs", "eval/return_mean"
PRIVATE = {"api_key": "hunter2", "server": {"url": "tcp://me:hunter3@host", "length": 7}}


def policy_for(name, **env_kwargs):
    return random_policy(
        (Input((1,)),), (2,), BoxHead("clip", [-1], [1]), env=f"{MODULE}:{name}", env_kwargs=env_kwargs
    )


def scored(name, **options):
    return evaluate(saved(policy_for(name), "p.safetensors"), "out", env=f"{MODULE}:{name}", **{"videos": 0} | options)


def periodic(policy, **settings):
    settings = resolve(dotted({"env": policy.env, "env_kwargs": policy.env_kwargs, "evaluate.videos": 0} | settings))
    return evaluate_policy(Path(saved(policy, "p.safetensors")).read_bytes(), settings).result


def column(name, file="out/episodes.parquet"):
    return pq.read_table(file)[name].to_pylist()


def edit(file, scale):
    Path(file).write_text(f"SCALE = {scale}" if file.endswith(".py") else str(scale))


@pytest.fixture
def editable(project, monkeypatch):
    monkeypatch.setattr("longrein._evaluate.usable_cpus", lambda: 1)
    edit("helper.py", 1)
    edit("scale.txt", 1)
    monkeypatch.syspath_prepend(project)
    yield
    sys.modules.pop("helper", None)


def test_a_finished_evaluation_is_run_and_rendered_again_and_the_earlier_one_is_kept(editable, here):
    first = scored("Edited", episodes=2, videos=1)
    edit("scale.txt", 100)
    second = scored("Edited", episodes=2, videos=1)
    assert (first.return_mean, second.return_mean) == (10, 1000)
    shades = [decode(Path(result.videos[0]).read_bytes())[0].mean() for result in (first, second)]
    assert shades == pytest.approx([1, 100], abs=3)
    assert column("return", "out/earlier.parquet") == [10, 10]
    assert column("video", "out/earlier.parquet")[0] == Path(first.videos[0]).name


@pytest.mark.slow
def test_an_interrupted_evaluation_does_not_go_on_across_an_edit(editable):
    Path("stop").touch()
    for file, earned in (("helper.py", 10), ("scale.txt", 1000)):
        with pytest.raises(LongreinError, match="ConnectionError"):
            scored("Edited", episodes=2)
        assert column("return") == [earned]
        edit(file, 100)
    Path("stop").unlink()
    assert scored("Edited", episodes=2).return_mean == 100_000


@pytest.mark.parametrize(("failing", "earned", "mean"), [(4, 0, 6), (9, 5, 5.5)])
def test_episodes_that_diverge_fail_with_what_they_had_earned(here, failing, earned, mean):
    arguments, rate = {"failing": failing, "earned": earned}, pytest.approx(1 - failing / 10)
    result = scored("Steady", env_kwargs=arguments)
    assert (result.return_mean, result.metrics["success_rate"], result.diverged) == (mean, rate, failing)
    assert column("success") == [0] * failing + [1] * (10 - failing)
    assert f"<dt>Lowest</dt><dd>{earned}</dd>" in Path("out/index.html").read_text()
    columns = periodic(policy_for("Steady", **arguments)).columns
    assert (columns[RETURN], columns["eval/success_rate"]) == (mean, rate)


def test_each_condition_counts_its_failures_and_a_cut_episode_is_no_success(here):
    conditions = scored("Steady", vary={"failing": [0, 4, 10]}).conditions
    figures = [(one.return_mean, one.metrics["success_rate"], one.termination_rate) for one in conditions]
    assert figures == [(10, 1, 0), (6, 0.6, 0.4), (0, 0, 1)]
    assert scored("Steady", vary={"length": [3, 9]}, max_steps=5).metrics["success_rate"] == 0.5


@pytest.mark.parametrize("name", ["wrapped", "OwnLimit", "Configured", "ConfiguredByDict", "LongTask"])
def test_an_episode_lasts_as_long_as_its_environment_declares(here, name):
    assert scored(name, episodes=1).return_mean == 10_003
    assert column("ending") == ["truncated"]


def test_an_episode_does_not_depend_on_those_that_its_worker_ran_before(here):
    scored("Curriculum", episodes=12)
    assert column("return") == [11] * 12


@pytest.fixture
def private_run(here, monkeypatch):
    settings = {"env": f"{MODULE}:Remote", "algo": "ppo", **dotted({"env_kwargs": PRIVATE})}
    monkeypatch.setattr(made_run, "SETTINGS", settings)
    run, policy = made_run.make_run("run"), policy_for("Remote", **PRIVATE)
    trial = made_run.add_trial(run, 0, 0, 1, [policy], {"env_kwargs.api_key": "hunter2"}, error="Refused: hunter2")
    saved(policy, run.best_policy(trial).path)
    return run


def files_with_secrets(*folders):
    def content(file):
        return str(pq.read_table(file).to_pylist()).encode() if file.suffix == ".parquet" else file.read_bytes()

    files = (file for folder in folders for file in Path(folder).rglob("*") if file.is_file())
    return {file.name for file in files if b"hunter" in content(file)}


@pytest.mark.parametrize("source", ["run", "run/trials/c0-s0/best.safetensors"])
def test_a_run_is_evaluated_with_its_secrets_which_stay_in_its_records(private_run, source, capsys):
    result = evaluate(source, "run/eval", videos=0, env_kwargs={"failing": 1}, skip_errors=True)
    assert (result.return_mean, result.diverged) == (6.3, 1)
    varied = evaluate(source, "run/keys", videos=0, episodes=1, vary={"api_key": ["hunter2a", "hunter2b"]})
    assert [one.condition["api_key"] for one in varied.conditions] == ["[redacted] 1", "[redacted] 2"]
    write_report("run")
    assert files_with_secrets("run") == {"run.json", "trial.json"}
    assert "hunter" not in capsys.readouterr().err


def test_a_policy_of_an_earlier_stage_gets_that_stages_secrets(private_run):
    policy = replace(policy_for("Remote", **PRIVATE), origin={"steps": 1500})
    settings = flat_settings(private_run.settings)
    for index, key in ((1, "hunter2"), (2, "expired")):
        details = {"steps": 1000 * (index + 1), "return_mean": 1, "settings": settings | {"env_kwargs.api_key": key}}
        Snapshot({}, policy, details).replace(private_run.checkpoints_folder / f"c0-s0.0.0/checkpoint_00000{index}")
    private_run.with_changes({"env_kwargs.api_key": "expired"}).save()
    private_run.save_trial(replace(read_trials(private_run)[0], params={}))
    assert evaluate(saved(policy, "run/trials/c0-s0/stages/best-1.safetensors"), "out", videos=0).return_mean == 7


def test_a_policy_file_asks_for_its_secrets_and_errors_do_not_repeat_them(private_run):
    options = {"env": export("run", "p.safetensors").env, "videos": 0}
    with pytest.raises(InputError, match=r"value of api_key, server.url.*--env-kwargs '{api_key: VALUE}'"):
        evaluate("p.safetensors", "out", **options)
    given = {"api_key": "hunter2", "server": {"url": PRIVATE["server"]["url"]}}
    assert evaluate("p.safetensors", "out", env_kwargs=given, **options).return_mean == 7
    with pytest.raises(InputError, match=r"PermissionError: \[redacted\] at tcp://me:\[redacted\]@host"):
        evaluate("p.safetensors", "out", env_kwargs=given | {"api_key": "expired"}, **options)


def test_a_periodic_evaluation_takes_secrets_from_the_settings(here):
    assert periodic(policy_for("Remote", **PRIVATE)).columns[RETURN] == 7
    assert "ConnectionError: [redacted] at" in periodic(policy_for("Remote", **PRIVATE, failing=1)).error


@pytest.mark.slow
def test_a_trainers_checkpoint_is_evaluated_with_its_secrets(here):
    with Trainer({"env": f"{MODULE}:Remote", "env_kwargs": PRIVATE, "num_envs": 2}) as trainer:
        trainer.save("saved")
    assert evaluate("saved", "out", env=f"{MODULE}:Remote", videos=0).return_mean == 7
    assert files_with_secrets("saved", "out") == {"checkpoint.json"}


def test_a_tracker_gets_no_secret_even_from_a_released_policy(private_run):
    class Tracker:
        destination = where = ""
        is_offline = False
        send_rows = close = lambda *_: None
        last_step = lambda _: 0  # noqa: E731

        def open(self, trial, group, settings, entry):
            sent["settings"] = str(settings).encode()
            return self

        def send_files(self, videos, policies):
            sent.update({file.name: file.read_bytes() for file in policies})

    sent = {}
    shutil.copy(FIXTURES / "policy-v1-secret.safetensors", "run/trials/c0-s0/best.safetensors")
    Uploader(private_run.location, "mlflow", Tracker(), print).sync(is_last=True)
    assert sent.keys() == {"settings", "best.safetensors", "policy.safetensors"}
    assert all(b"[redacted]" in content and b"hunter" not in content for content in sent.values())


@pytest.mark.slow
def test_an_mjx_task_lasts_for_its_episode_length(here, monkeypatch):
    pytest.importorskip("mujoco_playground")
    monkeypatch.setattr("longrein_experiments.evaluation.episodes._ENDLESS_LIMIT", 1000)  # Also the task's default.
    policy = random_policy((Input((3,)),), (2,), BoxHead("clip", [-1], [1]), env="toy_mjx:Counter")
    arguments = dict.fromkeys(["falls_at", "nan_at", "nan_reward_at", "unstable_at"], 99_999)
    policy = replace(policy, env_kwargs=arguments | {"episode_length": 1003})
    assert periodic(policy, **{"evaluate.episodes": 1}).columns[RETURN] == 1003


@pytest.mark.slow
def test_a_policy_is_evaluated_on_the_physics_that_its_run_chose(here, monkeypatch):
    pytest.importorskip("mujoco_playground")
    policy = random_policy((Input((7,)),), (2,), BoxHead("clip", [-1], [1]), env="toy_physics:Slide")
    on_auto, on_jax = (run_episode(policy, make_env(policy.env, {}, physics=name), 0, 99) for name in ("auto", "jax"))
    assert on_auto.total_reward != on_jax.total_reward
    monkeypatch.setattr(made_run, "SETTINGS", {"env": policy.env, "algo": "ppo", "physics": "jax"})
    made_run.add_trial(made_run.make_run("run"), 0, 0, 1, [policy])
    saved(replace(policy, origin={"physics": "jax"}), "exported.safetensors")
    for source in ("run", "exported.safetensors"):
        assert evaluate(source, "out", env=policy.env, episodes=1, videos=0).return_mean == on_jax.total_reward
    assert periodic(policy, physics="jax", **{"evaluate.episodes": 1}).columns[RETURN] == on_jax.total_reward
