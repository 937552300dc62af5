"""The JAX engine: our own PPO or SAC on one node's environments and devices."""

from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import jax
from threadpoolctl import ThreadpoolController

from longrein_policy.layers import Array
from longrein_policy.policy import Policy
from longrein_training.envs.monitor import Monitor
from longrein_training.envs.sources import env_source
from longrein_training.learners.compiling import cache_compilations, use_threads
from longrein_training.learners.ppo import PPO
from longrein_training.learners.sac import SAC
from longrein_training.plan import make_plan
from longrein_training.settings.schema import Settings
from longrein_training.state import Branch, flatten
from longrein_training.streams import Stream, stream


class JaxEngine:
    def __init__(self, settings: Settings, seed: int, cpus: int, start: Policy | None) -> None:
        use_threads(settings.resources.learner_threads)
        cache_compilations(settings.resources.learner_threads)
        source = env_source(settings, cpus)
        self.plan = make_plan(settings, source.spec, start)
        self.plan.check_memory()
        self._seed, self._pools = seed, ThreadpoolController()
        self.envs = Monitor(source.open(seed), source.spec)
        with self._one_blas_thread():
            rng = stream(seed, Stream.WEIGHTS)
            self.learner = PPO(self.plan, self.envs, rng) if settings.algo == "ppo" else SAC(self.plan, self.envs, rng)

    @property
    def steps(self) -> int:
        return self.envs.steps

    def notes(self, gpus: float) -> list[str]:
        device, count = jax.default_backend(), self.learner.devices.count if isinstance(self.learner, PPO) else 1
        where = f"{count} {device} devices" if count > 1 else device
        notes = [f"{self.plan.settings.env} runs through {self.plan.spec.route}; the learner is on {where}."]
        if (most := self.plan.settings.network.first_features) and most < self.plan.spec.width:
            who = "the critic learns" if self.plan.start else "learning"
            notes.append(f"network.first_features: {who} from the first {most} of {self.plan.spec.width} features.")
        if gpus and device == "cpu":
            notes.append(
                "WARNING: this trial holds a GPU that JAX cannot use, and trains on the CPU. "
                f'On the GPU nodes, run: pip install "jax[cuda13]=={version("jax")}". Or set resources.gpus=0.'
            )
        return notes

    def iterate(self, lr: float) -> Mapping[str, Any]:
        with self._one_blas_thread():
            return self.learner.iterate(stream(self._seed, Stream.LEARNER, self.steps), lr)

    def statistics(self) -> dict[str, float]:
        return self.envs.statistics()

    def policy(self) -> Policy:
        return self.learner.policy()

    def save(self) -> dict[str, Array]:
        return self.envs.save() | flatten(self.learner.save(), "learner/")

    def restore(self, saved: Mapping[str, Array]) -> list[str]:
        lost = self.envs.restore(saved)
        self.learner.restore(Branch(saved, "learner"))
        if not lost:
            return []
        return [
            f"Warning: {lost} of {self.envs.count} environments could not be restored and began new episodes, "
            "so this run differs from an unbroken one. They have changed or are not deterministic, "
            "or their episodes are too long to replay."
        ]

    def close(self) -> None:
        self.envs.envs.close()
        jax.clear_caches()  # The process may go on to other trials, and the compiled code holds on to this one.

    def _one_blas_thread(self) -> Any:
        """Acting's products are too small to share out, and idle BLAS threads would spin on the simulator's cores."""
        return self._pools.limit(limits=1, user_api="blas")
