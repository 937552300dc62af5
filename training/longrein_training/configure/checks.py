"""Finds settings that do not go together or that nothing reads, by what the algorithms and engines declare."""

from collections.abc import Iterable

from longrein_base.errors import InputError
from longrein_training.algorithms import ALGORITHMS, algorithms_that
from longrein_training.configure.keys import ENGINE_SECTIONS, flat_settings
from longrein_training.engines import ENGINES
from longrein_training.migrations import Flat
from longrein_training.settings.schema import Settings


def check_combination(settings: Settings) -> None:
    """Refuse settings that are each valid, but do not go together."""
    _check_engine(settings)
    _check_shards(settings)
    algorithm, name = ALGORITHMS[settings.algo], settings.algo.upper()
    network = settings.network
    if settings.lr_schedule == "adaptive" and settings.algorithm.kl_target is None:
        others = algorithms_that(lambda other: "target_kl" in other.settings.model_fields)
        raise InputError(f"lr_schedule=adaptive follows a KL divergence, which {name} does not measure. Use {others}.")
    if settings.lr_schedule == "adaptive" and settings.algorithm.takes_one_step(settings.iteration_steps):
        raise InputError(
            "lr_schedule=adaptive needs two gradient steps in an iteration, as the KL divergence is measured before "
            f"each. Raise '{settings.algo}.epochs', or lower '{settings.algo}.minibatch'."
        )
    if settings.evaluate.videos > settings.evaluate.episodes:
        raise InputError(f"'evaluate.videos' can be at most {settings.evaluate.episodes}, the number of episodes.")
    if network.memory != "none" and not algorithm.recurrent:
        others = algorithms_that(lambda other: other.recurrent)
        raise InputError(f"{name} learns from single transitions, so it cannot train 'network.memory'. Use {others}.")
    if network.memory != "none" and [] in (network.hidden, network.critic_hidden):
        raise InputError("'network.memory' takes its width from the last of 'network.hidden', which is empty.")


def _check_engine(settings: Settings) -> None:
    engine, devices = ENGINES[settings.engine], settings.resources.devices
    for section in ENGINE_SECTIONS:
        options = getattr(settings, section)
        if options and section != settings.engine:
            raise InputError(f"'{section}.{next(iter(options))}' needs engine={section}.")
    engine.check(settings)
    if settings.lr_schedule == "adaptive" and not engine.adaptive_lr:
        raise InputError(f"engine={settings.engine} cannot honour lr_schedule=adaptive. Use another, or engine=jax.")
    if engine.spans_nodes:  # Such an engine shares out its GPUs itself.
        return
    if devices > 1 and not ALGORITHMS[settings.algo].several_devices:
        others = algorithms_that(lambda other: other.several_devices)
        raise InputError(f"{settings.algo.upper()} uses at most one GPU. Lower 'resources.gpus', or use {others}.")
    if settings.num_envs % devices:
        raise InputError(f"'num_envs' is {settings.num_envs}, which {devices} GPUs cannot share evenly.")


def _check_shards(settings: Settings) -> None:
    envs, shards, workers = settings.num_envs, settings.shards, settings.resources.workers
    if (shards > 1 or settings.overlap) and not ENGINES[settings.engine].shards:
        raise InputError(f"engine={settings.engine} has neither 'shards' nor 'overlap'. Use engine=jax.")
    if envs % shards:
        fitting = max(count for count in range(1, min(shards, envs) + 1) if envs % count == 0)
        raise InputError(f"'num_envs' is {envs}, which {shards} shards cannot share evenly. shards={fitting} would.")
    if workers != "auto" and workers > shards:
        raise InputError(
            f"'resources.workers' is {workers} and 'shards' is {shards}, but each worker needs a shard of its own. "
            "Raise 'shards', or lower 'resources.workers'."
        )


def why_unread(settings: Settings, key: str) -> str | None:
    """Say why no trial reads the setting, or give None if one does."""
    section = key.partition(".")[0]
    if section in ALGORITHMS and section not in _algorithms_used(settings):
        return f"'algo' is {' or '.join(_algorithms_used(settings))}"
    if section == "evaluate" and key != "evaluate.every" and not _evaluates(settings):
        return "'evaluate.every' is not set"
    if not ENGINES[settings.engine].reads(key):
        return f"'engine' is {settings.engine}"
    return None


def settings_in_use(settings: Settings) -> Flat:
    """Give the settings to show a user: those that some trial reads, without the rules kept from older formats."""
    flat = flat_settings(settings)
    return {key: value for key, value in flat.items() if not (why_unread(settings, key) or key.startswith("legacy."))}


def unread_warnings(settings: Settings, given: Iterable[str]) -> list[str]:
    """Give a warning for each reason that some of the given keys are not read."""
    by_reason: dict[str, list[str]] = {}
    for key in given:
        if reason := why_unread(settings, key):
            by_reason.setdefault(reason, []).append(repr(key))
    return [f"Warning: nothing reads {', '.join(keys)}, as {reason}." for reason, keys in by_reason.items()]


def _evaluates(settings: Settings) -> bool:
    return settings.evaluate.every is not None or "evaluate.every" in settings.sweep.params


def _algorithms_used(settings: Settings) -> list[str]:
    """List the algorithms that a trial of the run may have."""
    swept = settings.sweep.params.get("algo")
    if swept is None:
        return [settings.algo]
    choices = swept.get("choice") if isinstance(swept, dict) else swept
    return [str(name).lower() for name in choices] if isinstance(choices, list) else list(ALGORITHMS)
