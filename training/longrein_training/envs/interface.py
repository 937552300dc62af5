"""Defines what training sees of any kind of environment. An observation is its groups, flattened side by side."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol

import numpy as np

from longrein_base.arrays import AnyArray, Array
from longrein_policy.heads import Head
from longrein_policy.inputs import Input
from longrein_policy.robot import Part, Robot
from longrein_training.health.rule import DivergedEpisode
from longrein_training.metrics import Totals
from longrein_training.obs.mirror import Mirror
from longrein_training.settings.schema import Settings

if TYPE_CHECKING:
    import jax

EnvMaker = Callable[..., object]  # A user's class or function, which takes the `env_kwargs`.
ActorState = tuple[Any, Any]  # The hidden state and any earlier observations, each [env, size].


@dataclass(frozen=True)
class EnvSpec:
    inputs: tuple[Input, ...]  # The observation's named groups, in order.
    head: Head
    control_period: float | None
    route: str  # For the user: how the environment is run.
    robot: Robot | None = None  # See robot.py.
    measurements: tuple[Part, ...] = ()  # What the observation's groups measure, where the task declares that.
    no_robot: str | None = None  # Why a MuJoCo model's robot has no description.
    summary: str = ""  # What a task says of itself, in its `__str__`.
    on_device: bool = False
    warnings: tuple[str, ...] = ()  # For the user, from the first check.
    has_time_limit: bool = True  # That Longrein knows of.
    uses_global_generators: bool = False  # Whether the first check saw it draw from `random` or `np.random`.
    changes_a_class: bool = False  # Whether it writes a class attribute, which a whole process shares.
    noisy: tuple[Input, ...] = ()  # Groups that an observation has again after `inputs`, with noise for the actor.
    # With `network.symmetric`: the task's mirror, or why it has none that holds.
    mirror: Mirror | str = field(default="only a longrein.MujocoTask has a mirror(obs, action).", compare=False)
    step_seconds: float = field(default=40e-6, compare=False)  # Of one environment: measured, or else a small robot's.
    task: Mapping[str, str] = field(default_factory=dict, compare=False)  # Its identity: see identity/.


class Step(NamedTuple):
    next_obs: Array  # [env, width] float32: what the action led to, also where the episode ended.
    reward: Array  # [env] float64
    terminated: Array  # [env] bool: a true end.
    done: Array  # [env] bool: a true end or a time limit.
    success: Array  # [env] float64, where `done`: whether the episode was a success, or NaN if nothing says.
    obs: Array  # [env, width] float32: what to act on next. Where an episode ended, the new one's first.
    diverged: Mapping[int, DivergedEpisode]  # By environment. Such a step is `done`; see health/rule.py.


class RawRollout(NamedTuple, Generic[AnyArray]):
    """Holds a rollout as it was collected. If that was on the device, it stays there."""

    obs: AnyArray  # [time, env, width]
    episode_start: AnyArray  # [time, env]
    dist_params: AnyArray  # [time, env, the actor's outputs]
    raw_action: AnyArray  # [time, env, head width]: as sampled, before the head maps it into the action space.
    next_obs: AnyArray  # [time, env, width]
    reward: AnyArray  # [time, env]
    terminated: AnyArray  # [time, env]
    done: AnyArray  # [time, env]
    diverged: AnyArray  # [time, env]: the step diverged, or was part of a blow-up, and holds nothing to learn from.


class Acted(NamedTuple):
    obs: "jax.Array"  # With its history, as the rollout keeps it.
    dist_params: "jax.Array"
    raw_action: "jax.Array"
    action: "jax.Array"
    actor_state: ActorState


# The actor's step, which JAX traces. It takes (act_params, obs, actor_state, episode_start, noise).
Act = Callable[[Any, "jax.Array", ActorState, "jax.Array", "jax.Array"], Acted]


class Unrolled(NamedTuple):
    rollout: RawRollout[Array]
    actor_state: ActorState  # After the last step.
    obs: Array  # To act on next.
    success: Array  # [time, env], as in a Step.
    diverged: Sequence[Mapping[int, DivergedEpisode]]  # For each time, as in a Step, but only the rollout's first.


class SavedShard(NamedTuple):
    slots: range  # Which of the trial's environments it had.
    arrays: Mapping[str, Array]

    def overlaps(self, slots: range) -> bool:
        return self.slots.start < slots.stop and slots.start < self.slots.stop


def chosen_envs(saved: Sequence[SavedShard], slots: range, arrays: Sequence[Array]) -> Array:
    """Join one array [env, ...] of each of the saved shards, and give the part that belongs to these slots."""
    first = slots.start - saved[0].slots.start
    return np.concatenate(arrays)[first : first + len(slots)]


class _Envs(Protocol):
    """Steps many environments together. An episode that ends is replaced within the same step."""

    def reset(self) -> Array:
        """Start a new episode in every environment, and return the first observations."""

    def take_metrics(self) -> Totals:
        """Return what the environments have reported since the last call. This is called after each rollout."""

    def save(self) -> dict[str, Array]: ...

    def restore(self, saved: Mapping[str, Array], steps: int) -> dict[int, Array]:
        """Resume in mid-episode at the trial's `steps`. Return the first observations of any that had to restart."""

    def regroup(self, saved: Sequence[SavedShard]) -> dict[str, Array]:
        """Give what these environments would have saved, from the shards among which they were shared out."""

    def close(self) -> None: ...


class HostEnvs(_Envs, Protocol):
    def step(self, actions: Array) -> Step: ...

    def save(self, quick: bool = False) -> dict[str, Array]:
        """Save the environments. A quick save leaves out large state that rewinding one iteration can do without."""


class DeviceEnvs(_Envs, Protocol):
    def unroll(self, act: Act, act_params: object, actor_state: ActorState, noise: Array) -> Unrolled:
        """Collect a rollout, with one step for each row of the noise."""


Envs = HostEnvs | DeviceEnvs


@dataclass(frozen=True)
class EnvRequest:
    settings: Settings
    cpus: int = 1
    maker: EnvMaker | None = None  # Stands in for whatever `env` names.
    subprocesses: bool = True  # Whether environments may run in other processes, which breakpoints do not reach.


@dataclass(frozen=True)
class PreparedEnv:
    spec: EnvSpec
    open: Callable[[int], Envs]  # Takes the trial's seed.
    # Takes the seed, a shard's slots and the number of threads. It can be pickled, and makes an environment anew.
    open_shard: Callable[[int, range, int], Envs]
