import re
from functools import partial

import numpy as np
import pytest

from longrein_base.errors import InputError, LongreinError
from longrein_policy.inputs import Input
from longrein_training.envs import guarded
from longrein_training.envs.gym.vector import GymEnvs
from longrein_training.envs.loading import is_local, load
from toy_envs import Faulty
from trainers import Stepped, advance, saved, source_of, trainer


def stepped(env, count=2, cpus=1, **kwargs):
    source = source_of(env, kwargs, count, cpus)
    Faulty.count = 0
    return Stepped(source.open(0))


def run(envs, steps, seed=0):
    actions = np.random.default_rng(seed).uniform(-1, 1, (steps, len(envs.episodes.is_starting), 1)).astype(np.float32)
    return [envs.step(action) for action in actions]


def test_no_transition_spans_two_episodes():
    envs, seen = stepped("toy_envs:Counter-v0"), []
    for _ in range(7):
        before = envs.obs[0, 0]
        step = run(envs, 1)[0]
        seen.append((before, step.next_obs[0, 0], step.done[0], step.terminated[0]))
    assert seen == [(0, 1, False, False), (1, 2, False, False), (2, 3, True, False)] * 2 + [(0, 1, False, False)]
    assert envs.episodes.recent.statistics() == {"return_mean": 3, "length_mean": 3, "episodes": 4}


def test_replay_restores_episodes_even_in_other_processes():
    source = source_of("Pendulum-v1", {}, 3, 1)
    first, second = (
        Stepped(source.open(5)),
        Stepped(GymEnvs(partial(load, "Pendulum-v1", {}), source.spec.inputs, 3, 5, 2)),
    )
    run(first, 230)
    assert second.envs.restore(first.envs.save(), 690) == {}
    for expected, found in zip(run(first, 200, seed=1), run(second, 200, seed=1), strict=True):
        for pair in zip(expected, found, strict=True):
            np.testing.assert_array_equal(*pair)
    second.envs.close()


def test_an_episode_that_cannot_be_replayed_starts_anew_and_is_counted(monkeypatch, tmp_path):
    for env, limit in (("toy_envs:Unrepeatable", 100), ("toy_envs:Counter", 4)):
        monkeypatch.setattr(guarded, "MAX_KEPT_ACTIONS", limit)
        text = f"env={env} env_kwargs.length=50 num_envs=2 algo=sac sac.rollout=5 sac.buffer=100 network.hidden=4"
        second = trainer(text)
        second.restore(saved(advance(trainer(text), 10), tmp_path / str(limit)))
        assert "2 of 2 environments could not be restored" in second.told[0]
        assert second.engine.sampler.episodes.is_starting.all()
        assert (second.engine.sampler.rows == 0).all()


def test_only_slow_environments_are_spread_over_processes():
    assert "in 2 processes" in source_of("toy_envs:Slow", {}, 4, 2).spec.route
    assert "in 1 process" in source_of("toy_envs:Slow", {}, 4, 1).spec.route
    assert "in 1 process" in source_of("toy_envs:Counter", {}, 2, 2).spec.route


def test_an_exception_in_a_subprocess_shows_the_users_own_traceback():
    envs = GymEnvs(partial(load, "toy_envs:Faulty", {"fault": "raises"}), [Input((1,))], 2, 0, 2)
    envs._local.envs[0].env.fault = None
    envs.reset()
    with pytest.raises(LongreinError, match=r"(?s)toy_envs\.py.*in explode.*ZeroDivisionError") as caught:
        envs.step(np.zeros((2, 1), np.float32))
    assert "longrein_training" not in str(caught.value)
    envs.close()


@pytest.mark.parametrize(
    ("env", "kwargs", "message"),
    [
        ("Hoper-v5", {}, "Did you mean 'Hopper-v5'?"),
        ("hopper", {}, "Did you mean 'Hopper-v5'?"),
        ("toy_envs:Countr-v0", {}, "Did you mean 'Counter-v0'?"),
        ("no_such_module:Walk-v0", {}, "names the module 'no_such_module'"),
        ("Pendulum-v1", {"gg": 5}, "'env_kwargs.gg'. Did you mean 'env_kwargs.g'?"),
        ("Pendulum-v1", {"g": "5"}, "'env_kwargs.g' is the text '5'"),
        ("Pendulum-v1", {"max_episode_steps": "50"}, "without quotes"),
        ("Hopper-v5", {"terminate_when_unhealthy": "false"}, "without quotes"),
        ("Hopper-v5", {"healthy_rewad": 5}, "Did you mean 'env_kwargs.healthy_reward'?"),
        ("builtins:dict", {}, "not a gymnasium.Env"),
        ("toy_envs:OldReset", {}, "must take `seed` and `options`"),
        ("toy_envs:BareReset", {}, "must return (observation, info)"),
        ("toy_envs:Faulty", {"fault": "old_step"}, "old Gym API"),
        ("toy_envs:OldStep-v0", {}, "old Gym API"),
        ("toy_envs:Faulty", {}, "missing 1 required positional argument: 'fault'"),
        ("toy_envs:Faulty", {"fault": "shape"}, "has shape (3,)"),
        (
            "toy_envs:Faulty",
            {"fault": "nan_reward"},
            "diverged at once in each of 20 episodes. In the last, the reward was inf",
        ),
        ("toy_envs:Faulty", {"fault": "raises"}, "in explode"),
        ("toy_envs:Faulty", {"fault": "raises", "at": 2}, "health.skip_errors=true"),
        ("toy_envs:Faulty", {"fault": "exits"}, "failed: sys.exit(0) was called in"),
        ("toy_envs:Counter", {"max_episode_steps": 0.5}, "expected a number of steps"),
        ("toy_envs:Stacked", {}, "is a stack of images"),
        ("toy_envs:Wordy", {}, "'name' has the unsupported space Text"),
        ("toy_envs:DictActions", {}, "action space Dict"),
    ],
)
def test_the_check_names_what_an_environment_gets_wrong(env, kwargs, message):
    with pytest.raises(InputError, match=re.escape(message)):
        source_of(env, kwargs, 2, 1)


def test_a_plain_file_in_the_working_folder_is_found(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "unrelated")  # Restores sys.path afterwards.
    (tmp_path / "my_robot.py").write_text(
        "import gymnasium\ndef make_env(g): return gymnasium.make('Pendulum-v1', g=g)"
    )
    assert source_of("my_robot.py:make_env", {"g": 5}, 1, 1).spec.control_period == 0.05
    assert is_local("my_robot:make_env")
    assert not is_local("toy_envs:Counter")
