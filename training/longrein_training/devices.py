"""Where arrays live and how updates are compiled, so that the algorithms need not say."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from longrein_training.settings.schema import Settings

Tree = TypeVar("Tree")
Update = Callable[..., tuple[Any, Any]]

# On a CPU, XLA's YNNPACK kernels win on large matrix products. On 512 x 64 x 64 they take 1.4 times as long.
_LARGE_PRODUCT = 256**3
_WITHOUT_YNNPACK = {"xla_cpu_experimental_ynn_fusion_type": ""}
_WIDE_VECTORS: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}  # Where the CPU has them; XLA stops at 256 bits.


class Devices:
    """The devices of one node that a trial's environments and minibatches are split over."""

    def __init__(self, settings: Settings) -> None:
        """As many of those wanted as are here and share the environments evenly."""
        present = jax.local_devices()[: settings.resources.devices]
        self.count = max(count for count in range(1, len(present) + 1) if settings.num_envs % count == 0)
        self._mesh = Mesh(present[: self.count], ("env",))

    def put(self, tree: Tree) -> Tree:
        """From the host: each device gets a copy, which an update may overwrite."""
        sharding = NamedSharding(self._mesh, PartitionSpec()) if self.count > 1 else None
        return jax.device_put(tree, sharding, may_alias=False)

    def shard(self, tree: Tree, axis: int = 0) -> Tree:
        """Within compiled code: each device holds a part of this axis."""
        return self._constrain(tree, *[None] * axis, "env")

    def replicate(self, tree: Tree) -> Tree:
        """Within compiled code: each device holds a copy."""
        return self._constrain(tree)

    def _constrain(self, tree: Tree, *axes: str | None) -> Tree:
        if self.count == 1:
            return tree
        return jax.lax.with_sharding_constraint(tree, NamedSharding(self._mesh, PartitionSpec(*axes)))


def compile_update(update: Callable[..., Any], batch_size: int, params: object) -> Callable[..., Any]:
    """The update may reuse the memory of its first argument. The other two tell how large its matrix products are."""
    options = _WIDE_VECTORS | (_WITHOUT_YNNPACK if _is_small(batch_size, params) else {})
    return jax.jit(update, donate_argnums=0, compiler_options=options if jax.default_backend() == "cpu" else None)


def compile_side_by_side(update: Update, settings: Settings, batch_size: int, params: object) -> Update:
    """As `compile_update`, for an update whose two results take separate loops.

    XLA runs one loop after the other, and small products gain little from its threads. So on a CPU each result gets a
    program of its own, from which the compiler drops the other's loop.
    """
    has_two_threads = jax.default_backend() == "cpu" and settings.resources.learner_threads > 1
    if not (has_two_threads and Devices(settings).count == 1 and _is_small(batch_size, params)):
        return compile_update(update, batch_size, params)
    whole, options = jax.jit(update), _WIDE_VECTORS | _WITHOUT_YNNPACK
    parts = [jax.jit(lambda *arguments, i=i: whole(*arguments)[i], compiler_options=options) for i in range(2)]
    programs: dict[object, tuple[Any, Any]] = {}
    other_thread = ThreadPoolExecutor(1)  # JAX runs the calls of one thread in order.

    def side_by_side(*arguments: Any) -> tuple[Any, Any]:
        if jax.config.values["jax_disable_jit"]:
            return update(*arguments)
        if (structure := jax.tree.structure(arguments)) not in programs:
            # Traced in the caller's thread, which has the user's JAX options and breakpoints.
            first, second = (part.lower(*arguments) for part in parts)
            compiling = other_thread.submit(second.compile)
            programs[structure] = first.compile(), compiling.result()
        run_first, run_second = programs[structure]
        running = other_thread.submit(run_second, *arguments)
        return run_first(*arguments), running.result()

    return side_by_side


def _is_small(batch_size: int, params: object) -> bool:
    arrays = jax.tree.leaves(params)
    has_convolutions = any(array.ndim == 4 for array in arrays)  # They take a few images at a time.
    return has_convolutions or batch_size * max(array.size for array in arrays) < _LARGE_PRODUCT


def full_precision(physics: Callable[..., Any]) -> Callable[..., Any]:
    """From Ampere on, a GPU rounds a matrix product's inputs to TF32 by default: too coarse for a contact solver."""

    def precise(*arguments: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return physics(*arguments)

    return precise
