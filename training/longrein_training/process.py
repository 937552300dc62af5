"""Changes the state of the whole process for training, with one function for each change."""

import ctypes
import gc
import math
import os
import pickle
import random
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from pathlib import Path

# Ray does not hide a node's GPUs from a task or a trial that asked for none.
NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
# By default JAX takes most of a GPU's memory when it starts.
SHARED_GPU = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
# For a single simulation, XLA's threads would spend longer handing a step over than taking it.
ONE_XLA_THREAD = {"PJRT_NPROC": "1"}
_CACHE_BYTES = 2**27
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")
_replaced_variables: dict[str, str] = {}  # With the values that the user gave them.


def usable_cpus() -> int:
    """Count the cores that this process can use. A container's quota can be far below those that it may run on."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # There is no such file, or its quota is "max".
        quota, period = map(int, _CPU_QUOTA.read_text().split())
        return min(cores, math.ceil(quota / period))
    return cores


def hide_gpus() -> None:
    os.environ.update(NO_GPU)


def keep_jax_on_cpu() -> None:
    """Keep JAX off the GPUs, in this process and in those that it starts without `environment_with_gpus`."""
    _replaced_variables.setdefault("JAX_PLATFORMS", os.environ.get("JAX_PLATFORMS", ""))  # Empty means any.
    os.environ["JAX_PLATFORMS"] = NO_GPU["JAX_PLATFORMS"]


def environment_with_gpus() -> dict[str, str]:
    """Give the environment for a process that may use the GPUs, although this one may keep off them."""
    return dict(os.environ) | _replaced_variables


def keep_jax_to_one_core() -> None:
    keep_jax_on_cpu()
    os.environ.update(ONE_XLA_THREAD)


def share_gpu() -> None:
    for name, value in SHARED_GPU.items():
        os.environ.setdefault(name, value)


def jax_has_gpu() -> bool:
    """Tell whether JAX has a GPU. This starts JAX, which then keeps the size of its thread pool."""
    share_gpu()
    import jax

    return jax.default_backend() == "gpu"


def jax_would_have_gpu() -> bool:
    """Tell whether JAX would have a GPU in a trial. Another process asks, which lets go of the GPU as it ends."""
    command = [sys.executable, "-P", "-c", "import jax; print(jax.default_backend())"]
    answer = subprocess.run(command, env=SHARED_GPU | environment_with_gpus(), capture_output=True, text=True)
    return answer.stdout.split()[-1:] == ["gpu"]


def fix_xla_threads(threads: int) -> None:
    """Fix the size of XLA's thread pool. XLA splits sums by it, so they are then the same on any number of cores."""
    os.environ["PJRT_NPROC"] = str(threads)


def prepare_jax(threads: int) -> None:
    """Fix the size of XLA's thread pool, and cache compilations. JAX reads both when the process first computes."""
    import jax

    fix_xla_threads(threads)
    if jax.config.values["jax_compilation_cache_dir"]:  # The user or an earlier trial has set a cache.
        return
    with suppress(OSError, RuntimeError):  # There is no home folder, or it cannot be written.
        # The code depends on the thread pool and the CPU, and nodes that share a home can differ.
        root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        folder = root / "longrein" / f"{socket.gethostname()}-{threads}"
        folder.mkdir(parents=True, exist_ok=True)
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
        # Each write lists the whole folder, so the many tiny compilations would cost more than they save.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def release_compiled_code() -> None:
    """Clear JAX's caches, which would hold on to a trial while the process goes on to others."""
    if jax := sys.modules.get("jax"):
        jax.clear_caches()


@contextmanager
def paused_gc() -> Iterator[None]:
    """Pause garbage collection. Imports and tracing make many lasting objects, which each collection would walk."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@cache
def import_and_freeze(module: str) -> None:
    """Import a module in a trial's own process, and keep the garbage collector from walking all that exists by then."""
    with paused_gc():
        import_module(module)
        gc.freeze()


def import_from_working_folder() -> None:
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))


def seed_global_generators(seed: int) -> None:
    """Seed `random` and `np.random`, from which libraries and many home-made environments draw."""
    import numpy as np

    random.seed(seed)
    np.random.seed(seed % 2**32)


@contextmanager
def global_generators_kept() -> Iterator[None]:
    """Put `random` and `np.random` back as they were, whatever the block draws or seeds."""
    import numpy as np

    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def global_generators_state() -> bytes:
    """Give bytes that change with any draw from `random` or `np.random`."""
    import numpy as np

    return pickle.dumps((random.getstate(), np.random.get_state()))


def stop_mujoco_timers() -> None:
    """Stop MuJoCo from reading the clock around each stage of a step, which only `MjData.timer` needs."""
    import mujoco

    # `mujoco.set_mjcb_time(None)` would put their own clock back, so the C library's callback is cleared directly.
    for library in Path(mujoco.__file__).parent.glob("libmujoco*"):
        with suppress(OSError, ValueError):
            ctypes.c_void_p.in_dll(ctypes.CDLL(str(library)), "mjcb_time").value = None


class _MujocoWarnings:
    def __init__(self, on_unstable: Callable[[str], None], earlier: Callable[[str], None] | None) -> None:
        self._on_unstable, self._earlier = on_unstable, earlier

    def __call__(self, text: str) -> None:
        if "simulation is unstable" in text:
            self._on_unstable(text)
        elif "settotalmass" in text:  # This warning is about HalfCheetah's model, which the user cannot fix.
            return
        elif self._earlier:
            self._earlier(text)
        else:
            print(f"MuJoCo: {text}", file=sys.stderr)


def route_mujoco_warnings(on_unstable: Callable[[str], None]) -> None:
    """Send MuJoCo's warnings of instability to `on_unstable`, and the others to an earlier handler or to stderr.

    MuJoCo would write them to a file in the working folder.
    """
    import mujoco

    if not isinstance(earlier := mujoco.get_mju_user_warning(), _MujocoWarnings):
        mujoco.set_mju_user_warning(_MujocoWarnings(on_unstable, earlier))


def quiet_warp() -> None:
    """Keep Warp from printing a line for each kernel that it loads."""
    import warp

    warp.config.log_level = warp.LOG_WARNING
