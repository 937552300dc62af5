"""What an environment keeps in its own attributes is part of the checkpoint."""

import json
from collections import deque
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

import curricula
from longrein import InputError, LongreinError
from longrein_training.envs import guarded
from longrein_training.envs.kinds import make_env
from longrein_training.envs.own_state import OwnState
from trainers import advance, assert_same_state, restored, saved, source_of, trainer

PPO = "num_envs=2 ppo.rollout=8 ppo.minibatch=16 ppo.epochs=1 network.hidden=4 steps=96"


def opened(env, **kwargs):
    envs = source_of(f"curricula:{env}", kwargs, 2, 1).open(0)
    envs.reset()
    return envs


def run(envs, steps):
    space = envs.task.action_space if hasattr(envs, "task") else envs._local.envs[0].env.action_space
    steps = [envs.step(np.ones((2, *space.shape), space.dtype)) for _ in range(steps)]
    return np.array([np.column_stack([step.obs, step.reward, step.done]) for step in steps])


def state_of(envs):
    return {name: array.copy() for name, array in envs.save().items()}


def users(envs):
    return envs.task if hasattr(envs, "task") else envs._local.envs[0].env


@pytest.mark.parametrize("steps", [1, 20, 400])
@pytest.mark.parametrize(
    ("env", "kwargs"),
    [
        *((env, {}) for env in ("Levels", "Hoarder", "Together", "Unseeded", "InLibraries", "heavier", "LevelTask")),
        ("captured", {}),
        ("heavier", {"name": "InvertedPendulum-v5"}),
    ],
)
def test_a_curriculum_goes_on_bit_for_bit(env, kwargs, steps):
    unbroken = opened(env, **kwargs)
    run(unbroken, steps)
    middle, expected = state_of(unbroken), run(unbroken, 30)
    resumed = opened(env, **kwargs)
    assert resumed.restore(middle, 2 * steps) == {}
    np.testing.assert_array_equal(run(resumed, 30), expected)
    assert unbroken.restore(middle, 2 * steps) == {}  # As after an iteration that raised.
    np.testing.assert_array_equal(run(unbroken, 30), expected)


@pytest.mark.parametrize("env", ["Hoarder", "LevelTask"])
def test_a_resumed_trial_equals_an_unbroken_one(env, tmp_path):
    text = f"env=curricula:{env} {PPO}"
    unbroken = advance(trainer(text), 64)
    resumed = advance(restored(trainer(text), saved(unbroken, tmp_path / "middle")))
    assert_same_state(saved(resumed, tmp_path / "resumed"), saved(advance(unbroken), tmp_path / "unbroken"))
    assert unbroken.trial.env.warnings == ()


@pytest.mark.parametrize("env", ["Hoarder", "LevelTask"])
def test_the_save_after_an_error_holds_the_last_whole_iteration(env, tmp_path, monkeypatch):
    text, kind = f"env=curricula:{env} {PPO}", getattr(curricula, env)
    failing = advance(trainer(text), 64)
    with monkeypatch.context() as patch, pytest.raises(LongreinError, match="ZeroDivisionError"):
        patch.setattr(kind, "bonus" if env == "Hoarder" else "reward", lambda *_: 1 / 0)
        failing.step()
    resumed = advance(restored(trainer(text), saved(failing, tmp_path / "failed")))
    assert_same_state(saved(resumed, tmp_path / "resumed"), saved(advance(trainer(text)), tmp_path / "unbroken"))


@pytest.mark.parametrize("env", ["Levels", "LevelTask"])
def test_what_the_constructor_now_gives_otherwise_takes_effect_and_the_rest_is_kept(env):
    first = opened(env)
    run(first, 199)
    assert (users(first).level, users(first).schedule.seen) == (67, 199)  # The first check has left no trace.
    for kwargs, level, gain in [({"gain": 2.0}, 67, 2), ({"level": 5}, 5, 1)]:
        changed = opened(env, **kwargs)
        has_restarted = bool(changed.restore(state_of(first), 398))
        found = users(changed)
        assert (found.level, found.schedule.gain, found.schedule.seen) == (level + has_restarted, gain, 199)


def test_the_state_is_kept_where_the_episode_cannot_be_replayed(monkeypatch):
    monkeypatch.setattr(guarded, "MAX_KEPT_ACTIONS", 4)
    first, second = opened("Levels", length=10), opened("Levels", length=10)
    run(first, 37)
    assert len(second.restore(first.save(), 74)) == 2
    assert (users(second).level, users(second).schedule.seen) == (5, 37)


@pytest.mark.parametrize(
    ("env", "kwargs", "name"),
    [
        ("Counting", {}, "self.numbers (count)"),
        ("LevelTask", {"counts": True}, "self.numbers (count)"),
        ("InGlobal", {}, "the global curricula.level (int)"),
    ],
)
def test_what_cannot_be_saved_is_named_before_training(env, kwargs, name):
    (warning,) = source_of(f"curricula:{env}", kwargs, 2, 1).spec.warnings
    assert f"no checkpoint can hold {name}, so" in warning


def test_an_evaluation_episode_of_a_task_does_not_depend_on_earlier_ones():
    env = make_env("curricula:LevelTask", {})
    rewards = [(env.reset(seed=0), env.step(np.zeros(1))[1])[1] for _ in range(2)]
    assert rewards[0] == rewards[1]


def test_a_new_stage_keeps_the_state_and_can_be_resumed_in_turn():
    first, changed, resumed = opened("Levels"), opened("Levels", gain=2.0), opened("Levels", gain=2.0)
    run(first, 199)
    changed.restore(state_of(first), 398)
    changed.reset()
    run(changed, 4)
    assert resumed.restore(state_of(changed), 406) == {}
    np.testing.assert_array_equal(run(resumed, 9), run(changed, 9))
    assert users(resumed).schedule.seen == 212


@pytest.mark.parametrize("env", ["Lazy", "LateLazy", "LazyTask"])
def test_a_new_stage_derives_anew_what_the_task_sets_up_on_first_use(env):
    first, changed = opened(env), opened(env, goal=-1.0)
    assert (run(first, 20)[..., -2] == 4).all()
    changed.restore(state_of(first), 40)
    changed.reset()
    assert users(changed).level >= users(first).level > 5
    assert (run(changed, 6)[..., -2] == -4).all()


def test_a_new_stage_draws_anew_what_a_task_draws_once_by_a_changed_argument():
    first, changed = opened("RandomLazyTask"), opened("RandomLazyTask", goal=-1.0)
    run(first, 20)
    changed.restore(state_of(first), 40)
    changed.reset()
    assert [*changed.task.payload, changed.task.slope] == [*-first.task.payload, -first.task.slope]


def test_a_new_stage_lets_each_environment_draw_anew_what_it_draws_in_its_first_reset():
    first, changed, fresh = opened("RandomLazy"), opened("RandomLazy", count=2), opened("RandomLazy", count=2)
    run(first, 20)
    changed.restore(state_of(first), 40)
    changed.reset()
    found, expected = ([one.env.goals.tolist() for one in envs._local.envs] for envs in (changed, fresh))
    assert found == expected
    assert found[0] != found[1]


def test_a_value_that_was_drawn_without_a_seed_is_kept_where_the_episode_cannot_be_replayed(monkeypatch):
    monkeypatch.setattr(guarded, "MAX_KEPT_ACTIONS", 1)
    first, second = opened("RandomLazy", seeded=False), opened("RandomLazy", seeded=False)
    run(first, 20)
    assert second.restore(first.save(), 40)
    assert users(second).goals == users(first).goals


def test_a_new_stage_derives_anew_also_after_the_shards_have_changed(tmp_path):
    text = f"env=curricula:LazyTask {PPO}"
    regrouped = restored(trainer(f"{text} shards=2"), saved(advance(trainer(text), 16), tmp_path / "one"))
    changed = restored(trainer(f"{text} shards=2 env_kwargs.goal=-1"), saved(regrouped, tmp_path / "two"))
    changed.step()
    assert [shard.envs.task.table[0] for shard in changed.engine.sampler.workers.shards] == [-4, -4]


def test_large_constants_are_not_stored():
    envs = opened("LevelTask")
    run(envs, 2)
    assert envs.save()["own"].nbytes < 1000 < envs.task.terrain.nbytes


def random_value(rng, depth=0):
    def several():
        return [random_value(rng, depth + 1) for _ in range(rng.integers(4))]

    dtype = rng.choice(["f2", "f4", ">f8", "i1", "u8", "?", "c8", "U3"])
    array = rng.normal(size=rng.integers(3, size=rng.integers(3))).__abs__().astype(dtype).T
    leaves = [None, True, -0.0, np.inf, 2**70, rng.normal(), "é\0", b"\xff", 1j, range(3), array, np.float32(0.1)]
    makers = [
        several,
        lambda: tuple(several()),
        lambda: deque(several(), 5),
        lambda: dict(zip([1, "1", (2, None)], several(), strict=False)),
        lambda: SimpleNamespace(items=several(), kinds={1, 2}),
        lambda: curricula.Schedule(1.0, several()),
    ]
    return leaves[rng.integers(len(leaves))] if depth > 2 or rng.random() < 0.4 else rng.choice(makers)()


def test_any_plain_data_comes_back_with_its_types_and_bits():
    rng = np.random.default_rng(0)
    for _ in range(200):
        first, second = curricula.Levels(), curricula.Levels()
        states = OwnState(first), OwnState(second)
        first.level, first.late = random_value(rng), random_value(rng)
        assert states[1].restore(states[0].save())
        with np.printoptions(floatmode="unique"):
            assert repr((second.level, second.late)) == repr((first.level, first.late))


@pytest.mark.parametrize(
    "value",
    [
        ["record", "subprocess:Popen", [], []],
        ["record", "tempfile:TemporaryDirectory", [], []],
        ["record", "this:Zen", [], []],
        ["array", "|O", [1], "C", "AAAAAAAAAAA="],
    ],
)
def test_a_checkpoint_can_make_nothing_but_plain_data(value):
    env, text = curricula.Levels(), json.dumps({"self": {"set": [["made", 0, ["new", 0, *value]]]}})
    assert not OwnState(env).restore(np.frombuffer(text.encode(), np.uint8))
    assert not hasattr(env, "made")


@pytest.mark.parametrize("text", [b"{", b"[1]", b'{"self": {"set": [1]}}', b"[" * 100_000])
def test_a_state_that_is_not_ours_is_refused(text):
    with pytest.raises(InputError, match="cannot be read"):
        OwnState(curricula.Levels()).restore(np.frombuffer(text, np.uint8))


@pytest.mark.slow
@pytest.mark.parametrize("env", ["Levels", "LevelTask"])
def test_the_rllib_engine_keeps_the_state_too(env, tmp_path):
    text = f"env=curricula:{env} engine=rllib {PPO}"
    with closing(advance(trainer(text), 32)) as first, closing(trainer(text)) as resumed:
        row = restored(resumed, saved(first, tmp_path / "middle")).step()
    assert row["env/seen"] == 20.5  # The mean of the steps 17 to 24.
    assert env != "LevelTask" or row["env/lifetime"] == 20.5
