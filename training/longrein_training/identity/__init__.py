"""Identifies a task by its arguments, code, data files and model, so that a change to any can start a stage."""

import inspect
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from types import FunctionType

import gymnasium

from longrein_base.redaction import redacted
from longrein_training.envs import playground
from longrein_training.envs.interface import EnvMaker, EnvRequest, PreparedEnv
from longrein_training.envs.kinds import prepare_env
from longrein_training.envs.loading import default_arguments, laid_over, load, module_name, reads_at_import, wrappers_of
from longrein_training.envs.reads import digest_of, recording_reads
from longrein_training.identity.code import CODE, user_code_of
from longrein_training.identity.model import LOOKS, MODEL, model_values
from longrein_training.identity.values import canonical_json, digest, plain_value
from longrein_training.settings.schema import Settings

Task = Mapping[str, str]  # A digest for each part of a task, by the part's name.
ARGUMENTS = "env_kwargs"
_GIVEN, _DEFAULT, _MERGED, _FILE = "the argument ", "the default of ", "the merged value of ", "the file "
_INSTANCES = 10  # A model that is drawn from two variants then passes for an edited one once in 2,000 resumes.
_SECONDS = 5  # An environment that is slow to make gets fewer instances.


def prepare_task(request: EnvRequest) -> PreparedEnv:
    """Make and check a trial's environment, and give its spec the identity of its task."""
    with recording_reads() as checked:
        prepared = prepare_env(request, identify)
    imported, task = reads_at_import(request.settings.env), dict(prepared.spec.task)
    task |= identify_files(imported.files | checked.files)
    task |= _digests(user_code_of([], imported.modules + checked.modules))
    if not any(group.image for group in prepared.spec.inputs):
        task = {part: content for part, content in task.items() if part != LOOKS}
    return replace(prepared, spec=replace(prepared.spec, task=task))


def identify(settings: Settings, made: object, maker: EnvMaker | None = None) -> Task:
    """Identify the task of an environment that has just been made, in the same way on any machine and at any path."""
    layers = [*wrappers_of(made), made.unwrapped] if isinstance(made, gymnasium.Env) else [made]
    named = [module_name(name) for name in (settings.env, settings.domain_randomization) if isinstance(name, str)]
    functions = [value for value in settings.env_kwargs.values() if isinstance(value, str) and ":" in value]
    code = user_code_of(named, [function.partition(":")[0] for function in functions], [maker, *layers])
    classes = [type(layer).__name__ for layer in layers if type(layer).__module__ != "gymnasium.wrappers.common"]
    parts = {"env": canonical_json([classes, _bound_to(maker)])} | code | model_values(layers[-1])
    given, defaults = settings.env_kwargs, default_arguments(settings.env, maker)
    arguments = identify_arguments(given) | identify_arguments(defaults, _DEFAULT)
    return arguments | identify_arguments(_merged(layers[-1], given, defaults), _MERGED) | _digests(parts)


def identify_arguments(arguments: Mapping[str, object], prefix: str = _GIVEN) -> dict[str, str]:
    """Give a digest for each argument. A secret, such as a key that is rotated, is no part of the task."""
    return {prefix + name: digest(canonical_json(value)) for name, value in redacted(arguments).items()}


def identify_files(digests: Mapping[str, str]) -> dict[str, str]:
    return {_FILE + name: content for name, content in sorted(digests.items())}


def identify_anew(settings: Settings, maker: EnvMaker | None = None, instances: int = _INSTANCES) -> Task:
    """Make the environment several times, and give the parts of its task that are the same in every instance."""
    tasks: list[Task] = []
    deadline = time.monotonic() + _SECONDS
    while len(tasks) < instances and time.monotonic() < deadline:
        made = load(settings.env, settings.env_kwargs, maker=maker)
        try:
            tasks.append(identify(settings, made, maker))
        finally:
            if isinstance(made, gymnasium.Env):
                made.close()
    return {part: content for part, content in tasks[0].items() if all(task.get(part) == content for task in tasks)}


def changes_between(before: Task, now: Task, again: Callable[[], Task]) -> list[str]:
    """Name what has changed, for the user. `again` calls `identify_anew` for today's environment.

    Only the parts that both have are compared. A module that is added or dropped changes the one that imports it. A
    data file that today's environment has not read yet is compared as it is on the disk.
    """
    unread = [part.removeprefix(_FILE) for part in before if part.startswith(_FILE) and part not in now]
    now = {**now, **identify_files({name: content for name in unread if (content := digest_of(name))})}
    compared = [part for part in now if part in before and not part.startswith((_GIVEN, _DEFAULT, _MERGED))]
    changed = [part for part in compared if before[part] != now[part]]
    if _arguments_differ(before, now):  # The arguments may have shaped the model and the wrappers.
        return [ARGUMENTS, *(part for part in changed if part in loaded_parts(now))]
    if changed and all(part.startswith(MODEL) for part in changed):  # The constructor may draw the model at random.
        constant = again()
        changed = [part for part in changed if constant.get(part) == now[part]]
    return list(dict.fromkeys("the model" if part.startswith(MODEL) else part for part in changed))


def loaded_parts(task: Task) -> dict[str, str]:
    """Pick the parts of a task that stand for a module or a data file."""
    return {part: content for part, content in task.items() if part.startswith((CODE, _FILE))}


def _arguments_differ(before: Task, now: Task) -> bool:
    """Tell whether an argument has changed. To give one at its default is the same as to leave it out."""
    both = {**before, **now}  # Where only one of the tasks knows the defaults, they hold for both.

    def value(task: Task, name: str) -> str | None:
        return task.get(_GIVEN + name) or task.get(_DEFAULT + name) or both.get(_DEFAULT + name)

    def is_merged_alike(name: str) -> bool:
        return _MERGED + name in before and before[_MERGED + name] == now.get(_MERGED + name)

    names = [part.removeprefix(_GIVEN) for part in both if part.startswith(_GIVEN)]
    return any(value(before, name) != value(now, name) and not is_merged_alike(name) for name in names)


def _merged(env: object, given: Mapping[str, object], defaults: Mapping[str, object]) -> dict[str, object]:
    """Find the arguments that an environment has laid over defaults of its own, as a task does with `reward_weights`.

    An MJX task keeps the results in its config, and any other in dicts that have the arguments' names.
    """
    if not (held := playground.config_of(env)):
        attributes = {name: inspect.getattr_static(env, name, None) for name in {**defaults, **given}}
        held = {name: value for name, value in attributes.items() if isinstance(value, dict)}
    return {
        name: value
        for name, value in held.items()
        if canonical_json(laid_over(value, given.get(name, value))) == canonical_json(value)
    }


def _bound_to(maker: EnvMaker | None) -> object:
    """Give the arguments that a partial holds, or the numbers that a function does, as plain data."""
    if isinstance(maker, partial):
        return redacted(plain_value((maker.args, maker.keywords)))
    if not isinstance(maker, FunctionType):
        return []
    values = [*maker.__code__.co_consts, *inspect.getclosurevars(maker).nonlocals.values()]
    return [value for value in values if isinstance(value, int | float)]


def _digests(parts: Mapping[str, bytes]) -> dict[str, str]:
    return {name: digest(content) for name, content in parts.items()}
