"""Describes and checks the changes that a resume makes to a run's settings."""

import json

from longrein_base.errors import InputError
from longrein_base.redaction import redacted
from longrein_training.configure.checks import why_unread
from longrein_training.configure.keys import flat_settings, is_fixed
from longrein_training.migrations import Flat
from longrein_training.settings.schema import Settings


def differences(stored: Settings, asked: Settings) -> dict[str, str]:
    """Describe each setting that differs in one line, by key."""

    def shown(flat: Flat, key: str) -> str:
        return json.dumps(flat[key]) if key in flat else "unset"

    before, after = flat_settings(stored), flat_settings(asked)
    keys = [key for key in before | after if shown(before, key) != shown(after, key)]
    before, after = redacted(before), redacted(after)
    return {key: f"  {key}: {shown(before, key)} in the run, {shown(after, key)} now" for key in keys}


def check_changeable(stored: Settings, asked: Settings) -> None:
    """Refuse changes to settings that shape the saved state, or that nothing would read."""
    lines = differences(stored, asked)
    if fixed := [line for key, line in lines.items() if is_fixed(key)]:
        reason = "A resume cannot change what shapes the saved state. Start a new run, with init_from if you like."
        raise InputError("\n".join([reason, *fixed]))
    if unread := [key for key in lines if why_unread(asked, key)]:
        reason = f"The run uses {asked.algo} on {asked.engine}"
        if unread[0].startswith("evaluate."):
            reason = "The run has no evaluate.every"
        raise InputError("\n".join([f"{reason}, so it has no use for:", *(lines[key] for key in unread)]))
