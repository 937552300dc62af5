"""Run the application on the Ray that this process is connected to, beside whatever Serve already runs."""

import shutil
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import NoReturn

import ray
from ray import serve

from longrein_base.errors import LongreinError
from longrein_serving import fast_proxy, ray_internals
from longrein_serving.access import check_exposure, reserved_port
from longrein_serving.deployment import application
from longrein_serving.progress import Progress, proxy_lacks_route, reported_progress
from longrein_serving.spec import ServeSpec

_STATUS_SECONDS = 3
_DRAIN_SECONDS = 20
_RAY_ERRORS = (RuntimeError, TimeoutError, ray.exceptions.RayError, serve.exceptions.RayServeException)


@dataclass(frozen=True)
class Server:
    host: str
    port: int
    app_name: str
    route_prefix: str  # Empty for the root.
    fallback: str | None  # Why the fast proxy is not used.

    @property
    def url(self) -> str:
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        bracketed = f"[{host}]" if ":" in host else host
        return f"http://{bracketed}:{self.port}{self.route_prefix}"

    def follow(self, report: Callable[[str], None], watch: bool) -> NoReturn:
        """Report new versions and changes of health for as long as the application exists."""
        coordinator = serve.get_deployment_handle("coordinator", self.app_name) if watch else None
        known = "RUNNING"
        while True:
            if coordinator and known == "RUNNING":
                with suppress(*_RAY_ERRORS):
                    for line in coordinator.events.remote(_STATUS_SECONDS).result(timeout_s=3 * _STATUS_SECONDS):
                        report(line)
            else:
                time.sleep(_STATUS_SECONDS)
            while not _head_answers():  # While the head is away, a call into Ray blocks, and so does Ctrl-C.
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
        with _starting(report) as progress:
            if address := ray_internals.running_serve_address():
                server = _beside_running_serve(*address, no_auth)
            else:
                port = stack.enter_context(reserved_port(host, port))
                folder = tempfile.mkdtemp(prefix="lr-", dir="/tmp")  # Short, because it holds Unix sockets.
                stack.callback(_stop_serve, folder, own_ray)
                server = Server(host, port, "longrein", "", fast_proxy.obstacle(host))
                env = ray_internals.CONTROLLER_ENV
                if not server.fallback:
                    env = env | stack.enter_context(ray_internals.haproxy_controller_env(spec.replicas, folder))
                _start_serve(host, port, env, progress)
            stack.callback(_drain, server.app_name)
            _deploy(spec, server, progress)
        yield server


def _beside_running_serve(host: str | None, port: int, no_auth: bool) -> Server:
    """Choose a free application name and route on a Serve that someone else started."""
    if not host:
        raise LongreinError("This cluster's Ray Serve runs with HTTP turned off.")
    check_exposure(host, no_auth)
    taken = serve.status().applications
    name, number = "longrein", 1
    while name in taken:
        number += 1
        name = f"longrein-{number}"
    fallback = "this cluster's Serve was already running, so its own proxy and port apply"
    return Server(host, port, name, f"/{name}", fallback)


@contextmanager
def _starting(report: Callable[[str], None]) -> Iterator[Progress]:
    try:
        with reported_progress(report) as progress:
            yield progress
    except _RAY_ERRORS as error:
        raise LongreinError(f"Ray Serve did not start: {error}") from None


def _start_serve(host: str, port: int, env: dict[str, str], progress: Progress) -> None:
    progress.waiting_for("Serve's controller and proxy to start")
    controller = {"runtime_env": {"env_vars": env}}
    try:
        serve.start(http_options={"host": host, "port": port}, controller_options=controller)
    except TimeoutError:  # Serve's calls give up after a minute, whatever the load, while the start goes on.
        progress.wait(lambda: None if "HEALTHY" in serve.status().proxies.values() else "Serve's proxy to start")


def _deploy(spec: ServeSpec, server: Server, progress: Progress) -> None:
    progress.waiting_for("Serve to take the application")
    app = application(spec, from_command=True, behind_haproxy=not server.fallback)
    target = serve.RunTarget(app, server.app_name, server.route_prefix or "/")
    with suppress(TimeoutError):
        serve.run_many([target], wait_for_ingress_deployment_creation=False, wait_for_applications_running=False)
    progress.wait(lambda: _missing_replicas(server.app_name))
    progress.wait(lambda: "the proxy to reach the replicas" if proxy_lacks_route(server.url) else None)


def _missing_replicas(name: str) -> str | None:
    app = serve.status().applications.get(name)
    if app is None or app.status == "DEPLOY_FAILED":
        raise LongreinError(f"Ray Serve did not start: {app.message if app else 'the application was deleted.'}")
    running = sum(deployment.replica_states.get("RUNNING", 0) for deployment in app.deployments.values())
    return None if app.status == "RUNNING" else f"the replicas to start ({running} running)"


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
