"""Finds the policies that a SOURCE stands for."""

from collections.abc import Iterator
from itertools import islice

from longrein_base.errors import InputError
from longrein_base.storage import Location
from longrein_experiments.console import say
from longrein_experiments.runs.checkpoints import good_checkpoints
from longrein_experiments.runs.reading import open_run, read_trials
from longrein_experiments.runs.sources import is_trial_folder, policy_of


def select(source: Location, each: str | None) -> Iterator[tuple[str, Location]]:
    """Yield the name and location of each policy.

    They come one by one, so that a checkpoint of a live run is read before training can prune it.
    """
    if each is None:
        yield source.absolute().name, source
        return
    if each not in ("trial", "checkpoint"):
        raise InputError(f"--each is trial or checkpoint, not {each!r}.")
    if is_trial_folder(source):
        run = open_run(source.absolute().parent.parent)
        trials = [trial for trial in read_trials(run) if trial.name == source.absolute().name]
    else:
        run = open_run(source)
        trials = read_trials(run)
    attempts, found = run.attempts(), False
    for trial in trials:
        newest_first = good_checkpoints(attempts[trial.name], on_damage=lambda _, why: say(f"Warning: {why}"))
        by_steps: dict[int, Location] = {}
        for checkpoint in islice(newest_first, 1 if each == "trial" else None):
            policy = policy_of(run, trial, checkpoint)[0] if each == "trial" else checkpoint.policy
            by_steps.setdefault(checkpoint.steps, policy)  # Two launches may have saved the same step.
        if not by_steps:
            say(f"Leaving out the trial {trial.name}, which has no good checkpoint.")
        for steps, policy in sorted(by_steps.items()):
            found = True
            yield trial.name if each == "trial" else f"{trial.name}@{steps}", policy
    if not found:
        raise InputError(f"{source} has no good checkpoint yet.")
