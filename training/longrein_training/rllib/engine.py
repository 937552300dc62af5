"""The RLlib engine: sample on RLlib's env runners, update on its learners, and keep all that is between them."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import ray
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.env.env_runner_group import EnvRunnerGroup

from longrein_policy.errors import LongreinError
from longrein_policy.layers import Array
from longrein_policy.policy import Policy
from longrein_training.envs.monitor import RECENT_EPISODES, episode_statistics
from longrein_training.envs.sources import env_source
from longrein_training.learners.moments import Moments, scaled_rewards
from longrein_training.learners.replay import MOST_UPDATES_A_CALL, Replay, Transitions
from longrein_training.learners.senses import Senses
from longrein_training.plan import make_plan
from longrein_training.rllib import learner
from longrein_training.rllib.config import can_use_gpus, make_config
from longrein_training.rllib.export import module_policy
from longrein_training.rllib.runner import Order, Sampled
from longrein_training.settings.schema import Settings
from longrein_training.state import Branch, flatten, unflatten
from longrein_training.streams import Stream, stream

_RUNNER_PATIENCE_SECONDS = 300
_METRICS = {
    "ppo": {
        "actor_loss": "policy_loss",
        "critic_loss": "vf_loss",
        "entropy": "entropy",
        "kl": "mean_kl_loss",
        "explained_variance": "vf_explained_var",
        "kl_coefficient": "curr_kl_coeff",
    },
    "sac": {"actor_loss": "policy_loss", "critic_loss": "qf_loss", "entropy": "logps", "temperature": "alpha_value"},
}


class State(NamedTuple):
    steps: int
    episodes: int
    recent: Array  # [episode, (return, length)], newest last. NaN until filled.
    observations: Moments
    returns: Moments
    owed_updates: Array  # The fraction of one of SAC's gradient steps that is left over.


class RllibEngine:
    def __init__(self, settings: Settings, seed: int, cpus: int) -> None:
        self.settings, self._seed = settings, seed
        self.plan = plan = make_plan(settings, env_source(settings).spec)
        plan.check_memory()
        self.senses, self.config = Senses(plan), make_config(plan, seed)
        self.runners = EnvRunnerGroup(config=self.config)
        spaces = {DEFAULT_MODULE_ID: (self.config.observation_space, self.config.action_space)}
        self.learners = self.config.build_learner_group(spaces=spaces)
        threads = min(settings.resources.learner_threads, cpus)
        self._on_learners(learner.start, threads=threads, initial_std=settings.ppo.initial_std)
        self.replay = Replay(settings.sac.buffer, plan.transition_width) if settings.algo == "sac" else None
        recent = np.full((max(RECENT_EPISODES, settings.num_envs), 2), np.nan)
        self.state = State(0, 0, recent, self.senses.first_moments, Moments.empty(1), np.zeros(()))

    @property
    def steps(self) -> int:
        return self.state.steps

    def notes(self, gpus: float) -> list[str]:
        runners, learners = self.config.num_env_runners, max(self.config.num_learners, 1)
        nodes = len(set(self.runners.foreach_env_runner(_node, local_env_runner=not runners)))
        sampling = f"{_count(runners, 'env runner')} on {_count(nodes, 'node')}" if runners else "the trial's process"
        device = self._on_learners(lambda one: one.device.type)[0]
        notes = [
            f"{self.settings.env} runs through RLlib in {sampling}, with {_count(learners, 'learner')} on {device}."
        ]
        if gpus and not can_use_gpus():
            notes.append(
                "WARNING: this trial holds a GPU that torch cannot use, and trains on the CPU. "
                "Install a CUDA build of torch on every node. Or set resources.gpus=0."
            )
        return notes

    def iterate(self, lr: float) -> Mapping[str, Any]:
        before, rng = self.state, stream(self._seed, Stream.LEARNER, self.steps)
        parts = self._collect()
        episodes = [episode for part in parts for episode in part.episodes]
        features = np.concatenate([episode.get_observations(slice(0, len(episode))) for episode in episodes])
        finished = np.reshape([one for part in parts for one in part.finished], (-1, 2))
        self.state = before._replace(
            steps=before.steps + len(features),
            episodes=before.episodes + len(finished),
            recent=np.concatenate([before.recent, finished])[-len(before.recent) :],
            observations=self.senses.learn(before.observations, features),
            returns=before.returns.including(np.concatenate([part.discounted_returns for part in parts])[:, None]),
        )
        self._on_learners(learner.prepare, lr=lr, own_rates=list(self.settings.rllib), seed=int(rng.integers(2**31)))
        results = (
            self._update_sac(self.replay, episodes, before.steps, rng)
            if self.replay is not None
            else self._update_ppo(episodes)
        )
        metrics = {
            name: float(np.ravel(results[key].peek())[-1]) if key in results else np.nan
            for name, key in _METRICS[self.settings.algo].items()
        }
        return metrics | {"entropy": -metrics["entropy"]} if self.settings.algo == "sac" else metrics

    def statistics(self) -> dict[str, float]:
        return episode_statistics(self.state.recent, self.state.episodes)

    def policy(self) -> Policy:
        module = self.runners.local_env_runner.module
        module.set_state(self._on_learners(learner.weights)[0])
        return module_policy(self.plan, module, self.senses.normalizer(self.state.observations))

    def save(self) -> dict[str, Array]:
        replay = {} if self.replay is None else self.replay.save()
        learnt = {"rllib": self._on_learners(learner.save)[0], "replay": replay}
        return flatten({"engine": self.state, "learner": learnt})

    def restore(self, saved: Mapping[str, Array]) -> list[str]:
        self.state = unflatten(self.state, saved, "engine/")
        for error in filter(None, self._on_learners(learner.restore, saved=dict(Branch(saved, "learner/rllib")))):
            raise error
        if self.replay is not None:
            self.replay.restore(Branch(saved, "learner/replay"))
        return []

    def close(self) -> None:
        self.learners.shutdown()
        self.runners.stop()

    def _on_learners(self, function: Callable[..., Any], **arguments: Any) -> list[Any]:
        return [result.get() for result in _raising(self.learners.foreach_learner(partial(function, **arguments)))]

    def _collect(self) -> list[Sampled]:
        """A rollout of every environment. While a runner is lost, the others make up its share."""
        settings, weights = self.settings, self._on_learners(learner.weights)[0]
        normalizer, rollout = (
            self.senses.normalizer(self.state.observations),
            settings.iteration_steps // settings.num_envs,
        )
        parts: list[Sampled] = []
        deadline = time.monotonic() + _RUNNER_PATIENCE_SECONDS
        while (steps := sum(len(part.discounted_returns) for part in parts)) < settings.iteration_steps:
            self.runners.probe_unhealthy_env_runners()
            order = Order(weights, normalizer, rollout, self._seed, self.steps + steps)
            answers = self.runners.foreach_env_runner(
                lambda runner, order=order: runner.collect(order),
                local_env_runner=not self.config.num_env_runners,
                timeout_seconds=self.config.sample_timeout_s,
            )
            for error in (answer for answer in answers if isinstance(answer, LongreinError)):
                raise error
            parts += answers
            if not answers and time.monotonic() > deadline:
                raise ray.exceptions.RayError(f"No env runner has answered for {_RUNNER_PATIENCE_SECONDS} s.")
        return parts

    def _update_ppo(self, episodes: list[Any]) -> Mapping[str, Any]:
        normalize, config = self.senses.normalizer(self.state.observations), self.config
        for episode in episodes:
            episode.observations.data = normalize(episode.observations.data)
            if self.settings.ppo.normalize_rewards:
                episode.rewards.data = scaled_rewards(episode.rewards.data, self.state.returns)
        results = self.learners.update(
            episodes=episodes,
            timesteps={"num_env_steps_sampled_lifetime": self.steps},
            num_epochs=config.num_epochs,
            minibatch_size=config.minibatch_size,
            shuffle_batch_per_epoch=config.shuffle_batch_per_epoch,
        )
        return results[0].get(DEFAULT_MODULE_ID, {})

    def _update_sac(self, replay: Replay, episodes: list[Any], before: int, rng: Any) -> Mapping[str, Any]:
        """The buffer is ours: RLlib's holds objects that only pickle can store, and is far slower to sample."""
        for episode in episodes:
            seen, terminated = episode.get_observations(), np.zeros((len(episode), 1))
            terminated[-1] = episode.is_terminated
            replay.add(
                Transitions(seen[:-1], seen[1:], episode.get_actions(), episode.get_rewards()[:, None], terminated)
            )
        sac, normalize = self.settings.sac, self.senses.normalizer(self.state.observations)
        owed = self.state.owed_updates + sac.updates_per_step * max(self.steps - max(before, sac.warmup), 0)
        self.state, results = self.state._replace(owed_updates=owed % 1), {}
        for done in range(0, int(owed), MOST_UPDATES_A_CALL):
            rows = replay.sample(rng, (min(int(owed) - done, MOST_UPDATES_A_CALL), sac.batch))
            batches = Transitions.of(rows, self.plan.spec.width)
            batches = batches._replace(features=normalize(batches.features), reached=normalize(batches.reached))
            results = self._on_learners(learner.update_sac, batches=batches, steps=self.steps)[0]
        return results.get(DEFAULT_MODULE_ID, {})


def _raising(results: Any) -> Any:
    for result in results:
        if not result.ok:
            raise result.get()
    return results


def _node(_: Any) -> str:
    return ray.get_runtime_context().get_node_id()


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
