"""A real Ray cluster of several nodes on loopback, with the job server."""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from commands import is_listening, wait_for
from longrein_cluster.head import LOCAL_ONLY, PROXY_SHIELD

RAY = str(Path(sys.executable).with_name("ray"))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        return spare.getsockname()[1]


class Cluster:
    def __init__(self, folder, token):
        self.folder, self.nodes, self.port, self.jobs_port = folder, {}, free_port(), free_port()
        self.address, self.url = f"127.0.0.1:{self.port}", f"http://127.0.0.1:{self.jobs_port}"
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        auth = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "0" * 64} if token else {"RAY_AUTH_MODE": "disabled"}
        # With short health checks, a lost node is noticed in seconds.
        health = {"RAY_health_check_period_ms": "1000", "RAY_health_check_failure_threshold": "3"}
        self.env = {**os.environ, **LOCAL_ONLY, **PROXY_SHIELD, **auth, **health, "PATH": path}

    def start_head(self, cpus=0):
        ports = [f"--port={self.port}", f"--dashboard-port={self.jobs_port}", f"--ray-client-server-port={free_port()}"]
        self._start("head", ["--head", *ports, f"--temp-dir={self.folder}", f"--num-cpus={cpus}"])

    def start_worker(self, name, *options, prefix=()):
        wait_for(lambda: is_listening(self.port))
        self._start(name, [f"--address={self.address}", "--num-cpus=1", *options], prefix)

    def wait_until_up(self):
        for name, node in self.nodes.items():
            log = Path(self.folder, f"{name}.log")
            wait_for(lambda log=log, node=node: node.poll() is not None or "Ray runtime started" in log.read_text())
            assert node.poll() is None, log.read_text()

    def job(self, verb, *args, **options):
        command = [RAY, "job", verb, "--address", self.url, *map(str, args)]
        return subprocess.run(command, env=self.env, capture_output=True, text=True, timeout=300, **options)

    def kill(self, name):
        node = self.nodes.pop(name)
        for process in [*node.children(recursive=True), node]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        node.wait()

    def kill_all(self):
        for name in list(self.nodes):
            self.kill(name)

    def _start(self, name, options, prefix=()):
        ports = [f"--dashboard-agent-listen-port={free_port()}", "--min-worker-port=0", "--max-worker-port=0"]
        command = [*prefix, RAY, "start", "--block", "--object-store-memory=100000000", *ports, *options]
        with Path(self.folder, f"{name}.log").open("w") as log:
            env = {**self.env, "NODE": name, "PYTHONUNBUFFERED": "1"}
            self.nodes[name] = psutil.Popen(command, env=env, stdout=log, stderr=log, start_new_session=True)


@contextmanager
def new_cluster(*, token):
    with ExitStack() as stack:
        folder = tempfile.TemporaryDirectory(dir=os.environ.get("RAY_TMPDIR", "/tmp"), ignore_cleanup_errors=True)
        cluster = Cluster(stack.enter_context(folder), token)
        stack.callback(cluster.kill_all)
        yield cluster
