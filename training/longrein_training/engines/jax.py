"""The JAX engine: an algorithm from the registry, which learns on one node's devices from shards on any nodes."""

import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from importlib import import_module
from importlib.metadata import version
from typing import SupportsFloat

import jax
import numpy as np
from threadpoolctl import ThreadpoolController

from longrein_base.arrays import Array
from longrein_base.errors import InputError
from longrein_policy.policy import Policy
from longrein_training.algorithms import ALGORITHMS
from longrein_training.devices import Devices
from longrein_training.engines.compilation import compile_update
from longrein_training.engines.export import export_actor
from longrein_training.envs.interface import EnvRequest, PreparedEnv
from longrein_training.health.divergences import Divergences
from longrein_training.metrics import Totals
from longrein_training.nn.optimizer import untied, with_soap
from longrein_training.rollout.collector import Collector, Plan
from longrein_training.rollout.workers import Workers
from longrein_training.state import Subtree, flatten, restore_attributes, save_attributes, unflatten
from longrein_training.streams import Stream, stream
from longrein_training.trial_spec import TrialSpec


class JaxEngine:
    def __init__(self, trial: TrialSpec, source: PreparedEnv, request: EnvRequest, workers: Workers) -> None:
        settings, spec = trial.settings, ALGORITHMS[trial.settings.algo].with_settings(trial.settings)
        self._trial, self._seed = trial, settings.seeds[0]
        if settings.optimizer == "soap":
            import_module("scipy.linalg")  # JAX finds eigenvectors with its BLAS, whose bits depend on its threads.
        self._devices, self._blas = Devices(settings), ThreadpoolController().select(user_api="blas")
        with self._one_blas_thread():
            self.algorithm = spec.load()(trial, stream(self._seed, Stream.WEIGHTS))
        state = self.algorithm.initial_state
        self.state = self._devices.put(with_soap(state) if settings.optimizer == "soap" else state)  # It stays there.
        self.collector = Collector(trial, source, workers, self.algorithm.actor)
        self.sampler = self.collector.sampler
        self._other_thread = ThreadPoolExecutor(1)
        self.update = compile_update(
            self.algorithm.update, self.state, settings, spec.actor_metrics, self._other_thread
        )
        self._stage_start = {name: array.copy() for name, array in self._save_stage().items()}
        self._started_at: int | None = None  # The steps before an iteration that is under way, or that raised.

    @property
    def steps(self) -> int:
        return self.collector.steps if self._started_at is None else self._started_at

    @property
    def divergences(self) -> Divergences:
        return self.sampler.episodes.divergences

    @property
    def is_whole(self) -> bool:
        """Tell whether it can save. Most environments can be rewound until their rollout is taken in."""
        return self._started_at is None or (self.collector.steps == self._started_at and self.sampler.can_rewind)

    def notes(self, gpus: float) -> list[str]:
        device, count = jax.default_backend(), self._devices.count
        where = f"{count} {device} devices" if count > 1 else device
        settings, route = self._trial.settings, self._trial.env.route
        if settings.shards > 1:
            route += f", as {settings.shards} shards {self.sampler.workers.describe()}"
        notes = [f"{settings.env} runs through {route}; the learner is on {where}."]
        if gpus and device == "cpu":
            notes.append(
                "WARNING: this trial holds a GPU that JAX cannot use, and trains on the CPU. "
                f'On the GPU nodes, run: pip install "jax[cuda13]=={version("jax")}". Or set resources.gpus=0.'
            )
        return notes

    def iterate(self, lr: float) -> Mapping[str, SupportsFloat]:
        self._started_at = self.steps
        with self._one_blas_thread():
            metrics = self._start_updates(lr)
            self.sampler.wait()  # With `overlap`, for the next rollout. JAX runs the update in the background.
            metrics = jax.device_get(metrics)  # This waits for the update.
        self._started_at = None
        return metrics

    def take_env_metrics(self) -> Totals:
        return self.sampler.metrics

    def statistics(self) -> dict[str, float]:
        return self.sampler.episodes.recent.statistics()

    def policy(self) -> Policy:
        return export_actor(self._trial, self.algorithm.actor, self.state.actor.params, self.collector.normalizer)

    def save(self) -> dict[str, Array]:
        learner = {"carry": self.state, "obs_rms": self.collector.normalizer.rms, "next_plan": self.collector.next_plan}
        return self.sampler.save() | flatten({"learner": learner}) | self._save_stage()

    def restore(self, saved: Mapping[str, Array]) -> list[str]:
        collector = self.collector
        self.sampler.restore(saved)
        self._started_at = None
        self.state = self._devices.put(unflatten(self.state, saved, "learner/carry"))
        collector.normalizer.rms = unflatten(collector.normalizer.rms, saved, "learner/obs_rms")
        collector.next_plan, noise = None, saved.get("learner/next_plan/noise")
        if self._trial.settings.overlap and noise is not None and noise.shape[:2] == collector.shape:
            like = Plan(self.state.actor.params, collector.normalizer.stats, noise)
            collector.next_plan = unflatten(like, saved, "learner/next_plan")
        self._restore_stage(saved)
        return [*self._untie_if_saved_untied(), *self.take_warnings()]

    def take_warnings(self) -> list[str]:
        unrestored, self.sampler.unrestored = self.sampler.unrestored, 0
        if not unrestored:
            return []
        return [
            f"{unrestored} of {self._trial.settings.num_envs} environments could not be restored and began new "
            "episodes, so this run differs from an unbroken one. They have changed or are not deterministic, "
            "or their episodes are too long to replay."
        ]

    def start_stage(self) -> None:
        self.sampler.restart()
        self._restore_stage(self._stage_start)

    def close(self) -> None:
        self._other_thread.shutdown()
        self.sampler.workers.close_shards()

    def _start_updates(self, lr: float) -> Mapping[str, SupportsFloat]:
        """Collect, and start the updates. The rollout is let go while they run, so the device frees it after them."""
        metrics: Mapping[str, SupportsFloat] = dict.fromkeys(self.algorithm.metric_names, math.nan)
        for batch in self.algorithm.collect(self.state, self.collector, stream(self._seed, Stream.LEARNER, self.steps)):
            self.state, metrics = self.update(self.state, batch, np.float32(lr))
        return metrics

    def _save_stage(self) -> dict[str, Array]:
        """Give the state that belongs to one task, such as a replay buffer."""
        learner = save_attributes(self.algorithm, self.algorithm.checkpointed)
        return flatten({"learner": learner, "blow_ups": self.collector.blow_ups})

    def _restore_stage(self, saved: Mapping[str, Array]) -> None:
        restore_attributes(self.algorithm, self.algorithm.checkpointed, Subtree(saved, "learner"))
        self.collector.blow_ups.restore(Subtree(saved, "blow_ups"))

    def _untie_if_saved_untied(self) -> list[str]:
        """Go on untied, with a warning, from weights that are not mirrored. Tying would change the policy at once."""
        ties, params = self.state.actor.ties, jax.device_get(self.state.actor.params)
        if not ties or jax.tree.all(jax.tree.map(np.array_equal, params, ties.average(params))):
            return []
        cause = "the checkpoint was not trained with this mirror."
        if self._trial.settings.network.symmetric is True:
            raise InputError(f"'network.symmetric' cannot be true: {cause}")
        self.state, self.collector.normalizer.reflection = untied(self.state), None
        return [f"mirrored weights are not tied after all, as {cause}"]

    def _one_blas_thread(self) -> AbstractContextManager[object]:
        """Limit BLAS to one thread: acting's products are small, and idle threads spin on the simulator's cores."""
        return self._blas.limit(limits=1)
