"""What a trial will train, worked out and checked without JAX, so that mistakes show before Ray starts."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.util import find_spec
from itertools import pairwise

import numpy as np
import psutil

from longrein_base.arrays import Array
from longrein_base.errors import InputError, missing_extra
from longrein_policy.file import MAX_BYTES
from longrein_policy.heads import BoxHead, Head
from longrein_policy.history import stack_episode
from longrein_policy.images import Encoder, conv_layers, image_layout
from longrein_policy.inputs import Input, Normalizer, encode
from longrein_policy.layers import Conv, Layer, convolved_sides
from longrein_policy.policy import Policy, Probes
from longrein_policy.probes import probe_observations
from longrein_training.algorithms import ALGORITHMS, algorithms_that
from longrein_training.envs.interface import EnvSpec
from longrein_training.obs_groups import actor_groups, chosen_groups, groups_for, with_chosen_images
from longrein_training.obs_layout import ObsLayout
from longrein_training.settings.schema import DEFAULT_CONV, Settings

_BYTES_PER_WEIGHT = 32  # Itself, Adam's moments, its gradient, and the copies that an update and a save make.


@dataclass(frozen=True)
class TrialSpec:
    settings: Settings
    env: EnvSpec
    actor_inputs: tuple[Input, ...]  # What the policy asks for.
    critic_inputs: tuple[Input, ...]
    head: Head
    sources: Mapping[str, Policy]  # The policies that settings name, by key.

    @property
    def init_policy(self) -> Policy | None:
        """It gives the actor's layers and normaliser."""
        return self.sources.get("init_from")

    @cached_property
    def layout(self) -> ObsLayout:
        kept = self._actor_frame if self._is_critic_privileged else np.append(self._actor_frame, self._critic_frame)
        history = self.init_policy.history if self.init_policy else self.settings.network.history
        return ObsLayout(self.env.width, history, np.unique(kept), self.env.images)

    @cached_property
    def policy_columns(self) -> Array:
        """The columns of an observation that the policy takes."""
        return self.layout.over_time(self._actor_frame)

    @cached_property
    def actor_columns(self) -> Array:
        """Those that the actor's first layer takes."""
        limit = None if self.init_policy else self.settings.network.feature_limit
        return self.layout.over_time(self._actor_frame[:limit])

    @cached_property
    def critic_columns(self) -> Array:
        """A privileged critic is told what the actor must infer from its history, so it gets only the last frame."""
        return self._critic_frame if self._is_critic_privileged else self.layout.over_time(self._critic_frame)

    @property
    def _actor_frame(self) -> Array:
        return self.env.columns(self.actor_inputs, with_noise=True)

    @property
    def _critic_frame(self) -> Array:
        return self.env.columns(self.critic_inputs)[: self.settings.network.feature_limit]

    @property
    def _is_critic_privileged(self) -> bool:
        return not set(self.critic_inputs) <= set(self.actor_inputs)

    @property
    def transition_width(self) -> int:
        """The float32 values in one transition: two observations, the action, the reward and `terminated`."""
        return 2 * self.layout.width + self.head.width + 2

    @property
    def kept_frames(self) -> int:
        """Of each image, between iterations. A step that ends an episode adds two."""
        algorithm = self.settings.algorithm
        return algorithm.buffer_size + 2 * self.settings.num_envs * (self.layout.history + algorithm.n_step_lag + 1)

    @property
    def frame_capacity(self) -> int:
        return self.kept_frames + 2 * self.settings.iteration_steps

    @property
    def actor_weights(self) -> int:
        return self._weights(self.actor_columns, [*self.settings.network.hidden, self.head.width])

    def columns_for(self, key: str) -> Array:
        """The columns of a frame that the policy of that setting reads, without noise."""
        policy = self.sources[key]
        same_width = tuple(group for group in self.env.inputs if group.width == policy.frame_width)
        if policy.inputs[0].path:  # Another name is another quantity, whatever its width.
            same_width = tuple(group for group in same_width if not group.path)
        return self.env.columns(groups_for(policy, key, self.env, same_width))

    def check_actions_of(self, key: str) -> None:
        """Refuse the policy of that setting if it gives other actions than the environment takes."""
        theirs, ours = self.sources[key].head, self.head
        if (theirs.kind, theirs.width) != (ours.kind, ours.width):
            raise InputError(
                f"The policy of {key!r} gives {theirs.kind} actions from {theirs.width} outputs, and "
                f"{self.settings.env} needs {ours.kind} actions from {ours.width}."
            )

    def encoder(self, columns: Array) -> tuple[list[Conv], int]:
        """The convolutions for the images among these columns, with weights of zero, and the width that they give."""
        layout, encoders = self.layout, []
        for column, image in layout.images.items():
            if starts := layout.starts(columns)[layout.frame_columns[columns] == column].tolist():
                shape, channels_first = image_layout(image.shape)
                sides: tuple[int, ...] = shape[:2]
                filters, channels = [], len(starts) * shape[2]
                for outputs, kernel_side, stride in self.settings.network.conv or DEFAULT_CONV:
                    kernel = [min(kernel_side, side) for side in sides]
                    if not self.settings.legacy.crops_images:
                        kernel = [_covering(side, size, stride) for side, size in zip(sides, kernel, strict=True)]
                    filters.append((np.zeros((*kernel, channels, outputs), np.float32), np.zeros(outputs), stride))
                    sides, channels = convolved_sides(sides, kernel, stride), outputs
                encoders.append(Encoder(shape, channels_first, starts, filters))
        width = int(layout.features[columns].sum())
        layers = conv_layers(width, [encoder for encoder in encoders if encoder.filters])
        return layers, width + sum(layer.added_width for layer in layers)

    def notes(self) -> list[str]:
        """For the user: the environment's warnings, and what the networks do not see, unless they chose the groups."""
        network, notes = self.settings.network, [f"Warning: {warning}" for warning in self.env.warnings]
        hidden = [group.name for group in self.env.inputs if group not in self.actor_inputs]
        if hidden and not (network.actor_obs or self.init_policy):
            who = (
                "neither the actor nor RLlib's critic sees"
                if self.settings.engine == "rllib"
                else "the actor does not see"
            )
            notes.append(f"Privileged observations: {who} {', '.join(hidden)}.")
        width = sum(group.width for group in self.env.inputs)
        if network.feature_limit and network.feature_limit < width:
            who = "the critic learns" if self.init_policy else "learning"
            notes.append(f"network.first_features: {who} from the first {network.first_features} of {width} features.")
        return notes

    def policy(self, normalizer: Normalizer, layers: tuple[Layer, ...], forward: Callable[[Array], Array]) -> Policy:
        """`forward` is the trainer's own network, on one episode of normalised observations. It gives the probes."""
        observations = probe_observations(self.actor_inputs, normalizer)
        outputs = forward(normalizer(stack_episode(encode(self.actor_inputs, observations), self.layout.history)))
        return Policy(
            self.actor_inputs,
            normalizer,
            layers,
            self.head,
            env=self.settings.env,
            env_kwargs=self.settings.env_kwargs,
            control_period=self.env.control_period,
            robot=self.env.robot,
            probes=Probes(observations, self.head(outputs[:, : self.head.width])),
            history=self.layout.history,
        )

    def check_memory(self, available: float | None = None) -> None:
        """Refuse a rollout, a replay buffer or networks that the memory cannot hold."""
        settings, available = self.settings, available or psutil.virtual_memory().total
        critic_widths = [*settings.network.critic_widths, 1]
        frame_bytes = sum(image.nbytes for image in self.layout.images.values())
        encoders = [*self.encoder(self.actor_columns)[0], *self.encoder(self.critic_columns)[0]]
        # A gradient step holds each convolution's patches and their gradients.
        patches = sum(math.prod(layer.output_shape[:2]) * layer.weight[..., 0].size for layer in encoders)
        needs = {
            # A rollout is held several times over, and the critic runs on all of it at once.
            f"'num_envs' or '{settings.algo}.rollout'": settings.iteration_steps
            * (16 * self.transition_width + 4 * max(len(self.critic_columns), *critic_widths) + 4 * frame_bytes),
            f"'{settings.algo}.buffer'": settings.algorithm.buffer_size * (4 * self.transition_width + frame_bytes),
            "'network.hidden' or 'network.critic_hidden'": (
                _BYTES_PER_WEIGHT * (self.actor_weights + self._weights(self.critic_columns, critic_widths))
            ),
            "the size of a batch, or 'network.conv'": 12 * patches * settings.algorithm.batch_size,
        }
        if (needed := sum(needs.values())) > 0.9 * available:
            raise InputError(
                f"Each trial would need {needed / 1e9:,.1f} GB, and there are {available / 1e9:,.1f} GB of memory. "
                f"Lower {max(needs, key=needs.__getitem__)}."
            )

    def _weights(self, columns: Array, later_widths: list[int]) -> int:
        encoder, width = self.encoder(columns)
        gates, widths = {"none": 0, "gru": 3, "lstm": 4}[self.settings.network.memory], [width, *later_widths]
        dense = sum((inputs + 1) * outputs for inputs, outputs in pairwise(widths))
        return sum(layer.weight.size + layer.bias.size for layer in encoder) + dense + 2 * gates * widths[-2] ** 2


def _covering(side: int, kernel: int, stride: int) -> int:
    """Widen a kernel until its strides leave out no pixel, between them or at the far edge."""
    kernel = min(max(kernel, stride), side)
    return kernel + (side - kernel) % stride


def make_trial_spec(settings: Settings, env: EnvSpec, sources: Mapping[str, Policy] | None = None) -> TrialSpec:
    sources = sources or {}
    init_policy = sources.get("init_from")
    env = with_chosen_images(settings, env, init_policy)
    if settings.engine == "rllib" and not (find_spec("torch") and find_spec("tree")):  # RLlib needs dm-tree.
        raise missing_extra("engine=rllib", "rllib")
    actor = actor_groups(settings, env)
    critic = chosen_groups(env, settings.network.critic_obs, "network.critic_obs")
    head, algorithm = env.head, ALGORITHMS[settings.algo]
    if init_policy:
        chosen, actor = actor, groups_for(init_policy, "init_from", env, actor)
        if settings.network.actor_obs and set(chosen) != set(actor):
            names = ", ".join(group.name for group in actor)
            raise InputError(f"The policy of 'init_from' reads {names}, and 'network.actor_obs' cannot change that.")
        if isinstance(init_policy.head, BoxHead) and isinstance(head, BoxHead):
            head = replace(head, squash=init_policy.head.squash)
    if algorithm.squash and isinstance(head, BoxHead):
        head = replace(head, squash=algorithm.squash)
    trial = TrialSpec(settings, env, actor, critic, head, sources)
    if init_policy:
        trial.check_actions_of("init_from")
    _check_algorithm(trial)
    if not init_policy and 4 * trial.actor_weights > MAX_BYTES:
        raise InputError(
            f"The actor would have {trial.actor_weights:,} weights, and a policy file holds {MAX_BYTES // 4:,}. "
            "Lower 'network.hidden'."
        )
    return trial


def _check_algorithm(trial: TrialSpec) -> None:
    """Against what the algorithm declares."""
    algorithm, name = ALGORITHMS[trial.settings.algo], trial.settings.algo.upper()
    head, env = trial.head, trial.settings.env
    if not algorithm.discrete_actions and (not isinstance(head, BoxHead) or head.dtype[0] != "f"):
        others = algorithms_that(lambda other: other.discrete_actions)
        raise InputError(f"{name} needs continuous actions, and {env} has discrete ones. Use {others}.")
    if not algorithm.unbounded_actions and isinstance(head, BoxHead) and not np.isfinite([head.low, head.high]).all():
        others = algorithms_that(lambda other: other.unbounded_actions)
        raise InputError(f"{name} needs bounded actions, and those of {env} are not. Use {others}.")
    if not algorithm.recurrent and trial.init_policy and trial.init_policy.is_recurrent:
        others = algorithms_that(lambda other: other.recurrent)
        raise InputError(f"The policy of 'init_from' is recurrent, which {name} cannot train. Use {others}.")
    if not algorithm.images and trial.env.images:
        others = algorithms_that(lambda other: other.images)
        raise InputError(f"{name} cannot learn from the images of {env}. Use {others}, or set network.conv=[].")
    if algorithm.check:
        algorithm.check(trial)


def describe_init_from(trial: TrialSpec) -> str:
    """For the user: what a run takes from `init_from`, and what it does not."""
    assert trial.init_policy
    text = (
        f"From {trial.settings.init_from}: the actor, with its own layers and history, and its normaliser. Afresh: "
        "the critic (which `network` sizes), the exploration noise, the optimisers, the rate schedule and the step "
        "count."
    )
    theirs, ours = trial.init_policy.head, trial.head
    if isinstance(theirs, BoxHead) and isinstance(ours, BoxHead):
        if theirs.squash != ours.squash:
            name = trial.settings.algo.upper()
            text += f" {name} passes the actor's output through {ours.squash}, so its large actions start smaller."
        if not np.allclose(theirs.affine, replace(ours, squash=theirs.squash).affine):
            text += " Its action bounds were not this environment's, so its actions are rescaled."
    return text
