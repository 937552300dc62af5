"""Joins the Ray cluster that a command runs in, or starts the embedded one."""

import os
import re
import signal
import socket
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from longrein_base.errors import InputError, LongreinError
from longrein_base.storage import Location
from longrein_cluster.private import in_ray_job, is_in_temporary_folder
from longrein_cluster.runtime.head import LOCAL_ONLY, PROXY_SHIELD, embedded_head
from longrein_experiments.console import say

# What the command knows of the storage and a joined cluster's workers may not. The name of a profile or of a file
# means nothing on another machine, and would only override the workers' own credentials.
_FORWARDED = re.compile(
    r"AWS_(ACCESS_KEY_ID|SECRET_ACCESS_KEY|SESSION_TOKEN|(DEFAULT_)?REGION|ENDPOINT_URL(_S3)?|\w+_CHECKSUM_\w+)"
)


def check_lasting(location: Location) -> None:
    """Refuse a path that would be lost with a job, whose working folder is a copy inside Ray's temporary folder."""
    if location.is_local and in_ray_job() and is_in_temporary_folder(Path(location.absolute().path)):
        raise InputError(
            f"In a Ray job, {location} lies in Ray's temporary folder and would be lost. "
            "Give an absolute path that every node mounts, or s3://BUCKET/PATH."
        )


def ray_is_running() -> bool:
    """Tell whether this process is connected already."""
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def starts_own_ray(address: str | None) -> bool:
    """Tell whether `connect` would start the embedded Ray."""
    return not ray_is_running() and (address or os.environ.get("RAY_ADDRESS") or "local") == "local"


@contextmanager
def connect(address: str | None = None, *, ship_folder: bool = False, preload: str = "ray") -> Iterator[bool]:
    """Be connected to Ray, and yield whether it is the embedded one. A caller's own connection is left as it is.

    `ship_folder` uploads the working folder to a joined cluster, for an environment that is defined there.
    `preload` is a module to import while an embedded Ray starts.
    """
    if ray_is_running():
        yield False
        return
    embedded, address = starts_own_ray(address), address or os.environ.get("RAY_ADDRESS")
    variables = {
        # Under `uv run`, Ray would otherwise build a new environment for each worker.
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        # Ray points breakpoint() at its own debugger, which fails once Ray has ended.
        "PYTHONBREAKPOINT": os.environ.get("PYTHONBREAKPOINT", ""),
        "RAY_DEDUP_LOGS": "0",  # Each trial's stack must reach the log whole.
    }
    with environment(variables), ExitStack() as stack:
        runtime_env: dict[str, Any] = {}
        if address and not embedded:
            _check_reachable(address)
            if not in_ray_job():  # A job's workers inherit its runtime environment.
                runtime_env["env_vars"] = {k: v for k, v in os.environ.items() if _FORWARDED.fullmatch(k)}
                if ship_folder:
                    runtime_env["working_dir"] = "."
        else:
            stack.enter_context(environment(LOCAL_ONLY))
            wait_for_address = stack.enter_context(embedded_head())
            runtime_env["env_vars"] = {name: os.environ.get(name, "") for name in PROXY_SHIELD}

        import ray

        import_module(preload)
        stack.callback(ray.shutdown)
        try:
            with _keeping_signal_handlers():
                ray.init(wait_for_address() if embedded else address, runtime_env=runtime_env)
        except (ConnectionError, ray.exceptions.AuthenticationError) as error:
            raise LongreinError(f"Cannot join the Ray cluster at {address or 'this machine'}: {error}") from None
        over = threading.Event()
        stack.callback(over.set)
        threading.Thread(target=_tell_if_lost, args=[ray.get_runtime_context().gcs_address, over], daemon=True).start()
        yield embedded


@contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables for a while."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value


def _check_reachable(address: str) -> None:
    """Refuse an address at which nothing answers. Ray itself would try it again for minutes."""
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    if "://" in address or not host or not port.isdecimal() or int(port) > 65535:
        raise InputError(
            f"The Ray address {address!r} is not HOST:PORT or 'auto'. To reach a cluster from outside, "
            "use `ray job submit --address URL --working-dir . -- longrein ...`."
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except OSError as error:
        raise InputError(f"No Ray cluster answers at {address} ({error.strerror or error}).") from None


def _tell_if_lost(address: str, over: threading.Event) -> None:
    """Tell the user if the head is lost. Ray waits a minute for it, and then ends this process without a word."""
    while not over.wait(3):
        try:
            _check_reachable(address)
        except InputError:
            if not over.is_set():
                say("The Ray cluster is lost. Unless it returns, this command ends within a minute; then repeat it.")
            return


@contextmanager
def _keeping_signal_handlers() -> Iterator[None]:
    """Put back the handler of SIGTERM, which `ray.init` replaces with one that exits at once."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread() and handler is not None:
            signal.signal(signal.SIGTERM, handler)
