"""What goes into SAC's buffer: transitions over several steps, on the host and on the device."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from longrein_training.algorithms.sac.buffer import ReplayBuffer, Transitions
from longrein_training.algorithms.sac.device_buffer import DeviceReplayBuffer, replay_buffer
from longrein_training.algorithms.sac.n_step import Steps, n_step_transitions
from longrein_training.algorithms.sac.reward_scale import AtomRewardScale

GAMMA = 0.9


def random_steps(rng, time, envs):
    """Each observation is its step's number, and the next one is a half more."""
    obs = np.arange(time * envs, dtype=np.float32).reshape(time, envs, 1)
    ending = rng.choice(["no", "true end", "time limit", "diverged"], (time, envs), p=[0.7, 0.1, 0.1, 0.1])
    episode_start = np.vstack([np.ones((1, envs), bool), ending[:-1] != "no"])
    reward = rng.normal(size=(time, envs))
    return Steps(obs, obs + 0.5, -obs, reward, ending == "true end", episode_start, ending == "diverged")


def by_definition(steps, n):
    """Rows of observation, next observation, action, return and the discount of what follows."""
    time, envs = steps.reward.shape
    for first, env in np.ndindex(time - n + 1, envs):
        if steps.diverged[first, env]:
            continue
        last = first
        while last - first < n - 1 and not (steps.episode_start[last + 1, env] or steps.diverged[last + 1, env]):
            last += 1
        total = sum(GAMMA**k * reward for k, reward in enumerate(steps.reward[first : last + 1, env]))
        discount = 0 if steps.terminated[last, env] else GAMMA ** (last - first + 1)
        yield *steps.obs[first, env], *steps.next_obs[last, env], *steps.action[first, env], total, discount


@pytest.mark.parametrize(("kind", "place"), [(ReplayBuffer, np.asarray), (DeviceReplayBuffer, jnp.asarray)])
@pytest.mark.parametrize(("n", "rollout"), [(1, 4), (2, 1), (3, 4), (5, 2)])
def test_transitions_match_their_definition_however_the_rollouts_cut_them(kind, place, n, rollout):
    steps, replay = random_steps(np.random.default_rng(n), 40, 3), kind(200, 5)
    waiting = Steps.placeholders(n - 1, 3, 1, 1) if n > 1 else None
    for start in range(0, 40, rollout):
        new = [array[start : start + rollout] for array in steps]
        transitions, keep, waiting = n_step_transitions(waiting, Steps(*map(place, new[:3]), *new[3:]), GAMMA)
        replay.add(transitions, keep)
    rows = np.array(replay.rows[: len(replay)])
    rows[:, -1] = GAMMA * (1 - rows[:, -1])
    np.testing.assert_allclose(rows, list(by_definition(steps, n)), atol=1e-6)


@pytest.mark.parametrize("capacity", [4, 17])
def test_both_buffers_keep_the_newest_rows_and_restore_each_other(capacity):
    rng, kept = np.random.default_rng(0), []
    host, device = ReplayBuffer(capacity, 5), DeviceReplayBuffer(capacity, 5)
    for _ in range(6):
        rows, keep = rng.normal(size=(3, 3, 5)).astype(np.float32), rng.random((3, 3)) < 0.8
        kept += rows[keep].tolist()
        for replay in (host, device):
            replay.add(Transitions.from_rows(rows, 1), keep)
    assert sorted(host.rows.tolist()) == sorted(kept[-capacity:])
    from_device, from_host = ReplayBuffer(capacity, 5), DeviceReplayBuffer(capacity, 5)
    from_device.restore(device.save())
    from_host.restore(host.save())
    for replay in (device, from_device, from_host):
        samples = [one.sample(np.random.default_rng(1), (8, 8)) for one in (replay, host)]
        np.testing.assert_array_equal(*samples)
        assert replay.added == len(kept)


def test_a_buffer_that_would_crowd_the_device_takes_its_steps_on_the_host(monkeypatch):
    monkeypatch.setattr(jax, "devices", lambda: [SimpleNamespace(memory_stats=lambda: {"bytes_limit": 8 * 4 * 50})])
    small, large = (replay_buffer(capacity, 5, envs_on_device=True) for capacity in (10, 11))
    assert (type(small), type(large)) == (DeviceReplayBuffer, ReplayBuffer)
    large.add(Transitions.from_rows(jnp.arange(10.0).reshape(1, 2, 5), 1), np.array([[False, True]]))
    assert large.rows[0].tolist() == [5, 6, 7, 8, 9]


def test_the_reward_scale_is_the_returns_deviation_unless_the_largest_would_leave_the_atoms():
    true_ends = np.ones((100, 1), bool)
    even = AtomRewardScale.create(1).update(np.resize([2.0, -2.0], (100, 1)), true_ends, GAMMA)
    assert even.divisor == pytest.approx(2)
    lasting = even
    for terminated in (False, True):  # A return runs on from one rollout into the next.
        lasting = lasting.update(np.array([[-50.0]]), np.array([[terminated]]), GAMMA)
    assert lasting.divisor == pytest.approx((50 + GAMMA * 50) / 5)
