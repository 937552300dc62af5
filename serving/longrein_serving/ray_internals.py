"""Every private call into Ray Serve, and every undocumented variable that configures it. Check each on a new Ray."""

import resource
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ray.serve.context import _get_global_client

from longrein_serving.access import reserved_port
from longrein_serving.app import MAX_SOCKETS
from longrein_serving.bodies import STALL_SECONDS

# Ray gives its workers a low priority, so they would wait for any other program on a busy machine.
_FULL_PRIORITY = {"RAY_worker_niceness": "0"}
_MIDDLEWARE_HOOK = "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH"
CONTROLLER_ENV = {
    **_FULL_PRIORITY,
    _MIDDLEWARE_HOOK: "longrein_serving.guard.serve_guard",
    # Serve would kill a proxy that is slow to start, and on a busy machine the next would be no quicker.
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "600",
    "RAY_SERVE_HAPROXY_STARTUP_TIMEOUT_S": "600",
}
REPLICA_ENV = {
    **_FULL_PRIORITY,
    # Over gRPC, which Serve's fast mode prefers, the coordinator could not send a policy of more than 4 MB.
    "RAY_SERVE_USE_GRPC_BY_DEFAULT": "0",
}

_HAPROXY_MODE = {
    "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
    "RAY_SERVE_ENABLE_HA_PROXY": "1",
    "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "0.5",  # The default of 30 is for a cloud's load balancer.
}
HAPROXY_REPLICA_ENV = {
    **_HAPROXY_MODE,
    _MIDDLEWARE_HOOK: "longrein_serving.fast_proxy.middlewares",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "10000",  # The export runs on the event loop that answers requests.
}
_FILES = {
    "CONFIG_FILE_LOC": "haproxy.cfg",
    "SOCKET_PATH": "admin.sock",
    "EXPORTER_SOCKET_PATH": "exporter.sock",
    "SERVER_STATE_BASE": "",
    "SERVER_STATE_FILE": "server-state",
}
_HAPROXY_DEFAULTS = (
    "leastconn",  # Serve has no settings for the lines below, but copies its balancing rule in as it is.
    f"timeout http-request {STALL_SECONDS:.0f}s",  # This times the headers. The replicas time the body.
    "timeout tunnel 90s",  # This replaces the client timeout for WebSockets, which answer a ping every 20 s.
    "option http-ignore-probes",  # A silent connection is closed without an answer.
)
_SHARE_RESERVED_PORTS = {"SERVE_SOCKET_REUSE_PORT_ENABLED": "1"}
_PORTS = ("HAPROXY_METRICS_PORT", "HAPROXY_STATS_PORT", "FALLBACK_PROXY_HTTP_PORT")


def running_serve_address() -> tuple[str | None, int] | None:
    """Return the HTTP host and port of the cluster's Serve, or None if none runs. The host is None if HTTP is off.

    The only public way is the dashboard's REST API, and a cluster need not have a dashboard.
    """
    client = _get_global_client(raise_if_no_controller_running=False)
    return (client.http_config.host, client.http_config.port) if client else None


@contextmanager
def haproxy_controller_env(replicas: int, folder: str) -> Iterator[dict[str, str]]:
    """Yield the variables that put Serve's controller and proxies in HAProxy mode, with their files in `folder`."""
    with ExitStack() as stack:
        # By default every Serve on a machine has the same ports, and a folder whose admin socket anyone can use.
        settings: dict[str, object] = {name: stack.enter_context(reserved_port("0.0.0.0", 0)) for name in _PORTS}
        settings |= {f"HAPROXY_{name}": f"{folder}/{file}" for name, file in _FILES.items()}
        settings |= {
            "CONTROL_LOOP_INTERVAL_S": 0.25,  # On a small machine the controller takes turns with the replicas.
            "PROXY_HEALTH_CHECK_PERIOD_S": 2,  # Three checks must fail before a dead HAProxy is replaced.
            "HAPROXY_NBTHREAD": 1 + replicas // 4,
            "HAPROXY_MAXCONN": _max_connections(replicas),
            "HAPROXY_BALANCE_ALGORITHM": "\n".join(_HAPROXY_DEFAULTS),
            # HAProxy waits for the rest of a refused body, and for an answer to be read. A replica's 408 comes first.
            "HAPROXY_TIMEOUT_CLIENT_S": round(STALL_SECONDS) + 2,
            # HAProxy reloads whenever a replica comes or goes, and would cut every older socket two minutes later.
            "HAPROXY_HARD_STOP_AFTER_S": 24 * 86400,  # HAProxy accepts little more.
            "PORT_QUARANTINE_S": 150,  # Its default would follow the line above.
            # Each request would otherwise send one line to syslog and another to a Python process.
            "HAPROXY_METRICS_ENABLED": 0,
            "HAPROXY_LOG_TARGET": "stderr local0 warning #",  # The comment hides the level that Serve appends.
        }
        variables = {f"RAY_SERVE_{name}": str(value) for name, value in settings.items()}
        yield _HAPROXY_MODE | _SHARE_RESERVED_PORTS | variables


def _max_connections(replicas: int) -> int:
    """Choose HAProxy's limit on connections. It starts only if it may open two sockets and part of a pipe for each."""
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    return min(4096 + MAX_SOCKETS * replicas, max_files // 3)
