"""A policy from a stored file or folder: our own policy file, or else another tool's checkpoint."""

from dataclasses import replace
from typing import Any

from longrein_policy.file import MAX_BYTES, from_bytes, is_policy_file
from longrein_policy.importers.options import DescribeEnv, ImportOptions, flag, parse_options
from longrein_policy.policy import Policy
from longrein_policy.shared.errors import InputError
from longrein_policy.shared.storage import Location


def load_stored(
    location: Location, *, describe_env: DescribeEnv | None = None, **given: Any
) -> tuple[Policy, tuple[str, ...]]:
    """The policy, and notes for the user on what was chosen or assumed. `given` are the fields of `ImportOptions`."""
    options = parse_options(given)
    data = None if location.is_dir() else location.read_bytes(limit=MAX_BYTES)
    if data and is_policy_file(data[:64]):
        return _with_options(from_bytes(data, str(location)), options, describe_env)

    from longrein_policy.importers.checkpoints import import_checkpoint  # A policy file needs none of its libraries.

    return import_checkpoint(location, data, options, describe_env)


def _with_options(
    policy: Policy, options: ImportOptions, describe_env: DescribeEnv | None
) -> tuple[Policy, tuple[str, ...]]:
    if refused := [flag(name) for name, value in vars(options).items() if value is not None and name != "env"]:
        raise InputError(
            f"Leave out {' and '.join(refused)}: a Longrein policy already holds its whole path to the action."
        )
    if options.env is None or options.env == policy.env:
        return policy, ()
    inputs, head, period = describe_env(options.env) if describe_env else (policy.inputs, policy.head, None)
    # The policy may read only some of a dict observation's keys, or a lone array that has no key.
    offered, wanted = ({spec.name: spec.shape for spec in specs} for specs in (inputs, policy.inputs))
    is_lone_fit = len(offered) == len(wanted) == 1 and [*offered.values()] == [*wanted.values()]
    if not (wanted.items() <= offered.items() or is_lone_fit) or head.width != policy.head.width:
        raise InputError(
            f"The policy does not fit {options.env}: it takes {wanted} and gives {policy.head.width} outputs, "
            f"but the environment has {offered} and needs {head.width}."
        )
    notes = [f"Using {options.env} in place of {policy.env}."] if policy.env else []
    if policy.env_kwargs:
        notes.append(f"The arguments {dict(policy.env_kwargs)} belong to {policy.env}, and are left out.")
    if policy.env and policy.robot:
        notes.append(f"The description of the robot belongs to {policy.env}, and is left out.")
    robot = None if policy.env else policy.robot
    return replace(policy, env=options.env, env_kwargs={}, control_period=period, robot=robot), tuple(notes)
