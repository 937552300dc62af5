"""Sums up an evaluation, and writes its page."""

import json
from collections.abc import Sequence

from longrein_base.redaction import redacted
from longrein_experiments.console import say
from longrein_experiments.evaluation.captions import caption_of, policy_label
from longrein_experiments.evaluation.conditions import condition_text
from longrein_experiments.evaluation.folder import PAGE, Folder
from longrein_experiments.evaluation.plots import plots_of
from longrein_experiments.evaluation.records import Record
from longrein_experiments.evaluation.scores import Evaluation, by_policy, check_health, describe_diverged, summarize
from longrein_experiments.evaluation.targets import EvalTarget
from longrein_experiments.pages import write_page
from longrein_training.metrics import LIMIT_WARNING


def write_results(folder: Folder, title: str) -> Evaluation:
    """Write the page of a finished evaluation, show its warnings, and return its scores."""
    write_index(folder, title)
    records = folder.records()
    check_health(records)
    for warning in _warnings(folder, records):
        say(f"Warning: {warning}")
    return summarize(records, folder.location)


def write_index(folder: Folder, title: str) -> None:
    """Write the page of the episodes that are done, if there are any."""
    if not (records := folder.records()):
        return
    evaluation = summarize(records, folder.location)
    ranked = sorted(evaluation.policies, key=lambda score: -score.return_mean)
    groups, returns = by_policy(records), [record.total_reward for record in records]
    rendered = [record for score in ranked for record in groups[score.name] if record.video]
    if evaluation.conditions:
        rendered.sort(key=lambda record: not record.is_fall)
    write_page(
        folder.location / PAGE,
        "evaluation.html",
        title=title,
        labels={one.name: policy_label(one.name, one.trial, one.trained_steps) for one in folder.targets},
        envs=dict.fromkeys(map(_describe_env, folder.targets)),
        changes=dict.fromkeys(condition_text(target.changes) for target in folder.targets if target.changes),
        seeds=folder.seeds,
        ranked=ranked,
        metric_names=list(evaluation.metrics),
        groups=groups,
        conditions=evaluation.conditions,
        condition_count=len({condition_text(target.condition) for target in folder.targets}),
        condition_text=condition_text,
        grid=evaluation.conditions and plots_of(evaluation.conditions, [score.name for score in ranked]),
        records=records,
        videos=[(record.video, caption_of(record)) for record in rendered],
        low=min(returns),
        high=max(returns),
        warnings=_warnings(folder, records),
    )


def _describe_env(target: EvalTarget) -> str:
    varied = {part for name in target.condition for part in (name, name.partition(".")[0])}
    fixed = {name: value for name, value in target.policy.env_kwargs.items() if name not in varied}
    return f"{target.env} {json.dumps(redacted(fixed))}" if fixed else target.env


def _warnings(folder: Folder, records: Sequence[Record]) -> list[str]:
    warnings = []
    if len(records) < folder.asked:
        warnings.append(f"This is unfinished: {len(records):,} of {folder.asked:,} episodes. Repeat the command.")
    if folder.video_seeds:
        for env in dict.fromkeys(target.env for target in folder.targets if not target.can_render):
            warnings.append(f"{env} has no videos: it has neither a MuJoCo model nor the render mode 'rgb_array'.")
    if cut := [record for record in records if record.ending == "cut"]:
        advice = "" if folder.targets[0].max_steps else " --max-steps changes that limit."
        warnings.append(f"{len(cut):,} of {len(records):,} episodes were cut at {cut[0].length:,} steps.{advice}")
    if any(record.cause for record in records):
        warnings.append(describe_diverged(records))
    if folder.metric_names.overflowed:
        warnings.append(LIMIT_WARNING)
    return warnings
