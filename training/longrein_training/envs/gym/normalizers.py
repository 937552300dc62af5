"""Refusing wrappers that normalise by running statistics, which no policy file would hold."""

import inspect
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from typing import Any
from unittest.mock import patch

import gymnasium
import numpy as np
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.wrappers import NormalizeObservation, NormalizeReward

from longrein_base.arrays import Array
from longrein_base.errors import InputError, LongreinError
from longrein_training import process
from longrein_training.envs.loading import Env, module_name, wrappers_of
from longrein_training.envs.own_state import OwnState
from longrein_training.user_code import user_code

_STATISTIC = re.compile(r"(^|_)(means?|avg|average|mu|var|variance|std|sigma|m2|sumsq|rms)(_|$)")
_STEPS = 5
_OBSERVATIONS = (
    "No policy file would hold them, so an evaluation and a robot would see other observations than training does. "
    "The setting normalize_observations, which is on by default, does that job."
)
_REWARDS = (
    "Every return would then be in a unit that drifts, and not in the task's. "
    "The setting ppo.normalize_rewards, which is on by default, does that job."
)


def refuse_normalizers(env: Env, name: str, own: OwnState) -> None:
    """Gymnasium's are known by their class, and others by what they do. One whose statistics are frozen may stay."""
    for one in own.objects:  # An environment may also hold a wrapped one as an attribute.
        if isinstance(one, NormalizeObservation | NormalizeReward) and one.update_running_mean:
            raise _refusal(one, name, _OBSERVATIONS if isinstance(one, NormalizeObservation) else _REWARDS)
    for wrapper in wrappers_of(env):
        harm = None
        if not type(wrapper).__module__.startswith("gymnasium.") and any(_statistics(wrapper, numbers_only=False)):
            # The environment's faults are for the first check and the health rule to report.
            with own.reverted_afterwards(), suppress(LongreinError), user_code("The environment"):
                harm = _harm_of(wrapper, own)
        if harm:
            raise _refusal(wrapper, name, harm)


def _harm_of(wrapper: gymnasium.Wrapper[Any, Any, Any, Any], own: OwnState) -> str | None:
    """Find out whether the statistics of another episode change what the wrapper makes of the very same steps."""
    start = own.save()
    _play(wrapper, own, start, 1)
    others = {path: deepcopy(holder[key]) for path, holder, key in _statistics(wrapper)}
    _play(wrapper, own, start, 2)
    state = own.save()
    for path, holder, key in _statistics(wrapper):
        holder[key] = others.get(path, holder[key])
    mixed = own.save()
    usual, again, changed = (_play(wrapper, own, one, 3) for one in (state, state, mixed))
    if data_equivalence(usual, again, exact=True) and data_equivalence(usual[0], changed[0], exact=True):
        for index, harm in ((1, _OBSERVATIONS), (2, _REWARDS)):
            if not data_equivalence(usual[index], changed[index], exact=True):
                return harm
    return None


def _play(wrapper: Any, own: OwnState, state: Array, seed: int) -> tuple[tuple[Any, ...], ...]:
    """Give the observations and rewards that the wrapper gets, its own observations, and its own rewards."""
    own.restore(state)
    process.seed_global_generators(seed)
    actions, inner_step, inner, outer = deepcopy(wrapper.action_space), wrapper.env.step, [], []
    actions.seed(seed)

    def recorded_step(action: object) -> object:
        inner.append(deepcopy((result := inner_step(action))[:2]))
        return result

    with patch.object(wrapper.env, "step", recorded_step):
        is_over = True
        for index in range(_STEPS):
            if is_over:
                wrapper.reset(seed=seed * _STEPS + index)
            observation, reward, terminated, truncated, _ = wrapper.step(actions.sample())
            outer.append(deepcopy((observation, reward)))
            is_over = terminated or truncated
    return tuple(inner), *zip(*outer, strict=True)


def _statistics(wrapper: object, numbers_only: bool = True) -> Iterator[tuple[str, dict[str, Any], str]]:
    """List the means, variances and the like that a wrapper holds, itself or in an object such as a RunningMeanStd."""
    helpers = {name: one for name, one in vars(wrapper).items() if not isinstance(one, gymnasium.Env | type)}
    for name, one in {"": wrapper, **helpers}.items():
        holder = one if isinstance(one, dict) else getattr(one, "__dict__", {})
        names = [*holder, *(() if numbers_only or name else dir(type(wrapper)))]
        for key in names:
            is_named = _STATISTIC.search(f"{name}_{key}")
            if is_named and (not numbers_only or isinstance(holder[key], float | np.ndarray | np.floating)):
                yield f"{name}.{key}", holder, key


def _refusal(wrapper: object, env: str, harm: str) -> InputError:
    kind, place = type(wrapper).__name__, ""
    with suppress(KeyError, OSError, TypeError):  # The module is not known, or has no source.
        module = sys.modules[module_name(env)]
        for number, line in enumerate(inspect.getsource(module).splitlines(), 1):
            if not place and re.search(rf"^(?!\s*(class|import|from)\b)[^#]*\b{kind}\b", line):
                place = f" ({module.__file__}, line {number}: {line.strip()})"
    return InputError(f"Remove the wrapper {kind} from {env}{place}. It normalises by running statistics. {harm}")
