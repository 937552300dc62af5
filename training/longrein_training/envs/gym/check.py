"""Runs one Gymnasium environment briefly, to refuse what cannot work and to warn of what will mislead."""

import inspect
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from longrein_base.arrays import Array
from longrein_base.errors import InputError
from longrein_policy.inputs import Input
from longrein_training.envs.loading import Env
from longrein_training.envs.own_state import OwnState, Setup
from longrein_training.envs.own_state.unsaved import fingerprints, warnings_of_unsaved
from longrein_training.health.rule import STEPPING, feature_name, may_skip, not_finite, raised
from longrein_training.user_code import user_code

_STEPS, _SECONDS = 20, 1.0
_OLD_API = "That is the old Gym API; see Gymnasium's migration guide."


class Checked(NamedTuple):
    step_seconds: float  # The median.
    warnings: list[str]
    first_step: Setup  # What the environment set up in its first step.


def check_env(env: Env, name: str, inputs: Sequence[Input], skip_errors: bool, own: OwnState | None) -> Checked:
    """Check and time a few random steps. An episode that diverges is no reason to refuse, unless all steps do."""
    actions = deepcopy(env.action_space)  # Seeding must not change a space that the class shares.
    actions.seed(0)
    durations: list[float] = []
    observations: list[Array] = []
    cause, is_over, unsaved, first_step = None, True, {}, {}
    with user_code(f"Checking the environment {name!r}"):
        for attempt in range(_STEPS):
            try:
                if is_over:
                    observations.append(_flatten(inputs, _reset(env, name, attempt), f"{name}.reset()"))
                    if own and not attempt:
                        unsaved = fingerprints(own)
                        own.note_setup()
                    if cause := not_finite(inputs, observations[-1]):
                        continue
                action, start = actions.sample(), time.perf_counter()
                observation, reward, terminated, truncated, _ = _step(env, name, action)
                seconds = time.perf_counter() - start
            except Exception as error:
                if not may_skip(error):
                    raise
                if skip_errors:
                    cause, is_over = raised(error), True
                    continue
                with user_code(STEPPING if durations else f"Checking the environment {name!r}"):
                    raise
            if np.size(reward) != 1 or np.asarray(reward).dtype.kind not in "fiub":
                raise InputError(f"{name}.step() gave the reward {reward!r}, which is not one number.")
            observations.append(_flatten(inputs, observation, f"{name}.step()"))
            cause = not_finite(inputs, observations[-1], np.asarray(reward).item())
            is_over = bool(cause or terminated or truncated)
            if not cause:
                if own and not durations:
                    by_reset = own.setup
                    own.note_setup()
                    first_step = {path: value for path, value in own.setup.items() if by_reset.get(path) != value}
                durations.append(seconds)
            # A class attribute keeps what it counts here, so the number of steps must not depend on the time.
            if sum(durations) >= _SECONDS and not (own and own.changes_a_class()):
                break
    if not durations:
        raise InputError(f"{name} diverged at once in each of {_STEPS} episodes. In the last, {cause}")
    warnings = _bounds_warnings(env, inputs, np.array(observations))
    if own and fingerprints(own):
        with suppress(Exception):  # A replay restores whatever the same seed sets up in the same way again.
            env.reset(seed=0)
        warnings += warnings_of_unsaved(own, unsaved)
    return Checked(float(np.median(durations)), warnings, first_step)


def _reset(env: Env, name: str, seed: int) -> Any:
    # The innermost environment goes first, since a wrapper would unpack a wrong result with a puzzling error.
    for layer in [env] if env is env.unwrapped or seed else [env.unwrapped, env]:
        try:
            result: Any = layer.reset(seed=seed)
        except TypeError:
            if _takes_seed_and_options(env.unwrapped.reset):
                raise
            raise InputError(f"{name}.reset() must take `seed` and `options`. {_OLD_API}") from None
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping | None)):
            raise InputError(f"{name}.reset() must return (observation, info), not just an observation. {_OLD_API}")
    return result[0]


def _takes_seed_and_options(reset: Callable[..., object]) -> bool:
    try:
        inspect.signature(reset).bind(seed=0, options=None)
    except TypeError:
        return False
    return True


def _step(env: Env, name: str, action: Any) -> Any:
    try:
        result: Any = env.step(action)
    except ValueError:  # A wrapper may have failed to unpack the innermost environment's result.
        if env is env.unwrapped or len(result := env.unwrapped.step(env.unwrapped.action_space.sample())) == 5:
            raise
    if not (isinstance(result, tuple) and len(result) == 5):
        raise InputError(f"{name}.step() must return (observation, reward, terminated, truncated, info). {_OLD_API}")
    return result


def _flatten(inputs: Sequence[Input], observation: Any, call: str) -> Array:
    parts = []
    for group in inputs:
        try:
            value = group.pick(observation)
            parts.append(group.encode(value))
            if np.shape(value) != group.shape:  # `encode` takes a batch too.
                raise InputError(f"Input {group.name!r} has shape {np.shape(value)}, not {group.shape}.")
        except InputError as error:
            raise InputError(f"{call} gave an observation outside its space. {error}") from None
    return np.concatenate(parts)


def _bounds_warnings(env: Env, inputs: Sequence[Input], observations: Array) -> list[str]:
    """Warn of the first value in `observations` [step, width] that lies outside its space."""
    ends = np.cumsum([group.width for group in inputs])
    for group, values in zip(inputs, np.split(observations, ends[:-1], 1), strict=True):
        space: Any = env.observation_space
        for key in group.path:
            space = space[key]
        if not isinstance(space, spaces.Box):
            continue
        with np.errstate(over="ignore"):  # Rounded like the observations, so that one on a bound stays there.
            low, high = space.low.astype(np.float32).ravel(), space.high.astype(np.float32).ravel()
        outside = np.argwhere(np.isfinite(values) & ((values < low) | (values > high)))
        if outside.size:
            step, index = outside[0]
            bounds = f"{low[index]:g}..{high[index]:g}"
            return [
                f"{feature_name(group, index)} was {values[step, index]:g}, outside its space's {bounds}. "
                "Training does not use those bounds, but check that the observation is what you mean."
            ]
    return []
