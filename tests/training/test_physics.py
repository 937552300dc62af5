"""The three engines behind an MJX task: they agree, and a run moves between them."""

import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import mujoco_playground
import numpy as np
import pytest
import warp
from mujoco import mjx

import toy_physics
from longrein_base.errors import InputError
from longrein_experiments.evaluation.episodes import run_episode
from longrein_training.envs.interface import Acted, EnvRequest
from longrein_training.envs.kinds import make_env, prepare_env
from longrein_training.envs.mjx.warp import contact_limits
from trainers import advance, assert_same_state, restored, saved, settings, trainer

SLIDE = "env=toy_physics:Slide domain_randomization=toy_physics:vary env_kwargs.wind=2 num_envs=4"
SHORT = f"{SLIDE} env_kwargs.episode_length=12"  # Each simulation ends twice in a rollout.
LEARNING = "ppo.rollout=20 ppo.epochs=1 network.hidden=8 steps=240"
PUSHES = np.sin(np.arange(35, dtype=np.float32))[:, None, None] * np.ones((1, 4, 1), np.float32)


def given_actions(act_params, obs, actor_state, episode_start, noise):
    return Acted(obs, noise, noise, noise, actor_state)


def opened(text, cpus=1):
    envs = prepare_env(EnvRequest(settings(text), cpus)).open(0)
    envs.reset()
    return envs


def unroll(envs, actions=PUSHES):
    return envs.unroll(given_actions, None, (np.zeros((4, 0)),) * 2, actions).rollout


@pytest.fixture(scope="module")
def on_jax():
    """The environments at the end of a rollout that passes resets, their saved state, and the rollouts around it."""
    envs = opened(f"{SHORT} physics=jax")
    first, middle = unroll(envs), envs.save()
    return envs, first, middle, unroll(envs)


@pytest.mark.slow
@pytest.mark.parametrize("physics", ["native", "warp"])
def test_an_engine_gives_the_steps_of_mjx_and_trades_its_state_with_it_mid_episode(on_jax, physics):
    reference, first, middle, second = on_jax
    assert set(np.asarray(first.obs)[:, 0, 5]) == {0, 1}  # The ball lands.
    assert len(set(np.asarray(first.obs)[0, :, 6])) == 4  # Each has its own mass.
    assert len(set(np.asarray(first.obs)[::12, :, 0].ravel())) == 12  # Each episode has its own goal.
    envs = opened(f"{SHORT} physics={physics}")
    np.testing.assert_allclose(unroll(envs).next_obs, first.next_obs, atol=2e-3)
    ours = envs.save()
    unroll(envs, -PUSHES)
    for taking, state in [(envs, middle), (reference, ours)]:
        assert taking.restore(state, 0) == {}
        np.testing.assert_allclose(unroll(taking).next_obs, second.next_obs, atol=2e-3)


@pytest.mark.slow
def test_native_physics_does_not_hang_on_many_simulations_and_one_learner_thread():
    """In a process of its own, since the size of XLA's thread pool is fixed once JAX has computed."""
    given = {"env": "toy_physics:Slide", "num_envs": 4096, "ppo.rollout": 2, "resources.learner_threads": 1}
    code = f"import longrein; assert longrein.Trainer({given | {'physics': 'native'}}).step()['steps'] == 8192"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[1], check=True, timeout=200)


def test_native_physics_keeps_only_what_the_task_reads_and_does_not_depend_on_the_threads():
    one, two = opened(SLIDE), opened(SLIDE, cpus=2)
    np.testing.assert_array_equal(unroll(one).next_obs, unroll(two).next_obs)
    assert {"state/data.site_xpos", "state/data.xpos"} & one.save().keys() == {"state/data.site_xpos"}


@pytest.mark.slow
def test_a_run_resumes_bit_for_bit_on_native_physics_and_goes_on_with_another(tmp_path):
    text = f"{SLIDE} {LEARNING}"
    unbroken, resumed, moved = advance(trainer(text), 80), trainer(text), trainer(f"{text} physics=jax")
    half = saved(unbroken, tmp_path / "half")
    restored(resumed, half)
    restored(moved, half)
    assert_same_state(saved(advance(resumed), tmp_path / "resumed"), saved(advance(unbroken), tmp_path / "unbroken"))
    assert advance(moved).progress()["return_mean"] == pytest.approx(unbroken.progress()["return_mean"], rel=1e-3)
    scores = [
        run_episode(moved.policy(), make_env("toy_physics:Slide", {}, physics=name), 0, 99)
        for name in ("jax", "native")
    ]
    assert scores[0].total_reward == pytest.approx(scores[1].total_reward, rel=1e-3)


def test_the_model_that_the_task_passes_is_the_one_simulated():
    env = make_env("toy_physics:Heavy", {})
    env.reset(seed=0)
    assert env.task.physics_name == "native"
    assert env.step([1.0])[0][3] == pytest.approx(10 / 4 * 0.005)


def test_a_simulation_that_mujoco_resets_as_unstable_has_diverged():
    actions = PUSHES[:3].copy()
    actions[1, 2] = 1e12
    assert np.argwhere(unroll(opened(SLIDE), actions).diverged).tolist() == [[1, 2]]


@pytest.mark.parametrize(
    ("name", "need"),
    [("ReadsContacts", "uses data._impl"), ("CallsInverse", "calls mjx.inverse"), ("ResetsToATemplate", "resets to")],
)
def test_what_native_physics_cannot_serve_is_named_and_auto_takes_jax(name, need):
    with pytest.raises(InputError, match=re.escape(need)):
        prepare_env(EnvRequest(settings(f"env=toy_physics:{name} physics=native")))
    spec = prepare_env(EnvRequest(settings(f"env=toy_physics:{name}"))).spec
    assert "physics=jax" in spec.route
    assert need in spec.warnings[0]


@pytest.mark.parametrize(
    ("text", "physics"),
    [
        ("env=toy_physics:Slide", "native"),
        ("env=toy_physics:Slide env_kwargs.impl=warp", "native"),
        ("env=toy_physics:Slide env_kwargs.impl=jax", "jax"),
        ("env=playground:CartpoleBalance", "jax"),
    ],
)
def test_auto_on_a_cpu(text, physics):
    assert f"physics={physics}" in prepare_env(EnvRequest(settings(text))).spec.route


def test_a_mistyped_impl_is_refused():
    with pytest.raises(InputError, match="Did you mean 'warp'"):
        make_env("toy_physics:Slide", {"impl": "wrap"})


def test_a_class_that_is_defined_anew_is_not_taken_for_the_earlier_one():
    for maker in (toy_physics.Slide, toy_physics.Heavy):
        assert type(make_env("<callable>:Task", {}, maker=maker).task.env) is maker


def test_the_libraries_are_their_own_again_after_tracing():
    def functions():
        return mjx.step, mjx.forward, mjx.make_data, mujoco_playground.step, toy_physics.step_by_name, jnp.clip

    before, env = functions(), make_env("toy_physics:OldClip", {})
    env.reset(seed=0)
    assert env.step([1.0])[0][3] == 0
    assert functions() == before
    assert isinstance(jax.eval_shape(env.task.env.reset, jax.random.PRNGKey(0)).data, mjx.Data)


@pytest.mark.slow
def test_where_warp_runs_out_of_room_it_gets_more_and_no_contact_is_lost(on_jax):
    envs = opened(f"{SHORT} physics=warp env_kwargs.naconmax=2 env_kwargs.njmax=2")
    np.testing.assert_allclose(unroll(envs).next_obs, on_jax[1].next_obs, atol=2e-3)
    assert envs.take_metrics()["warp_overflow"].sum == 0


@pytest.mark.slow
def test_a_single_warp_simulation_gets_more_room_too():
    env = make_env("toy_physics:Slide", {"njmax": 2}, physics="warp")
    reference = make_env("toy_physics:Slide", {}, physics="native")
    env.reset(seed=0), reference.reset(seed=0)
    found, expected = ([one.step([1.0])[0] for _ in range(12)] for one in (env, reference))
    np.testing.assert_allclose(found, expected, atol=2e-3)


def test_on_a_gpu_that_warp_cannot_use_auto_takes_jax_and_warp_is_refused(monkeypatch):
    """Warp really has no GPU here, and JAX is made to say that it has one."""
    if warp.is_cuda_available():
        pytest.skip("Warp has a GPU.")
    gpu = SimpleNamespace(client=SimpleNamespace(platform_version="cuda 12090"))
    jax_with_gpu = SimpleNamespace(**vars(jax) | {"default_backend": lambda: "gpu", "devices": lambda: [gpu]})
    monkeypatch.setattr("longrein_training.envs.mjx.task.jax", jax_with_gpu)
    spec = prepare_env(EnvRequest(settings("env=toy_physics:Slide"))).spec
    assert "physics=jax" in spec.route and "newer NVIDIA driver" in spec.warnings[0]
    with pytest.raises(InputError, match="newer NVIDIA driver"):
        prepare_env(EnvRequest(settings("env=toy_physics:Slide physics=warp")))


@pytest.mark.slow
def test_a_checkpoint_on_mjx_holds_only_what_a_resume_needs(on_jax):
    envs, _, middle, second = on_jax
    assert {name for name in middle if "_impl" in name or name.endswith("xpos")} == {"state/data.site_xpos"}
    envs.restore(middle, 0)
    np.testing.assert_array_equal(unroll(envs).next_obs, second.next_obs)


@pytest.mark.parametrize(("count", "contacts"), [(1, 128), (1024, 4 * 8192), (8192, 4 * 8192), (16384, 4 * 16384)])
def test_warps_pool_follows_the_number_of_simulations(count, contacts):
    assert contact_limits({"naconmax": 4 * 8192, "njmax": 40}, 8192, count) == {"naconmax": contacts, "njmax": 40}


def test_one_warp_simulation_does_not_get_the_pool_of_thousands(monkeypatch):
    pools = []

    def make_data(model, **options):
        pools.append(options["naconmax"])
        return mjx.make_data(model, **options)

    monkeypatch.setattr("longrein_training.envs.mjx.warp.make_data", make_data)
    make_env("toy_physics:Slide", {}, physics="warp")
    assert pools == [1024]
