"""Runs the teacher along the student's episodes, to label each step with the teacher's action."""

import numpy as np

from longrein_base.arrays import Array
from longrein_policy.heads import BoxHead, Head
from longrein_policy.inputs import Input
from longrein_training.algorithms.distill.settings import TEACHER
from longrein_training.rollout.collector import Rollout
from longrein_training.trial_spec import TrialSpec

_MOST_BEFORE_TANH = 0.999


class Teacher:
    def __init__(self, trial: TrialSpec) -> None:
        self._policy, self._head = trial.sources[TEACHER], trial.head
        self._view = trial.obs.view_for(self._policy, TEACHER)

    def initial_state(self, envs: int) -> Array:
        """Give the teacher's hidden state and history at an episode's start, as [env, size]."""
        return np.zeros((envs, self._policy.state_size), np.float32)

    def label(self, rollout: Rollout, state: Array) -> tuple[Array, Array]:
        """Give the teacher's actions as the student's raw actions [time, env, size], and its state after them."""
        labels = []
        for rows, episode_start in zip(np.asarray(rollout.obs.rows), rollout.episode_start, strict=True):
            features = self._view.raw(rows, rollout.obs.frames)
            action, next_state = self._policy.step_features(features, state * ~episode_start[:, None])
            state = state if next_state is None else next_state
            labels.append(raw_action_for(self._head, action))
        return np.array(labels, np.float32), state


def raw_action_for(head: Head, actions: Array) -> Array:
    """Invert the head: give the raw actions [env, head width] that lead to these actions, within its bounds."""
    actions = actions.reshape(len(actions), *head.shape)
    if not isinstance(head, BoxHead):
        return Input(head.shape, (TEACHER,), head.categories, head.start).encode(actions)
    scale, offset = head.affine
    raw_action = (actions.clip(head.low, head.high).reshape(len(actions), -1) - offset) / np.where(scale, scale, 1)
    return np.arctanh(raw_action.clip(-_MOST_BEFORE_TANH, _MOST_BEFORE_TANH)) if head.squash == "tanh" else raw_action
