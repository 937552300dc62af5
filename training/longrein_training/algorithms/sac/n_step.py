"""Turns a rollout's steps into transitions that each span up to n steps."""

from typing import NamedTuple

import numpy as np

from longrein_base.arrays import Array
from longrein_training.algorithms.sac.buffer import Transitions


class Steps(NamedTuple):
    """Holds steps as arrays [time, env, ...]. Observations and actions are on the device if the environments are."""

    obs: Array
    next_obs: Array
    action: Array
    reward: Array
    terminated: Array
    episode_start: Array
    diverged: Array

    @staticmethod
    def placeholders(time: int, envs: int, width: int, action_size: int) -> "Steps":
        """Make steps that stand before a trial's first step, and give no transition."""
        obs, action = (np.zeros((time, envs, size), np.float32) for size in (width, action_size))
        flag = np.ones((time, envs), bool)
        return Steps(obs, obs, action, np.zeros((time, envs), np.float32), flag, flag, flag)


def one_step_transitions(steps: Steps) -> Transitions[Array]:
    return Transitions(steps.obs, steps.next_obs, steps.action, steps.reward[..., None], steps.terminated[..., None])


def n_step_transitions(
    waiting: Steps | None, new: Steps, gamma: float
) -> tuple[Transitions[Array], Array, Steps | None]:
    """Give the n-step transitions that `new` completes, a mask of those to keep, and the steps that still wait.

    `waiting` are the n - 1 steps before `new`. A transition stops early at its episode's end, or before a step that
    diverged.
    """
    if waiting is None:
        return one_step_transitions(new), ~new.diverged, None

    steps = Steps(
        *(later.__array_namespace__().concat([earlier, later]) for earlier, later in zip(waiting, new, strict=True))
    )
    count, envs = new.reward.shape
    last, env = np.indices((count, envs))
    reward, discount, goes_on = steps.reward[:count], np.ones((count, envs)), np.ones((count, envs), bool)
    for offset in range(1, len(waiting.reward) + 1):
        ahead = slice(offset, offset + count)
        goes_on &= ~steps.episode_start[ahead] & ~steps.diverged[ahead]
        discount[goes_on] *= gamma
        reward = reward + np.where(goes_on, discount * steps.reward[ahead], 0)
        last += goes_on
    terminated = 1 - discount * ~steps.terminated[last, env]
    transitions = Transitions(
        steps.obs[:count], steps.next_obs[last, env], steps.action[:count], reward[..., None], terminated[..., None]
    )
    return transitions, ~steps.diverged[:count], Steps(*(array[count:] for array in steps))
