"""Places arrays on a node's devices, so that the algorithms need not know of them."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from longrein_training.settings.schema import Settings

Tree = TypeVar("Tree")


class Devices:
    """The devices of one node that a trial's environments and minibatches are split over."""

    def __init__(self, settings: Settings) -> None:
        """Take as many of the wanted devices as are here and can share the environments evenly."""
        present = jax.local_devices()[: settings.resources.devices]
        self.count = max(count for count in range(1, len(present) + 1) if settings.num_envs % count == 0)
        self._mesh = Mesh(present[: self.count], ("env",))

    def put(self, tree: Tree) -> Tree:
        """Give each device a copy of host arrays, which an update may overwrite."""
        sharding = NamedSharding(self._mesh, PartitionSpec()) if self.count > 1 else None
        return jax.device_put(tree, sharding, may_alias=False)

    def shard(self, tree: Tree, axis: int = 0) -> Tree:
        """Split an axis of the arrays over the devices, within compiled code."""
        return self._constrain(tree, *[None] * axis, "env")

    def replicate(self, tree: Tree) -> Tree:
        """Give each device a copy of the arrays, within compiled code."""
        return self._constrain(tree)

    def _constrain(self, tree: Tree, *axes: str | None) -> Tree:
        if self.count == 1:
            return tree
        return jax.lax.with_sharding_constraint(tree, NamedSharding(self._mesh, PartitionSpec(*axes)))


def full_precision(physics: Callable[..., Any]) -> Callable[..., Any]:
    """Keep physics in float32. From Ampere on, a GPU would round to TF32, which is too coarse for a contact solver."""

    def precise(*arguments: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return physics(*arguments)

    return precise
