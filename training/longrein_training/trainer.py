"""One trial's training: `step`, `save`, `restore` and `policy`. Its caller owns the loop."""

import math
import time
from collections.abc import Mapping
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, Protocol

import jax
import numpy as np
from threadpoolctl import ThreadpoolController

from longrein_policy.errors import LongreinError
from longrein_policy.layers import Array
from longrein_policy.policy import Policy
from longrein_training.checkpoint import Checkpoint, write_checkpoint
from longrein_training.envs.monitor import Monitor
from longrein_training.envs.sources import env_source
from longrein_training.history import Row, is_row_due, to_columns, to_rows
from longrein_training.learners.compiling import cache_compilations, use_threads
from longrein_training.learners.ppo import PPO
from longrein_training.learners.sac import SAC
from longrein_training.plan import make_plan
from longrein_training.settings.schema import Settings
from longrein_training.state import Branch, flatten
from longrein_training.streams import Stream, stream


class Learner(Protocol):
    def iterate(self, rng: np.random.Generator, lr: float) -> Mapping[str, Any]:
        """Collect and learn once. Gives the same metrics each time."""

    def policy(self) -> Policy: ...

    def save(self) -> dict[str, Array]: ...

    def restore(self, saved: Mapping[str, Array]) -> None: ...


class Trainer:
    def __init__(self, settings: Settings, seed: int, cpus: int = 1, start: Policy | None = None) -> None:
        use_threads(settings.resources.learner_threads)
        cache_compilations(settings.resources.learner_threads)
        self.settings, self.seed = settings, seed
        source = env_source(settings.env, settings.env_kwargs, settings.num_envs, cpus)
        self.plan = make_plan(settings, source.spec, start)
        self.plan.check_memory()
        self._pools = ThreadpoolController()
        self.envs = Monitor(source.open(seed), source.spec)
        with self._one_blas_thread():
            rng = stream(seed, Stream.WEIGHTS)
            self.learner: Learner = (PPO if settings.algo == "ppo" else SAC)(self.plan, self.envs, rng)
        self.history: list[Row] = []
        self._seconds_before, self._started = 0.0, math.nan

    @property
    def steps(self) -> int:
        return self.envs.steps

    @property
    def done(self) -> bool:
        return self.steps >= self.settings.steps

    @property
    def device(self) -> str:
        return jax.default_backend()

    @property
    def seconds(self) -> float:
        """Wall time since the first step, with that of earlier launches."""
        return self._seconds_before + (0 if math.isnan(self._started) else time.monotonic() - self._started)

    def step(self) -> None:
        """One iteration."""
        if math.isnan(self._started):
            self._started = time.monotonic()
        settings, before = self.settings, self.steps
        lr = settings.lr * (1 - before / settings.steps if settings.lr_schedule == "linear" else 1)
        with self._one_blas_thread():
            metrics = self.learner.iterate(stream(self.seed, Stream.LEARNER, before), lr)
        if self.done or is_row_due(before, self.steps):
            row = {"steps": self.steps, "seconds": self.seconds, **self.envs.statistics(), "lr": lr, **metrics}
            self.history.append({name: float(value) for name, value in row.items()})

    def policy(self) -> Policy:
        score = self.envs.statistics()["return_mean"]
        origin = {"tool": "longrein", "tool_version": version("longrein"), "algo": self.settings.algo}
        progress = {"seed": self.seed, "steps": self.steps, "return_mean": None if math.isnan(score) else float(score)}
        return replace(self.learner.policy(), origin=origin | progress)

    def save(self, folder: Path) -> None:
        learner, policy = self.learner.save(), self.policy()
        for name, array in learner.items():
            if not name.startswith("replay/") and not np.isfinite(array).all():
                raise LongreinError(f"Training diverged: {name} is not finite. Resume with a lower lr.")
        arrays = self.envs.save() | flatten({"history": to_columns(self.history), "learner": learner})
        facts = {key: policy.origin[key] for key in ("algo", "seed", "steps", "return_mean")}
        write_checkpoint(folder, arrays, policy, {**facts, "seconds": self.seconds})

    def restore(self, checkpoint: Checkpoint) -> int:
        """Gives the number of environments whose episode could not be restored, and began anew."""
        saved = checkpoint.arrays()
        restarted = self.envs.restore(saved)
        self.history = to_rows(Branch(saved, "history"))
        self.learner.restore(Branch(saved, "learner"))
        self._seconds_before, self._started = checkpoint.manifest["seconds"], math.nan
        return restarted

    def close(self) -> None:
        self.envs.envs.close()
        jax.clear_caches()  # The process may go on to other trials, and the compiled code holds on to this one.

    def _one_blas_thread(self) -> Any:
        """Acting's products are too small to share out, and idle BLAS threads would spin on the simulator's cores."""
        return self._pools.limit(limits=1, user_api="blas")
