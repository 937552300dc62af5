"""Sums up a finished evaluation, and writes its page."""

import json
from collections.abc import Sequence

from longrein_base.redaction import redacted
from longrein_experiments.console import say
from longrein_experiments.evaluation.conditions import condition_text
from longrein_experiments.evaluation.folder import PAGE, Folder
from longrein_experiments.evaluation.plots import plots_of
from longrein_experiments.evaluation.records import Record
from longrein_experiments.evaluation.scores import Evaluation, by_policy, check_health, describe_diverged, summarize
from longrein_experiments.evaluation.targets import EvalTarget
from longrein_experiments.pages import write_page
from longrein_training.metrics import LIMIT_WARNING


def write_results(folder: Folder, title: str) -> Evaluation:
    """Write the folder's page, show its warnings, and return its scores."""
    records = folder.records()
    check_health(records)
    evaluation, warnings = summarize(records, folder.location), _warnings(folder, records)
    for warning in warnings:
        say(f"Warning: {warning}")
    ranked = sorted(evaluation.policies, key=lambda score: -score.return_mean)
    groups, returns = by_policy(records), [record.total_reward for record in records]
    write_page(
        folder.location / PAGE,
        "evaluation.html",
        title=title,
        envs=dict.fromkeys(map(_describe_env, folder.targets)),
        seeds=folder.seeds,
        ranked=ranked,
        metric_names=list(evaluation.metrics),
        groups=groups,
        conditions=evaluation.conditions,
        grid=evaluation.conditions and plots_of(evaluation.conditions, [score.name for score in ranked]),
        condition_texts={json.dumps(target.condition): condition_text(target.condition) for target in folder.targets},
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


def _warnings(folder: Folder, records: Sequence[Record]) -> list[str]:
    warnings = []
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
