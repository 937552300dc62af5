"""Labels videos and scores with the policy's trial and step, and with the arguments that were changed."""

import json

from longrein_experiments.evaluation.conditions import Condition, condition_text
from longrein_experiments.evaluation.records import Record
from longrein_experiments.pages import number

_ENDINGS = {"terminated": ", then terminated", "cut": ", then cut", "diverged": ", then diverged"}


def policy_label(name: str, trial: str | None, steps: int | None) -> str:
    """Name a policy by its source, trial and step. With `--each`, the source's name is the trial's."""
    if trial:
        name = f"trial {trial}" if name.partition("@")[0] == trial else f"{name}, trial {trial}"
    return name if steps is None else f"{name} at step {steps:,}"


def caption(label: str, arguments: Condition, seed: int, total_reward: float, length: int, ending: str = "") -> str:
    changed = f", with {condition_text(arguments)}" if arguments else ""
    outcome = f"return {number(total_reward)} in {length:,} steps{_ENDINGS.get(ending, '')}"
    return f"{label}{changed}. Seed {seed}: {outcome}."


def caption_of(record: Record, *, names_env: bool = False) -> str:
    label = policy_label(record.policy, record.trial, record.trained_steps) + f", in {record.env}" * names_env
    arguments = json.loads(record.changes or "{}") | record.varied
    return caption(label, arguments, record.seed, record.total_reward, record.length, record.ending)
