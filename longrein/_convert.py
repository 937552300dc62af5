"""Load a policy from any source, and write it in any format."""

import os
from typing import Any

from longrein_base.errors import InputError
from longrein_base.storage import Location
from longrein_experiments.console import say
from longrein_experiments.runs.sources import load_source
from longrein_policy.exporters import exporter_for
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


def export(source: str | os.PathLike[str], output: str | os.PathLike[str], **options: Any) -> Policy:
    """Write the source's policy to a `.safetensors`, `.onnx`, `.pt2` or `.c` file, and return it.

    The file is run against the policy's probes first, and appears whole or not at all. C comes with a header, and
    carries the probes as its self-test. See `load_policy` for `options`.
    """
    target = Location.parse(output)
    to_files = exporter_for(target)
    if target.absolute() == Location.parse(source).absolute():
        raise InputError(f"{target} is the source itself. Give the output another name.")
    policy = load_policy(source, **options)
    for file, content in to_files(policy).items():
        file.write_bytes(content)
    return policy
