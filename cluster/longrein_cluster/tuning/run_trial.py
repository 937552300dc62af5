"""The Tune actor in which `longrein train` runs a trial's loop."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray
from ray import tune

from longrein_cluster.actors import actor_pool
from longrein_cluster.private import start_marker
from longrein_cluster.tuning.trainable import open_training
from longrein_experiments.launching.messages import Assignment, Stop
from longrein_experiments.launching.trial_loop import Host, TrialLoop
from longrein_training import process
from longrein_training.health import watchdog
from longrein_training.settings.fields import seconds

if TYPE_CHECKING:
    from longrein_training.trainer import Training

_MOST_DOUBLINGS = 3


class RunTrial(tune.Trainable):
    """Steps a trial's loop. Each result holds its report, and a handle through which the driver can answer.

    The loop stores its own checkpoints, because Tune's `save` would hold up training for the whole upload.
    """

    def setup(self, config: dict[str, Any]) -> None:
        executor = actor_pool(config["evaluators"])  # It serves all the trials that this process runs.
        self._room = config["room"]
        self._host = Host(self._open_training, executor, Path(self.logdir), _is_loss)
        self._start(config["assignment"])

    def step(self) -> dict[str, Any]:
        report = self._loop.step()
        return {"report": report, "actor": ray.get_runtime_context().current_actor, "done": report.is_last}

    def answer(self, why: Stop) -> None:
        self._loop.stop(why)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._loop.close()
        process.release_compiled_code()
        self._start(new_config["assignment"])
        return True

    def cleanup(self) -> None:
        self._host.executor.shutdown(wait=False, cancel_futures=True)
        self._loop.close()
        watchdog.start(None)

    def _start(self, assignment: Assignment) -> None:
        self._marker = start_marker(assignment.name)
        print(self._marker, file=sys.stderr, flush=True)
        # A simulator that is merely slow must get through on some try.
        watchdog.start(seconds(assignment.settings.health.hang_timeout) * 2 ** min(assignment.retries, _MOST_DOUBLINGS))
        self._loop = TrialLoop(assignment, self._host)

    def _open_training(self, *arguments: Any) -> "Training":
        return open_training(self, *arguments, room=self._room, marker=self._marker)


def _is_loss(error: Exception) -> bool:
    """Tell whether Ray has lost one of the trial's other processes, as opposed to passing on an error from it."""
    return isinstance(error, ray.exceptions.RayError) and not isinstance(error, ray.exceptions.RayTaskError)
