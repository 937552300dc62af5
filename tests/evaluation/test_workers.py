"""Real workers: processes of this machine, and a Ray cluster's."""

import io
import json
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest

from commands import longrein, start, wait_for
from evaluation.kit import CORRIDOR, assert_shows_motion, by_hand, corridor_policy, fill, has_ended, saved
from longrein import LongreinError, evaluate
from longrein_training.envs.kinds import make_env
from policies import random_policy


@pytest.fixture(params=["local", pytest.param("ray", marks=pytest.mark.ray)])
def address(request):
    return "local" if request.param == "local" else request.getfixturevalue("ray_address")


def test_a_headless_worker_scores_and_renders(project, address, monkeypatch):
    for name in ("DISPLAY", "MUJOCO_GL"):
        monkeypatch.delenv(name, raising=False)
    policy = random_policy(env="HalfCheetah-v5", env_kwargs={"max_episode_steps": 10})
    saved(policy, "p.safetensors")
    command = ["evaluate", "p.safetensors", "--out", "my eval", "--episodes", 2, "--seed", 3, "--json"]
    result = json.loads(longrein(*command, "--address", address).stdout)

    returns = [by_hand(policy, make_env(policy.env, policy.env_kwargs), seed)[0] for seed in (3, 4)]
    assert pq.read_table("my eval/episodes.parquet")["return"].to_pylist() == returns
    assert (result["episodes"], result["return_mean"]) == (2, pytest.approx(sum(returns) / 2))
    (video,) = map(Path, result["videos"])
    assert_shows_motion(video.read_bytes())
    assert f'src="{video.name}"' in Path("my eval/index.html").read_text()
    assert {path.name for path in project.iterdir()} == {"own_envs.py", "p.safetensors", "my eval"}


def test_a_killed_worker_and_a_stopped_job_lose_no_episode(project, address, tmp_path):
    (tmp_path / "hold").touch()
    saved(corridor_policy(env_kwargs={"diary": str(tmp_path)}), "p.safetensors")
    command = ["evaluate", "p.safetensors", "--env", CORRIDOR, "--out", "out", "--episodes", 7, "--videos", 0]
    command += ["--address", address]
    with start(*command) as process:
        try:
            table = Path("out/episodes.parquet")  # pyarrow would open it twice, and it is being replaced.
            wait_for(lambda: table.exists() and len(pq.read_table(io.BytesIO(table.read_bytes()))) == 5)
        finally:
            process.send_signal(signal.SIGTERM)
        assert "Stopped after 5 of 7 episodes" in process.communicate()[1]
    assert process.returncode == 128 + signal.SIGTERM
    assert (tmp_path / "killed").exists()

    (tmp_path / "hold").unlink()
    (tmp_path / "seeds").unlink()
    assert "Skipping 5 of 7 episodes" in longrein(*command).stderr
    assert sorted((tmp_path / "seeds").read_text().splitlines()) == ["5 ''", "6 ''"]  # With no GPU in sight.
    fill("p.safetensors", "unbroken", episodes=7, env=CORRIDOR)
    assert pq.read_table("out/episodes.parquet")["return"] == pq.read_table("unbroken/episodes.parquet")["return"]


def test_an_environment_that_always_crashes_is_named_with_its_output(project):
    saved(corridor_policy(env_kwargs={"trouble": "crash"}), "p.safetensors")
    with pytest.raises(LongreinError, match=r"p.safetensors: Its process was lost 4 times, last with exit code 7"):
        evaluate("p.safetensors", "out", env=CORRIDOR, episodes=1, seed=1, videos=0)
    assert "the last words" in Path("out/evaluate.log").read_text()


def test_local_workers_end_with_a_command_that_is_killed(project, tmp_path):
    (tmp_path / "hold").touch()
    saved(corridor_policy(env_kwargs={"diary": str(tmp_path)}), "p.safetensors")
    with start("evaluate", "p.safetensors", "--env", CORRIDOR, "--out", "out", "--episodes", 1, "--seed", 5) as process:
        try:
            wait_for((tmp_path / "seeds").exists)
            children = psutil.Process(process.pid).children(recursive=True)
            commands = [" ".join(child.cmdline()) for child in children]
        finally:
            process.kill()
    (worker,) = (command for command in commands if "resource_tracker" not in command)  # And no Ray.
    assert "loky" in worker
    wait_for(lambda: all(has_ended(child.pid) for child in children), timeout=30)


def test_an_episode_that_hangs_is_run_again(project, tmp_path):
    """The hang ends its worker, and from there on Ray does as for a killed one."""
    (tmp_path / "hold").touch()
    saved(corridor_policy(env_kwargs={"diary": str(tmp_path)}), "p.safetensors")
    options = {"env": CORRIDOR, "episodes": 1, "videos": 0, "seed": 5}
    script = f"""
import longrein, longrein_experiments.evaluation.job as job
job.HANG_SECONDS = 1
longrein.evaluate("p.safetensors", "out", **{options})
"""
    with subprocess.Popen([sys.executable, "-c", script]) as process:
        try:
            wait_for(lambda: (tmp_path / "seeds").exists() and (tmp_path / "seeds").read_text().count("\n") > 1)
        finally:
            (tmp_path / "hold").unlink()
    assert process.returncode == 0
    assert pq.read_table("out/episodes.parquet")["seed"].to_pylist() == [5]
