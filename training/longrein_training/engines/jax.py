"""The JAX engine: an algorithm from the registry, on one node's environments and devices."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from importlib.metadata import version
from typing import Any, SupportsFloat

import jax
from threadpoolctl import ThreadpoolController

from longrein_base.arrays import Array
from longrein_policy.policy import Policy
from longrein_training.algorithms import ALGORITHMS
from longrein_training.devices import Devices
from longrein_training.envs.interface import EnvRequest, EnvSource
from longrein_training.health.divergences import Divergences
from longrein_training.metrics import Totals
from longrein_training.rollout.frames import FrameStore
from longrein_training.rollout.monitor import Monitor
from longrein_training.state import Subtree, flatten, unflatten
from longrein_training.streams import Stream, stream
from longrein_training.trial_spec import TrialSpec
from longrein_training.user_code import user_code


class JaxEngine:
    def __init__(self, trial: TrialSpec, source: EnvSource, request: EnvRequest) -> None:
        self._trial, self._seed = trial, trial.settings.seeds[0]
        self._devices, self._blas = Devices(trial.settings), ThreadpoolController().select(user_api="blas")
        images = FrameStore(trial) if trial.layout.images else None
        has_buffer = trial.settings.algorithm.buffer_size > 0
        self.envs = Monitor(source.open(self._seed), source.spec, trial.layout.past_width, images, has_buffer)
        with self._one_blas_thread():
            algorithm = ALGORITHMS[trial.settings.algo].load()
            self.algorithm = algorithm(trial, self.envs, stream(self._seed, Stream.WEIGHTS))
        self._place(self.algorithm.state)
        self._unfinished: dict[str, Array] | None = None  # The environments' state before an iteration that raised.
        self._started_at: int | None = None  # The steps before such an iteration.

    @property
    def steps(self) -> int:
        return int(self._unfinished["steps"]) if self._unfinished else self.envs.steps

    @property
    def divergences(self) -> Divergences:
        return self.envs.divergences

    @property
    def is_whole(self) -> bool:
        """Environments on the host can be rewound until their rollout is complete, when learning begins."""
        if self._started_at is None:
            return True
        return not self.envs.on_device and self.envs.steps < self._started_at + self._trial.settings.iteration_steps

    def notes(self, gpus: float) -> list[str]:
        device, count = jax.default_backend(), self._devices.count
        where = f"{count} {device} devices" if count > 1 else device
        notes = [f"{self._trial.settings.env} runs through {self._trial.env.route}; the learner is on {where}."]
        if gpus and device == "cpu":
            notes.append(
                "WARNING: this trial holds a GPU that JAX cannot use, and trains on the CPU. "
                f'On the GPU nodes, run: pip install "jax[cuda13]=={version("jax")}". Or set resources.gpus=0.'
            )
        return notes

    def iterate(self, lr: float) -> Mapping[str, SupportsFloat]:
        self._rewind()
        if not self.envs.on_device:
            self._unfinished = {name: array.copy() for name, array in self.envs.save(quick=True).items()}
        self._started_at = self.steps
        with self._one_blas_thread():
            metrics = self.algorithm.iterate(stream(self._seed, Stream.LEARNER, self.steps), lr)
        self._unfinished = self._started_at = None
        return metrics

    def take_env_metrics(self) -> Totals:
        return self.envs.take_metrics()

    def statistics(self) -> dict[str, float]:
        return self.envs.recent.statistics()

    def policy(self) -> Policy:
        return self.algorithm.policy()

    def save(self) -> dict[str, Array]:
        """It does not call the environments after an error, as they may stay broken."""
        envs, images = self._unfinished or self.envs.save(), self.envs.images
        frames = images.save(int(envs["frames_added"])) if images else {}
        return envs | flatten({"learner": self.algorithm.state, "frames": frames})

    def restore(self, saved: Mapping[str, Array]) -> list[str]:
        if self.envs.images:
            self.envs.images.restore(Subtree(saved, "frames"))
        restarted = self.envs.restore(saved)
        self._unfinished = self._started_at = None
        self._place(unflatten(self.algorithm.state, saved, "learner"))
        if not restarted:
            return []
        return [
            f"{restarted} of {self.envs.count} environments could not be restored and began new episodes, "
            "so this run differs from an unbroken one. They have changed or are not deterministic, "
            "or their episodes are too long to replay."
        ]

    def start_stage(self) -> None:
        self.envs.start_stage()
        self.algorithm.start_stage()

    def close(self) -> None:
        with user_code("Closing the environment"):
            self.envs.envs.close()

    def _rewind(self) -> None:
        """Back to the last whole iteration. It is put off until needed, so that a post-mortem sees the failed step."""
        if self._unfinished:
            self.envs.restore(self._unfinished)
            self.envs.take_metrics()
            self._unfinished = None

    def _place(self, state: Any) -> None:
        """The parameters and the optimiser's state go to the device once, and each update leaves them there."""
        self.algorithm.state = state._replace(carry=self._devices.put(state.carry))

    def _one_blas_thread(self) -> AbstractContextManager[object]:
        """Acting's products are too small to share out, and idle BLAS threads would spin on the simulator's cores."""
        return self._blas.limit(limits=1)
