"""The settings that all algorithms share, with their types, defaults and help."""

from itertools import pairwise
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, Field

from longrein_policy.history import MAX_HISTORY
from longrein_training.settings.fields import (
    Convolutions,
    Count,
    Duration,
    Fraction,
    Groups,
    Interval,
    NonNegative,
    PolicyPath,
    Schedule,
    Section,
    Seeds,
    Size,
    Sizes,
    Word,
    setting,
)
from longrein_training.settings.watching import Column, EvaluateSettings, Trackers

MAX_AUTO_CPUS = 16  # With more threads, a step of 64 simulations is too short to share out.
_PRODUCTS_PER_THREAD = 2**23  # In a forward pass. With fewer, handing the work over takes as long as doing it.
DEFAULT_CONV = [[16, 8, 4], [32, 3, 2]]
SectionType = TypeVar("SectionType", bound=Section)


def _whole_above_one(value: float) -> float:
    if value > 1 and value % 1:
        raise ValueError("expected a fraction of one GPU or a whole number")
    return value


class AlgorithmSettings(Section):
    """What the section of every algorithm has."""

    rollout: int  # Steps of each environment in an iteration.

    @property
    def buffer_size(self) -> int:
        """Count the transitions that are kept between iterations, by the section's setting `buffer`."""
        return 0

    @property
    def batch_size(self) -> int:
        """Count the samples in a gradient step, for the check of memory."""
        return 0

    @property
    def n_step_lag(self) -> int:
        """Count the steps that a transition waits for before it enters that buffer."""
        return 0

    @property
    def kl_target(self) -> float | None:
        """Give the value that the metric `kl` should stay near, by the section's setting `target_kl`."""
        return None

    def takes_one_step(self, samples: int) -> bool:
        """Tell whether an iteration with this many samples has a single gradient step."""
        return False


class NetworkSettings(Section):
    hidden: Sizes = setting([64, 64], "Widths of the hidden layers.", fixed=True)
    critic_hidden: Sizes | None = setting(None, "The critic's widths, where they differ from `hidden`.", fixed=True)
    conv: Convolutions | None = setting(
        None,
        "[channels, kernel, stride] for each convolution over an image; [] flattens images. "
        f"Default: {DEFAULT_CONV}, for uint8 images only.",
        fixed=True,
    )
    activation: Annotated[Literal["tanh", "relu", "elu", "swish", "gelu", "leaky_relu"], Word] = setting(
        "tanh", "After each hidden layer: tanh, relu, elu, swish, gelu or leaky_relu.", fixed=True
    )
    layer_norm: bool = setting(False, "Normalise the critic's first hidden layer.", fixed=True)
    memory: Annotated[Literal["none", "gru", "lstm"], Word] = setting(
        "none", "A recurrent layer after the hidden ones, as wide as the last: none, gru or lstm. Not SAC.", fixed=True
    )
    history: Annotated[Size, Field(le=MAX_HISTORY)] = setting(
        1, "The policy sees this many of the last observations, and keeps them in its own state.", fixed=True
    )
    symmetric: bool | Literal["auto"] = setting(
        False, "Tie left and right weights by the task's `mirror`. auto does so only if the task is symmetric."
    )
    actor_obs: Groups | None = setting(
        None, "The observation groups that the policy sees. Default: all but those named privileged*.", fixed=True
    )
    critic_obs: Groups | None = setting(None, "The observation groups that the critic sees. Default: all.", fixed=True)
    first_features: Count | Literal["state"] | None = setting(
        None,
        "New networks use only the first N features of the observation. state counts the positions and velocities of "
        "one of Gymnasium's MuJoCo tasks. Default: all.",
        fixed=True,
    )

    @property
    def feature_limit(self) -> int | None:
        """Give `first_features` of a trial, for which `state` has been counted."""
        assert self.first_features != "state"
        return self.first_features

    @property
    def critic_widths(self) -> list[int]:
        return self.hidden if self.critic_hidden is None else self.critic_hidden


class HealthSettings(Section):
    max_diverged: Fraction = setting(0.2, "The trial fails if more than this share of its recent episodes diverge.")
    skip_errors: bool = setting(
        False, "An exception in the environment ends only its episode, which counts as diverged."
    )
    hang_timeout: Duration = setting("2m", "A trial is restarted if one call of its environment takes this long.")


class CheckpointSettings(Section):
    every: Interval = setting("60s", "How often to save: a duration such as 60s, 5m or 1h, or a number of steps.")
    keep: Count = setting(3, "How many of the newest good checkpoints are kept, beside each stage's last.")


class ResourceSettings(Section):
    cpus: Size | Literal["auto"] = setting("auto", "Cores for each trial. auto shares the cluster's among the trials.")
    gpus: Annotated[NonNegative, Field(le=2**16), AfterValidator(_whole_above_one)] | Literal["auto"] = setting(
        "auto", "GPUs for each trial: 0, a fraction, or a whole number. auto takes up to one if the cluster has any."
    )
    workers: Size | Literal["auto"] = setting(
        "auto", "Processes that collect rollouts. auto takes one for each shard, if there are enough cores."
    )
    learner_threads: Size | Literal["auto"] = setting(
        "auto",
        "Threads for updates on a CPU. Rounding depends on this, not on the cores. auto takes 2, and up to one for "
        "each shard if the networks and the batch are large.",
    )

    @property
    def devices(self) -> int:
        return 1 if self.gpus == "auto" else max(1, int(self.gpus))


class SweepSettings(Section):
    params: dict[str, Any] = setting(
        {}, "Settings to vary. A list is a grid; {uniform|loguniform|randint|choice: [...]} is drawn.", fixed=True
    )
    samples: Size = setting(1, "Draws for each point of the grid. With Optuna, the number of configurations.")
    search: Annotated[Literal["random", "optuna"], Word] = setting("random", "random or optuna.", fixed=True)
    early_stop: Annotated[Literal["none", "asha"], Word] = setting("none", "none or asha.", fixed=True)


class LegacySettings(Section):
    """Older rules that a stored run keeps, as its arrays' shapes or scales need them. Only migrations.py sets these."""

    # From format 1.
    actor_sees_privileged: bool = False  # Unless the environment is on the device.
    stores_unread_obs: bool = False  # Rows also hold the groups that neither network sees.
    inherited_normalizer_adapts: bool = False  # The stored actor has followed statistics that went on moving.
    # From format 2.
    crops_images: bool = False  # A kernel keeps its size, even if it then misses an image's last rows and columns.
    obs_epsilon: float = 0  # Added to the variance of each observation. The stored actor was trained with that scale.
    unscaled_scalar_critic: bool = False  # The stored critic holds values in the rewards' own unit.

    @property
    def began_in_format_1(self) -> bool:
        return self.stores_unread_obs


class Settings(Section):
    """The settings of a run or a trial. configure/keys.py adds a section for each algorithm in the registry."""

    env: str = setting(
        ..., "A Gymnasium id, MODULE:Id-v0, MODULE:NAME for a function or class, or playground:NAME.", fixed=True
    )
    env_kwargs: dict[str, Any] = setting({}, "Arguments for the environment.")
    domain_randomization: bool | str = setting(
        False, "For an MJX environment: true takes Playground's for the task, MODULE:NAME your own.", fixed=True
    )
    physics: Annotated[Literal["auto", "warp", "jax", "native"], Word] = setting(
        "auto", "What simulates an MJX environment: warp, jax or native. auto takes the fastest for the hardware."
    )
    episode_limit: Count | None = setting(
        None, "For an MJX environment: a shorter time limit for training alone, so that more episodes start."
    )
    algo: str  # configure/keys.py gives it the registry's names.
    engine: Annotated[Literal["jax", "rllib"], Word] = setting(
        "jax", "jax is Longrein's own, and rllib runs RLlib's algorithms.", fixed=True
    )
    preset: Annotated[str, Word] = setting(
        "auto",
        "auto is tuned for wall time, and thrifty (SAC) for few steps. gpu (PPO) has Playground's own settings, "
        "and auto takes it on a GPU. none applies no preset.",
        fixed=True,
    )
    steps: Count = setting(1_000_000, "Environment steps for each trial, rounded up to a whole iteration.")
    stages: Schedule = setting(
        [], "Other settings for the first steps, as in [{until: 1M, env_kwargs.wind: 0}]. Each ends at its `until`."
    )
    seeds: Seeds = setting([0], "Every configuration runs once for each seed. 0-4 is a range.")
    num_envs: Size = setting(64, "Environments that are stepped together.", fixed=True)
    optimizer: Annotated[Literal["adam", "soap"], Word] = setting(
        "adam", "adam, or soap, whose gradient steps cost more and achieve more.", fixed=True
    )
    lr: NonNegative = setting(3e-4, "The optimiser's learning rate.")
    shards: Size = setting(1, "Equal groups of the environments, each of which can run on a core or a node of its own.")
    overlap: bool = setting(False, "Collect the next rollout during the update, with the policy from before it.")
    lr_schedule: Annotated[Literal["linear", "constant", "adaptive"], Word] = setting(
        "linear", "linear falls to 0 at `steps`; constant stays; adaptive holds PPO's KL near `ppo.target_kl`."
    )
    gamma: Fraction = setting(0.99, "The discount.")
    normalize_observations: bool = setting(True, "Standardise observations by running statistics.", fixed=True)
    init_from: PolicyPath = setting(None, "A run, checkpoint or policy file, whose actor this starts from.", fixed=True)
    network: NetworkSettings = NetworkSettings()
    rllib: dict[str, Any] = setting({}, "RLlib's own options, such as num_env_runners, for engine=rllib.")
    health: HealthSettings = HealthSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    evaluate: EvaluateSettings = EvaluateSettings()
    objective: Column = setting("return_mean", "The metric that ranks policies. A leading minus sign minimises it.")
    track: Trackers = setting([], "Trackers that the run is sent to: mlflow, wandb or both.")
    resources: ResourceSettings = ResourceSettings()
    sweep: SweepSettings = SweepSettings()
    legacy: LegacySettings = LegacySettings()

    def section(self, kind: type[SectionType]) -> SectionType:
        """Give an algorithm's own settings, as in `settings.section(PPOSettings)`."""
        return next(value for value in vars(self).values() if type(value) is kind)

    @property
    def algorithm(self) -> AlgorithmSettings:
        """Give the section of the algorithm that `algo` names."""
        return getattr(self, self.algo)

    @property
    def asked_physics(self) -> str:
        """Give `physics`, or jax if that is auto and Playground's own argument `impl` asks for JAX."""
        return "jax" if self.physics == "auto" and self.env_kwargs.get("impl") == "jax" else self.physics

    @property
    def learner_threads(self) -> int:
        """Give the size of XLA's thread pool. It follows from the experiment alone, since it changes the rounding."""
        if self.resources.learner_threads != "auto":
            return self.resources.learner_threads
        weights = sum(inputs * outputs for inputs, outputs in pairwise(self.network.critic_widths))
        return max(2, min(self.shards, MAX_AUTO_CPUS, self.algorithm.batch_size * weights // _PRODUCTS_PER_THREAD))

    def stage_at(self, steps: int) -> int:
        """Count the `stages` that have ended after so many steps."""
        return sum(stage["until"] <= steps for stage in self.stages)

    def stage_before(self, steps: int) -> int:
        """Count the `stages` that had ended when the iteration began that led to so many steps."""
        return self.stage_at(steps - self.iteration_steps)

    @property
    def iteration_steps(self) -> int:
        return self.num_envs * self.algorithm.rollout
