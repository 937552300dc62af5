"""Load a policy from a stored file or folder: a policy file, or else another tool's checkpoint."""

from typing import Any

from longrein_base.redaction import redacted
from longrein_base.storage import Location
from longrein_policy.file import MAX_BYTES, from_bytes, is_policy_file
from longrein_policy.importers.options import DescribeEnv, parse_options, with_options
from longrein_policy.policy import Policy


def load_stored(
    location: Location, *, describe_env: DescribeEnv | None = None, **given: Any
) -> tuple[Policy, tuple[str, ...]]:
    """Return the policy, and notes on what was chosen or assumed. `given` are the fields of `ImportOptions`."""
    options = parse_options(given)
    data = None if location.is_dir() else location.read_bytes(limit=MAX_BYTES)
    if data and is_policy_file(data[:64]):
        stored = from_bytes(data, str(location))
        policy, notes = with_options(stored, options, describe_env)
        if redacted(stored.env_kwargs) != stored.env_kwargs:  # Earlier releases did not redact them.
            notes += (f"Warning: {location} holds a secret in its env_kwargs. Share an export of it, which will not.",)
        return policy, notes

    from longrein_policy.importers.checkpoints import import_checkpoint  # A policy file needs none of its libraries.

    return import_checkpoint(location, data, options, describe_env)
