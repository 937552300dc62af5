"""Loads the policies to evaluate, and checks them against their environments before any worker starts."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import gymnasium
import mujoco
import numpy as np

from longrein_base.errors import InputError
from longrein_base.redaction import redacted, redacted_names, redacting_errors, restored
from longrein_base.storage import Location
from longrein_experiments.console import say
from longrein_experiments.evaluation.conditions import Condition, applied, labels_of
from longrein_experiments.evaluation.edits import installed_packages
from longrein_experiments.evaluation.episodes import check_fit
from longrein_experiments.evaluation.targets import EvalTarget
from longrein_experiments.runs.checkpoints import checkpoint_folders, manifests_among
from longrein_experiments.runs.reading import open_run, read_trial
from longrein_experiments.runs.records import Run
from longrein_experiments.runs.sources import Source, is_trial_folder, load_source, owner_of
from longrein_policy.file import version_of
from longrein_policy.policy import Policy
from longrein_training.checkpoint import MANIFEST, Checkpoint
from longrein_training.configure.resolve import validate
from longrein_training.envs.importable import check_importable_env
from longrein_training.envs.loading import CALLABLE, is_provided, laid_over
from longrein_training.rendering.renderer import can_render
from longrein_training.rendering.simulation import simulation_of
from longrein_training.settings.schema import Settings
from longrein_training.user_code import user_code


def load_targets(
    sources: Iterable[tuple[str, Location]],
    env_kwargs: Mapping[str, Any],
    max_steps: int | None,
    import_options: Mapping[str, Any],
    skip_errors: bool = False,
    conditions: Sequence[Condition] = ({},),
    settings: Settings | None = None,
) -> list[EvalTarget]:
    """Pair each policy with each condition. Secrets and physics come from `settings`, or else the policy's run."""
    policies: list[EvalTarget] = []
    for name, location in sources:
        source = load_source(location, applied(env_kwargs, conditions[0]), **import_options)
        if source.notes and not policies:  # A run's other policies would repeat the notes.
            say("\n".join(source.notes))
        env_id = _allowed_env(source, location, import_options.get("env"))
        arguments, physics = _as_trained(source.policy, settings or _private_settings(source))
        policy = replace(source.policy, env=env_id, env_kwargs=laid_over(arguments, env_kwargs))
        _check_complete(applied(policy.env_kwargs, conditions[0]), location)
        target = EvalTarget(name, policy, env_id, physics, max_steps, skip_errors)
        changed = (key for key in env_kwargs if key not in arguments or arguments[key] != policy.env_kwargs[key])
        changes = redacted({key: env_kwargs[key] for key in changed if key not in conditions[0]})
        policies.append(replace(target, changes=changes, trial=trial_of(source), version=version_of(source.policy)))
    targets, packages = [], installed_packages()
    for condition, label in zip(conditions, labels_of(conditions), strict=True):
        targets += _checked([_under(condition, label, target) for target in policies], packages)
    return targets


def trial_of(source: Source) -> str | None:
    """Name the trial of a policy in trials/NAME/, in a folder of that, or in checkpoints/NAME.LAUNCH.ATTEMPT/."""
    if not source.from_run:
        return None
    folder = source.location.absolute().parent
    if is_trial_folder(folder):
        return folder.name
    return folder.parent.name if is_trial_folder(folder.parent) else folder.parent.name.rsplit(".", 2)[0]


def _under(condition: Condition, label: Condition, target: EvalTarget) -> EvalTarget:
    policy = replace(target.policy, env_kwargs=applied(target.policy.env_kwargs, condition))
    return replace(target, policy=policy, condition=label)


def _checked(targets: Sequence[EvalTarget], packages: list[str]) -> list[EvalTarget]:
    """Make each distinct environment once, check that its policies fit, and fill in what is learnt from it."""
    checked = []
    made: dict[str, tuple[gymnasium.Env[Any, Any], str]] = {}  # Each environment, and the digest of its model.
    with ExitStack() as stack:
        for target in targets:
            spec = json.dumps([target.env, target.policy.env_kwargs, target.physics])
            if spec not in made:
                check_importable_env(target.env)
                stack.enter_context(redacting_errors(target.policy.env_kwargs))
                env = target.make_env()
                stack.callback(user_code("Closing the environment")(env.close))
                made[spec] = env, _model_digest(env)
            env, model = made[spec]
            check_fit(target.policy, env)
            max_steps = target.max_steps and int(target.max_steps)  # A NumPy integer would hash differently.
            parts = version_of(target.policy), spec, model, packages, max_steps, target.skip_errors
            setup = hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
            checked.append(replace(target, can_render=can_render(env), setup=setup))
    return checked


def _private_settings(source: Source) -> Settings | None:
    """Read the settings of the checkpoint or the trial that a policy file lies in, if any."""
    folder = source.location.absolute().parent
    with suppress(InputError):  # The policy may be whole where its records are not.
        if (folder / MANIFEST).is_file():
            checkpoint = Checkpoint.open(folder)
            if checkpoint.settings:
                return validate(checkpoint.settings)
            owner = owner_of(checkpoint)
            return owner[0].settings_of(owner[1]) if owner else None
        if source.from_run:
            folder = folder if is_trial_folder(folder) else folder.parent
            return _settings_at(open_run(folder.parent.parent), folder.name, source.policy.origin.get("steps", 0))
    return None


def _settings_at(run: Run, trial_name: str, steps: int) -> Settings | None:
    """Read a trial's settings from its first checkpoint at or after a step, as that belongs to the same stage."""
    newest_first = manifests_among(checkpoint_folders(run.attempts()[trial_name]))
    later = [checkpoint.settings for checkpoint in newest_first if checkpoint.steps >= steps]
    if later and later[-1]:
        return validate(later[-1])
    trial = read_trial(run, trial_name)
    return run.settings_of(trial) if trial else None


def _as_trained(policy: Policy, settings: Settings | None) -> tuple[Mapping[str, Any], str]:
    """Find the environment's arguments and physics. Warp is replaced by `auto`, since a worker may have no GPU."""
    arguments, physics = policy.env_kwargs, policy.origin.get("physics")
    if settings and settings.env == policy.env:
        arguments, physics = restored(arguments, settings.env_kwargs), settings.asked_physics
    return arguments, str(physics) if physics in ("jax", "native") else "auto"


def _check_complete(env_kwargs: Mapping[str, Any], location: Location) -> None:
    if names := list(redacted_names(env_kwargs)):
        example = "{" + names[0].replace(".", ": {") + ": VALUE" + "}" * (names[0].count(".") + 1)
        raise InputError(
            f"{location} does not hold the value of {', '.join(names)}, as policy files keep no secrets. "
            f"Give --env-kwargs '{example}', or name the run itself."
        )


def _allowed_env(source: Source, location: Location, asked: str | None) -> str:
    """Name the environment to make. A file from elsewhere must not choose which code runs."""
    env = asked or source.policy.env
    if not env:
        raise InputError(f"{location} does not say which environment it is for. Add --env ID.")
    if env.startswith(CALLABLE):
        raise InputError(
            f"{location} was trained on {env.partition(':')[2]}, which no other process can import. "
            "Put the environment in a module, and add --env MODULE:NAME."
        )
    if not (is_provided(env) or asked or source.from_run):
        raise InputError(
            f"{location} names the environment {env!r}, and making that runs the module {env.partition(':')[0]!r}. "
            "If you trust the module, give that name with --env."
        )
    return env


def _model_digest(env: gymnasium.Env[Any, Any]) -> str:
    """Hash the MuJoCo model, if there is one. MuJoCo reads its files where edits.py cannot see it."""
    if not (simulation := simulation_of(env)):
        return ""
    content = np.zeros(mujoco.mj_sizeModel(simulation.model), np.uint8)
    mujoco.mj_saveModel(simulation.model, None, content)
    return hashlib.sha256(content.tobytes()).hexdigest()
