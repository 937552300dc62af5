"""Proximal policy optimisation (Schulman et al., 2017)."""

from longrein_training.algorithms.ppo.gpu_preset import gpu_preset
from longrein_training.algorithms.ppo.settings import PPOSettings
from longrein_training.algorithms.protocol import AlgorithmSpec

SPEC = AlgorithmSpec(
    f"{__name__}.algorithm:PPO",
    PPOSettings,
    discrete_actions=True,
    unbounded_actions=True,
    recurrent=True,
    several_devices=True,
    actor_metrics=("actor_loss", "entropy", "kl"),
    gpu_preset=gpu_preset,
)
