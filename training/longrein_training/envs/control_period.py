"""Measures the simulated time that a step of an environment takes, through all its wrappers."""

import math
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from copy import deepcopy
from numbers import Real
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import gymnasium
import mujoco

from longrein_base.errors import LongreinError
from longrein_training import process
from longrein_training.envs.loading import held_by
from longrein_training.envs.own_state import OwnState
from longrein_training.health.rule import instability
from longrein_training.user_code import user_code

_EPISODES, _STEPS, _SECONDS = 4, 5, 1.0


class _Step(NamedTuple):
    inner_steps: int  # The steps that the environment behind the wrappers took.
    seconds: float | None


_measured: WeakKeyDictionary[gymnasium.Env[Any, Any], list[_Step]] = WeakKeyDictionary()


def control_period(env: gymnasium.Env[Any, Any]) -> float | None:
    """Give the seconds between actions, or None if they vary or are not known.

    The first call for an environment resets and steps it, so it must come before an episode.
    """
    seconds = [step.seconds or math.nan for step in _steps(env)]
    if not seconds or not all(math.isclose(one, seconds[0], rel_tol=1e-6) for one in seconds):
        return None
    declared = _declared(env.unwrapped) or math.nan  # Unlike a difference of two times, it has no rounding.
    return declared if math.isclose(declared, seconds[0], rel_tol=1e-6) else float(f"{seconds[0]:.9g}")


def step_seconds(env: gymnasium.Env[Any, Any]) -> float:
    """Give the time for which to show a step: the control period, its mean, or else what `render_fps` implies."""
    frame_seconds, steps = 1 / (env.metadata.get("render_fps") or 30), _steps(env) or [_Step(1, None)]
    return control_period(env) or sum(step.seconds or step.inner_steps * frame_seconds for step in steps) / len(steps)


def _steps(env: gymnasium.Env[Any, Any]) -> list[_Step]:
    inner = env.unwrapped
    if getattr(env, "dt_is_exact", False):
        return [_Step(1, _declared(inner))]
    if env is inner and not (_declared(inner) or _clocks(inner)):
        return []
    if env not in _measured:
        _measured[env] = []
        # The environment's faults are for its first check and the health rule to report.
        with (
            process.global_generators_kept(),
            suppress(LongreinError),
            user_code("The environment"),
            OwnState(env).reverted_afterwards(),
        ):
            _measured[env] = _measure(env)
        instability.cause = None
    return _measured[env]


def _measure(env: gymnasium.Env[Any, Any]) -> list[_Step]:
    inner, actions, deadline = env.unwrapped, deepcopy(env.action_space), time.monotonic() + _SECONDS
    calls: Counter[type] = Counter()
    whole: list[_Step] = []
    last: list[_Step] = []  # A wrapper that repeats an action stops early at an episode's end.
    actions.seed(0)
    process.seed_global_generators(0)

    def counted(kind: type, step: Callable[..., object]) -> Callable[..., object]:
        def count_and_step(self: object, *args: object, **kwargs: object) -> object:
            calls[kind] += self is inner
            return step(self, *args, **kwargs)

        return count_and_step

    with ExitStack() as stack:
        for kind in type(inner).__mro__:  # A subclass may repeat the step of its base.
            if "step" in vars(kind) and kind is not gymnasium.Env:
                stack.callback(setattr, kind, "step", vars(kind)["step"])
                kind.step = counted(kind, vars(kind)["step"])  # type: ignore[attr-defined]
        for seed in range(_EPISODES):
            env.reset(seed=seed)
            for _ in range(_STEPS):
                calls.clear()
                before, instability.cause = _clocks(inner), None
                _, _, terminated, truncated, _ = env.step(actions.sample())
                after, count = _clocks(inner), max(calls.values(), default=0)
                if instability.cause:  # MuJoCo has set its clock back.
                    break
                advances = [now - before[path] for path, now in after.items() if now and path in before]
                seconds = max(advances) if advances else count * (_declared(inner) or 0)
                (last if terminated or truncated else whole).append(_Step(count, seconds if seconds > 0 else None))
                if terminated or truncated or (whole[1:] and time.monotonic() > deadline):
                    break
            if seed and whole and time.monotonic() > deadline:
                break
    return whole or (last if all(step.inner_steps == 1 for step in last) else [])


def _declared(inner: object) -> float | None:
    """Read the length of a step that the environment states."""
    # CartPole calls it `tau`, which elsewhere is as likely a torque.
    is_cart_pole = any(kind.__name__ == "CartPoleEnv" for kind in type(inner).__mro__)
    period = getattr(inner, "tau" if is_cart_pole else "dt", None)
    return float(period) if isinstance(period, Real) and not isinstance(period, int) and float(period) > 0 else None


def _clocks(inner: object) -> dict[str, float]:
    """Read the time of each MjData that the environment holds, itself or in one of its attributes."""
    return {path: float(data.time) for path, data in held_by(inner, mujoco.MjData, "data").items()}
