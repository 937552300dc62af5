"""Which groups of an environment's observation a network or a given policy reads, and which of them are images."""

import json
from dataclasses import replace

import numpy as np

from longrein_base.errors import InputError
from longrein_policy.inputs import Input
from longrein_policy.policy import Policy
from longrein_training.envs.interface import EnvSpec
from longrein_training.envs.spaces import members
from longrein_training.settings.schema import DEFAULT_CONV, Settings

_PRIVILEGED = "privileged"


def with_chosen_images(settings: Settings, env: EnvSpec, init_policy: Policy | None) -> EnvSpec:
    """Decide which arrays of an image's shape are images. Only uint8 says so by itself: floats may be a table."""
    network, flat, notes = settings.network, set(env.inputs), []
    if network.conv != [] and not (settings.legacy.flattens_images or env.on_device):
        tables = {group for group in env.inputs if group.image == "float32" and network.conv is None}
        if settings.engine != "jax" or network.first_features:
            cause = "network.first_features" if settings.engine == "jax" else "engine=rllib"
            images = [group for group in env.inputs if group.image and group not in tables]
            notes = [f"with {cause}, the image {group.name} is flattened." for group in images]
        elif init_policy:
            groups = groups_for(init_policy, "init_from", env, actor_groups(settings, env))
            flat = {group for group, is_image in zip(groups, _is_image(init_policy), strict=True) if not is_image}
            flat |= tables - set(groups)
        else:
            flat = tables
            notes = [
                f"{group.name} is read as {group.size:,} plain numbers. If it is an image, as from a depth camera, "
                f"set network.conv={json.dumps(DEFAULT_CONV, separators=(',', ':'))}."
                for group in env.inputs
                if group in tables
            ]
    inputs, noisy = (
        tuple(replace(group, image=None) if group in flat else group for group in groups)
        for groups in (env.inputs, env.noisy)
    )
    return replace(env, inputs=inputs, noisy=noisy, warnings=(*env.warnings, *notes))


def _is_image(policy: Policy) -> list[bool]:
    """For each input, whether it is an image whose pixels share their statistics, as training keeps them."""
    stats = (policy.normalizer.mean, policy.normalizer.std) if policy.normalizer else np.zeros(policy.frame_width)
    ends = np.cumsum([group.width for group in policy.inputs])[:-1]
    parts = np.split(np.reshape(stats, (-1, policy.frame_width)), ends, 1)
    return [bool(group.image) and not np.ptp(part, 1).any() for group, part in zip(policy.inputs, parts, strict=True)]


def actor_groups(settings: Settings, env: EnvSpec) -> tuple[Input, ...]:
    return chosen_groups(env, settings.network.actor_obs or _unprivileged(settings, env), "network.actor_obs")


def _unprivileged(settings: Settings, env: EnvSpec) -> list[str]:
    """The groups that the actor sees by default. If all are privileged, this is empty, which stands for all."""
    if settings.legacy.actor_sees_privileged and not env.on_device:
        return []
    return [group.name for group in env.inputs if not group.name.startswith(_PRIVILEGED)]


def chosen_groups(env: EnvSpec, groups: list[str] | None, key: str) -> tuple[Input, ...]:
    by_name = {member.name: member for member in env.inputs}
    return tuple(by_name[name] for name in members(list(by_name), groups or list(by_name), key))


def groups_for(policy: Policy, key: str, env: EnvSpec, chosen: tuple[Input, ...]) -> tuple[Input, ...]:
    """The environment's inputs that the policy of that setting reads: by name, or else by width for an unnamed one."""
    by_name = {member.name: member for member in env.inputs}
    if all(wanted.name in by_name and _fits(wanted, by_name[wanted.name]) for wanted in policy.inputs):
        return tuple(by_name[wanted.name] for wanted in policy.inputs)
    if len(policy.inputs) == len(chosen) == 1 and _fits(policy.inputs[0], chosen[0]):
        return chosen
    takes, gives = (
        ", ".join(f"{one.name}{list(one.shape)}" for one in inputs) for inputs in (policy.inputs, chosen or env.inputs)
    )
    has_image = any(wanted.image for wanted in policy.inputs)
    advice = " If an image's channels have only moved, export it with --env first." if has_image else ""
    raise InputError(f"The policy of {key!r} takes {takes}, and the environment gives {gives}.{advice}")


def _fits(wanted: Input, given: Input) -> bool:
    return wanted.shape == given.shape if wanted.image else wanted.width == given.width
