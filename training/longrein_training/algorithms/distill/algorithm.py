"""Distillation: the student collects a rollout, the teacher labels it, and the student learns the labels."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from longrein_base.arrays import Array
from longrein_policy.heads import BoxHead, Head
from longrein_policy.inputs import Input
from longrein_policy.policy import Policy
from longrein_training.algorithms.distill.settings import TEACHER, DistillSettings
from longrein_training.devices import compile_update
from longrein_training.envs.interface import Rollout
from longrein_training.nn.distributions import distribution_for
from longrein_training.nn.export import export_policy
from longrein_training.nn.images import Images, for_update
from longrein_training.nn.initial import actor_layers
from longrein_training.nn.modules import Params
from longrein_training.nn.normalizers import ObsNormalizer, RunningMeanStd
from longrein_training.nn.optimizer import TrainState
from longrein_training.nn.policy_layers import from_policy_layers
from longrein_training.rollout.collector import Collector
from longrein_training.rollout.minibatches import HiddenState, Minibatches
from longrein_training.rollout.monitor import Monitor
from longrein_training.trial_spec import TrialSpec

_MAX_GRAD_NORM = 1.0
_MOST_BEFORE_TANH = 0.999


class State(NamedTuple):
    carry: TrainState
    hidden_state: Array  # [env, size]
    teacher_state: Array  # [env, size]: its hidden state and history.
    obs_rms: RunningMeanStd


class Batch(NamedTuple):
    """Each is [time, env, ...]. In a minibatch for a student with no hidden state, each is [sample, ...]."""

    obs: jax.Array
    episode_start: jax.Array
    label: jax.Array  # The raw action from which the student's head would give the teacher's action.


class Distill:
    def __init__(self, trial: TrialSpec, envs: Monitor, rng: np.random.Generator) -> None:
        self.trial, self.envs, self.settings = trial, envs, trial.settings.section(DistillSettings)
        self.teacher, self.teacher_columns = trial.sources[TEACHER], trial.columns_for(TEACHER)
        self.obs_normalizer, self.distribution = ObsNormalizer(trial), distribution_for(trial.head)
        self.actor, params = from_policy_layers(actor_layers(rng, trial, orthogonal=True))
        self.state = State(
            TrainState.create(params),
            self.actor.init_hidden_state(envs.count),
            np.zeros((envs.count, self.teacher.state_size), np.float32),
            self.obs_normalizer.init_rms,
        )
        self.collector = Collector(trial, envs, self.obs_normalizer, self.actor, self.distribution.sample)
        recurrent = bool(self.actor.state_size)
        self.minibatches = Minibatches(trial.settings, self.settings.minibatch, self.settings.epochs, recurrent)
        self.compiled_update = compile_update(self.update, self.settings.minibatch, params)

    def iterate(self, rng: np.random.Generator, lr: float) -> dict[str, jax.Array]:
        student, hidden_state, teacher_state, obs_rms = self.state

        noise_params = self.distribution.init_params(self.settings.noise)
        noise = self.distribution.noise(rng, noise_params, (self.settings.rollout, self.envs.count))
        rollout, next_hidden_state = self.collector.collect(student.params, obs_rms, hidden_state, noise)
        labels, teacher_state = self.label(rollout, teacher_state)

        obs_rms = self.obs_normalizer.update(obs_rms, rollout.obs, self.envs)
        rollout, images = for_update(rollout, self.envs.images, self.obs_normalizer.stats(obs_rms))
        batch = rollout.obs, rollout.episode_start, labels
        indices = self.minibatches.shuffle(rng)
        student, loss = self.compiled_update(student, batch, hidden_state, images, indices, np.float32(lr))
        self.state = State(student, next_hidden_state, teacher_state, obs_rms)
        return {"actor_loss": loss}

    def label(self, rollout: Rollout[Array], state: Array) -> tuple[Array, Array]:
        """The teacher follows the student's episodes. Also gives its state after the last step."""
        labels, columns = [], self.teacher_columns
        for obs, episode_start in zip(np.asarray(rollout.obs)[..., columns], rollout.episode_start, strict=True):
            if self.envs.images:
                obs = self.trial.layout.with_pixels(obs, columns, self.envs.images.pixels)
            action, next_state = self.teacher.step_features(obs, state * ~episode_start[:, None])
            state = state if next_state is None else next_state
            labels.append(raw_action_for(self.trial.head, action))
        return np.array(labels, np.float32), state

    def update(
        self,
        student: TrainState,
        rollout: tuple[jax.Array, jax.Array, jax.Array],
        hidden_state: jax.Array,
        images: Images,
        indices: jax.Array,
        lr: jax.Array,
    ) -> tuple[TrainState, jax.Array]:
        """All epochs. `hidden_state` is from before the rollout's first step."""
        obs, episode_start, labels = rollout
        norm_obs = self.obs_normalizer.normalize(obs, images.obs_stats)[..., self.trial.actor_columns]

        def gradient_step(state: TrainState, minibatch: Batch, hidden: HiddenState) -> tuple[TrainState, jax.Array]:
            loss, grads = jax.value_and_grad(self.loss)(state.params, minibatch, hidden, images)
            return state.apply_gradients(grads, lr, _MAX_GRAD_NORM), loss

        batch = Batch(norm_obs, episode_start, labels)
        student, losses = self.minibatches.scan(gradient_step, student, batch, hidden_state, indices)
        return student, jnp.mean(losses)

    def loss(self, params: Params, batch: Batch, hidden_state: HiddenState, images: Images) -> jax.Array:
        """Half the squared error for continuous actions, and the cross-entropy for discrete ones."""
        obs = images.features(self.obs_normalizer, batch.obs, self.trial.actor_columns)
        dist_params, _ = self.actor.apply({"params": params}, obs, hidden_state, batch.episode_start)
        return -self.distribution.log_prob(self.distribution.init_params(1), dist_params, batch.label).mean()

    def start_stage(self) -> None:
        """Distillation keeps nothing of the rewards."""

    def policy(self) -> Policy:
        return export_policy(self.trial, self.actor, self.state.carry.params, self.obs_normalizer, self.state.obs_rms)


def raw_action_for(head: Head, actions: Array) -> Array:
    """[env, head width], from which the head gives these actions, as far as they lie within its bounds."""
    actions = actions.reshape(len(actions), *head.shape)
    if not isinstance(head, BoxHead):
        return Input(head.shape, (TEACHER,), head.categories, head.start).encode(actions)
    scale, offset = head.affine
    raw_action = (actions.clip(head.low, head.high).reshape(len(actions), -1) - offset) / np.where(scale, scale, 1)
    return np.arctanh(raw_action.clip(-_MOST_BEFORE_TANH, _MOST_BEFORE_TANH)) if head.squash == "tanh" else raw_action
