"""Samples on RLlib's env runners and updates on its learners. The loop and the statistics are our own."""

import time
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import numpy as np
import ray
from ray.rllib.core import DEFAULT_MODULE_ID

from longrein_base.arrays import Array
from longrein_base.errors import LongreinError
from longrein_policy.policy import Policy
from longrein_training.engines.rllib import learner
from longrein_training.engines.rllib.algorithms import ALGORITHMS
from longrein_training.engines.rllib.config import can_use_gpus, make_config
from longrein_training.engines.rllib.export import module_policy
from longrein_training.engines.rllib.fragments import healthy_part
from longrein_training.engines.rllib.learner import on_learners
from longrein_training.engines.rllib.private import open_runners
from longrein_training.engines.rllib.runner import Runner, Sampled, SampleRequest
from longrein_training.envs.interface import EnvRequest, PreparedEnv
from longrein_training.health import watchdog
from longrein_training.health.blow_ups import BlowUps
from longrein_training.health.divergences import Divergences
from longrein_training.metrics import Totals, add_totals
from longrein_training.obs.normalizer import ObsNormalizer
from longrein_training.rollout.episodes import RecentEpisodes
from longrein_training.state import Subtree, flatten, unflatten
from longrein_training.streams import Stream, stream
from longrein_training.trial_spec import TrialSpec

_RUNNER_PATIENCE_SECONDS = 300


class RllibEngine:
    def __init__(self, trial: TrialSpec, source: PreparedEnv, request: EnvRequest, workers: object) -> None:
        self.trial, self.settings, self._seed = trial, trial.settings, trial.settings.seeds[0]
        self.algorithm = ALGORITHMS[self.settings.algo](trial)
        self.config = make_config(trial, self.algorithm, request.maker)
        # A group starts Ray even if it has no remote runner.
        self.runners: Any = open_runners(self.config) if self.config.num_env_runners else None
        self.local_runner = (
            self.runners.local_env_runner if self.runners else Runner(config=self.config, worker_index=0)
        )
        spaces = {DEFAULT_MODULE_ID: (self.config.observation_space, self.config.action_space)}
        self.learners = self.config.build_learner_group(spaces=spaces)
        threads = min(self.settings.learner_threads, request.cpus)
        on_learners(self.learners, learner.use_threads, count=threads)
        self.algorithm.start(self.learners)
        self.obs_normalizer = ObsNormalizer(trial.obs, self.settings, init_policy=None)
        self.steps = 0
        self._recent = RecentEpisodes.create(self.settings.num_envs)
        self._env_metrics: Totals = {}
        self.divergences = Divergences(self.settings.num_envs)
        self._env_states: dict[int, dict[str, Array]] = {}
        self._blow_ups = BlowUps(self.settings.num_envs, can_wait=self.settings.algo == "sac")
        self.is_whole = True

    def notes(self, gpus: float) -> list[str]:
        runners, learners = self.config.num_env_runners, max(self.config.num_learners, 1)
        sampling = "the trial's process"
        if runners:
            nodes = len(set(self.runners.foreach_env_runner(_node, local_env_runner=False)))
            sampling = f"{_count(runners, 'env runner')} on {_count(nodes, 'node')}"
        device = on_learners(self.learners, lambda one: one.device.type)[0]
        notes = [
            f"{self.settings.env} runs through RLlib in {sampling}, with {_count(learners, 'learner')} on {device}."
        ]
        if gpus and not can_use_gpus():
            notes.append(
                "WARNING: this trial holds a GPU that torch cannot use, and trains on the CPU. "
                "Install a CUDA build of torch on every node. Or set resources.gpus=0."
            )
        return notes

    def iterate(self, lr: float) -> dict[str, float]:
        rng = stream(self._seed, Stream.LEARNER, self.steps)
        sampled = self._collect()
        self.is_whole = False
        steps = range(self.steps, self.steps + sampled.steps)
        self.steps = steps.stop
        for slot, tally in sampled.tallies:
            self._recent = self._recent.add(np.reshape(tally.finished, (-1, 3)))
            self._env_metrics = add_totals(self._env_metrics, tally.metrics)
            self._env_states[slot] = tally.state
            for ending in tally.endings:
                self.divergences.record(slot, ending)
        episodes = [episode for episode in sampled.episodes if len(episode)]
        self._blow_ups.peaks = self._blow_ups.peaks.started(np.concatenate([one.get_rewards() for one in episodes]))
        fragments = [healthy_part(episode, self._blow_ups, self.obs_normalizer) for episode in episodes]
        if obs := [episode.get_observations(slice(0, len(episode))) for episode, _, _ in fragments if episode]:
            self.obs_normalizer.update(np.concatenate(obs))
        own_rates, seed = list(self.settings.rllib), int(rng.integers(2**31))
        on_learners(self.learners, learner.prepare, lr=lr, own_rates=own_rates, seed=seed)
        normalizer = self.obs_normalizer.for_policy(self.trial.obs.actor)
        metrics = self.algorithm.update(self.learners, fragments, normalizer, steps, rng)
        self.is_whole = True
        return metrics

    def take_env_metrics(self) -> Totals:
        taken, self._env_metrics = self._env_metrics, {}
        return taken

    def statistics(self) -> dict[str, float]:
        return self._recent.statistics()

    def policy(self) -> Policy:
        module = self.local_runner.module
        module.set_state(on_learners(self.learners, learner.weights)[0])
        return module_policy(self.trial, module, self.obs_normalizer)

    def save(self) -> dict[str, Array]:
        state = {"rllib": on_learners(self.learners, learner.save)[0], "obs_rms": self.obs_normalizer.rms}
        state |= self.algorithm.state._asdict()
        envs = {str(slot): state for slot, state in self._env_states.items()}
        health = {"diverged": self.divergences, "blow_ups": self._blow_ups}
        return flatten({"steps": self.steps, "recent": self._recent, **health, "envs": envs, "learner": state})

    def restore(self, saved: Mapping[str, Array]) -> list[str]:
        self.steps = unflatten(self.steps, saved, "steps")
        self._recent = unflatten(self._recent, saved, "recent")
        self.divergences.restore(Subtree(saved, "diverged"))
        self._blow_ups.restore(Subtree(saved, "blow_ups"))
        self._env_states = {slot: dict(Subtree(saved, f"envs/{slot}")) for slot in range(self.settings.num_envs)}
        self.obs_normalizer.rms = unflatten(self.obs_normalizer.rms, saved, "learner/obs_rms")
        if error := on_learners(self.learners, learner.restore, saved=dict(Subtree(saved, "learner/rllib")))[0]:
            raise error
        self.algorithm.state = unflatten(self.algorithm.state, saved, "learner")
        return []

    def take_warnings(self) -> list[str]:
        return []

    def start_stage(self) -> None:
        self._recent = self._recent.emptied()
        self._blow_ups = BlowUps(self.settings.num_envs, can_wait=self.settings.algo == "sac")
        self.algorithm.start_stage()

    def close(self) -> None:
        self.learners.shutdown()
        (self.runners or self.local_runner).stop()

    def _collect(self) -> Sampled:
        """Collect a rollout of every environment. While a runner is lost, the others make up its share."""
        weights = on_learners(self.learners, learner.weights)[0]
        normalizer = self.obs_normalizer.for_policy(self.trial.obs.actor)
        sampled = Sampled([], [])
        deadline = time.monotonic() + _RUNNER_PATIENCE_SECONDS
        while sampled.steps < self.settings.iteration_steps:
            rollout, steps = self.settings.algorithm.rollout, self.steps + sampled.steps
            request = SampleRequest(weights, normalizer, rollout, self._seed, steps, watchdog.limit(), self._env_states)
            answers = self._ask_runners(request)
            for answer in answers:
                if isinstance(answer, LongreinError):
                    raise answer
                sampled = sampled.join(answer)
            if not answers and time.monotonic() > deadline:
                raise ray.exceptions.RayError(f"No env runner has answered for {_RUNNER_PATIENCE_SECONDS} s.")
        return sampled

    def _ask_runners(self, request: SampleRequest) -> list[Sampled | LongreinError]:
        if not self.runners:
            return [self.local_runner.collect(request)]
        self.runners.probe_unhealthy_env_runners()
        answers = self.runners.foreach_env_runner(
            lambda runner: runner.collect(request), local_env_runner=False, timeout_seconds=self.config.sample_timeout_s
        )
        return deepcopy(answers)  # Arrays from Ray are read-only, and the episodes are normalised in place.


def _node(runner: object) -> str:
    return ray.get_runtime_context().get_node_id()


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
