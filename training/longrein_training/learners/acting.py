"""Collecting a rollout with an actor: in NumPy for environments on the host, and compiled for those on the device."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from longrein_policy.heads import BoxHead, Head
from longrein_policy.layers import Array, run_layers
from longrein_training.envs.interface import Rollout
from longrein_training.envs.monitor import Monitor
from longrein_training.learners.moments import Moments
from longrein_training.learners.networks import Network, Weights
from longrein_training.learners.senses import Senses

Explore = Callable[[Any, Any], Any]  # (the network's output, noise) -> sample, for arrays of NumPy and of JAX.


class Collector:
    def __init__(self, envs: Monitor, senses: Senses, actor: Network, head: Head, explore: Explore) -> None:
        self._envs, self._senses, self._actor, self._head, self._explore = envs, senses, actor, head, explore

    def collect(self, weights: Weights, moments: Moments, memory: Array, noises: Array) -> tuple[Rollout, Array]:
        """A step for each of the noises [time, env, head width]. Also gives the actor's memory after the last."""
        if self._envs.on_device:
            return self._envs.unroll(self._act, (weights, self._senses.scale(moments)), memory, noises)
        # On the host, a small network costs less in NumPy than a call into JAX does.
        envs, columns = self._envs, self._senses.actor_columns
        layers, normalize = self._actor.numpy_layers(weights), self._senses.normalizer(moments, columns)
        rows = []
        for noise in noises:
            features, starts = envs.features.copy(), envs.starts
            if memory.size:
                memory = memory * ~starts[:, None]
            output, memory = run_layers(layers, normalize(features.take(columns, 1)), memory)
            sample = self._explore(output, noise)
            step = envs.step(self._head(sample))
            rows.append((features, starts, output, sample, step.reached, step.reward, step.terminated, step.ended))
        return Rollout(*map(np.array, zip(*rows, strict=True))), memory

    def _act(self, given: Any, features: Any, memory: Any, starts: Any, noise: Any) -> tuple[Any, Any, Any, Any]:
        (weights, scale), head = given, self._head
        assert isinstance(head, BoxHead)  # An MJX task takes actions in -1..1.
        seen = self._senses.normalized(features, scale)[:, self._senses.actor_columns]
        (output,), (memory,) = self._actor(weights, seen[None], memory, starts[None])
        sample = self._explore(output, noise)
        return output, sample, jnp.tanh(sample) if head.squash == "tanh" else sample.clip(-1, 1), memory
