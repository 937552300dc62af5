"""A SOURCE is a run, a trial, a checkpoint, a policy file or another tool's checkpoint. Loads no Ray or JAX."""

import os
from dataclasses import dataclass
from typing import Any

from longrein_policy.loading import load_stored
from longrein_policy.policy import Policy
from longrein_policy.storage import Location

Pathlike = str | os.PathLike[str] | Location


@dataclass(frozen=True)
class Source:
    policy: Policy
    notes: tuple[str, ...]  # For the user: which trial or step was chosen, and what was assumed.
    from_run: bool  # Whether it lies in a run folder, whose environment module may be imported.


def load_source(source: Pathlike, **facts: Any) -> Source:
    """`facts` are what another tool's file does not hold, such as `activation`."""
    location = Location.parse(source)
    policy, notes = load_stored(location, **facts)
    return Source(policy, notes, from_run=False)


def source_stamp(source: Pathlike) -> str:
    """Cheap text that changes when the source's policy may have."""
    return str(Location.parse(source).stat())
