"""Compiles an algorithm's update, with the options that suit its size."""

from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from longrein_training.devices import Devices
from longrein_training.settings.schema import Settings

Update = Callable[..., tuple[Any, dict[str, Any]]]  # (state, batch, lr) -> (state, metrics)

# On a CPU, XLA's YNNPACK kernels win on large matrix products. On 512 x 64 x 64 they take 1.4 times as long.
_LARGE_PRODUCT = 256**3
_WITHOUT_YNNPACK = {"xla_cpu_experimental_ynn_fusion_type": ""}
_WIDE_VECTORS: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}  # Where the CPU has them; XLA stops at 256 bits.


def compile_update(
    update: Update, state: Any, settings: Settings, actor_metrics: Collection[str], other_thread: ThreadPoolExecutor
) -> Update:
    """Compile an update, which may then reuse the memory of its state. See `AlgorithmSpec.actor_metrics`."""
    if jax.default_backend() != "cpu":
        return jax.jit(update, donate_argnums=0)
    if not _is_small(state, settings.algorithm.batch_size):
        return jax.jit(update, donate_argnums=0, compiler_options=_WIDE_VECTORS)
    if actor_metrics and settings.learner_threads > 1 and Devices(settings).count == 1:
        return _side_by_side(update, actor_metrics, other_thread)
    return jax.jit(update, donate_argnums=0, compiler_options=_WIDE_VECTORS | _WITHOUT_YNNPACK)


def _is_small(state: Any, batch_size: int) -> bool:
    arrays = jax.tree.leaves([part.params for part in state if hasattr(part, "params")])
    has_convolutions = any(array.ndim == 4 for array in arrays)  # Convolutions take a few images at a time.
    return has_convolutions or batch_size * max(array.size for array in arrays) < _LARGE_PRODUCT


def _side_by_side(update: Update, actor_metrics: Collection[str], other_thread: ThreadPoolExecutor) -> Update:
    """Run the actor's gradient steps and the critic's at the same time, as two programs.

    Each program is the whole update with half of its results, so XLA drops the other half's loop. In one program, XLA
    would run one loop after the other, and small matrix products gain little from its threads.
    """
    whole = jax.jit(update)

    def actor_part(*arguments: Any) -> tuple[Any, dict[str, Any]]:
        state, metrics = whole(*arguments)
        return state.actor, {name: metrics[name] for name in actor_metrics}

    def other_part(*arguments: Any) -> tuple[Any, dict[str, Any]]:
        state, metrics = whole(*arguments)
        return state._replace(actor=None), {name: metrics[name] for name in metrics if name not in actor_metrics}

    parts = [jax.jit(part, compiler_options=_WIDE_VECTORS | _WITHOUT_YNNPACK) for part in (actor_part, other_part)]
    programs: list[Any] = []

    def side_by_side(*arguments: Any) -> tuple[Any, dict[str, Any]]:
        if jax.config.values["jax_disable_jit"]:
            return update(*arguments)
        if not programs:
            # Traced in the caller's thread, which has the user's JAX options and breakpoints.
            first, second = (part.lower(*arguments) for part in parts)
            compiling = other_thread.submit(second.compile)
            programs[:] = first.compile(), compiling.result()
        running = other_thread.submit(programs[1], *arguments)  # JAX runs the calls of one thread in order.
        (actor, metrics), (state, other_metrics) = programs[0](*arguments), running.result()
        return state._replace(actor=actor), metrics | other_metrics

    return side_by_side
