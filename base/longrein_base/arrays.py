"""Aliases for the types of arrays."""

from typing import TYPE_CHECKING, Any, TypeVar

from numpy.typing import NDArray

if TYPE_CHECKING:
    import jax

Array = NDArray[Any]
AnyArray = TypeVar("AnyArray", Array, "jax.Array")  # For code that works on the host and in a compiled function.
