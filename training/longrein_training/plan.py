"""What a trial will train, worked out and checked without JAX, so that mistakes show before Ray starts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from importlib.util import find_spec

import numpy as np
import psutil

from longrein_policy.errors import InputError, did_you_mean, missing_extra
from longrein_policy.heads import BoxHead, Head
from longrein_policy.inputs import Input, Normalizer
from longrein_policy.layers import Array, Dense, Layer, Recurrent
from longrein_policy.policy import Policy, Probes
from longrein_policy.probes import probe_observations
from longrein_training.envs.interface import EnvSpec
from longrein_training.settings.schema import Settings


@dataclass(frozen=True)
class Plan:
    settings: Settings
    spec: EnvSpec
    actor_inputs: tuple[Input, ...]
    critic_inputs: tuple[Input, ...]
    head: Head
    start: Policy | None  # Gives the actor's layers and normaliser, instead of fresh ones.

    @property
    def transition_width(self) -> int:
        """The float32 values in one row of SAC's buffer: two observations, the action, reward and end."""
        return 2 * self.spec.width + self.head.width + 2

    def policy(
        self, normalizer: Normalizer, layers: tuple[Layer, ...], actions: Callable[[Mapping[str, Array]], Array]
    ) -> Policy:
        """`actions` gives the trainer's own for raw observations, which the policy keeps as its probes."""
        observations = probe_observations(self.actor_inputs, normalizer)
        return Policy(
            self.actor_inputs,
            normalizer,
            layers,
            self.head,
            env=self.settings.env,
            env_kwargs=self.settings.env_kwargs,
            control_period=self.spec.control_period,
            probes=Probes(observations, actions(observations)),
        )

    def check_memory(self, available: float | None = None) -> None:
        """Refuse a rollout or replay buffer that the memory cannot hold."""
        settings, available = self.settings, available or psutil.virtual_memory().total
        rows, keys = 4 * settings.iteration_steps, f"'num_envs' or '{settings.algo}.rollout'"
        if settings.algo == "sac" and settings.sac.buffer > rows:
            rows, keys = settings.sac.buffer, "'sac.buffer'"
        needed = 4 * self.transition_width * rows
        if needed > 0.9 * available:
            raise InputError(
                f"Each trial would hold {needed / 1e9:,.1f} GB of transitions, and there are {available / 1e9:,.1f} GB "
                f"of memory. Lower {keys}."
            )


def make_plan(settings: Settings, spec: EnvSpec, start: Policy | None = None) -> Plan:
    if settings.engine == "rllib" and not (find_spec("torch") and find_spec("tree")):  # RLlib needs dm-tree.
        raise missing_extra("engine=rllib", "rllib")
    public = [one.name for one in spec.inputs if one not in spec.privileged]
    actor = _chosen(spec, settings.network.actor_obs or public, "network.actor_obs")
    critic = _chosen(spec, settings.network.critic_obs, "network.critic_obs")
    head = spec.head
    if start:
        chosen, actor = actor, _inputs_for(start, spec, actor)
        if settings.network.actor_obs and set(chosen) != set(actor):
            names = ", ".join(one.name for one in actor)
            raise InputError(f"The policy of 'init_from' reads {names}, and 'network.actor_obs' cannot change that.")
        if (type(start.head), start.head.width) != (type(head), head.width):
            raise InputError(
                f"The policy of 'init_from' gives {start.head.kind} actions from {start.head.width} outputs, "
                f"and {settings.env} needs {head.kind} actions from {head.width}."
            )
        if isinstance(start.head, BoxHead) and isinstance(head, BoxHead):
            head = replace(head, squash=start.head.squash)
    if settings.algo == "sac":
        if not isinstance(head, BoxHead) or head.dtype[0] != "f":
            raise InputError(f"SAC needs continuous actions, and {settings.env} has discrete ones. Use algo=ppo.")
        if not np.isfinite([head.low, head.high]).all():
            raise InputError(f"SAC needs bounded actions, and those of {settings.env} are not. Use algo=ppo.")
        if start and any(isinstance(layer, Recurrent) for layer in start.layers):
            raise InputError("The policy of 'init_from' has memory, which SAC cannot train. Use algo=ppo.")
        if start and not isinstance(start.layers[-1], Dense):
            raise InputError("SAC can go on only from an actor that ends in a dense layer. Use algo=ppo.")
        head = replace(head, squash="tanh")
    return Plan(settings, spec, actor, critic, head, start)


def _chosen(spec: EnvSpec, groups: list[str] | None, key: str) -> tuple[Input, ...]:
    """A group is an input, or a dict or tuple that holds several."""

    def members(group: str) -> list[Input]:
        return [member for member in spec.inputs if f"{member.name}.".startswith(f"{group}.")]

    names = [member.name for member in spec.inputs]
    for group in groups or ():
        if not members(group):
            hint = did_you_mean(group, names) or f" It has {', '.join(names)}."
            raise InputError(f"The setting {key!r} names {group!r}, which the observation lacks.{hint}")
    return tuple(dict.fromkeys(member for group in groups or names for member in members(group)))


def _inputs_for(start: Policy, spec: EnvSpec, chosen: tuple[Input, ...]) -> tuple[Input, ...]:
    """The environment's inputs that the given actor reads: by name, or else by width for an unnamed one."""
    by_name = {member.name: member for member in spec.inputs}
    if all(wanted.name in by_name and by_name[wanted.name].width == wanted.width for wanted in start.inputs):
        return tuple(by_name[wanted.name] for wanted in start.inputs)
    if len(start.inputs) == len(chosen) == 1 and start.inputs[0].width == chosen[0].width:
        return chosen
    takes, gives = (", ".join(f"{one.name}{list(one.shape)}" for one in inputs) for inputs in (start.inputs, chosen))
    raise InputError(f"The policy of 'init_from' takes {takes}, and the environment gives {gives}.")


def inheritance(plan: Plan) -> str:
    """For the user: what a run takes from `init_from`, and what it does not."""
    assert plan.start
    text = (
        f"From {plan.settings.init_from}: the actor, with its own layers, and its normaliser. Afresh: the critic "
        "(which `network` sizes), the exploration noise, the optimisers, the rate schedule and the step count."
    )
    theirs, ours = plan.start.head, plan.head
    if isinstance(theirs, BoxHead) and isinstance(ours, BoxHead):
        if theirs.squash != ours.squash:
            text += " SAC passes the actor's output through tanh, so its large actions start smaller than they were."
        if not np.allclose(theirs.affine, replace(ours, squash=theirs.squash).affine):
            text += " Its action bounds were not this environment's, so its actions are rescaled."
    return text
