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

    def sharding(self, axis: int | None) -> NamedSharding | None:
        """Describe arrays that are split along an axis, or with None whole on each device. One device needs none."""
        return NamedSharding(self._mesh, _along(axis)) if self.count > 1 else None

    def put(self, tree: Tree) -> Tree:
        """Give each device a copy of host arrays, which an update may overwrite."""
        return jax.device_put(tree, self.sharding(None), may_alias=False)

    def split(self, tree: Tree, axis: int | None = 0) -> Tree:
        """Give each device its part of an axis, or with None the whole. Arrays that lie so already are not copied."""
        return tree if self.count == 1 else jax.device_put(tree, self.sharding(axis))

    def shard(self, tree: Tree, axis: int | None = 0) -> Tree:
        """Do as `split` does, within compiled code."""
        return tree if self.count == 1 else jax.lax.with_sharding_constraint(tree, self.sharding(axis))

    def on_each(self, function: Callable[..., Any], in_axes: Any, out_axes: Any) -> Callable[..., Any]:
        """Have each device call a function on its own part of the arguments. The axes are given as for `jax.vmap`.

        XLA cannot split a call of another library, such as Warp, by itself.
        """
        if self.count == 1:
            return function
        in_specs, out_specs = jax.tree.map(_along, (in_axes, out_axes), is_leaf=lambda axis: axis is None)
        return jax.shard_map(function, mesh=self._mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)


def _along(axis: int | None) -> PartitionSpec:
    return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, "env")


def full_precision(physics: Callable[..., Any]) -> Callable[..., Any]:
    """Keep physics in float32. From Ampere on, a GPU would round to TF32, which is too coarse for a contact solver."""

    def precise(*arguments: Any, **keywords: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return physics(*arguments, **keywords)

    return precise
