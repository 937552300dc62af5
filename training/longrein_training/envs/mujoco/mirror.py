"""Reads a task's `mirror`, and tests it against the task's own dynamics and rewards."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, chain
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from longrein_base.arrays import Array
from longrein_base.errors import InputError
from longrein_policy.inputs import Input
from longrein_training import process
from longrein_training.envs.mujoco.noise import half_widths
from longrein_training.envs.mujoco.runner import TaskRunner
from longrein_training.envs.own_state import OwnState
from longrein_training.envs.spaces import arrays_of
from longrein_training.envs.tasks.task import MujocoTask
from longrein_training.metrics import REWARD_PREFIX
from longrein_training.obs.mirror import Mirror, Reflection
from longrein_training.obs.statistics import RunningMeanStd
from longrein_training.user_code import describe_error, user_code

_PAIRS, _STEPS = 128, 32
_MAX_VALUES = 1024  # Of an observation. The check's time grows with their square.
_SIGNIFICANT = 6  # Standard errors. A symmetric task exceeds this in a statistic with a chance below 3e-8.
# No real robot is exactly symmetric. Smaller differences than these pass, in units of the standard deviations.
_NOTABLE_MEAN, _NOTABLE_PRODUCT = 0.3, 0.2
# What `__init__` does to the model shows in the statistics.
_NEUTRAL_METHODS = ("__init__", "__str__", "metrics")
_METHODS = (FunctionType, property, staticmethod, classmethod)


class _Signals(NamedTuple):
    values: Array  # [time, simulation, signal]
    reflection: Reflection
    names: list[str]

    @staticmethod
    def joined(*parts: "_Signals") -> "_Signals":
        values, reflections, names = zip(*parts, strict=True)
        return _Signals(np.concatenate(values, -1), Reflection.joined(*reflections), [*chain(*names)])

    @property
    def changes(self) -> "_Signals":
        """Give each signal's change in the step that led to it, which is 0 for the first."""
        names = [f"the change of {name}" for name in self.names]
        return _Signals(np.diff(self.values, axis=0, prepend=self.values[:1]), self.reflection, names)

    @property
    def standard(self) -> "_Signals":
        """Standardise each signal together with its mirror image."""
        rms = self.reflection.pool(RunningMeanStd.create(len(self.names)).update(self.values))
        return self._replace(values=((self.values - rms.mean) / np.where(rms.std, rms.std, 1)).clip(-4, 4).astype("f4"))


def doubt_about_mirror(task: MujocoTask) -> str | None:
    """Say so if a subclass changes what the task does, and only inherits its mirror. Statistics miss a mild bias."""
    classes = type(task).__mro__
    owner = next(kind for kind in classes if "mirror" in vars(kind))
    for kind in classes[: classes.index(owner)]:
        for name, value in vars(kind).items():
            if isinstance(value, _METHODS) and hasattr(owner, name) and name not in _NEUTRAL_METHODS:
                return (
                    f"{kind.__name__} changes {name}(), and only inherits the mirror of {owner.__name__}. If it still "
                    "treats left and right alike, give network.symmetric=true."
                )
    return None


def check_mirror(task: MujocoTask, threads: int = 1) -> Mirror | str:
    """Give the task's mirror if it holds, and otherwise the reason. The task is left as it was."""
    name = type(task).__name__
    if type(task).mirror is MujocoTask.mirror:
        return f"{name} has no mirror(obs, action)."
    with OwnState(task).reverted_afterwards(), process.global_generators_kept():
        try:
            with user_code(f"Running {name} under random actions"):
                runner = TaskRunner(task, 2 * _PAIRS, threads, training=True)
                groups = arrays_of(runner.dry_run())
                if (width := sum(group.size for group in groups)) > _MAX_VALUES:
                    return f"{name} observes {width:,} values, and a mirror can be checked for {_MAX_VALUES:,}."
                mirror = _read(task, groups, task.observe(runner.sim))
                _check_ranges(task, groups, mirror)
                signals = _play(task, runner, groups, mirror)
        except InputError as error:
            return str(error)
    difference = _find_difference(*signals)
    return f"{name} is lopsided, or its mirror() is wrong. Under random actions, {difference}" if difference else mirror


def _read(task: MujocoTask, groups: Sequence[Input], example: Any) -> Mirror:
    """Find where `mirror` puts each value, by giving it values that are all different."""
    ends = list(accumulate(group.size for group in groups))
    spans = {group.name: range(end - group.size, end) for group, end in zip(groups, ends, strict=True)}
    width, action_shape = ends[-1], task.action_space.shape
    labels = np.arange(1.0, width + np.prod(action_shape) + 1)
    probes = np.vstack([labels, np.random.default_rng(0).standard_normal((4, len(labels)))])
    parts = {group.path: probes[:, spans[group.name]].reshape(-1, *group.shape) for group in groups}
    try:
        obs, action = task.mirror(_nested(example, parts), probes[:, width:].reshape(-1, *action_shape).copy())
    except NotImplementedError as error:
        raise InputError(str(error) or "mirror() is not implemented.") from None
    except Exception as error:
        raise InputError(
            f"mirror() failed, or did not give an observation and an action:\n{describe_error(error)}"
        ) from None

    images = []
    for what, image, shape in [
        *((repr(group.name), _pick(group, obs), group.shape) for group in groups),
        ("the action", action, action_shape),
    ]:
        if np.shape(image) != (len(probes), *shape):
            raise InputError(f"mirror() gave {what} the shape {np.shape(image)}, not {(len(probes), *shape)}.")
        images.append(np.reshape(image, (len(probes), -1)))
    found = np.hstack(images)
    source = np.rint(np.abs(np.nan_to_num(found[0]))).clip(1, len(labels)).astype(int) - 1
    sign = np.where(found[0] < 0, np.float32(-1), np.float32(1))
    mirror = Mirror(Reflection(source[:width], sign[:width]), Reflection(source[width:] - width, sign[width:]), spans)

    names, index = _names(mirror), np.arange(len(labels))
    is_copy = np.isclose(found, sign * probes[:, source]).all(0) & ((source < width) == (index < width))
    if not is_copy.all():
        raise InputError(
            f"mirror() may only reorder values and change signs, and does more to {names[is_copy.argmin()]}."
        )
    is_undone = (source[source] == index) & (sign[source] == sign)
    if not is_undone.all():
        raise InputError(f"mirror() is not its own inverse: applied twice, it changes {names[is_undone.argmin()]}.")
    return mirror


def _nested(example: Any, parts: Mapping[tuple[str | int, ...], Array], path: tuple[str, ...] = ()) -> Any:
    """Put copies of the arrays in the form of the example, by their paths."""
    if isinstance(example, Mapping):
        return {key: _nested(part, parts, (*path, key)) for key, part in example.items()}
    return parts[path].copy()


def _pick(group: Input, obs: Any) -> Any:
    try:
        return group.pick(obs)
    except InputError:
        raise InputError(f"mirror() leaves out the observation {group.name!r}.") from None


def _names(mirror: Mirror) -> list[str]:
    """Name each value of the observation, and then of the action."""
    actions = [f"action[{index}]" for index in range(len(mirror.action.source))]
    return [*map(mirror.name_of, range(len(mirror.obs.source))), *actions]


def _check_ranges(task: MujocoTask, groups: Sequence[Input], mirror: Mirror) -> None:
    """Refuse action bounds or noise that differ between the sides."""
    bounds = np.array([task.action_space.low.ravel(), task.action_space.high.ravel()])
    noise = half_widths(task, groups)
    noise_widths = np.concatenate([np.ravel(noise.get(group, np.zeros(group.size))) for group in groups])
    is_alike = np.isclose(mirror.obs.unsigned(noise_widths), noise_widths)
    if not is_alike.all():
        raise InputError(f"the noise of {mirror.name_of(int(is_alike.argmin()))} is not that of its mirror image.")
    is_alike = (np.sort(mirror.action(bounds), 0) == bounds).all(0)
    if not is_alike.all():
        raise InputError(f"the bounds of action[{is_alike.argmin()}] are not those of its mirror image.")


def _play(
    task: MujocoTask, runner: TaskRunner, groups: Sequence[Input], mirror: Mirror
) -> tuple[_Signals, _Signals, _Signals]:
    """Take random actions. Give the observations that they led to, the actions, and the rewards with `terminated`.

    The two simulations of a pair take mirrored actions, so much of what chance does to one side cancels.
    """
    sim, space, rng = runner.sim, task.action_space, np.random.default_rng(0)
    sim.make_rng = lambda: rng
    low, high = space.low.ravel(), space.high.ravel()
    is_bounded = np.isfinite(low) & np.isfinite(high)
    strength = rng.uniform(0.05, 0.6, (_PAIRS, 1))
    ended, steps = np.arange(sim.nsim), []
    for _ in range(_STEPS):
        if ended.size:
            runner.start_episodes(ended, rng)
            sim.time[ended] += rng.uniform(0, 10, len(ended))  # A gait's clock would always start with the same leg.
        share = (1 + strength * rng.uniform(-1, 1, (_PAIRS, len(low)))) / 2
        drawn = (1 - share) * np.where(is_bounded, low, -1) + share * np.where(is_bounded, high, 1)
        action = np.vstack([drawn, mirror.action(drawn)]).clip(low, high)
        reward, terminated, metrics = runner.advance(action.reshape(-1, *space.shape).astype(space.dtype))
        terms = {name: term for name, term in metrics.items() if name.startswith(REWARD_PREFIX)}
        outcomes, observed = terms | {"the reward": reward, "terminated": terminated}, task.observe(sim)
        obs = np.hstack([np.reshape(group.pick(observed), (sim.nsim, group.size)) for group in groups])
        steps.append((obs, action, np.column_stack(list(outcomes.values()))))
        ended = np.union1d(np.flatnonzero(terminated), list(runner.unstable)).astype(int)
    obs, action, outcome = (
        np.nan_to_num(np.array(part, float), posinf=0, neginf=0) for part in zip(*steps, strict=True)
    )
    names, width = _names(mirror), obs.shape[-1]
    return (
        _Signals(obs, mirror.obs, names[:width]),
        _Signals(action, mirror.action, names[width:]),
        _Signals(outcome, Reflection.identity(len(outcomes)), list(outcomes)),
    )


def _find_difference(obs: _Signals, action: _Signals, outcomes: _Signals) -> str | None:
    """Describe a statistic that differs from its mirror image, if there is one."""
    ones = _Signals(np.ones((*obs.values.shape[:2], 1), "f4"), Reflection.identity(1), [""])
    levels, changes = _Signals.joined(ones, obs.standard), obs.changes.standard
    everything = _Signals.joined(obs.standard, changes, action.standard, outcomes.standard)
    if found := _largest_difference(ones, everything, _NOTABLE_MEAN):
        return f"the mean of {found[1]} differs in the mirror."
    if found := _largest_difference(everything, everything):
        what = f"the spread of {found[0]}" if found[0] == found[1] else f"how {found[0]} goes with {found[1]}"
        return f"{what} differs in the mirror."
    # A command or a clock shows only here: it decides which changes are rewarded.
    for name, gain in zip(outcomes.names, np.moveaxis(outcomes.changes.standard.values, -1, 0), strict=True):
        if found := _largest_difference(levels, changes._replace(values=changes.values * gain[..., None])):
            given = f", given {found[0]}," if found[0] else ""
            return f"what {name} makes of {found[1]}{given} differs in the mirror."
    return None


def _largest_difference(first: _Signals, second: _Signals, notable: float = _NOTABLE_PRODUCT) -> tuple[str, str] | None:
    """Name the two signals whose mean product differs most from its mirror image, if notably and beyond chance."""
    total = squares = np.zeros((len(first.names), len(second.names)), "f4")
    for pair in range(_PAIRS):  # They are independent of each other.
        left, right = (one.values[:, pair::_PAIRS].reshape(2 * _STEPS, -1) for one in (first, second))
        difference = (left.T @ right - first.reflection(left).T @ second.reflection(right)) / len(left)
        total, squares = total + difference, squares + np.square(difference)
    sizes = np.abs(total) / _PAIRS * (np.abs(total) > _SIGNIFICANT * np.sqrt(squares))
    row, column = np.unravel_index(sizes.argmax(), sizes.shape)
    return (first.names[row], second.names[column]) if sizes.max() > notable else None
