"""The settings below `sac`."""

from typing import Annotated, Literal

from pydantic import Field

from longrein_training.settings.fields import Count, Fraction, Number, Positive, Size, Whole, Word, setting
from longrein_training.settings.schema import AlgorithmSettings


class SACSettings(AlgorithmSettings):
    critic: Annotated[Literal["scalar", "distributional"], Word] = setting(
        "scalar", "scalar learns the mean return; distributional its distribution, on scaled rewards.", fixed=True
    )
    n_step: Annotated[Size, Field(le=100)] = setting(1, "Rewards that a target sums before it bootstraps.", fixed=True)
    batch: Size = setting(256, "Transitions in a gradient step.")
    updates_per_step: Positive = setting(1.0, "Gradient steps for each environment step; may be a fraction.")
    actor_every: Size = setting(1, "The actor and the temperature learn on every n-th gradient step.")
    rollout: Count = setting(1, "Steps of each environment between calls of the compiled update.")
    warmup: Whole = setting(5000, "Steps before learning starts.", fixed=True)
    initial_std: Annotated[Number, Field(ge=0.001, le=5)] | None = setting(
        None, "Initial standard deviation of actions, also in the warm-up. Default: uniform ones.", fixed=True
    )
    hold_noise: Annotated[Size, Field(le=1000)] = setting(
        1, "The most steps that one draw of exploration noise is held for.", fixed=True
    )
    buffer: Count = setting(1_000_000, "Transitions that the replay buffer holds.", fixed=True)
    tau: Fraction = setting(0.005, "Polyak coefficient of the target critics.")
    initial_temperature: Positive = setting(1.0, "Initial entropy coefficient (alpha), then learnt.", fixed=True)
    target_entropy: Number = setting(-1.0, "The entropy that the temperature aims at, for each action dimension.")
    image_shift: Annotated[Fraction, Field(le=0.5)] = setting(
        0.05, "A replayed image is shifted at random by up to this share of its sides."
    )

    @property
    def batch_size(self) -> int:
        return self.batch

    @property
    def n_step_lag(self) -> int:
        return self.n_step - 1

    @property
    def buffer_size(self) -> int:
        return self.buffer
