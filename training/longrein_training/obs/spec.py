"""Choosing which of an environment's groups are images, and which each network reads."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from longrein_base.arrays import Array
from longrein_base.errors import InputError
from longrein_policy.inputs import Input
from longrein_policy.policy import Policy
from longrein_training.obs.groups import Groups, groups_for, named_groups
from longrein_training.obs.layout import Layout, Selection
from longrein_training.obs.mirror import Reflections
from longrein_training.obs.statistics import CLIP
from longrein_training.obs.view import View
from longrein_training.settings.schema import DEFAULT_CONV, Settings

_PRIVILEGED = "privileged"


@dataclass(frozen=True)
class ObsSpec:
    layout: Layout
    policy: View  # What the exported policy asks for.
    actor: View  # The same, unless `network.first_features` leaves some out.
    critic: View
    notes: tuple[str, ...]  # For the user: what the networks do not see, or do not see as an image.
    mirror: Reflections | None = None  # If the networks' mirrored weights are tied.

    @property
    def is_read_by_actor(self) -> Array:
        """Tell for each of the policy's features whether the actor reads it."""
        return np.repeat(np.isin(self.policy.columns, self.actor.columns), self.policy.sizes)

    def view_for(self, policy: Policy, key: str) -> View:
        """Give what the policy of the setting `key` reads of the newest step. It keeps its own history."""
        candidates = tuple(group for group in self.layout.groups if group.width == policy.feature_width)
        if policy.inputs[0].path:  # Another name is another quantity, whatever its width.
            candidates = tuple(group for group in candidates if not group.path)
        return View(self.layout, Selection(groups_for(policy, key, self.layout.groups, candidates)))


def choose_views(
    settings: Settings,
    groups: Groups,
    noisy: Groups,
    init_policy: Policy | None,
    *,
    takes_images: bool = True,
    has_own_critic: bool = True,
) -> ObsSpec:
    """Give the views of a trial. A critic that is not its own reads what the actor does, and the rest is not stored."""
    network = settings.network
    images, notes = _choose_images(settings, groups, init_policy, takes_images)
    groups, noisy = _with_images(groups, images), _with_images(noisy, images)
    actor = _actor_groups(settings, groups, init_policy)
    hidden = [group.name for group in groups if group not in actor]
    if hidden and not (network.actor_obs or init_policy):
        who = "the actor does not see" if has_own_critic else "neither the actor nor this engine's critic sees"
        notes.append(f"Privileged observations: {who} {', '.join(hidden)}.")
    limit, width = network.feature_limit, sum(group.width for group in groups)
    if limit and limit < width:
        who = "the critic learns" if init_policy else "learning"
        notes.append(f"network.first_features: {who} from the first {limit} of {width} features.")
    if not has_own_critic:
        groups = actor

    critic = named_groups(groups, network.critic_obs, "network.critic_obs")
    # A privileged critic is told what the actor must infer from its history, so it gets only the newest step.
    is_privileged = not set(critic) <= set(actor)
    selections = [
        Selection(actor, with_noise=True, with_history=True),
        Selection(actor, with_noise=True, with_history=True, first_features=None if init_policy else limit),
        Selection(critic, with_history=not is_privileged, first_features=limit),
    ]
    layout = Layout(groups, noisy, init_policy.history if init_policy else network.history, selections)
    clip = CLIP if settings.normalize_observations else None
    if init_policy:
        clip = init_policy.normalizer.clip if init_policy.normalizer else None
    policy_view, actor_view, critic_view = (View(layout, selection, clip) for selection in selections)
    return ObsSpec(layout, policy_view, actor_view, critic_view, tuple(notes))


def _actor_groups(settings: Settings, groups: Groups, init_policy: Policy | None) -> Groups:
    names = settings.network.actor_obs or [group.name for group in groups if not group.name.startswith(_PRIVILEGED)]
    if settings.legacy.actor_sees_privileged and not settings.network.actor_obs:
        names = []
    chosen = named_groups(groups, names, "network.actor_obs")
    if not init_policy:
        return chosen
    inherited = groups_for(init_policy, "init_from", groups, chosen)
    if settings.network.actor_obs and set(chosen) != set(inherited):
        read = ", ".join(group.name for group in inherited)
        raise InputError(f"The policy of 'init_from' reads {read}, and 'network.actor_obs' cannot change that.")
    return inherited


def _choose_images(
    settings: Settings, groups: Groups, init_policy: Policy | None, takes_images: bool
) -> tuple[set[str], list[str]]:
    """Give the names of the images, and notes. Only uint8 says by itself that it is one: floats may be a table."""
    network = settings.network
    if network.conv == []:
        return set(), []
    shaped = [group for group in groups if group.image]
    images = {group.name for group in shaped if group.image == "uint8" or network.conv}
    if network.first_features or not takes_images:
        cause = "network.first_features" if takes_images else f"engine={settings.engine}"
        return set(), [f"Warning: with {cause}, the image {name} is flattened." for name in sorted(images)]
    if init_policy:
        inherited = zip(_actor_groups(settings, groups, init_policy), _is_image(init_policy), strict=True)
        is_image = {group.name: bool(group.image) and flag for group, flag in inherited}
        return {group.name for group in shaped if is_image.get(group.name, group.name in images)}, []
    conv = json.dumps(DEFAULT_CONV, separators=(",", ":"))
    return images, [
        f"{group.name} is read as {group.size:,} plain numbers. If it is an image, as from a depth camera, "
        f"set network.conv={conv}."
        for group in shaped
        if group.name not in images
    ]


def _with_images(groups: Sequence[Input], images: set[str]) -> Groups:
    return tuple(group if group.name in images else replace(group, image=None) for group in groups)


def _is_image(policy: Policy) -> list[bool]:
    """Tell for each input whether it is an image whose pixels share their statistics, as training keeps them."""
    stats = (policy.normalizer.mean, policy.normalizer.std) if policy.normalizer else np.zeros(policy.feature_width)
    ends = np.cumsum([group.width for group in policy.inputs])[:-1]
    parts = np.split(np.reshape(stats, (-1, policy.feature_width)), ends, 1)
    return [bool(group.image) and not np.ptp(part, 1).any() for group, part in zip(policy.inputs, parts, strict=True)]
