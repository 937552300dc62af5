"""Checks everything about a run that can be checked before a launch."""

import json
import shlex
from collections.abc import Mapping

from longrein_base.errors import InputError
from longrein_base.redaction import redacted
from longrein_experiments.launching.objective_check import check_objective
from longrein_experiments.runs.records import PRESET_KEYS, Run, Trial
from longrein_experiments.tracking.processes import check_installed
from longrein_policy.heads import BoxHead
from longrein_policy.policy import Policy
from longrein_training.configure.changes import check_changeable, differences
from longrein_training.configure.keys import FIELDS, FIXED, flat_settings
from longrein_training.configure.resolve import in_stage, resolve, validate
from longrein_training.configure.sweep import axes, configurations
from longrein_training.configure.trial import make_trial_spec
from longrein_training.envs.importable import check_importable_env
from longrein_training.envs.interface import EnvRequest, EnvSpec
from longrein_training.envs.kinds import make_env
from longrein_training.envs.loading import laid_over
from longrein_training.health.watchdog import shown_if_slow
from longrein_training.identity import prepare_task
from longrein_training.migrations import Flat
from longrein_training.settings.fields import seconds
from longrein_training.settings.schema import Settings
from longrein_training.trial_spec import TrialSpec


def check_trials(run: Run, sources: Mapping[str, Policy]) -> list[TrialSpec]:
    """Check each configuration against its environment, and each end and choice of the search space."""
    check_installed(run.settings)
    env_specs: dict[str, EnvSpec] = {}

    def checked(settings: Settings) -> TrialSpec:
        if (key := _env_key(settings)) not in env_specs:
            check_importable_env(settings.env)
            with shown_if_slow("The first check of the environment", seconds(settings.health.hang_timeout)):
                env_specs[key] = prepare_task(EnvRequest(settings)).spec
        return make_trial_spec(settings, env_specs[key], sources)

    drawn = configurations(run.settings)
    edges = [drawn[0] | {key: value} for key, axis in axes(run.settings).items() for value in axis.values]
    specs, evaluated = [], set()
    for params in drawn + edges:
        settings = run.swept_settings(params)
        check_objective(settings)
        specs.append(checked(settings))
        for number in range(len(settings.stages)):
            try:
                check_same_spaces(specs[-1:], [checked(in_stage(settings, number))])
            except InputError as error:
                raise InputError(f"In stage {number + 1} of 'stages': {error}") from None
        if (evaluation := _env_key(settings) + json.dumps(settings.evaluate.env_kwargs)) not in evaluated:
            evaluated.add(evaluation)
            _check_evaluation(settings)
    return specs


def _env_key(settings: Settings) -> str:
    """Give the settings that the first check of an environment depends on."""
    groups = settings.network.actor_obs, settings.network.critic_obs, settings.network.symmetric
    simulation = settings.domain_randomization, settings.physics, settings.shards > 1, settings.overlap
    return json.dumps([settings.env, settings.env_kwargs, simulation, groups])


def _check_evaluation(settings: Settings) -> None:
    if settings.evaluate.every and settings.evaluate.env_kwargs:
        try:
            make_env(settings.env, laid_over(settings.env_kwargs, settings.evaluate.env_kwargs)).close()
        except InputError as error:
            raise InputError(f"With 'evaluate.env_kwargs': {error}") from None


def check_same_spaces(before: list[TrialSpec], after: list[TrialSpec]) -> None:
    """Refuse `env_kwargs` under which the saved networks would not fit."""

    def spaces(spec: TrialSpec) -> str:
        env, head = spec.env, spec.head
        groups = [
            f"{one.name}{list(one.shape) if one.image else [one.width]}{' with noise' if one in env.noisy else ''}"
            for one in env.inputs
        ]
        actions = f"{head.low.tolist()} to {head.high.tolist()}" if isinstance(head, BoxHead) else head.categories
        return f"observations {', '.join(groups)}; actions {actions}"

    for old, new in zip(map(spaces, before), map(spaces, after), strict=False):
        if old != new:
            raise InputError(
                "These env_kwargs change the environment's spaces, so the run cannot go on with them. "
                f"Start a new one.\n  In the run: {old}\n  Now: {new}"
            )


def check_same_request(run: Run, given: Flat) -> None:
    """Refuse to `train` on a run with other settings. Those that neither request names may have new presets."""
    if given == run.given:
        return
    unnamed = {key for key in run.flat_settings | FIELDS if key in FIELDS or key.startswith("legacy.")}
    unnamed -= given.keys() | run.given.keys()
    asked = resolve(given, lambda _: run.settings.preset == "gpu")
    if lines := [line for key, line in differences(run.settings, asked).items() if key not in unnamed]:
        command = f"longrein resume {shlex.quote(str(run.location))} KEY=VALUE"
        advice = f"Choose another --out, or change the run with `{command}`."
        raise InputError("\n".join([f"{run.location} is a run with other settings:", *lines, advice]))


def checked_changes(run: Run, given: Flat, trials: list[Trial]) -> Flat:
    """Give the settings that a resume changes. Refuse one that cannot be applied, and show both its values."""
    before, after = run.settings, validate(run.flat_settings | given)
    check_changeable(before, after)
    lines, flat = differences(before, after), flat_settings(after)

    def refusal(reason: str, *keys: str) -> InputError:
        return InputError(
            "\n".join([reason, *(lines.get(key, f"  {key}: {redacted(given).get(key)} now") for key in keys)])
        )

    if swept := [key for key in given if any(f"{key}.".startswith(f"{axis}.") for axis in after.sweep.params)]:
        raise refusal("The sweep sets these for each trial:", *swept)
    if not set(before.seeds) <= set(after.seeds):
        raise refusal("A resume can add seeds but not remove any.", "seeds")
    if after.sweep.samples < before.sweep.samples:
        raise refusal("A resume can add samples but not remove any.", "sweep.samples")
    furthest = max((trial.saved_steps for trial in trials), default=0)
    if after.steps < min(furthest, before.steps):
        raise refusal(f"The run is already at step {furthest:,}.", "steps")
    changes = {key: flat.get(key) for key in lines}
    if PRESET_KEYS & after.sweep.params.keys():  # Then a trial's value can differ from the run's.
        changes |= {key: flat[key] for key in given if key in FIELDS.keys() - FIXED}
    return changes
