"""Playground's robots: where their models come from, and the settings that they get on a GPU."""

import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import mujoco_menagerie
import mujoco_playground
import numpy as np
import pytest
from mujoco_playground._src import mjx_env
from mujoco_playground.config import locomotion_params

import longrein
from commands import SHARED
from longrein_base.errors import InputError
from longrein_experiments.evaluation.episodes import run_episode
from longrein_training.configure.resolve import resolve
from longrein_training.envs.kinds import make_env

GO1 = "playground:Go1JoystickFlatTerrain"


@pytest.fixture(autouse=True)
def no_clone(tmp_path, monkeypatch):
    monkeypatch.setattr(mjx_env, "MENAGERIE_PATH", tmp_path / "clone")
    monkeypatch.setenv("MENAGERIE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("MENAGERIE_ROOT", raising=False)


def test_only_the_tasks_robot_is_asked_for_and_a_torn_download_leaves_nothing(tmp_path, monkeypatch):
    asked, archive = [], mujoco_menagerie.get("unitree_go1").asset
    (tmp_path / archive).write_bytes(b"the first bytes")

    class Mirror(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    with HTTPServer(("127.0.0.1", 0), partial(Mirror, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever).start()
        monkeypatch.setenv("MENAGERIE_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        try:
            with pytest.raises(InputError, match=r"(?s)Cannot get the robot unitree_go1.*digest.*MENAGERIE_ROOT"):
                make_env(GO1, {})
        finally:
            server.shutdown()
    assert asked == [f"/{archive}"]
    assert not [*tmp_path.glob("cache/models/*"), *tmp_path.glob("clone")]


def test_a_named_folder_that_lacks_the_robot_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setenv("MENAGERIE_ROOT", str(tmp_path))
    with pytest.raises(InputError, match="'unitree_go1' not found under MENAGERIE_ROOT"):
        make_env(GO1, {})


@pytest.mark.slow
@pytest.mark.skipif(not SHARED.exists(), reason="The Go1 and its Brax checkpoint are not here.")
def test_a_policy_that_brax_trained_on_a_gpu_walks_on_native_physics(tmp_path, monkeypatch):
    monkeypatch.setenv("MENAGERIE_ROOT", str(SHARED / "menagerie"))
    longrein.export(SHARED / "samples/brax-orbax-go1", tmp_path / "go1.safetensors", env=GO1)
    env = make_env(GO1, {})
    policy = longrein.load_policy(tmp_path / "go1.safetensors")
    episode = run_episode(policy, env, 0, 1000)
    assert (env.task.physics_name, episode.length) == ("native", 1000)
    assert episode.total_reward > 26  # Standing still earns about 19.

    joints, action = policy.robot.actuators, np.linspace(-1, 1, 12)
    env.step(action)
    targets = [joint.offset + joint.scale * value for joint, value in zip(joints, action, strict=True)]
    np.testing.assert_allclose(env.state.data.ctrl, targets, atol=1e-6)
    calf = joints[2]
    assert (calf.joint, calf.scale, calf.offset, calf.default_position) == ("FR_calf_joint", 0.5, -1.8, -1.8)
    assert (calf.stiffness, calf.damping, calf.joint_damping, calf.force_limit) == (35, 0, 0.5, 35.55)


def test_on_a_gpu_ppo_takes_as_many_samples_and_gradient_steps_as_brax():
    brax = locomotion_params.brax_ppo_config("Go1JoystickFlatTerrain")
    on_gpu = resolve({"env": GO1, "lr": 0.5}, has_gpu=lambda settings: True)
    assert (on_gpu.preset, on_gpu.lr, on_gpu.num_envs, on_gpu.steps) == ("gpu", 0.5, brax.num_envs, brax.num_timesteps)
    assert on_gpu.iteration_steps == brax.batch_size * brax.unroll_length * brax.num_minibatches
    assert on_gpu.iteration_steps / on_gpu.ppo.minibatch == brax.num_minibatches
    assert list(on_gpu.network.critic_obs) == ["privileged_state"]
    assert resolve({"env": GO1}).num_envs < brax.num_envs


@pytest.mark.parametrize("task", mujoco_playground.registry.ALL_ENVS)
def test_every_task_has_valid_settings_for_a_gpu(task):
    assert resolve({"env": f"playground:{task}", "preset": "gpu"}).num_envs >= 128


@pytest.mark.parametrize("given", [{"env": "Hopper-v5"}, {"env": GO1, "algo": "sac"}])
def test_where_playground_has_no_settings_a_gpu_changes_no_preset(given):
    assert resolve(given, has_gpu=lambda settings: True) == resolve(given)
