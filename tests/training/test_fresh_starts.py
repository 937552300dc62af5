"""Every episode of an MJX task has a start of its own, however many end within a rollout."""

import jax
import jax.numpy as jnp
import mujoco_playground
import numpy as np
import pytest

import longrein
import toy_mjx
import toy_physics
from longrein_training.envs.interface import Acted, EnvRequest
from longrein_training.envs.kinds import prepare_env
from trainers import settings

resets = []


class SometimesFails(toy_mjx.Counter):
    """A tenth of the starts fail at once, and the rest earn 100 in ten steps."""

    def step(self, state, action):
        state, fails = super().step(state, action), state.obs[1] < 0.1
        return state.replace(reward=jnp.where(fails, 0.0, 10.0), done=jnp.float32(fails | (state.obs[0] == 10)))


class CountsResets(SometimesFails):
    def reset(self, rng):
        jax.debug.callback(lambda _: resets.append(1), rng)
        return super().reset(rng)


class SometimesDiverges(toy_mjx.Counter):
    def step(self, state, action):
        return super().step(state, action).replace(reward=jnp.where(action[0] > 0, jnp.nan, 0))


class ShortSlide(toy_physics.Slide):
    """Its module has no `default_config`."""

    def step(self, state, action):
        return super().step(state, action).replace(done=jnp.float32(state.info["goal"] > -0.5))


class Paid(mujoco_playground.wrapper.Wrapper):
    def step(self, state, action):
        return self.env.step(state, action).replace(reward=jnp.float32(7))


def given_actions(act_params, obs, actor_state, episode_start, noise):
    return Acted(obs, noise, noise, noise, actor_state)


def opened(text, maker):
    envs = prepare_env(EnvRequest(settings(f"env=<callable>:Task {text}"), maker=maker)).open(0)
    envs.reset()
    return envs


def unroll(envs, steps, count):
    return envs.unroll(given_actions, None, (np.zeros((count, 0)),) * 2, np.zeros((steps, count, 1), np.float32))


def test_starts_that_fail_at_once_count_as_often_as_they_occur():
    given = {"env": SometimesFails, "num_envs": 500, "ppo.rollout": 100, "ppo.epochs": 1, "network.hidden": [4]}
    with longrein.Trainer(given) as trainer:
        assert np.mean([trainer.step()["return_mean"] for _ in range(2)]) == pytest.approx(90, abs=4)


def test_only_the_simulations_that_end_are_reset():
    envs = opened("num_envs=64", CountsResets)
    jax.effects_barrier()
    resets.clear()
    ends = unroll(envs, 40, 64).rollout.done.sum()
    jax.effects_barrier()
    assert ends <= len(resets) < 2 * ends < 40 * 64 / 4


def test_each_start_is_new_has_its_simulations_model_and_is_the_same_after_a_resume():
    envs = opened("num_envs=18 physics=native domain_randomization=toy_physics:vary", ShortSlide)
    first = unroll(envs, 6, 18).rollout
    saved, second = envs.save(), unroll(envs, 6, 18).rollout
    obs, starts = (
        np.concatenate([getattr(part, name) for part in (first, second)]) for name in ("obs", "episode_start")
    )
    goals, masses = obs[starts][:, 0], obs[..., 6]
    assert len(set(goals)) == len(goals) > 3 * 18
    assert (masses == masses[0]).all()
    assert len(set(masses[0])) == 18
    unroll(envs, 6, 18)
    envs.restore(saved, 0)
    np.testing.assert_array_equal(unroll(envs, 6, 18).rollout.next_obs, second.next_obs)


def test_a_late_episode_of_a_rollout_that_diverges_is_kept_with_its_own_start():
    envs, actions = opened("num_envs=2 env_kwargs.episode_length=2", SometimesDiverges), np.zeros((8, 2, 1), np.float32)
    actions[7, 1] = 1
    unrolled = envs.unroll(given_actions, None, (np.zeros((2, 0)),) * 2, actions)
    np.testing.assert_array_equal(unrolled.diverged[7][1].state["state/obs"], unrolled.rollout.obs[6, 1])


def test_domain_randomisation_keeps_the_tasks_wrappers():
    envs = opened(
        "num_envs=2 domain_randomization=toy_physics:vary", lambda: Paid(toy_physics.Slide(None, {"impl": "jax"}))
    )
    rollout = unroll(envs, 1, 2).rollout
    assert rollout.reward.tolist() == [[7, 7]]
    assert rollout.obs[0, 0, 6] != rollout.obs[0, 1, 6]
