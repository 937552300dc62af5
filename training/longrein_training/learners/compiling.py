"""What we ask of XLA beyond its defaults."""

import os
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax

# On a CPU, XLA's YNNPACK kernels win on large matrix products. On 512 x 64 x 64 they take 1.4 times as long.
_WITHOUT_YNNPACK, _LARGE_PRODUCT = {"xla_cpu_experimental_ynn_fusion_type": ""}, 256**3
_WIDE_VECTORS: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}  # Where the CPU has them; XLA stops at 256 bits.
_CACHE_BYTES = 2**27


def use_threads(count: int) -> None:
    """XLA splits sums by the size of its thread pool, so a fixed size makes them the same on any number of cores.

    It reads the size once, when the process first computes.
    """
    os.environ["PJRT_NPROC"] = str(count)


def cache_compilations(threads: int) -> None:
    """Spare a resume, or a sweep's next trial, some seconds of compiling. JAX_COMPILATION_CACHE_DIR has priority."""
    if jax.config.values["jax_compilation_cache_dir"]:
        return
    with suppress(OSError, RuntimeError):  # No home, or one that cannot be written.
        # The code depends on the thread pool and the CPU, and nodes that share a home can differ.
        root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        folder = root / "longrein" / f"{socket.gethostname()}-{threads}"
        folder.mkdir(parents=True, exist_ok=True)
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def compiled(update: Callable[..., Any], batch: int, weights: Mapping[str, Any]) -> Callable[..., Any]:
    """The update may reuse the memory of its first argument. `batch` and `weights` tell how large its products are."""
    is_small = batch * max(array.size for array in weights.values()) < _LARGE_PRODUCT
    options = _WIDE_VECTORS | (_WITHOUT_YNNPACK if is_small else {})
    return jax.jit(update, donate_argnums=0, compiler_options=options if jax.default_backend() == "cpu" else None)
