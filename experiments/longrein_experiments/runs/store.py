"""Decides which of a trial's checkpoints to go on from, and which to keep."""

from collections.abc import Callable
from functools import cached_property

from longrein_base.errors import LongreinError
from longrein_base.storage import Location
from longrein_experiments.runs.best import offer_checkpoints
from longrein_experiments.runs.checkpoints import checkpoint_folders, good_among, good_checkpoints, manifests_among
from longrein_experiments.runs.evaluations import Results
from longrein_experiments.runs.records import Run, Trial
from longrein_experiments.runs.stages import Stage, stages_of
from longrein_training.checkpoint import Checkpoint


class CheckpointStore:
    def __init__(self, run: Run, trial: Trial, attempts: list[Location]) -> None:
        self._run, self._trial, self._attempts = run, trial, attempts
        self._damaged: set[Location] = set()
        self._verified: set[Location] = set()  # Those whose every byte this launch has checked.
        self._starts = 0

    @cached_property
    def stages(self) -> list[Stage]:
        """List the stages up to the checkpoint that was last taken in or gone on from."""
        return stages_of(self._run, self._trial, next(good_checkpoints(self._attempts), None))

    def new_attempt(self) -> Location:
        self._starts += 1
        self._attempts.append(
            self._run.checkpoints_folder / f"{self._trial.name}.{len(self._run.launches)}.{self._starts}"
        )
        return self._attempts[-1]

    def newest(self, warn: Callable[[str], None]) -> Checkpoint | None:
        """Find the newest checkpoint that passes every checksum, and warn of any newer one that does not."""
        problems = []

        def note(folder: Location, why: str) -> None:
            self._damaged.add(folder)
            problems.append(why)

        checkpoint = next(good_checkpoints(self._attempts, quick=False, on_damage=note), None)
        if not problems and (checkpoint.steps if checkpoint else 0) < self._trial.saved_steps:
            problems.append(f"The checkpoint of {self._trial.name} at step {self._trial.saved_steps:,} is missing.")
        if not checkpoint and self._trial.saved_steps:  # Starting over would prune whatever can still be rescued.
            raise LongreinError(
                f"{' '.join(problems)} No good checkpoint is left. Restore one, or delete "
                f"{self._run.folder(self._trial)} to train this trial again from step 0."
            )
        if problems:
            instead = f"the one before, at step {checkpoint.steps:,}" if checkpoint else "step 0, as none is good"
            warn(f"Warning: {' '.join(problems)} Going on from {instead}.")
        if checkpoint:
            self._verified.add(checkpoint.location)
        self.stages = stages_of(self._run, self._trial, checkpoint)
        return checkpoint

    def add(self, name: str, keep: int, results: Results | None = None) -> Checkpoint:
        """Check a checkpoint that has just been stored, and prune to the newest `keep` that pass every checksum."""
        checkpoint = Checkpoint.open(self._attempts[-1] / name)
        checkpoint.check()
        checkpoint.location.sync()
        self._verified.add(checkpoint.location)
        offered = [checkpoint]
        folders = list(checkpoint_folders(self._attempts))
        older = folders[folders.index(checkpoint.location) + 1 :]  # A newer one may be on its way.
        newest = {checkpoint.steps: checkpoint.location}
        for folder in older:
            if len(newest) < keep and (good := self._if_good(folder)):
                newest.setdefault(good.steps, folder)
                if good.steps > self._trial.saved_steps:  # It was being uploaded when the trial stopped.
                    offered.append(good)
        offer_checkpoints(self._run, self._trial, offered, results)
        self.stages = stages_of(self._run, self._trial, checkpoint)
        ends = {stage.start for stage in self.stages[1:]}  # A stage's last checkpoint stays, even if it is damaged.
        kept = {
            *newest.values(),
            *(one.location for one in manifests_among(older if ends else []) if one.steps in ends),
        }
        for folder in set(older) - kept:
            folder.remove()
        # An emptied attempt stays on the list, since a worker that was cut off may yet finish a save there.
        for attempt in set(self._attempts) - {folder.parent for folder in kept}:
            attempt.remove()
        return checkpoint

    def _if_good(self, folder: Location) -> Checkpoint | None:
        if folder in self._damaged:
            return None
        # What was verified may have been cut short or deleted since, which a quick check shows.
        if good := next(good_among([folder], quick=folder in self._verified), None):
            self._verified.add(folder)
        return good
