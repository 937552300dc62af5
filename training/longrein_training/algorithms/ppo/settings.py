"""The settings below `ppo`."""

from typing import Annotated, Literal

from longrein_training.settings.fields import Count, Fraction, NonNegative, Positive, Size, Word, setting
from longrein_training.settings.schema import AlgorithmSettings


class PPOSettings(AlgorithmSettings):
    rollout: Count = setting(64, "Steps of each environment between updates.")
    minibatch: Count = setting(512, "Samples in a gradient step; raised as needed to split a rollout evenly.")
    epochs: Size = setting(5, "Passes over each rollout.")
    clip: Positive = setting(0.2, "How far the probability ratio may move from 1.")
    target_kl: Positive = setting(0.01, "The KL that lr_schedule=adaptive aims at. A far higher one gets a warning.")
    gae_lambda: Fraction = setting(0.95, "The trade between bias (0) and variance (1) in the advantages.")
    entropy: NonNegative = setting(0.0, "Weight of the entropy bonus.")
    max_grad_norm: Positive = setting(0.5, "Limit on the gradient norm of actor and critic each, or with brax of both.")
    initial_std: Positive = setting(0.6, "Initial standard deviation of actions; 1 is half their range.", fixed=True)
    normalize_rewards: bool = setting(True, "Scale rewards by the spread of the discounted returns.", fixed=True)
    objective: Annotated[Literal["standard", "brax"], Word] = setting(
        "standard", "standard, or brax: the loss and the tanh of Brax's PPO, which preset=gpu takes.", fixed=True
    )
    unroll: Count = setting(20, "With objective=brax: the consecutive steps over which advantages are estimated.")
    reward_scale: Positive = setting(1.0, "With objective=brax: a factor for the rewards.", fixed=True)

    @property
    def batch_size(self) -> int:
        return self.minibatch

    @property
    def kl_target(self) -> float:
        return self.target_kl

    def takes_one_step(self, samples: int) -> bool:
        return self.epochs == 1 and samples < 2 * self.minibatch
