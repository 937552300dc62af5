"""A policy from a stored file or folder."""

from typing import Any

from longrein_policy.file import read_policy
from longrein_policy.policy import Policy
from longrein_policy.storage import Location


def load_stored(location: Location, **facts: Any) -> tuple[Policy, tuple[str, ...]]:
    """The policy, and notes for the user on what was chosen or assumed."""
    return read_policy(location), ()
