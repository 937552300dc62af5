"""The devices of one node that a trial's environments and batches are split over."""

from typing import Any, TypeVar

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

Tree = TypeVar("Tree")


class Devices:
    def __init__(self, wanted: int, envs: int) -> None:
        """As many of those wanted as are here and share the environments evenly."""
        present = jax.local_devices()[: max(wanted, 1)]
        self.count = max(count for count in range(1, len(present) + 1) if envs % count == 0)
        self._mesh = Mesh(present[: self.count], ("env",))

    def split(self, tree: Tree, axis: int = 0) -> Tree:
        """Within compiled code: each device holds a part of this axis."""
        return self._lay_out(tree, *[None] * axis, "env")

    def whole(self, tree: Tree) -> Tree:
        """Within compiled code: each device holds a copy."""
        return self._lay_out(tree)

    def _lay_out(self, tree: Tree, *axes: Any) -> Tree:
        if self.count == 1:
            return tree
        return jax.lax.with_sharding_constraint(tree, NamedSharding(self._mesh, PartitionSpec(*axes)))
