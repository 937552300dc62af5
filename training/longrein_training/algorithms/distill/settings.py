"""The settings below `distill`."""

from longrein_training.settings.fields import Count, PolicyPath, Positive, Size, setting
from longrein_training.settings.schema import AlgorithmSettings

TEACHER = "distill.teacher"


class DistillSettings(AlgorithmSettings):
    teacher: PolicyPath = setting(
        None, "A run, checkpoint or policy file, whose actions the student learns.", fixed=True
    )
    rollout: Count = setting(32, "Steps of each environment between updates.")
    minibatch: Count = setting(256, "Samples in a gradient step; raised as needed to split a rollout evenly.")
    epochs: Size = setting(4, "Passes over each rollout.")
    noise: Positive = setting(0.1, "On the student's continuous actions, where 1 is half the action range.")

    @property
    def batch_size(self) -> int:
        return self.minibatch
