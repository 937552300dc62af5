"""A policy from a stored file or folder: our own policy file, or else another tool's checkpoint."""

from dataclasses import replace
from typing import Any

from longrein_policy.errors import InputError
from longrein_policy.file import MAX_BYTES, from_bytes, is_policy_file
from longrein_policy.importers.facts import DescribeEnv, Facts, flag, parse_facts
from longrein_policy.policy import Policy
from longrein_policy.storage import Location


def load_stored(
    location: Location, *, describe_env: DescribeEnv | None = None, **given: Any
) -> tuple[Policy, tuple[str, ...]]:
    """The policy, and notes for the user on what was chosen or assumed. `given` are the fields of `Facts`."""
    facts = parse_facts(given)
    data = None if location.is_dir() else location.read_bytes(limit=MAX_BYTES)
    if data and is_policy_file(data[:64]):
        return _with_facts(from_bytes(data, str(location)), facts, describe_env)

    from longrein_policy.importers.checkpoints import import_checkpoint  # A policy file needs none of its libraries.

    return import_checkpoint(location, data, facts, describe_env)


def _with_facts(policy: Policy, facts: Facts, describe_env: DescribeEnv | None) -> tuple[Policy, tuple[str, ...]]:
    if refused := [flag(name) for name, value in vars(facts).items() if value is not None and name != "env"]:
        raise InputError(
            f"Leave out {' and '.join(refused)}: a Longrein policy already holds its whole path to the action."
        )
    if facts.env is None or facts.env == policy.env:
        return policy, ()
    inputs, head, period = describe_env(facts.env) if describe_env else (policy.inputs, policy.head, None)
    # The policy may read only some of a dict observation's keys, or a lone array that has no key.
    offered, wanted = ({spec.name: spec.shape for spec in specs} for specs in (inputs, policy.inputs))
    is_lone_fit = len(offered) == len(wanted) == 1 and [*offered.values()] == [*wanted.values()]
    if not (wanted.items() <= offered.items() or is_lone_fit) or head.width != policy.head.width:
        raise InputError(
            f"The policy does not fit {facts.env}: it takes {wanted} and gives {policy.head.width} outputs, "
            f"but the environment has {offered} and needs {head.width}."
        )
    notes = [f"Using {facts.env} in place of {policy.env}."] if policy.env else []
    if policy.env_kwargs:
        notes.append(f"The arguments {dict(policy.env_kwargs)} belong to {policy.env}, and are left out.")
    return replace(policy, env=facts.env, env_kwargs={}, control_period=period), tuple(notes)
