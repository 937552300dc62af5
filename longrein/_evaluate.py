"""`longrein.evaluate`, which joins an evaluation to the processes of this machine or to a Ray cluster."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral, Real
from typing import Any, Literal

from longrein_base.errors import InputError, LongreinError
from longrein_base.storage import Location
from longrein_cluster.runtime.connect import check_lasting, connect, starts_own_ray
from longrein_experiments.evaluation.conditions import check_env_kwargs, grid
from longrein_experiments.evaluation.folder import Folder
from longrein_experiments.evaluation.job import Workers, complete
from longrein_experiments.evaluation.loading import load_targets
from longrein_experiments.evaluation.page import write_index, write_results
from longrein_experiments.evaluation.processes import local_pool
from longrein_experiments.evaluation.scores import Evaluation
from longrein_experiments.evaluation.selection import select
from longrein_experiments.runs.sources import Pathlike
from longrein_training.envs.loading import is_local
from longrein_training.process import usable_cpus


def evaluate(
    source: Pathlike,
    out: Pathlike,
    *,
    env: str | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    vary: Mapping[str, Sequence[Any]] | None = None,
    episodes: int = 10,
    videos: int = 1,
    seed: int = 0,
    each: Literal["trial", "checkpoint"] | None = None,
    max_steps: int | None = None,
    full_quality: bool = False,
    skip_errors: bool = False,
    gpus: float = 0,
    address: str | None = None,
    **import_options: Any,
) -> Evaluation:
    """Run episodes with the seeds `seed`, `seed + 1`, ... and write their scores, videos and a page to `out`.

    The first `videos` episodes are rendered. An evaluation that was interrupted goes on, unless anything has changed.
    `env_kwargs` override the policy's own.
    `each` takes every trial or kept checkpoint of a run. `max_steps` cuts episodes short,
    `skip_errors` lets an exception end only its episode, and `gpus` is each worker's share.
    `vary` gives lists of values by argument, and the episodes are run under each combination of them.
    See `load_policy` for `import_options`.
    """
    _check_numbers(episodes, videos, seed, max_steps, gpus)
    env_kwargs = {} if env_kwargs is None else env_kwargs
    check_env_kwargs(env_kwargs)
    conditions = grid({} if vary is None else vary)
    origin, location = Location.parse(source), Location.parse(out)
    check_lasting(location)
    sources = select(origin, each)
    targets = load_targets(sources, env_kwargs, max_steps, {**import_options, "env": env}, skip_errors, conditions)
    folder = Folder(location, targets, range(seed, seed + episodes), videos, full_quality)
    title = origin.absolute().name
    try:
        complete(folder, _workers(address, gpus, ship_folder=any(is_local(target.env) for target in targets)))
    except (LongreinError, KeyboardInterrupt):
        write_index(folder, title)
        raise
    return write_results(folder, title)


@contextmanager
def _workers(address: str | None, gpus: float, ship_folder: bool) -> Iterator[Workers]:
    if starts_own_ray(address) and not gpus:
        yield Workers(local_pool(usable_cpus()), usable_cpus)
        return
    with connect(address, ship_folder=ship_folder):
        from longrein_cluster.executor import RayExecutor, cluster_cpus  # `connect` must be the first to import Ray.

        yield Workers(RayExecutor(gpus), cluster_cpus, have_gpu=gpus > 0)


def _check_numbers(episodes: Any, videos: Any, seed: Any, max_steps: Any, gpus: Any) -> None:
    counts = {"episodes": (episodes, 1, 10**7), "videos": (videos, 0, episodes), "seed": (seed, 0, 2**62)}
    if max_steps is not None:
        counts["max-steps"] = max_steps, 1, 2**62
    for name, (value, least, most) in counts.items():
        if not isinstance(value, Integral) or int(value) < least:
            raise InputError(f"--{name} takes a whole number of at least {least}, not {value!r}.")
        if int(value) > most:
            reason = ", the number of episodes" if name == "videos" else ""
            raise InputError(f"--{name} can be at most {most:,}{reason}.")
    if not isinstance(gpus, Real) or not (gpus == 0 or 0.001 <= float(gpus) <= 1):
        raise InputError(f"--gpus takes a worker's share of one GPU, from 0 to 1, not {gpus!r}.")
