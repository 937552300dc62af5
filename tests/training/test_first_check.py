"""The first check refuses only what cannot work, and warns of what will mislead."""

import random
import signal
import sys

import gymnasium
import numpy as np
import pytest

import longrein
import troubled_envs
from longrein import InputError
from longrein_experiments.evaluation.episodes import check_fit, run_episode
from longrein_training.envs.importable import is_importable
from longrein_training.envs.kinds import make_env
from longrein_training.user_code import user_code
from trainers import advance, assert_same_state, restored, saved, source_of, trainer

PPO = "num_envs=4 ppo.rollout=8 ppo.minibatch=32 ppo.epochs=1 network.hidden=4 steps=96"


@pytest.mark.parametrize(
    ("env", "kwargs", "parts"),
    [
        ("toy_envs:OutOfBounds", {}, ["observation[0] was 1, outside its space's -1..0.5"]),
        ("troubled_envs:Servo", {"sleep": "enable"}, ["sleep flag is turned off"]),
    ],
)
def test_what_will_mislead_gets_one_warning(env, kwargs, parts):
    (warning,) = source_of(env, kwargs, 2, 1).spec.warnings
    assert all(part in warning for part in parts)


@pytest.mark.parametrize(
    ("wrapper", "setting"),
    [
        ("NormalizeObservation", "normalize_observations"),
        ("NormalizeReward", "ppo.normalize_rewards"),
        ("Renamed", "normalize_observations"),
        *((name, "normalize_observations") for name in ("Centred", "Transformed", "Bound", "Enclosed", "Listed")),
        *((name, "normalize_observations") for name in ("Whitened", "ByLargest")),
        ("Scaled", "ppo.normalize_rewards"),
    ],
)
def test_a_wrapper_that_normalises_by_running_statistics_is_refused(wrapper, setting):
    with pytest.raises(InputError, match=f"Remove the wrapper {wrapper} .*{setting}"):
        source_of("troubled_envs:wrapped", {"wrapper": wrapper}, 2, 1)


@pytest.mark.parametrize("env", ["SelfNormalizing", "SelfCentring"])
def test_a_normaliser_inside_the_environment_is_refused(env):
    with pytest.raises(InputError, match=f"Remove the normaliser from {env}"):
        source_of(f"troubled_envs:{env}", {}, 2, 1)


def test_the_refusal_of_a_wrapper_names_its_line():
    with pytest.raises(InputError, match=r"troubled_envs\.py, line \d+: env = gymnasium.wrappers.NormalizeReward\(env"):
        source_of("troubled_envs:deeply_wrapped", {}, 2, 1)


@pytest.mark.parametrize(
    ("env", "kwargs"),
    [
        *(("wrapped", {"wrapper": name}) for name in ("RecordEpisodeStatistics", "Frozen", "Smoothed", "Promoting")),
        *(("wrapped", {"wrapper": name}) for name in ("Penalizing", "LowPass", "Drifting")),
        ("Match", {"trouble": "nan"}),
        ("Servo", {}),
    ],
)
def test_the_rest_passes_without_a_word(env, kwargs):
    spec = source_of(f"troubled_envs:{env}", kwargs, 2, 1).spec
    assert (spec.warnings, spec.uses_global_generators) == ((), False)


@pytest.mark.parametrize(("bound", "high"), [(float(np.finfo(np.float32).max), np.inf), (1e10, np.inf), (1e6, 1e6)])
def test_action_bounds_that_stand_for_none_are_none(bound, high):
    head = source_of("troubled_envs:Match", {"bound": bound}, 2, 1).spec.head
    assert (head.low, head.high, head(np.array([0.5]))) == (-high, high, 0.5 if high == np.inf else 0.5 * high)


def test_a_model_with_sleep_trains_and_resumes(tmp_path):
    text = f"env=troubled_envs:Servo env_kwargs.sleep=enable {PPO}"
    unbroken = advance(trainer(text), 32)
    resumed = restored(trainer(text), saved(unbroken, tmp_path / "early"))
    assert_same_state(saved(advance(resumed), tmp_path / "resumed"), saved(advance(unbroken), tmp_path / "unbroken"))


def test_a_class_takes_a_time_limit_and_without_one_there_is_a_hint():
    endless = f"env=troubled_envs:Match env_kwargs.length=-1 {PPO}"
    limited = advance(trainer(f"{endless} env_kwargs.max_episode_steps=10"))
    assert (limited.progress()["length_mean"], limited.told) == (10, [])
    (hint,) = advance(trainer(endless)).told
    assert "no episode has ended in 24 steps" in hint
    assert source_of("troubled_envs:Servo", {"max_episode_steps": 7}, 2, 1).open(0).task.max_steps == 7


@pytest.mark.parametrize(
    "env", ["Global env_kwargs.trouble=numpy", "Global env_kwargs.trouble=python", "LateGlobal env_kwargs.length=50"]
)
def test_draws_from_a_global_generator_give_equal_weights_and_an_exact_resume(env, tmp_path):
    text, checkpoints = f"env=troubled_envs:{env} {PPO} steps=160", []
    for index in range(2):
        running = trainer(text)
        random.seed(index), np.random.seed(index)
        checkpoints.append(saved(advance(running, 128), tmp_path / str(index)))
    assert_same_state(*checkpoints)
    resumed = advance(restored(trainer(text), checkpoints[0]))
    assert_same_state(saved(resumed, tmp_path / "resumed"), saved(advance(running), tmp_path / "unbroken"))


def test_making_a_trainer_leaves_the_users_own_generators_alone():
    draws = []
    for _ in range(2):
        longrein.Trainer({"env": troubled_envs.Match, "num_envs": 1}).close()
        draws.append((random.random(), np.random.random()))
    assert (np.array(draws[0]) != draws[1]).all()


def test_a_group_that_neither_network_sees_is_never_read():
    with pytest.raises(InputError, match=r"'camera' is a stack of images.*leave it out of both"):
        trainer(f"env=troubled_envs:Filmed network.actor_obs=state {PPO}")
    running = advance(trainer(f"env=troubled_envs:Filmed network.actor_obs=state network.critic_obs=state {PPO}"))
    assert running.engine.sampler.rows.shape == (4, 1)
    check_fit(running.policy(), env := make_env("troubled_envs:Filmed", {}))
    assert run_episode(running.policy(), env, 0, 99).length == 10


@pytest.mark.parametrize("env", ["Mine-v0", "troubled_envs:Mine-v0", "__main__:Mine", troubled_envs.Match])
def test_an_environment_of_the_script_is_refused_before_ray_starts(env, tmp_path, monkeypatch):
    mine = type("Mine", (troubled_envs.Match,), {"__module__": "__main__"})
    monkeypatch.setitem(gymnasium.registry, "Mine-v0", gymnasium.envs.registration.EnvSpec("Mine-v0", mine))
    with pytest.raises(InputError, match=r"Put it in a module.*longrein\.Trainer"):
        longrein.train({"env": env}, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_an_id_is_importable_only_with_the_module_that_registers_it():
    make_env("toy_envs:Counter-v0", {})
    assert [is_importable(env) for env in ("toy_envs:Counter-v0", "Counter-v0", "Hopper-v5")] == [True, False, True]


def test_an_exit_from_a_signal_handler_is_no_error_of_the_environment():
    before = signal.signal(signal.SIGUSR1, lambda *_: sys.exit(7))
    try:
        with pytest.raises(SystemExit), user_code("The environment"):
            signal.raise_signal(signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, before)
