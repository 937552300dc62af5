"""Wild observations and blow-ups do no harm, rare prizes count in full, and no rule depends on a unit."""

import numpy as np
import pytest

from longrein_training.health.blow_ups import BlowUps, judge
from longrein_training.obs.statistics import RunningMeanStd
from trainers import advance, assert_same_state, restored, saved, trainer
from troubled_envs import Spike
from unusual_envs import Lottery

SAC = "algo=sac num_envs=4 sac.rollout=2 sac.batch=16 sac.warmup=16 sac.buffer=1000 network.hidden=8"


def statistics(data, batch, update=RunningMeanStd.update_without_outliers):
    rms = RunningMeanStd.create(data.shape[1])
    for start in range(0, len(data), batch):
        rms = update(rms, data[start : start + batch].astype(np.float32))
    return rms


@pytest.mark.parametrize(("batch", "row"), [(512, 7), (512, 3000), (4, 1), (1, 3000)])
@pytest.mark.parametrize("outlier", [1e3, -1e6, 1e30])
def test_a_lone_observation_hardly_moves_the_statistics_in_any_unit(batch, row, outlier):
    units = np.array([1, 1e-6, 1e8])
    data = np.random.default_rng(0).normal(size=(3072, 3))
    data[row] = outlier
    np.testing.assert_allclose(statistics(data * units, batch).std, units, rtol=0.1)


@pytest.mark.parametrize("batch", [512, 4])
def test_the_statistics_follow_a_change_of_scale(batch):
    data = np.random.default_rng(0).normal(size=(4096, 2))
    data[2048:, 0] *= 1e6
    np.testing.assert_allclose(statistics(data, batch).std, data.std(0), rtol=0.15)


@pytest.mark.parametrize("batch", [512, 16])
def test_large_constants_rare_flags_and_contact_forces_count_in_full(batch):
    rng = np.random.default_rng(0)
    data = np.column_stack([np.full(2048, 1e6), rng.normal(0, 300, 2048), np.zeros((2048, 2))])
    data[[100, 1500], 2:] = 1, 9000
    np.testing.assert_allclose(statistics(data, batch), statistics(data, batch, RunningMeanStd.update), rtol=1e-4)


def judged(rewards, done, diverged, rollout):
    peaks, results = BlowUps(rewards.shape[1], can_wait=True).peaks, []
    for part in (slice(at, at + rollout) for at in range(0, len(rewards), rollout)):
        peaks, *result = judge(peaks, rewards[part], done[part], diverged[part], True, diverged[part].copy)
        results.append(result)
    return results


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
def test_only_the_end_of_its_episode_tells_a_blow_up_from_a_prize(unit):
    rewards, done, diverged = np.full((20, 2), unit), np.zeros((20, 2), bool), np.zeros((20, 2), bool)
    rewards[12, 0], rewards[10:14, 1] = 5000 * unit, -unit * 100.0 ** np.arange(1, 5)
    done[14], diverged[14, 1] = True, True
    ((reward, verdict),) = judged(rewards, done, diverged, 20)
    np.testing.assert_array_equal(reward[:, 0], rewards[:, 0])
    assert np.argwhere(verdict.is_void).tolist() == [[step, 1] for step in range(10, 15)]
    assert not reward[verdict.is_void].any() and not verdict.is_pending.any()


def test_blow_ups_never_become_usual_however_slowly_they_grow():
    rewards = np.tile(1.5 ** np.arange(50), 5)[:, None]
    ends = np.arange(250)[:, None] % 50 == 49
    pending = np.concatenate([verdict.is_pending for _, verdict in judged(rewards, ends, ends, 1)])
    np.testing.assert_array_equal(pending, (rewards > 10) & ~ends)


def test_a_prize_in_an_endless_episode_is_cleared_in_time():
    rewards, never = np.zeros((1200, 1)), np.zeros((1200, 1), bool)
    rewards[[60, 1150]] = 7
    verdicts = [verdict for _, verdict in judged(rewards, never, never, 50)]
    assert [index for index, verdict in enumerate(verdicts) if verdict.is_pending.any()] == [1]
    assert verdicts[21].is_cleared.all() and not verdicts[20].is_cleared.any()


@pytest.mark.parametrize(
    "more",
    [
        *("", "sac.n_step=3", "sac.critic=distributional", "env_kwargs.is_caught=true"),
        *("engine=rllib", "engine=rllib env_kwargs.is_caught=true"),
    ],
)
def test_sacs_buffer_gets_every_prize_in_full_and_nothing_of_a_blow_up(more):
    text = f"env=unusual_envs:Fateful {SAC} sac.warmup=999 {more}"
    running = advance(trainer(text), 4 * 40)
    rewards = running.snapshot().arrays["learner/replay/rows/0"][:, -2]
    running.close()
    assert rewards.max() >= 5000 and rewards.min() > 0
    if "is_caught" in more:
        assert 0 < np.count_nonzero(rewards == 5000) < running.progress()["episodes"]
    elif "n_step" not in more:
        assert np.count_nonzero(rewards == 5000) == running.progress()["episodes"] > 0 < running.progress()["diverged"]


def test_a_resume_keeps_a_prize_that_waits_for_its_episodes_end(tmp_path):
    text = f"env=unusual_envs:Fateful {SAC} steps=80"
    unbroken = advance(trainer(text), 24)
    middle = saved(unbroken, tmp_path / "middle")
    assert 5000 in middle.arrays()["learner/replay/quarantine/rows"][:, -2]
    resumed = advance(restored(trainer(text), middle))
    assert_same_state(saved(resumed, tmp_path / "resumed"), saved(advance(unbroken), tmp_path / "unbroken"))


@pytest.mark.slow
@pytest.mark.parametrize(("unit", "length"), [(1e-12, 10), (1, 1)])
@pytest.mark.usefixtures("optimized")
def test_ppo_prefers_a_rare_prize_that_is_worth_more_in_any_unit(unit, length):
    running = advance(
        trainer(f"env=unusual_envs:Lottery env_kwargs.unit={unit} env_kwargs.length={length} steps=30000 seeds=1")
    )
    assert running.policy().step(Lottery().reset()[0])[0] == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "algo",
    ["steps=16000 ppo.rollout=8 ppo.minibatch=64 lr=3e-3", "algo=sac steps=2400 sac.warmup=200 network.hidden=32"],
)
@pytest.mark.usefixtures("optimized")
def test_blow_ups_that_span_rollouts_cost_little_of_the_return(algo):
    running = advance(trainer(f"env=unusual_envs:Explosive gamma=0.5 {algo}"))
    assert running.progress()["diverged"] >= 3
    shown = np.linspace(-0.9, 0.9, 19, dtype=np.float32)[:, None]
    assert np.abs(running.policy().step(shown)[0] - shown).mean() < 0.12


@pytest.mark.slow
@pytest.mark.parametrize("trouble", ["observation", "reward"])
@pytest.mark.usefixtures("optimized")
def test_training_shrugs_off_one_value_of_a_million(trouble, monkeypatch):
    monkeypatch.setattr(Spike, "steps", 0)
    text = "steps=8192 num_envs=8 lr=3e-3"
    running = advance(trainer(f"env=troubled_envs:Spike env_kwargs.trouble={trouble} {text}"))
    twin = advance(trainer(f"env=troubled_envs:Match {text}"))
    assert running.progress()["return_mean"] == pytest.approx(twin.progress()["return_mean"], rel=0.1)
    assert running.engine.algorithm.reward_scaler.return_rms.variance < 10


@pytest.mark.slow
@pytest.mark.parametrize("unit", [1e-6, 1e6])
@pytest.mark.usefixtures("optimized")
def test_sac_learns_from_rewards_in_any_unit(unit):
    small = "steps=2400 sac.warmup=200 network.hidden=32 gamma=0.5 lr=5e-3"
    policy = advance(trainer(f"env=unusual_envs:paid_in env_kwargs.unit={unit} algo=sac {small}")).policy()
    shown = np.linspace(-0.9, 0.9, 19, dtype=np.float32)[:, None]
    assert np.abs(policy.step(np.hstack([0 * shown, shown]))[0] - shown).mean() < 0.15
