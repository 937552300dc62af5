"""Distillation: the student collects a rollout, the teacher labels it, and the student learns the labels."""

from typing import NamedTuple

import numpy as np
from jax import Array

from longrein_training.algorithms.distill.settings import DistillSettings
from longrein_training.algorithms.distill.teacher import Teacher
from longrein_training.algorithms.protocol import Algorithm
from longrein_training.nn.distributions import distribution_for
from longrein_training.nn.models import Memory, new_actor
from longrein_training.nn.modules import Params
from longrein_training.nn.optimizer import Adam, TrainState
from longrein_training.obs.view import Observations
from longrein_training.rollout.collector import Collector
from longrein_training.rollout.minibatches import Batch, Metrics, Minibatches
from longrein_training.trial_spec import TrialSpec


class State(NamedTuple):
    actor: TrainState  # The student.


class Samples(NamedTuple):
    """What the losses take. Each array is [time, env, ...], or a minibatch of that."""

    obs: Observations
    memory: Memory
    label: Array  # The raw action from which the student's head would give the teacher's action.
    weight: Array


class Distill(Algorithm[State, Batch]):
    checkpointed = ("teacher_state",)

    def __init__(self, trial: TrialSpec, rng: np.random.Generator) -> None:
        self.settings = trial.settings.section(DistillSettings)
        self.teacher = Teacher(trial)
        self.teacher_state = self.teacher.initial_state(trial.settings.num_envs)
        self.distribution = distribution_for(trial.head)
        self.actor, params = new_actor(trial, rng, self.distribution)
        self.initial_state = State(TrainState.create(params, self.actor.ties))
        self.minibatches = Minibatches(trial, self.settings.minibatch, self.settings.epochs)

    def collect(self, state: State, envs: Collector, rng: np.random.Generator) -> list[Batch]:
        """Give the student's rollout, with the teacher's actions in place of its own."""
        noise = self.distribution.noise(rng, self.distribution.init_params(self.settings.noise), envs.shape)
        rollout = envs.collect(state.actor.params, noise)
        labels, self.teacher_state = self.teacher.label(rollout.with_outcomes_on_host(), self.teacher_state)
        return [self.minibatches.shuffle(rollout._replace(raw_action=labels), rng)]

    def update(self, state: State, batch: Batch, lr: Array) -> tuple[State, Metrics]:
        rollout = batch.rollout
        samples = Samples(rollout.obs, rollout.actor_memory, rollout.raw_action, rollout.weight)
        adam = Adam(lr, max_grad_norm=1.0)
        student, metrics = self.minibatches.minimize(self.loss, state.actor, samples, batch.order, adam)
        return State(student), metrics

    def loss(self, params: Params, samples: Samples) -> tuple[Array, Metrics]:
        """Give half the squared error for continuous actions, and the cross-entropy for discrete ones."""
        dist_params = self.actor(params, samples.obs, samples.memory)
        log_prob = self.distribution.log_prob(self.distribution.init_params(1), dist_params, samples.label)
        loss = -(samples.weight * log_prob).mean()
        return loss, {"actor_loss": loss}
