"""Every private or undocumented part of Ray that this package uses. Check each when Ray is upgraded.

Ray is imported only inside the functions, since it reads some of the embedded head's variables on import.
"""

import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from longrein_training.health.watchdog import HANG

# Despite its name, this keeps a node on loopback on every system.
ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_FORWARDED = re.compile(r"\(\w+ (pid=[^)]+)\) (.*)")  # A worker's line in the driver's output.
_COLOUR = re.compile(r"\x1b\[\d+m")
_TRACEBACK = re.compile(rf"^((?:Fatal Python error|{HANG}).*)\n+Stack .*\n((?:  File .*\n){{1,3}})", re.MULTILINE)


def in_ray_job() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def is_in_temporary_folder(path: Path) -> bool:
    """Tell whether a path lies in the folder of a Ray session."""
    return any(part.startswith("session_") for part in path.parts)


def start_lean_head(folder: str, is_node_alive: Callable[[], bool], **options: Any) -> str:
    """Start a head in this process, with its files in `folder`, and give its address. `options` go to `ray.init`."""
    import ray
    from ray._private import services
    from ray._private.node import Node

    # Even without a dashboard or an autoscaler, Ray starts a process for each and waits.
    Node.start_api_server = Node.start_monitor = lambda *_, **__: None
    get_node = services.get_node

    def once_registered(*arguments: object) -> object:
        """Wait for the node as long as it lives. Ray gives it 30 s, which is too little on a crowded machine."""
        while is_node_alive():
            with suppress(RuntimeError):
                return get_node(*arguments)
            time.sleep(0.02)
        return get_node(*arguments)

    services.get_node = once_registered
    system_config = {
        # Our workers have a runtime environment, so idle ones without it would only cost start-up time.
        "prestart_worker_first_driver": False,
        "enable_worker_prestart": False,
        "enable_metrics_collection": False,  # Only a dashboard would read them.
    }
    ray.init(address="local", _temp_dir=folder, _system_config=system_config, **options)
    return ray.get_runtime_context().gcs_address


def has_autoscaler() -> bool:
    """Tell by the nodes' instance ids, which KubeRay and Ray's cluster launcher give and `ray start` does not."""
    return any(node.instance_id for node in _cluster_status().cluster_resource_state.node_states)


def is_infeasible(bundle: dict[str, float]) -> bool:
    """Tell whether the autoscaler has no kind of node for a bundle that waits. Only its version 2 says so."""
    gangs = _cluster_status().autoscaling_state.infeasible_gang_resource_requests
    return any(dict(request.resources_bundle) == bundle for gang in gangs for request in gang.requests)


def _cluster_status() -> Any:
    """Ask the GCS directly, because Ray's own `get_cluster_status` leaves out the requests that are infeasible."""
    from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply
    from ray.experimental.internal_kv import internal_kv_get_gcs_client

    return GetClusterStatusReply.FromString(internal_kv_get_gcs_client().get_cluster_status())


@contextmanager
def every_loss_as_an_actor_error() -> Iterator[None]:
    """Keep Tune from ending all trials on any other of Ray's errors, as when it kills one for its memory."""
    from ray.air.execution._internal.actor_manager import RayActorManager
    from ray.exceptions import OutOfMemoryError, RayActorError, RayTaskError

    usual = RayActorManager._actor_task_failed

    def task_failed(manager: Any, tracked_actor_task: Any, exception: Exception) -> None:
        if not isinstance(exception, RayActorError | RayTaskError):
            is_memory = isinstance(exception, OutOfMemoryError)
            reason = "Ray ended it, as its node was running out of memory." if is_memory else str(exception)
            exception = RayActorError(error_msg=reason)
        usual(manager, tracked_actor_task, exception)

    RayActorManager._actor_task_failed = task_failed
    try:
        yield
    finally:
        RayActorManager._actor_task_failed = usual


def last_error(trial: Any) -> str:
    """Read the last line of a Tune trial's error. Tune gives its callbacks no exception, but has just written this."""
    lines = Path(trial.error_file).read_text().strip().splitlines() if trial.error_file else []
    return lines[-1] if lines else "Ray gave no reason."


def start_marker(trial_name: str) -> str:
    """Give the line that a trial prints first, which ties the log's process ids to it."""
    return f"The trial {trial_name} runs in this process."


def crash_traceback(log: Path, trial_name: str) -> str | None:
    """Find where a trial last crashed or hung. It cannot say so itself, but Ray passes its stderr on to the log."""
    processes, lines = set(), []
    with suppress(OSError), log.open(errors="replace") as file:
        for line in file:
            if forwarded := _FORWARDED.match(_COLOUR.sub("", line)):
                process, text = forwarded.groups()
                if text == start_marker(trial_name):
                    processes.add(process)
                elif process in processes:
                    lines.append(f"{text}\n")
    found = _TRACEBACK.findall("".join(lines))
    return "\n".join(found[-1]).rstrip() if found else None
