"""Running the application on the Ray that this process is connected to, beside whatever Serve already runs."""

import shutil
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from typing import NoReturn

import ray
from ray import serve
from ray.serve.context import _get_global_client  # No public call tells where a running Serve listens.

from longrein_base.errors import LongreinError
from longrein_serving import fast_proxy
from longrein_serving.access import check_exposure, reserved_port
from longrein_serving.deployment import COORDINATOR, FULL_PRIORITY, application
from longrein_serving.progress import Progress, reported_progress
from longrein_serving.spec import ServeSpec

_STATUS_SECONDS = 3
_DRAIN_SECONDS = 20
# Serve would kill a proxy that is slow to start, and on a busy machine the next would be no quicker.
_PATIENCE = {"RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "600", "RAY_SERVE_HAPROXY_STARTUP_TIMEOUT_S": "600"}
_GUARD = {"RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": "longrein_serving.guard.serve_guard"}
_ROUTES = "the proxy to reach the replicas"
_RAY_ERRORS = (RuntimeError, TimeoutError, ray.exceptions.RayError, serve.exceptions.RayServeException)


@dataclass(frozen=True)
class Server:
    url: str
    app_name: str
    fallback: str | None  # Why the fast proxy is not used.

    def follow(self, report: Callable[[str], None], watch: bool) -> NoReturn:
        """Report new versions and changes of health for as long as the application exists."""
        coordinator = serve.get_deployment_handle(COORDINATOR, self.app_name) if watch else None
        known = "RUNNING"
        while True:
            if coordinator and known == "RUNNING":
                with suppress(*_RAY_ERRORS):
                    for line in coordinator.events.remote(_STATUS_SECONDS).result(timeout_s=3 * _STATUS_SECONDS):
                        report(line)
            else:
                time.sleep(_STATUS_SECONDS)
            while not _head_answers():  # A call now would block, and with it Ctrl-C.
                time.sleep(_STATUS_SECONDS)
            try:
                app = serve.status().applications.get(self.app_name)
            except _RAY_ERRORS as error:
                raise LongreinError(f"The server has lost its Ray cluster: {error}") from None
            if app is None:
                raise LongreinError(f"The application {self.app_name!r} is gone from Ray Serve.")
            if app.status != known:
                known = app.status
                report("All replicas are up." if known == "RUNNING" else f"Ray Serve: {known.value}. {app.message}")


@contextmanager
def launch(
    spec: ServeSpec, host: str, port: int, no_auth: bool, report: Callable[[str], None], own_ray: bool = False
) -> Iterator[Server]:
    """Serve until the block ends, then drain. `own_ray` says that Ray ends next, so Serve need not be shut down."""
    with ExitStack() as stack:
        name, prefix = "longrein", ""
        with _starting(report) as progress:
            if running := _get_global_client(raise_if_no_controller_running=False):
                fallback: str | None = "this cluster's Serve was already running, so its own proxy and port apply"
                host, port = running.http_config.host, running.http_config.port
                if not host:
                    raise LongreinError("This cluster's Ray Serve runs with HTTP turned off.")
                check_exposure(host, no_auth)
                apps = serve.status().applications
                if name in apps:
                    name = next(f"{name}-{n}" for n in count(2) if f"{name}-{n}" not in apps)
                prefix = f"/{name}"
            else:
                port = stack.enter_context(reserved_port(host, port))
                folder = tempfile.mkdtemp(prefix="lr-", dir="/tmp")  # Short, because it holds Unix sockets.
                stack.callback(_stop_serve, folder, own_ray)
                fallback = fast_proxy.obstacle(host)
                env = {} if fallback else stack.enter_context(fast_proxy.controller_env(spec.replicas, folder))
                _start_serve(host, port, env, progress)
            stack.callback(_drain, name)
            app = application(spec, {} if fallback else fast_proxy.REPLICA_ENV)
            _deploy(serve.RunTarget(app, name, prefix or "/"), progress)
        reachable = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        yield Server(f"http://{f'[{reachable}]' if ':' in reachable else reachable}:{port}{prefix}", name, fallback)


@contextmanager
def _starting(report: Callable[[str], None]) -> Iterator[Progress]:
    try:
        with reported_progress(report) as progress:
            yield progress
    except _RAY_ERRORS as error:
        raise LongreinError(f"Ray Serve did not start: {error}") from None


def _start_serve(host: str, port: int, env: dict[str, str], progress: Progress) -> None:
    progress.waiting_for("Serve's controller and proxy to start")
    controller = {"runtime_env": {"env_vars": _PATIENCE | _GUARD | FULL_PRIORITY | env}}
    try:
        serve.start(http_options={"host": host, "port": port}, controller_options=controller)
    except TimeoutError:  # Serve's calls give up after a minute, whatever the load, while the start goes on.
        progress.wait(lambda: None if "HEALTHY" in serve.status().proxies.values() else "Serve's proxy to start")


def _deploy(target: serve.RunTarget, progress: Progress) -> None:
    progress.waiting_for("Serve to take the application")
    with suppress(TimeoutError):
        serve.run_many([target], wait_for_ingress_deployment_creation=False, wait_for_applications_running=False)
    progress.wait(lambda: _missing_replicas(target.name))
    progress.waiting_for(_ROUTES)
    progress.wait(_missing_routes)


def _missing_replicas(name: str) -> str | None:
    app = serve.status().applications.get(name)
    if app is None or app.status == "DEPLOY_FAILED":
        raise LongreinError(f"Ray Serve did not start: {app.message if app else 'the application was deleted.'}")
    running = sum(deployment.replica_states.get("RUNNING", 0) for deployment in app.deployments.values())
    return None if app.status == "RUNNING" else f"the replicas to start ({running} running)"


def _missing_routes() -> str | None:
    client = _get_global_client()
    version = ray.get(client._controller.get_routing_config_version.remote())
    try:
        client.wait_for_proxies_serving(expected_routing_config_version=version)
    except TimeoutError:
        return _ROUTES
    return None


def _head_answers() -> bool:
    host, _, port = ray.get_runtime_context().gcs_address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except OSError:
        return False
    return True


def _drain(name: str) -> None:
    def delete() -> None:
        with suppress(*_RAY_ERRORS):
            serve.delete(name)

    thread = threading.Thread(target=delete, daemon=True)  # The call never returns if Serve's node has died.
    thread.start()
    thread.join(_DRAIN_SECONDS)


def _stop_serve(folder: str, own_ray: bool) -> None:
    """End the Serve that we started, unless someone has deployed on it since."""
    with suppress(*_RAY_ERRORS):
        if not own_ray:
            if serve.status().applications:
                return
            serve.shutdown()
    shutil.rmtree(folder, ignore_errors=True)
