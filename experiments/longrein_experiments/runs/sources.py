"""Loads a SOURCE, without Ray or JAX: a run, a trial, a checkpoint, a policy file or another tool's checkpoint."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from longrein_base.errors import InputError
from longrein_base.storage import Location
from longrein_experiments.runs.best import best_of_stage
from longrein_experiments.runs.checkpoints import good_checkpoints
from longrein_experiments.runs.objective import Objective
from longrein_experiments.runs.ranking import best_trial
from longrein_experiments.runs.reading import open_run, read_trial, read_trials
from longrein_experiments.runs.records import CHECKPOINTS_FOLDER, Run, Trial
from longrein_experiments.runs.stages import stages_of
from longrein_policy.heads import BoxHead, Head
from longrein_policy.inputs import Input
from longrein_policy.loading import load_stored
from longrein_policy.policy import Policy
from longrein_policy.robot import Robot
from longrein_training.checkpoint import POLICY, Checkpoint

Pathlike = str | os.PathLike[str] | Location


@dataclass(frozen=True)
class Source:
    policy: Policy
    notes: tuple[str, ...]  # For the user: which trial or step was chosen, and what was assumed.
    from_run: bool  # Whether it lies in a run folder, whose environment module may be imported.
    location: Location  # The file or foreign folder that was read.


def load_source(source: Pathlike, env_kwargs: Mapping[str, Any] | None = None, /, **options: Any) -> Source:
    """Load a source's policy. `options` are what another tool's file does not hold, such as `activation`.

    `env_kwargs` are for an environment that has to be made to learn its spaces.
    """
    location, chosen = _locate(Location.parse(source))
    robots: dict[str | None, Robot | None] = {}
    policy, notes = load_stored(location, describe_env=partial(_describe_env, env_kwargs or {}, robots), **options)
    robot = None if policy.env_kwargs or env_kwargs else robots.get(policy.env)  # Arguments may change the gains.
    if robot and not policy.robot and isinstance(policy.head, BoxHead):
        policy = replace(policy, robot=robot)
    return Source(policy, (*chosen, *notes), _is_in_run(location), location)


def source_stamp(source: Pathlike) -> str:
    """Give a text that is cheap to get, and changes whenever the source's policy may have changed."""
    location, _ = _locate(Location.parse(source))
    if location.is_file():
        return f"{location} {location.stat()}"
    from longrein_policy.importers.search import candidates_in

    places = (place.children() if place.is_dir() else [place] for place in candidates_in(location))
    return str(sorted((file.path, file.stat()) for files in places for file in files if file.is_file()))


def find_checkpoint(location: Location) -> tuple[Checkpoint, list[str]] | None:
    """Find the newest good checkpoint of a trial or of a run's best trial, and say which. None for other folders."""
    if not (found := _find_trial(location)):
        return None
    return found.checkpoint, [*found.warnings, f"{found.choice} at step {found.checkpoint.steps:,}."]


def policy_of(run: Run, trial: Trial, newest: Checkpoint) -> tuple[Location, int]:
    """Find the policy that a trial stands for, and its step: the best evaluated, if the objective is an evaluation.

    Otherwise it is the newest. A training metric is noisy, and flatters a policy from the easy part of a curriculum.
    """
    stages = stages_of(run, trial, newest)
    best = best_of_stage(run, trial, stages, len(stages)) if run.objective.is_evaluated else None
    return best or (newest.policy, newest.steps)


class _Found(NamedTuple):
    run: Run
    trial: Trial
    checkpoint: Checkpoint  # The newest good one.
    choice: str
    warnings: list[str]


def _find_trial(location: Location) -> _Found | None:
    if Run.is_at(location):
        run = open_run(location)
        trials = read_trials(run)
        trial = best_trial(trials, run.objective)
        by = "" if run.objective == Objective() else f" by {run.objective.text}"
        role = f", the best of {len(trials)} trials{by}," if len(trials) > 1 else ""
    elif is_trial_folder(location):
        run = open_run(location.absolute().parent.parent)
        trial, role = read_trial(run, location.absolute().name), ""
    else:
        return None
    notes: list[str] = []
    attempts = run.attempts()[trial.name] if trial else []
    checkpoint = next(good_checkpoints(attempts, on_damage=lambda _, why: notes.append(f"Warning: {why}")), None)
    if not trial or not checkpoint:
        raise InputError("\n".join([f"{location} has no good checkpoint yet.", *notes]))
    return _Found(run, trial, checkpoint, f"Using trial {trial.name}{role}", notes)


def is_trial_folder(location: Location) -> bool:
    return _is_part_of_run(location.absolute().parent, "trials")


def owner_of(checkpoint: Checkpoint) -> tuple[Run, Trial] | None:
    """Find the run and the trial that the checkpoint lies in, if any."""
    attempt = checkpoint.location.absolute().parent
    if not _is_part_of_run(attempt.parent, CHECKPOINTS_FOLDER):
        return None
    run = open_run(attempt.parent.parent)
    attempts = run.attempts()
    return next(((run, trial) for trial in read_trials(run) if attempt in attempts[trial.name]), None)


def _locate(location: Location) -> tuple[Location, list[str]]:
    """Find the file or foreign folder that holds the policy, and what was chosen on the way to it."""
    if not location.is_dir():
        return location, []
    if Checkpoint.is_at(location) and (location / POLICY).is_file():
        checkpoint = Checkpoint.open(location)
        checkpoint.read(POLICY)  # Refuses a policy that the manifest does not describe.
        return checkpoint.policy, []
    if found := _find_trial(location):
        policy, steps = policy_of(found.run, found.trial, found.checkpoint)
        why = "" if steps == found.checkpoint.steps else f", where it had its best {found.run.objective.column}"
        return policy, [*found.warnings, f"{found.choice} at step {steps:,}{why}."]
    return location, []


def _is_in_run(location: Location) -> bool:
    """Tell whether a file lies where a run keeps its policies: in a trial's folder, its evaluations or a checkpoint."""
    grandparent = location.absolute().parent.parent
    return any(_is_part_of_run(folder, "trials", CHECKPOINTS_FOLDER) for folder in (grandparent, grandparent.parent))


def _is_part_of_run(folder: Location, *names: str) -> bool:
    is_bucket = "/" not in folder.path  # It has no parent to ask.
    return folder.name in names and not is_bucket and Run.is_at(folder.parent)


def _describe_env(
    env_kwargs: Mapping[str, Any], robots: dict[str | None, Robot | None], name: str
) -> tuple[tuple[Input, ...], Head, float | None]:
    """Make an environment and give its inputs, head and control period. Its robot is added to `robots`."""
    from longrein_training.envs.control_period import control_period
    from longrein_training.envs.kinds import make_env
    from longrein_training.envs.robot import robot_of
    from longrein_training.envs.spaces import head_of, inputs_of

    with make_env(name, env_kwargs) as env:
        robots[name] = robot_of(lambda: env)
        return inputs_of(env.observation_space), head_of(env.action_space, "clip"), control_period(env)
