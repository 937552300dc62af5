"""Load a policy from any source, and write it in any format."""

import os
from collections.abc import Sequence
from typing import Any

from longrein_base.errors import InputError
from longrein_base.storage import Location
from longrein_experiments.console import say
from longrein_experiments.runs.sources import load_source
from longrein_policy.exporters import exporter_for, unitree_writer
from longrein_policy.policy import Policy


def load_policy(source: str | os.PathLike[str], **options: Any) -> Policy:
    """Load the policy in a run, a trial, a checkpoint, a policy file or another tool's checkpoint.

    `options` supply what another tool's file does not hold: `activation`, `env`, `action_bounds`, `head`, `layers`,
    `network`, `obs_key`, `normalizer` and `input_sizes`. Whatever is chosen or assumed is printed to stderr.
    """
    loaded = load_source(source, **options)
    for note in loaded.notes:
        say(note)
    return loaded.policy


def export(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    unitree: str | os.PathLike[str] | None = None,
    motors: str | Sequence[str] | None = None,
    **options: Any,
) -> Policy:
    """Write the source's policy to a `.safetensors`, `.onnx`, `.pt2` or `.c` file, and return it.

    The file is run against the policy's probes first, and appears whole or not at all. C comes with a header, and
    carries the probes as its self-test. See `load_policy` for `options`.

    In place of `output`, `unitree` names a folder to write for Unitree's controller. `motors` lists the joints in the
    order of the motors' numbers, if the task did not declare those.
    """
    if unitree is not None and output is None:
        names = [name.strip() for name in motors.split(",")] if isinstance(motors, str) else motors
        return unitree_writer()(load_policy(source, **options), Location.parse(unitree), names)
    if output is None or unitree is not None or motors is not None:
        raise InputError("Give either --output FILE, or --unitree DIR with any --motors.")
    target = Location.parse(output)
    to_files = exporter_for(target)
    if target.absolute() == Location.parse(source).absolute():
        raise InputError(f"{target} is the source itself. Give the output another name.")
    policy = load_policy(source, **options)
    if reason := policy.origin.get("no_robot"):
        say(str(reason))
    for file, content in to_files(policy).items():
        file.write_bytes(content)
    return policy
