"""Replaces `mjx.Data` on native physics and on Warp with one simulation's fields, without any scratch space."""

import traceback
from enum import IntFlag
from pathlib import Path
from typing import Any, Self

import jax
from mujoco import mjx

from longrein_base.errors import InputError

Fields = dict[str, Any]  # Arrays by their names in `mjx.Data` or `mjx.Model`.

# The fields that a step depends on.
STATE_FIELDS = (
    *("time", "qpos", "qvel", "act", "history", "qacc_warmstart", "plugin_state", "plastic"),
    *("ctrl", "qfrc_applied", "xfrc_applied", "eq_active", "mocap_pos", "mocap_quat", "userdata"),
)
OVERFLOW = "overflow"  # What Warp has run out of in this episode, as flags of `Room`.
_NOT_COMPUTED = ("_impl", "qfrc_inverse")
DERIVED_FIELDS = tuple(field.name for field in mjx.Data.fields() if field.name not in (*STATE_FIELDS, *_NOT_COMPUTED))
_MJX_FIELDS = {field.name for kind in (mjx.Data, mjx.DataJAX) for field in kind.fields()}


class Room(IntFlag):
    """The kinds of room that Warp can run out of. It then drops contacts or constraints."""

    FIXED = 1  # A limit that is built in, such as the contacts between a geom and a height field.
    CONTACTS = 2
    CONSTRAINTS = 4
    SENSOR_MATCHES = 8


def combined_room(flags: jax.Array) -> Any:
    """Give the flags of `Room` that any element has. XLA has no bitwise reduction across devices."""
    return sum(int(room) * (flags & int(room)).any() for room in Room)


class UnsupportedError(InputError):
    """The task needs something that only MJX's own JAX physics gives."""

    def __init__(self, need: str) -> None:
        super().__init__(f"The task {need}, which only physics=jax can serve.")


class Usage:
    """Records what a task asks of the physics while it is traced."""

    def __init__(self) -> None:
        self.fields = {"qacc"}  # The health rule reads it.
        self.limits: dict[str, int] = {}  # Warp's contact limits, as the task gives them to `make_data`.
        self.has_stepped = False


@jax.tree_util.register_pytree_with_keys_class
class SlimData:
    def __init__(self, fields: Fields, usage: Usage) -> None:
        self._fields, self._usage = fields, usage

    def __getattr__(self, name: str) -> Any:
        if name not in _MJX_FIELDS and name != OVERFLOW:
            raise AttributeError(f"'Data' object has no attribute {name!r}")
        self._use(name)
        return self._fields[name]

    def __getitem__(self, index: Any) -> Self:
        return jax.tree.map(lambda array: array[index], self)

    @property
    def impl(self) -> mjx.Impl:
        return mjx.Impl.JAX

    def replace(self, **fields: Any) -> Self:
        for name in fields:
            self._use(name)
        return type(self)(self._fields | fields, self._usage)

    def tree_replace(self, fields: Fields) -> Self:
        return self.replace(**fields)

    def where(self, done: jax.Array, other: Self) -> Self:
        return jax.tree.map(lambda kept, new: jax.numpy.where(done, new, kept), self, other)

    bind = mjx.Data.bind

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[tuple[str, ...], Usage]]:
        """Flatten with the keys of `mjx.Data`, so that a checkpoint's names are the same for every simulator."""
        names = tuple(sorted(self._fields))
        return [(jax.tree_util.GetAttrKey(name), self._fields[name]) for name in names], (names, self._usage)

    @classmethod
    def tree_unflatten(cls, static: tuple[tuple[str, ...], Usage], arrays: Any) -> Self:
        names, usage = static
        return cls(dict(zip(names, arrays, strict=True)), usage)

    def _use(self, name: str) -> None:
        if name not in self._fields:
            call = _mjx_call()
            raise UnsupportedError(f"calls mjx.{call}" if call else f"uses data.{name}")
        self._usage.fields.add(name)


def _mjx_call() -> str | None:
    """Name the public function of MJX that is on the stack, if there is one."""
    inside = (frame for frame in traceback.extract_stack() if Path(frame.filename).is_relative_to(mjx.__path__[0]))
    return next((frame.name for frame in inside if hasattr(mjx, frame.name)), None)
