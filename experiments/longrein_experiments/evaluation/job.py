"""`evaluate`, from the arguments to the finished folder."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal

from longrein_base.errors import InputError, LongreinError
from longrein_base.redaction import redacted, redacted_text
from longrein_base.storage import Location
from longrein_cluster.runtime.connect import check_lasting, connect, starts_own_ray
from longrein_experiments.console import chatter_to, say
from longrein_experiments.evaluation.conditions import condition_text, grid
from longrein_experiments.evaluation.folder import PAGE, Folder
from longrein_experiments.evaluation.plots import plots_of
from longrein_experiments.evaluation.records import Record
from longrein_experiments.evaluation.scores import Evaluation, by_policy, check_health, describe_diverged, summarize
from longrein_experiments.evaluation.selection import select
from longrein_experiments.evaluation.targets import EvalTarget, load_targets
from longrein_experiments.pages import write_page
from longrein_experiments.runs.sources import Pathlike
from longrein_training.envs.loading import is_local
from longrein_training.metrics import LIMIT_WARNING

_LOG = "evaluate.log"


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
    """Play episodes with the seeds `seed`, `seed + 1`, ... and write their scores, videos and a page to `out`.

    The first `videos` episodes are filmed. An evaluation that was interrupted goes on, unless anything has changed.
    `env_kwargs` are laid over the policy's own.
    `each` takes every trial or kept checkpoint of a run. `max_steps` cuts episodes short,
    `skip_errors` lets an exception end only its episode, and `gpus` is each worker's share.
    `vary` gives lists of values by argument, and the episodes are played under each combination of them.
    See `load_policy` for `import_options`.
    """
    _check_arguments(episodes, videos, seed, max_steps, gpus, env_kwargs)
    conditions = grid({} if vary is None else vary)
    origin, location, seeds = Location.parse(source), Location.parse(out), range(seed, seed + episodes)
    check_lasting(location)
    targets = load_targets(
        select(origin, each), env_kwargs or {}, max_steps, {**import_options, "env": env}, skip_errors, conditions
    )
    folder = Folder(location, targets, seeds, videos, full_quality)

    missing = folder.missing(workers=1)
    asked, left = episodes * len(targets), sum(len(batch.seeds) for batch in missing)
    if left < asked:
        say(f"Skipping {asked - left:,} of {asked:,} episodes, which an interrupted evaluation left in {location}.")
    if missing:
        say(f"Playing {left:,} episode{'s' * (left > 1)} of {', '.join(dict.fromkeys(s.env for s in targets))}.")
        _play(folder, location, targets, gpus, address)
    else:
        folder.save()

    records = folder.records()
    check_health(records)
    evaluation, warnings = summarize(records, location), _warnings(targets, records, videos, max_steps)
    if folder.metric_names.overflowed:
        warnings.append(LIMIT_WARNING)
    for warning in warnings:
        say(f"Warning: {warning}")
    ranked = sorted(evaluation.policies, key=lambda score: -score.return_mean)
    groups, returns = by_policy(records), [record.total_reward for record in records]
    write_page(
        location / PAGE,
        "evaluation.html",
        title=origin.absolute().name,
        envs=dict.fromkeys(map(_describe_env, targets)),
        seeds=seeds,
        ranked=ranked,
        metric_names=list(evaluation.metrics),
        groups=groups,
        conditions=evaluation.conditions,
        grid=evaluation.conditions and plots_of(evaluation.conditions, [score.name for score in ranked]),
        condition_texts={json.dumps(target.condition): condition_text(target.condition) for target in targets},
        records=records,
        videos=[(record.video, record) for score in ranked for record in groups[score.name] if record.video],
        low=min(returns),
        high=max(returns),
        warnings=warnings,
    )
    return evaluation


def _describe_env(target: EvalTarget) -> str:
    varied = {part for name in target.condition for part in (name, name.partition(".")[0])}
    fixed = {name: value for name, value in target.policy.env_kwargs.items() if name not in varied}
    return f"{target.env} {json.dumps(redacted(fixed))}" if fixed else target.env


def _check_arguments(episodes: Any, videos: Any, seed: Any, max_steps: Any, gpus: Any, env_kwargs: Any) -> None:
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
    try:
        json.dumps({**({} if env_kwargs is None else env_kwargs)})
    except (TypeError, ValueError):
        given = redacted(env_kwargs)
        raise InputError(f"--env-kwargs takes names with plain values, as in {{g: 5}}; not {given!r}.") from None


def _play(folder: Folder, location: Location, targets: Sequence[EvalTarget], gpus: float, address: str | None) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        log = Path(scratch, _LOG)
        try:
            with chatter_to(log):
                if starts_own_ray(address) and not gpus:
                    from longrein_experiments.evaluation import (
                        local,  # Not above: its workers run it as their main module.
                    )

                    local.play_missing(folder)
                    return
                with connect(address, ship_folder=any(is_local(target.env) for target in targets)):
                    from longrein_cluster import evaluation_tasks as tasks  # Ray may only be imported by now.

                    tasks.play_missing(folder, gpus)
        except LongreinError as error:
            if not isinstance(error, InputError) and log.stat().st_size:
                arguments = {"targets": [target.policy.env_kwargs for target in targets]}
                (location / _LOG).write_bytes(redacted_text(log.read_text(errors="replace"), arguments).encode())
                say(f"The output of the workers and the environment is in {location / _LOG}.")
            raise


def _warnings(
    targets: Sequence[EvalTarget], records: Sequence[Record], videos: int, max_steps: int | None
) -> list[str]:
    warnings = [
        f"{env} has no videos: it has neither a MuJoCo model nor the render mode 'rgb_array'."
        for env in dict.fromkeys(target.env for target in targets if videos and not target.can_render)
    ]
    if cut := [record for record in records if record.ending == "cut"]:
        advice = "" if max_steps else " --max-steps changes that limit."
        warnings.append(f"{len(cut):,} of {len(records):,} episodes were cut at {cut[0].length:,} steps.{advice}")
    if any(record.cause for record in records):
        warnings.append(describe_diverged(records))
    return warnings
