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
        return _with_facts(from_bytes(data, str(location)), facts)

    from longrein_policy.importers.checkpoints import import_checkpoint  # A policy file needs none of its libraries.

    return import_checkpoint(location, data, facts, describe_env)


def _with_facts(policy: Policy, facts: Facts) -> tuple[Policy, tuple[str, ...]]:
    if refused := [flag(name) for name, value in vars(facts).items() if value is not None and name != "env"]:
        raise InputError(
            f"Leave out {' and '.join(refused)}: a Longrein policy already holds its whole path to the action."
        )
    if facts.env in (None, policy.env):
        return policy, ()
    notes = [f"Using {facts.env} in place of {policy.env}."] if policy.env else []
    if policy.env_kwargs:
        notes.append(f"The arguments {dict(policy.env_kwargs)} belong to {policy.env}, and are left out.")
    return replace(policy, env=facts.env, env_kwargs={}), tuple(notes)
