"""Every setting, with its type, default and help. docs/settings.md is checked against this file."""

import re
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

_UNITS = {"s": 1, "m": 60, "min": 60, "h": 3600}


def _numeric(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    with suppress(ValueError):
        if isinstance(value, str) and "e" in value.lower():  # pydantic reads the text "1e6" only as a float.
            return float(value)
    return value


def _listed(value: Any) -> Any:
    return value if value is None or isinstance(value, list | tuple) else [value]


def _distinct(values: list[Any]) -> list[Any]:
    if len(set(values)) < len(values):
        raise ValueError("each may be given only once")
    return values


def _whole_above_one(value: float) -> float:
    if value > 1 and value % 1:
        raise ValueError("expected a fraction of one GPU or a whole number")
    return value


def _spelled(value: Any) -> Any:
    return "none" if value is None or value is False else value.lower() if isinstance(value, str) else value


def _interval(value: Any) -> Any:
    if isinstance(value, str) and seconds(value):
        return value
    if isinstance(value, bool | str) or not isinstance(value, int | float) or not 1 <= value < 1e15 or value % 1:
        raise ValueError("expected a duration such as 60s, 5m or 1h, or a whole number of steps")
    return int(value)


def seconds(duration: str) -> float:
    """0 for text that is no duration."""
    match = re.fullmatch(r"(\d+\.?\d*) ?(s|m|min|h)", duration)
    return float(match[1]) * _UNITS[match[2]] if match else 0


Whole = Annotated[int, Field(ge=0, le=10**15), BeforeValidator(_numeric)]
Count = Annotated[int, Field(ge=1, le=10**15), BeforeValidator(_numeric)]
Size = Annotated[int, Field(ge=1, le=2**16), BeforeValidator(_numeric)]
Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_numeric)]
Amount = Annotated[Number, Field(ge=0)]
Positive = Annotated[Number, Field(gt=0)]
Share = Annotated[Number, Field(ge=0, le=1)]
Sizes = Annotated[list[Size], Field(max_length=32), BeforeValidator(_listed)]
Groups = Annotated[list[str], Field(min_length=1), BeforeValidator(_listed)]
Word = BeforeValidator(_spelled)


def setting(default: Any, help: str, fixed: bool = False) -> Any:
    """A fixed setting shapes the saved state, so a resume cannot change it."""
    return Field(default, description=help, json_schema_extra={"fixed": fixed})


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, validate_default=True, coerce_numbers_to_str=True)


class NetworkSettings(Section):
    hidden: Sizes = setting([64, 64], "Widths of the hidden layers.", fixed=True)
    critic_hidden: Sizes | None = setting(None, "The critic's widths, where they differ from `hidden`.", fixed=True)
    activation: Annotated[Literal["tanh", "relu", "elu", "swish", "gelu", "leaky_relu"], Word] = setting(
        "tanh", "After each hidden layer: tanh, relu, elu, swish, gelu or leaky_relu.", fixed=True
    )
    layer_norm: bool = setting(False, "Normalise the critic's first hidden layer.", fixed=True)
    memory: Annotated[Literal["none", "gru", "lstm"], Word] = setting(
        "none", "A recurrent layer after the hidden ones, as wide as the last: none, gru or lstm. PPO only.", fixed=True
    )
    actor_obs: Groups | None = setting(None, "The observation groups that the policy sees. Default: all.", fixed=True)
    critic_obs: Groups | None = setting(None, "The observation groups that the critic sees. Default: all.", fixed=True)
    first_features: Count | None = setting(
        None, "New networks learn from only this many of their features, the first. Default: all.", fixed=True
    )


class PPOSettings(Section):
    rollout: Count = setting(64, "Steps of each environment between updates.")
    minibatch: Count = setting(512, "Samples in a gradient step; raised as needed to split a rollout evenly.")
    epochs: Size = setting(5, "Passes over each rollout.")
    clip: Positive = setting(0.2, "How far the probability ratio may move from 1.")
    gae_lambda: Share = setting(0.95, "The trade between bias (0) and variance (1) in the advantages.")
    entropy: Amount = setting(0.0, "Weight of the entropy bonus.")
    max_grad_norm: Positive = setting(0.5, "Limit on the gradient's norm, for actor and critic separately.")
    initial_std: Positive = setting(0.6, "First exploration noise, where 1 is half the action range.", fixed=True)
    normalize_rewards: bool = setting(True, "Scale rewards by the spread of the discounted returns.", fixed=True)


class SACSettings(Section):
    batch: Size = setting(256, "Transitions in a gradient step.")
    updates_per_step: Positive = setting(1.0, "Gradient steps for each environment step; may be a fraction.")
    actor_every: Size = setting(1, "The actor and the temperature learn on every n-th gradient step.")
    rollout: Count = setting(1, "Steps of each environment between calls of the compiled update.")
    warmup: Whole = setting(5000, "Steps with random actions before learning starts.", fixed=True)
    buffer: Count = setting(1_000_000, "Transitions that the replay buffer holds.", fixed=True)
    tau: Share = setting(0.005, "How fast the target critics follow.")
    initial_temperature: Positive = setting(1.0, "First weight of the entropy, which then tunes itself.", fixed=True)


class CheckpointSettings(Section):
    every: Annotated[int | str, BeforeValidator(_interval)] = setting(
        "60s", "A duration such as 60s, 5m or 1h, or a number of steps."
    )
    keep: Count = setting(3, "How many of the newest good checkpoints are kept.")


class ResourceSettings(Section):
    cpus: Size | Literal["auto"] = setting("auto", "Cores for each trial. auto shares the cluster's among the trials.")
    gpus: Annotated[Amount, Field(le=2**16), AfterValidator(_whole_above_one)] | Literal["auto"] = setting(
        "auto", "GPUs for each trial: 0, a fraction, or a whole number. auto takes up to one if the cluster has any."
    )
    learner_threads: Size = setting(2, "Threads for updates on a CPU. The rounding depends on it, not on the cores.")

    @property
    def devices(self) -> int:
        return 1 if self.gpus == "auto" else max(1, int(self.gpus))


class SweepSettings(Section):
    params: dict[str, Any] = setting(
        {}, "Settings to vary. A list is a grid; {uniform|loguniform|randint|choice: [...]} is drawn.", fixed=True
    )
    samples: Size = setting(1, "Draws for each point of the grid. With Optuna, configurations in all.")
    search: Annotated[Literal["random", "optuna"], Word] = setting("random", "random or optuna.", fixed=True)
    early_stop: Annotated[Literal["none", "asha"], Word] = setting("none", "none or asha.", fixed=True)


class Settings(Section):
    env: str = setting(
        ..., "A Gymnasium id, MODULE:Id-v0, MODULE:NAME for a function or class, or playground:NAME.", fixed=True
    )
    env_kwargs: dict[str, Any] = setting({}, "Arguments for the environment.", fixed=True)
    domain_randomization: bool | str = setting(
        False, "For an MJX environment: true takes Playground's for the task, MODULE:NAME your own.", fixed=True
    )
    algo: Annotated[Literal["ppo", "sac"], Word] = setting("ppo", "ppo or sac.", fixed=True)
    engine: Annotated[Literal["jax", "rllib"], Word] = setting(
        "jax", "jax trains on one node; rllib spreads a trial over many.", fixed=True
    )
    preset: Annotated[Literal["auto", "thrifty", "none"], Word] = setting(
        "auto", "auto is tuned for time, thrifty (SAC only) for few steps; none gives these defaults.", fixed=True
    )
    steps: Count = setting(1_000_000, "Environment steps for each trial, rounded up to a whole iteration.")
    seeds: Annotated[list[Whole], Field(min_length=1), BeforeValidator(_listed), AfterValidator(_distinct)] = setting(
        [0], "Every configuration runs once for each seed."
    )
    num_envs: Size = setting(64, "Environments that are stepped together.", fixed=True)
    lr: Amount = setting(3e-4, "Adam's learning rate.")
    lr_schedule: Annotated[Literal["linear", "constant"], Word] = setting(
        "linear", "linear falls to 0 at `steps`; constant stays."
    )
    gamma: Share = setting(0.99, "The discount.")
    normalize_observations: bool = setting(True, "Standardise observations by running statistics.", fixed=True)
    init_from: str | None = setting(None, "Any SOURCE, whose actor and normaliser the run starts from.", fixed=True)
    network: NetworkSettings = NetworkSettings()
    ppo: PPOSettings = PPOSettings()
    sac: SACSettings = SACSettings()
    rllib: dict[str, Any] = setting({}, "RLlib's own options, such as num_env_runners, for engine=rllib.")
    checkpoint: CheckpointSettings = CheckpointSettings()
    resources: ResourceSettings = ResourceSettings()
    sweep: SweepSettings = SweepSettings()

    def ignores(self, key: str) -> bool:
        """Whether the key belongs to an algorithm that no trial uses."""
        return key.startswith("sac." if self.algo == "ppo" else "ppo.") and "algo" not in self.sweep.params

    @property
    def iteration_steps(self) -> int:
        return self.num_envs * (self.ppo if self.algo == "ppo" else self.sac).rollout


def _fields(section: type[BaseModel], prefix: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, field in section.model_fields.items():
        is_section = isinstance(field.default, Section)
        found |= _fields(type(field.default), f"{name}.") if is_section else {prefix + name: field}
    return found


FIELDS = _fields(Settings)  # By dotted key.
FIXED = {key for key, field in FIELDS.items() if field.json_schema_extra["fixed"]}
SECTIONS = {key.partition(".")[0] for key in FIELDS if "." in key}
