"""Build the Ray Serve application: replicas that answer requests, and a coordinator that keeps them alike."""

import asyncio
import copy
import logging
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any

import ray
from ray import serve

from longrein_serving import ray_internals
from longrein_serving.access import token_digest
from longrein_serving.app import MAX_SOCKETS, App
from longrein_serving.coordinator import REPORT_SECONDS, Coordinator
from longrein_serving.metrics import Counts
from longrein_serving.served import Served
from longrein_serving.spec import ServeSpec
from longrein_serving.wire import Refusal

_COORDINATOR_SECONDS = 5
_logger = logging.getLogger("ray.serve")
# An actor that asks for no GPU still sees the node's GPUs.
_CPU_ONLY = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
_COMMON = {
    "max_ongoing_requests": MAX_SOCKETS + 4096,  # Each open socket holds one, and HTTP hangs when none is left.
    "health_check_period_s": 2,
    "graceful_shutdown_wait_loop_s": 0.1,
    "logging_config": {"enable_access_log": False},
}


class Replica:
    """Answers requests, fetches new versions from the coordinator, and reports its metrics there."""

    async def __init__(self, files: Mapping[str, bytes], digest: bytes | None, coordinator: Any, watch: bool) -> None:  # type: ignore[misc]
        self._coordinator = coordinator
        policies = [Served.load(name, file) for name, file in files.items()]
        self.policy_app = App(policies, digest or token_digest(), self._totals if coordinator else None)
        self._tasks = []
        if watch:
            await self._update(wait=False)  # A restarted replica takes no request before it is current.
            self._tasks.append(asyncio.create_task(_repeat(self._update, 0)))
        if coordinator:
            self._tasks.append(asyncio.create_task(_repeat(self._totals, REPORT_SECONDS)))

    async def __serve_build_asgi_app__(self) -> App:
        return self.policy_app

    async def _update(self, wait: bool = True) -> None:
        new_files = await self._coordinator.changes.remote(self.policy_app.versions, wait)
        for name, file in new_files.items():
            self.policy_app.policies[name] = await asyncio.to_thread(Served.load, name, file)

    async def _totals(self) -> Counts:
        replica = serve.get_replica_context().replica_tag
        counts = copy.deepcopy(self.policy_app.counts)  # Serve pickles arguments later, and perhaps in another thread.
        try:
            return await asyncio.wait_for(self._coordinator.totals.remote(replica, counts), _COORDINATOR_SECONDS)
        except (TimeoutError, ray.exceptions.RayError, serve.exceptions.RayServeException):
            raise Refusal(503, "The metrics are not available while their collector restarts.") from None


async def _repeat(call: Callable[[], Awaitable[object]], pause: float) -> None:
    while True:
        await asyncio.sleep(pause)
        try:
            await call()
        except Exception as error:  # Serve restarts a lost coordinator, and the replica goes on with what it has.
            _logger.warning("No update from the coordinator: %s", error)
            await asyncio.sleep(1)


def application(spec: ServeSpec, *, from_command: bool = False, behind_haproxy: bool = False) -> Any:
    """Build the Serve application, for a Serve config or for `longrein serve`.

    The command's replicas reserve no CPU, so they start beside a training run.
    """
    needs_coordinator = spec.watched or spec.replicas > 1 or not from_command  # A Serve config can add replicas later.
    coordinator = _coordinator(spec, from_command) if needs_coordinator else None
    env = {"OMP_NUM_THREADS": "1", **_CPU_ONLY, **ray_internals.REPLICA_ENV}
    if behind_haproxy:
        env |= ray_internals.HAPROXY_REPLICA_ENV
    replicas = serve.deployment(
        serve.ingress()(Replica),
        name="policies",
        num_replicas=spec.replicas,
        ray_actor_options={"num_cpus": 0 if from_command else 1, "runtime_env": {"env_vars": env}},
        graceful_shutdown_timeout_s=5,
        **_COMMON,
    )
    return replicas.bind(spec.files, token_digest(), coordinator, bool(spec.watched))


def _coordinator(spec: ServeSpec, from_command: bool) -> Any:
    """Bind the coordinator's deployment. A command's sources are read on its own node, from its working folder."""
    options: dict[str, Any] = {"num_cpus": 0, "runtime_env": {"env_vars": _CPU_ONLY}}
    folder = None
    if from_command:
        options["label_selector"] = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        folder = str(Path.cwd())
    deployment = serve.deployment(
        Coordinator, name="coordinator", ray_actor_options=options, graceful_shutdown_timeout_s=0, **_COMMON
    )
    watched_files = {name: spec.files[name] for name in spec.watched}
    return deployment.bind(watched_files, spec.watched, folder)
