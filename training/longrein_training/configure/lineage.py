"""Lists the classes that an environment derives from, by the names that presets know them by."""

from contextlib import suppress
from functools import partial

from longrein_base.errors import LongreinError
from longrein_training import process
from longrein_training.envs import playground
from longrein_training.settings.schema import Settings


def inherited_names(settings: Settings, maker: object = None) -> list[str]:
    """List MODULE:NAME for the environment's class and each base, and the ids that Gymnasium and Playground give them.

    `maker` stands in for what `env` names. An id and a function have no bases.
    """
    maker = maker or _imported(settings)
    kind = maker.func if isinstance(maker, partial) else maker
    if not isinstance(kind, type):
        return []
    import gymnasium

    classes = [f"{base.__module__}:{base.__qualname__}" for base in kind.__mro__]
    ids = [spec.id for spec in gymnasium.registry.values() if spec.entry_point in classes]
    return [*classes, *ids, *playground.tasks_among(kind.__mro__)]


def _imported(settings: Settings) -> object:
    """Import what MODULE:NAME names as a trial would, since a module's own code may compute or draw numbers."""
    module, _, name = settings.env.rpartition(":")
    if not (module and name.isidentifier()) or settings.env.startswith(playground.PREFIX):
        return None
    from longrein_training.envs.loading import load_function
    from longrein_training.streams import seed_global_generators

    process.share_gpu()
    process.fix_xla_threads(settings.learner_threads)
    with process.global_generators_kept(), suppress(LongreinError):  # Making the environment will say what is wrong.
        seed_global_generators(settings.seeds[0])
        return load_function(settings.env, "env")
    return None
