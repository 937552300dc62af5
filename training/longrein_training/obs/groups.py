"""Finding an observation's groups by the names that a setting or a policy gives."""

from collections.abc import Sequence

from longrein_base.errors import InputError, did_you_mean
from longrein_policy.inputs import Input
from longrein_policy.policy import Policy

Groups = tuple[Input, ...]


def members(names: Sequence[str], wanted: Sequence[str], key: str) -> list[str]:
    """Give the arrays that the setting `key` chooses. It may name an array, or a dict or tuple that holds several."""
    chosen = []
    for group in wanted:
        if not (found := [name for name in names if f"{name}.".startswith(f"{group}.")]):
            hint = did_you_mean(group, names) or f" It has {', '.join(names)}."
            raise InputError(f"The setting {key!r} names {group!r}, which the observation lacks.{hint}")
        chosen += found
    return list(dict.fromkeys(chosen))


def named_groups(groups: Groups, wanted: Sequence[str] | None, key: str) -> Groups:
    """Give the groups that the setting `key` names, or all if it names none."""
    by_name = {group.name: group for group in groups}
    return tuple(by_name[name] for name in members(list(by_name), wanted or list(by_name), key))


def groups_for(policy: Policy, key: str, groups: Groups, candidates: Groups) -> Groups:
    """Give the groups that the policy of the setting `key` reads: by name, or else the one candidate if it fits."""
    by_name = {group.name: group for group in groups}
    if all(wanted.name in by_name and _fits(wanted, by_name[wanted.name]) for wanted in policy.inputs):
        return tuple(by_name[wanted.name] for wanted in policy.inputs)
    if len(policy.inputs) == len(candidates) == 1 and _fits(policy.inputs[0], candidates[0]):
        return candidates
    has_image = any(wanted.image for wanted in policy.inputs)
    advice = " If an image's channels have only moved, export it with --env first." if has_image else ""
    takes, gives = _describe(policy.inputs), _describe(candidates or groups)
    raise InputError(f"The policy of {key!r} takes {takes}, and the environment gives {gives}.{advice}")


def _fits(wanted: Input, given: Input) -> bool:
    return wanted.shape == given.shape if wanted.image else wanted.width == given.width


def _describe(groups: Sequence[Input]) -> str:
    return ", ".join(f"{group.name}{list(group.shape)}" for group in groups)
