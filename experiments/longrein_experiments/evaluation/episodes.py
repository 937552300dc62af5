"""Runs one seeded episode of a policy in a Gymnasium environment."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal

import gymnasium

from longrein_base.errors import InputError, LongreinError
from longrein_policy.heads import ChoiceHead, Head
from longrein_policy.inputs import Input
from longrein_policy.policy import Policy
from longrein_training.envs.guarded import Guarded
from longrein_training.envs.loading import held_by, wrappers_of
from longrein_training.envs.spaces import head_of, inputs_of, names_in
from longrein_training.metrics import MetricLog, Totals, episode_success, totals_of

Ending = Literal["terminated", "truncated", "cut", "diverged"]  # "cut" is our own limit, not the environment's.
_ENDLESS_LIMIT = 10_000  # Steps, where the environment declares no longer time limit.
_LIMIT_NAME = re.compile(r"_?(max_(episode_)?steps|(max_)?episode_length|horizon|(step|episode|time)_limit)")


@dataclass(frozen=True)
class Episode:
    seed: int
    total_reward: float
    length: int
    ending: Ending
    success: float | None  # From the last step's `info`, if that reports it.
    metrics: Totals  # The sums of the numbers in every step's `info`.
    cause: str | None = None  # Why it diverged.


def run_episode(
    policy: Policy,
    env: gymnasium.Env[Any, Any],
    seed: int,
    max_steps: int | None,
    on_step: Callable[[bool], None] = lambda last: None,
    skip_errors: bool = False,
) -> Episode:
    """Run one episode. `on_step` is called after the reset and each step, with whether it is the last.

    Without `max_steps`, it lasts as long as the environment declares. One that diverges keeps what it had earned.
    """
    guarded, log = Guarded(env, policy.inputs, skip_errors), MetricLog()
    state, is_over, terminated, done, info = None, False, False, False, None
    try:
        guarded.reset(seed)
        if guarded.bad_start:
            return Episode(seed, 0, 0, "diverged", None, {}, guarded.bad_start)
        limit = max_steps or _ENDLESS_LIMIT
        on_step(is_over)
        while not is_over:
            action, state = policy.step_features(guarded.obs, state)
            _, _, terminated, done, info = guarded.step(action)
            if guarded.diverged:
                metrics, cause = totals_of(log.take()), guarded.diverged.cause
                return Episode(seed, guarded.total_reward, guarded.length, "diverged", None, metrics, cause)
            log.add_info(info)
            if guarded.length == _ENDLESS_LIMIT and not max_steps:
                limit = _step_limit(env)
            is_over = done or guarded.length >= limit
            on_step(is_over)
    except InputError as error:
        raise LongreinError(f"The observation at step {guarded.length} of seed {seed} is unusable. {error}") from None
    ending: Ending = "terminated" if terminated else "truncated" if done else "cut"
    reported = episode_success(info)
    success = reported if math.isfinite(reported) else None
    return Episode(seed, guarded.total_reward, guarded.length, ending, success, totals_of(log.take()))


def _step_limit(env: gymnasium.Env[Any, Any]) -> int:
    """Find the longest time limit that the environment, its task or a wrapper declares, or else our own."""
    longest = _ENDLESS_LIMIT
    for holder in [*wrappers_of(env), env.unwrapped, *held_by(env.unwrapped, object, "spec", "task").values()]:
        for name in filter(_LIMIT_NAME.fullmatch, map(str, holder if isinstance(holder, Mapping) else dir(holder))):
            limit = holder.get(name) if isinstance(holder, Mapping) else getattr(holder, name, None)
            if isinstance(limit, Real) and math.isfinite(limit):
                longest = max(longest, math.ceil(float(limit)))
    return longest


def check_fit(policy: Policy, env: gymnasium.Env[Any, Any]) -> None:
    """Refuse a policy that cannot act in the environment. It may read only a part of the observation."""
    names = names_in(env.observation_space)
    inputs = inputs_of(env.observation_space, only=[spec.name for spec in policy.inputs])
    offered = {spec.name: _describe(spec) for spec in inputs}
    misfit = f"The policy does not fit {policy.env}"
    for spec in policy.inputs:
        if spec.name not in offered:
            raise InputError(f"{misfit}: it reads {spec.name!r}, and the environment gives {', '.join(names)}.")
        if _describe(spec) != offered[spec.name]:
            raise InputError(
                f"{misfit}: its {spec.name!r} is {_describe(spec)}, and the environment's is {offered[spec.name]}."
            )
    gives, takes = _describe(policy.head), _describe(head_of(env.action_space, "clip"))
    if gives != takes:
        raise InputError(f"{misfit}: its action is {gives}, and the environment's is {takes}.")


def _describe(part: Input | Head) -> str:
    if isinstance(part, Input | ChoiceHead) and part.categories:
        ranges = ", ".join(f"{low}..{low + n - 1}" for low, n in zip(part.start, part.categories, strict=True))
        return f"discrete ({ranges})" + (f" of shape {part.shape}" if part.shape else "")
    return f"continuous of shape {part.shape}"
