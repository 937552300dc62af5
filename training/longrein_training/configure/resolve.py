"""Builds checked settings from three layers: the defaults, the preset, and what the user gave."""

from collections.abc import Callable
from fnmatch import fnmatchcase

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from longrein_base.errors import InputError, did_you_mean
from longrein_training.algorithms import ALGORITHMS
from longrein_training.configure.checks import check_combination
from longrein_training.configure.keys import SECTIONS, AllSettings, dotted, nested
from longrein_training.configure.lineage import inherited_names
from longrein_training.configure.schedule import leaving_to_user, shortened, stage_settings
from longrein_training.configure.state_features import with_state_counted
from longrein_training.engines import ENGINES
from longrein_training.migrations import Flat
from longrein_training.settings.schema import Settings

_EXACTLY = "exactly "  # Before a preset's pattern, it leaves out subclasses.


def resolve(
    given: Flat,
    has_gpu: Callable[[Settings], bool] = lambda settings: False,
    *,
    maker: object = None,
    may_import: bool = True,
) -> Settings:
    """Lay the given settings over the preset. `has_gpu` is asked only where a GPU would change that.

    A class gets the presets of its bases. It is `maker`, or else what `env` names, if its module may be imported.
    """
    settings = parse(given)
    if settings.preset == "auto" and _gpu_preset(settings) and has_gpu(settings):
        return resolve(given | {"preset": "gpu"})
    preset = _preset(settings, inherited_names(settings, maker) if may_import else [])
    stages = leaving_to_user(preset.get("stages", []), given)
    if stages and "steps" in given:
        stages = shortened(stages, settings.steps / preset["steps"])
    return validate(preset | {"stages": stages} | given)


def validate(flat: Flat) -> Settings:
    """Check settings without applying a preset. Stored settings are opened this way."""
    settings = parse(flat)
    check_combination(settings)
    for number in range(len(settings.stages)):
        try:
            in_stage(settings, number)
        except InputError as error:
            raise InputError(f"In stage {number + 1} of 'stages': {error}") from None
    return with_state_counted(settings)


def in_stage(settings: Settings, number: int) -> Settings:
    """Give the settings that hold after so many of the `stages` have ended."""
    return validate(stage_settings(settings, number)) if settings.stages else settings


def parse(flat: Flat) -> Settings:
    """Check each setting by itself, but not whether they go together."""
    try:
        return AllSettings.model_validate(nested(flat))
    except ValidationError as error:
        problems: dict[str, str] = {}
        for problem in error.errors():  # A union has one for each of its types, and the first says the most.
            key = ".".join(map(str, problem["loc"][: 2 if problem["loc"][0] in SECTIONS else 1]))
            problems.setdefault(key, _explain(key, problem, flat))
        raise InputError("\n".join(problems.values())) from None


def _preset(settings: Settings, inherited: list[str]) -> Flat:
    """Give the preset's entries that match `env`, or one of the names that it has `inherited`."""
    presets = {"auto": {}, **ALGORITHMS[settings.algo].presets.get(settings.engine, {}), "none": {}}
    if on_gpu := _gpu_preset(settings):
        presets["gpu"] = {"*": on_gpu}
    if settings.preset not in presets:
        raise InputError(
            f"The setting 'preset' cannot be {settings.preset[:200]!r}: algo={settings.algo} on "
            f"engine={settings.engine} has {', '.join(presets)}.{did_you_mean(settings.preset, presets)}"
        )
    flat: Flat = {}
    for pattern, entry in presets[settings.preset].items():
        names = [settings.env] if pattern.startswith(_EXACTLY) else [settings.env, *inherited]
        if any(fnmatchcase(name, pattern.removeprefix(_EXACTLY)) for name in names):
            flat |= dotted(entry)
    return flat


def _gpu_preset(settings: Settings) -> Flat:
    return ALGORITHMS[settings.algo].gpu_preset(settings.env) if ENGINES[settings.engine].uses_jax else {}


def _explain(key: str, problem: ErrorDetails, flat: Flat) -> str:
    """Put one of pydantic's problems into the user's terms."""
    if problem["type"] == "missing":
        return f"The setting {key!r} is needed, such as env=Hopper-v5."
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
    reason = reason.partition(", unable to parse")[0]
    if key in ("resources.cpus", "resources.gpus", "resources.workers", "resources.learner_threads"):
        reason += ", or auto"
    choices = problem.get("ctx", {}).get("expected", "").split("'")[1::2]
    hint = did_you_mean(str(problem["input"]), choices)
    return f"The setting {key!r} cannot be {str(flat.get(key))[:200]!r}: {reason[0].lower()}{reason[1:]}.{hint}"
