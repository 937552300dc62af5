"""Everything about `evaluate` that needs no Ray."""

import random
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import gymnasium
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from commands import FIXTURES
from evaluation.kit import CORRIDOR, by_hand, corridor_policy, fill, pendulum_policy, saved
from longrein import InputError, evaluate
from longrein._cli.group import cli
from longrein_base.errors import LongreinError
from longrein_base.storage import Location
from longrein_experiments.evaluation.loading import load_targets
from longrein_experiments.evaluation.records import read_records
from longrein_experiments.evaluation.scores import summarize
from longrein_experiments.evaluation.worker import Chunk, ChunkResult, run_chunk
from longrein_policy.heads import BoxHead, ChoiceHead
from longrein_policy.inputs import Input
from longrein_training.envs.kinds import make_env
from policies import random_policy
from report.pages import Page

pytestmark = pytest.mark.usefixtures("here")


def column(name, file="out/episodes.parquet"):
    return pq.read_table(file)[name].to_pylist()


def test_scores_come_from_the_policys_own_environment_and_arguments():
    policy = pendulum_policy(env_kwargs={"g": 5})
    result = evaluate(saved(policy, "p.safetensors"), "out", episodes=3, seed=7, videos=0)
    returns = [by_hand(policy, gymnasium.make("Pendulum-v1", g=5), seed)[0] for seed in (7, 8, 9)]
    assert (column("seed"), column("return"), column("ending")) == ([7, 8, 9], returns, ["truncated"] * 3)
    assert (result.episodes, result.videos) == (3, ())
    assert (result.return_mean, result.return_std) == pytest.approx((np.mean(returns), np.std(returns)))


@pytest.mark.parametrize("memory", [None, "gru", "lstm"])
def test_each_episode_starts_from_an_empty_hidden_state_and_its_own_seed(memory):
    policy = corridor_policy(memory)
    fill(saved(policy, "p.safetensors"), "out", episodes=24, env=CORRIDOR)
    expected = []
    for seed in range(24):
        random.seed(seed)
        expected.append(by_hand(policy, make_env(CORRIDOR, {}), seed)[0])
    assert column("return") == expected


def test_a_file_from_elsewhere_does_not_choose_what_is_imported():
    saved(corridor_policy(), "p.safetensors")
    with pytest.raises(InputError, match=r"runs the module 'own_envs'.*--env"):
        evaluate("p.safetensors", "out")
    assert not Path("imported").exists()
    assert not Path("out").exists()
    fill("p.safetensors", "out", episodes=1, env=CORRIDOR)
    assert Path("imported").exists()


def test_another_environment_is_made_with_the_given_arguments_before_its_fit_is_judged():
    saved(random_policy(env="HalfCheetah-v5"), "p.safetensors")  # Walker2d has its 17 inputs only by default.
    wider = {"exclude_current_positions_from_observation": False}
    with pytest.raises(InputError, match="does not fit Walker2d-v5"):
        evaluate("p.safetensors", "out", env="Walker2d-v5", env_kwargs=wider)
    saved(random_policy(inputs=(Input((18,)),), env="HalfCheetah-v5", env_kwargs=wider), "p.safetensors")
    assert fill("p.safetensors", "out", episodes=1, max_steps=2, env="Walker2d-v5", env_kwargs=wider) == [0]


def test_an_endless_environment_is_cut_and_the_user_is_told(capsys):
    saved(corridor_policy(None, env_kwargs={"length": None}), "p.safetensors")
    evaluate("p.safetensors", "out", episodes=1, env=CORRIDOR)
    assert (column("length"), column("ending")) == ([10_000], ["cut"])
    for text in (capsys.readouterr().err, Path("out/index.html").read_text()):
        assert "1 of 1 episodes were cut at 10,000 steps" in text
        assert "has no videos" in text


def test_a_faulty_environment_is_named_and_earlier_episodes_are_kept():
    source = Location.parse(saved(corridor_policy(), "p.safetensors"))
    (target,) = load_targets([("p", source)], {"trouble": "raise"}, None, {"env": CORRIDOR})
    result = run_chunk(Chunk(target, (0, 1, 2)))
    assert [rendered.episode.seed for rendered in result.episodes] == [0]
    assert all(part in result.failure for part in ('own_envs.py", line', "the wheel came off", "--skip-errors"))


@pytest.mark.parametrize(
    ("trouble", "cause"),
    [("raise", "the wheel came off"), ("observation", "z[0] was nan"), ("reward", "reward was nan")],
)
def test_an_episode_that_diverges_is_counted_with_its_cause(trouble, cause, capsys):
    options = {"env": CORRIDOR, "env_kwargs": {"trouble": trouble}, "videos": 0, "skip_errors": True}
    result = evaluate(saved(corridor_policy(), "p.safetensors"), "out", episodes=3, **options)
    assert column("ending") == ["terminated", "diverged", "terminated"]
    assert (result.episodes, result.diverged, result.return_mean) == (3, 1, pytest.approx(np.mean(column("return"))))
    for text in (capsys.readouterr().err, Path("out/index.html").read_text()):
        assert "1 of 3 episodes diverged, and count as failures. At step 3 of seed 1" in text
        assert cause in text
    with pytest.raises(LongreinError, match="1 of 1 episodes diverged"):
        evaluate("p.safetensors", "out", episodes=1, seed=1, **options)


def test_an_interrupted_evaluation_runs_only_what_is_missing_and_a_finished_one_runs_all():
    options = {"env": "own_envs:Drawn", "episodes": 5, "videos": 2}
    saved(corridor_policy(), "p.safetensors")
    assert fill("p.safetensors", "out", stop_at=3, **options) == [0, 1, 2]
    Path("out", column("video")[0]).unlink()
    Path("out").rename("moved here")
    assert fill("p.safetensors", "moved here", **options) == [0, 3, 4]
    assert fill("p.safetensors", "moved here", **options) == [0, 1, 2, 3, 4]
    result = evaluate("p.safetensors", "moved here", **options)
    assert sorted(result.videos) == sorted(map(str, Path("moved here").glob("*.mp4")))
    assert len(result.videos) == 2


def test_another_policy_in_the_same_folder_is_evaluated_anew_and_nothing_is_lost():
    options = {"env": "own_envs:Drawn", "episodes": 3, "videos": 1}
    fill(saved(corridor_policy(seed=0), "p.safetensors"), "out", stop_at=2, **options)
    first = column("return")
    assert fill(saved(corridor_policy(seed=1), "p.safetensors"), "out", **options) == [0, 1, 2]
    assert column("return")[:2] != first
    assert column("return", "out/earlier.parquet") == first
    assert len(list(Path("out").glob("*.mp4"))) == 2


@pytest.mark.parametrize("done", [0, 2])
def test_after_ctrl_c_the_page_agrees_with_the_table(done, monkeypatch):
    def interrupted(chunk, *arguments):
        if chunk.seeds[0] == 10 + done:
            signal.raise_signal(signal.SIGINT)
        return run_chunk(chunk) if chunk.seeds[0] < 10 + done else ChunkResult([])

    evaluate(saved(pendulum_policy(), "p.safetensors"), "out", episodes=1, videos=0)
    monkeypatch.setattr("longrein_experiments.evaluation.job.run_in_worker", interrupted)
    with pytest.raises(KeyboardInterrupt):
        evaluate("p.safetensors", "out", episodes=3, seed=10, videos=0)
    assert (len(column("seed")), Path("out/index.html").exists()) == (done, done > 0)
    if done:
        page = Page("out/index.html")
        assert [row[0] for row in page.rows if len(row) == 4] == ["10", "11"]
        assert "This is unfinished: 2 of 3 episodes" in page.words()


def test_an_interrupted_evaluation_does_not_go_on_with_another_model_or_package(tmp_path, monkeypatch):
    model = Path(gymnasium.__file__).with_name("envs").joinpath("mujoco/assets/half_cheetah.xml").read_text()
    saved(random_policy(env="HalfCheetah-v5", env_kwargs={"xml_file": "./robot.xml"}), "p.safetensors")
    options = {"episodes": 2, "max_steps": 2, "stop_at": 1}
    for gravity, seeds in (("-9.81", [0]), ("-9.81", []), ("-3", [0])):
        Path("robot.xml").write_text(model.replace("-9.81", gravity))
        assert fill("p.safetensors", "out", **options) == seeds
    (tmp_path / "simulator-2.0.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    assert fill("p.safetensors", "out", **options) == [0]


def test_metrics_are_the_means_over_all_steps():
    policy = random_policy((Input((1,)),), (2,), BoxHead("clip", [-1], [1]), env="toy_envs:Reporter")
    saved(replace(policy, env_kwargs={"names": ["<i>"]}), "p.safetensors")
    result = evaluate("p.safetensors", "out", episodes=8, videos=0, env=policy.env)
    wins = [np.random.default_rng(seed).choice([0, 1]) for seed in range(8)]
    rate = np.mean(wins)
    expected = {"<i>": 1, "age": 2.5, "costs/torque": 0.25, "cue": 2 * rate - 1, "sometimes": 7}
    assert result.metrics == pytest.approx(expected | {"is_success": rate / 4, "success_rate": rate})
    assert result.policies[0].metrics == result.metrics
    assert (column("success"), column("env/age")) == (wins, [2.5] * 8)
    assert 'class="name">&lt;i&gt;</td>' in Path("out/index.html").read_text()


@pytest.mark.parametrize(
    ("version", "metrics"), [(1, set()), (2, {"age", "success_rate"}), (3, {"age"}), (4, {"success_rate"})]
)
def test_a_folder_of_each_version_keeps_its_episodes(version, metrics):
    shutil.copytree(FIXTURES / f"evaluation-v{version}", "out")
    before = pq.read_table("out/episodes.parquet")
    assert metrics <= summarize(read_records(Location("out/episodes.parquet")), Location("out")).metrics.keys()
    fill(saved(pendulum_policy(), "p.safetensors"), "out", episodes=1)
    assert pq.read_table("out/earlier.parquet").select(before.column_names).to_pylist()[:2] == before.to_pylist()


@pytest.mark.parametrize(("text", "value"), [("1e-3", 0.001), ("inf", float("inf")), ("None", None)])
def test_the_command_reads_env_kwargs_as_train_does(text, value, monkeypatch):
    calls = []

    def record(*args, env_kwargs, **options):
        calls.append(env_kwargs)
        raise InputError("enough")

    monkeypatch.setattr("longrein._evaluate.evaluate", record)
    with pytest.raises(InputError, match="enough"):
        cli(["evaluate", "p", "--out", "out", "--gpus", "1", "--env-kwargs", f"{{scale: {text}}}"])
    assert calls == [{"scale": value}]


def test_users_text_stays_text_in_the_page():
    name = "<b onload=x>&.safetensors"
    saved(corridor_policy(env_kwargs={"trouble": "<script>"}), name)
    evaluate(name, "out", episodes=1, env=CORRIDOR)
    page = Path("out/index.html").read_text()
    assert "&lt;b onload=x&gt;&amp;" in page
    assert "&lt;script&gt;" in page
    assert "<b on" not in page
    assert "<script" not in page


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"episodes": 0}, "--episodes takes a whole number of at least 1"),
        ({"episodes": 2.5}, "--episodes takes a whole number"),
        ({"episodes": 2, "videos": 3}, "--videos can be at most 2"),
        ({"seed": -1}, "--seed"),
        ({"max_steps": 0}, "--max-steps"),
        ({"gpus": -1}, "--gpus"),
        ({"gpus": float("nan")}, "--gpus"),
        ({"env_kwargs": "g=5"}, "--env-kwargs"),
        ({"env_kwargs": {"gg": 5}}, "env_kwargs.g'"),
        ({"env": "Pendulm-v1"}, "Did you mean 'Pendulum-v1'"),
        ({"env": "CartPole-v1"}, "does not fit CartPole-v1"),
        ({"episode": 3}, "Unknown option 'episode'"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(options, message):
    with pytest.raises(InputError, match=message):
        evaluate(saved(pendulum_policy(), "p.safetensors"), "out", **options)
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("env", "spec", "message"),
    [
        (None, Input((4,)), "Add --env"),
        ("CartPole-v1", Input((5,)), r"shape \(5,\), and the environment's is continuous of shape \(4,\)"),
        ("CartPole-v1", Input((4,), ("state",)), "it reads 'state', and the environment gives observation"),
        ("CartPole-v1", Input((4,)), r"discrete \(0..2\), and the environment's is discrete \(0..1\)"),
    ],
)
def test_a_policy_needs_an_environment_that_it_fits(env, spec, message):
    with pytest.raises(InputError, match=message):
        evaluate(saved(random_policy((spec,), head=ChoiceHead((3,)), env=env), "p.safetensors"), "out")


def parquet(metadata=None):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table({"mine": [1]}, metadata=metadata), sink)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("out", b"notes", "is a file"),
        ("out/index.html", b"<p>My site", "Longrein did not write it"),
        ("out/episodes.parquet", parquet(), "not from `longrein evaluate`"),
        ("out/episodes.parquet", parquet()[:50], "damaged"),
        ("out/episodes.parquet", parquet({"longrein_evaluation_format": "99"}), "Upgrade Longrein"),
    ],
    ids=["file", "page", "foreign", "torn", "newer"],
)
def test_files_that_are_not_ours_are_never_replaced(name, content, message):
    Location.parse(name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        evaluate(saved(pendulum_policy(), "p.safetensors"), "out")
    assert Path(name).read_bytes() == content
