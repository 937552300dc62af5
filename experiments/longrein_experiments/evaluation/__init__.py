"""Seeded episodes in parallel, here or on Ray, with scores, videos and a page."""

from longrein_experiments.evaluation.job import evaluate
from longrein_experiments.evaluation.scores import Evaluation

__all__ = ["Evaluation", "evaluate"]
