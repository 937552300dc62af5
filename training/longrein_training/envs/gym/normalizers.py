"""Refuses environments that normalise by running statistics, which no policy file would hold."""

import inspect
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.spaces import flatten
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.wrappers import NormalizeObservation, NormalizeReward, TransformObservation

from longrein_base.arrays import Array
from longrein_base.errors import InputError, LongreinError
from longrein_training import process
from longrein_training.envs.loading import Env, module_name, wrappers_of
from longrein_training.envs.own_state import OwnState
from longrein_training.envs.own_state.parts import Part, Parts
from longrein_training.user_code import user_code

_MEAN = re.compile(r"[._'](means?|avg|average|mu|rms)(\b|_)")
_SPREAD = re.compile(r"[._'](var|variance|std|sigma|m2|sumsq|rms)(\b|_)")
# In the environment itself, a curriculum looks just like a normaliser, so only a normaliser's usual names count.
_NORMALIZER = re.compile(r"[._'](rms|normali[sz]er)\b.*[._](mean|var|std)$|[._'](obs|observation)s?_(running_)?mean\b")
_OF_EVERY_WRAPPER = set(vars(gymnasium.Wrapper(gymnasium.Env())))
_STEPS, _SHIFT = 5, 100.0
_OBSERVATIONS = (
    "No policy file would hold them, so an evaluation and a robot would see other observations than training does. "
    "The setting normalize_observations, which is on by default, does that job."
)
_REWARDS = (
    "Every return would then be in a unit that drifts, and not in the task's. "
    "The setting ppo.normalize_rewards, which is on by default, does that job."
)


class _Steps(NamedTuple):
    inner: list[object]  # The observations and rewards that a wrapper got.
    observations: list[object]
    rewards: list[object]


class _Spy(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Records the steps that a wrapper gets, and may add a shift to their observations."""

    def __init__(self, env: Env, steps: list[object], shift: float) -> None:
        super().__init__(env)
        self._steps, self._shift = steps, shift

    def step(self, action: Any) -> Any:
        observation, reward, *rest = self.env.step(action)
        self._steps.append(deepcopy((observation, reward)))
        return self._shifted(observation) if self._shift else observation, reward, *rest

    def _shifted(self, part: Any) -> Any:
        if isinstance(part, dict):
            return {key: self._shifted(value) for key, value in part.items()}
        return part + self._shift if isinstance(part, np.ndarray) and part.dtype.kind == "f" else part

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)


def refuse_normalizers(env: Env, name: str, own: OwnState) -> None:
    """Refuse Gymnasium's normalisers by their class, and others by what they do. One that is frozen may stay."""
    for one in own.objects:  # An environment may also hold a wrapped one as an attribute.
        if isinstance(one, NormalizeObservation | NormalizeReward) and one.update_running_mean:
            raise _refusal(one, name, _OBSERVATIONS if isinstance(one, NormalizeObservation) else _REWARDS)
    for layer in (*wrappers_of(env), env.unwrapped):
        checks = [_harm_of] if any(_named_like_statistics(own.parts, layer)) else []
        if _may_keep_statistics(own.parts, layer):
            checks.append(_harm_under_any_name)
        for check in checks:
            harm = None
            # The environment's faults are for the first check and the health rule to report.
            with own.reverted_afterwards(), suppress(LongreinError), user_code("The environment"):
                harm = check(layer, own)
            if harm:
                raise _refusal(layer, name, harm)


def _may_keep_statistics(parts: Parts, layer: Env) -> bool:
    """Tell whether a layer is a wrapper that runs the user's code, and holds anything but text."""
    is_users = isinstance(layer, gymnasium.Wrapper) and not type(layer).__module__.startswith("gymnasium.")
    entries = (entry for part in parts.within(layer) if isinstance(part.first, dict) for entry in part.first.items())
    holds_data = any(key not in _OF_EVERY_WRAPPER and not isinstance(value, str) for key, value in entries)
    return holds_data and (is_users or isinstance(layer, TransformObservation))


def _harm_under_any_name(layer: Env, own: OwnState) -> str | None:
    """Shift one episode's observations down and up, and see what the wrapper then makes of the next episode.

    A filter or a delay passes the shift on with its sign. A normaliser works against it, in most of the values.
    """
    start = own.save()

    def episode_after(shift: float) -> _Steps:
        _run(layer, own, start, 1, shift)
        return _run(layer, own, own.save(), 2)

    usual, higher = episode_after(0), episode_after(_SHIFT)
    if data_equivalence(usual, higher, exact=True) or not data_equivalence(usual, episode_after(0), exact=True):
        return None
    episodes = episode_after(-_SHIFT), usual, higher
    if not all(data_equivalence(steps.inner, usual.inner, exact=True) for steps in episodes):
        return None  # It changes the task itself, as a curriculum does.
    low, middle, high = np.array([flatten(layer.observation_space, steps.observations[-1]) for steps in episodes])
    return _OBSERVATIONS if np.mean((low > middle) | (high < middle)) > 0.5 else None


def _harm_of(layer: Env, own: OwnState) -> str | None:
    """Find out whether the statistics of another episode change what a layer makes of the very same steps.

    Observations must depend on a mean or a spread, and rewards on a spread: a curriculum may well follow a mean.
    """
    start = own.save()
    _run(layer, own, start, 1)
    others = {path: deepcopy(part.content()[key]) for path, part, key in _statistics(layer)}
    _run(layer, own, start, 2)
    state = own.save()
    usual, again = _run(layer, own, state, 3), _run(layer, own, state, 3)
    if not data_equivalence(usual, again, exact=True):
        return None

    def run_with(statistics: dict[str, Any]) -> _Steps:
        own.restore(state)
        for path, part, key in _statistics(layer):
            if path in statistics:
                part.put(part.content() | {key: deepcopy(statistics[path])})
        steps = _run(layer, own, own.save(), 3)
        return steps if data_equivalence(steps.inner, usual.inner, exact=True) else usual

    if not data_equivalence(run_with(others).observations, usual.observations, exact=True):
        return _OBSERVATIONS
    spreads = {path: value for path, value in others.items() if _SPREAD.search(path)}
    return None if data_equivalence(run_with(spreads).rewards, usual.rewards, exact=True) else _REWARDS


def _run(layer: Env, own: OwnState, state: Array, seed: int, shift: float = 0) -> _Steps:
    """Take a few seeded steps from a saved state. A wrapper gets its observations with `shift` added."""
    own.restore(state)
    process.seed_global_generators(seed)
    actions, steps, is_over = deepcopy(layer.action_space), _Steps([], [], []), True
    actions.seed(seed)
    if isinstance(layer, gymnasium.Wrapper):
        layer.env = _Spy(layer.env, steps.inner, shift)
    try:
        for index in range(_STEPS):
            if is_over:
                layer.reset(seed=seed * _STEPS + index)
            observation, reward, terminated, truncated, _ = layer.step(actions.sample())
            steps.observations.append(deepcopy(observation))
            steps.rewards.append(reward)
            is_over = terminated or truncated
    finally:
        if isinstance(layer, gymnasium.Wrapper):
            layer.env = vars(layer.env)["env"]
    return steps


def _statistics(layer: Env) -> Iterator[tuple[str, Part, Any]]:
    """List the means, variances and the like that a layer holds now, also in objects that it made late."""
    for path, part, key in _named_like_statistics(Parts(layer), layer):
        if not part.is_class_level and isinstance(part.first[key], float | np.ndarray | np.floating):
            yield path, part, key


def _named_like_statistics(parts: Parts, layer: Env) -> Iterator[tuple[str, Part, Any]]:
    """List the path, the part and the key of each of a layer's values that has the name of a statistic."""
    patterns = (_MEAN, _SPREAD) if isinstance(layer, gymnasium.Wrapper) else (_NORMALIZER,)
    for part in parts.within(layer):
        for key in part.first if isinstance(part.first, dict) else ():
            path = f"{part.path}.{key}"
            if any(pattern.search(path) for pattern in patterns):
                yield path, part, key


def _refusal(layer: object, env: str, harm: str) -> InputError:
    kind, place = type(layer).__name__, ""
    if not isinstance(layer, gymnasium.Wrapper):
        return InputError(f"Remove the normaliser from {kind}. It normalises by running statistics. {harm}")
    with suppress(KeyError, OSError, TypeError):  # The module is not known, or has no source.
        module = sys.modules[module_name(env)]
        for number, line in enumerate(inspect.getsource(module).splitlines(), 1):
            if not place and re.search(rf"^(?!\s*(class|import|from)\b)[^#]*\b{kind}\b", line):
                place = f" ({module.__file__}, line {number}: {line.strip()})"
    return InputError(f"Remove the wrapper {kind} from {env}{place}. It normalises by running statistics. {harm}")
