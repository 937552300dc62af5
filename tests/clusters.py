"""A real Ray cluster of several nodes on loopback, with the job server."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from commands import free_port, is_listening, wait_for
from longrein_cluster.runtime.head import LOCAL_ONLY, PROXY_SHIELD

RAY = str(Path(sys.executable).with_name("ray"))
# `ray start` adds no worker while Ray is kept on loopback, so start the node as `ray.cluster_utils` does.
WORKER = """
import signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams
ports = dict(dashboard_agent_listen_port=int(sys.argv[2]), min_worker_port=0, max_worker_port=0)
sizes = dict(num_cpus=1, num_gpus=1, object_store_memory=10**8)
node = Node(RayParams(gcs_address=sys.argv[1], node_ip_address="127.0.0.1", **ports, **sizes), head=False)
print("Ray runtime started")
signal.pause()
"""
# Ray's autoscaler with the provider that starts real nodes on this machine. The wheel lacks that one's defaults.
# Each node gets its own folder for a job's files, or a new node would unpack them over those that others are using.
AUTOSCALER = """
import sys, uuid
from ray._private import parameter
from ray.autoscaler._private import providers
from ray.autoscaler.v2.instance_manager.config import FileConfigReader
from ray.autoscaler.v2.monitor import AutoscalerMonitor
providers._DEFAULT_CONFIGS["fake_multinode"] = lambda: sys.argv[2]
RayParams = parameter.RayParams
parameter.RayParams = lambda **given: RayParams(**given, runtime_env_dir_name=uuid.uuid4().hex)
monitor = AutoscalerMonitor(sys.argv[1], FileConfigReader(sys.argv[2]))
print("Ray runtime started")
monitor.run()
"""
HEAD_ID = "f" * 51 + "00000"


class Cluster:
    def __init__(self, folder, token):
        self.folder, self.nodes, self.port, self.jobs_port = folder, {}, free_port(), free_port()
        self.address, self.url = f"127.0.0.1:{self.port}", f"http://127.0.0.1:{self.jobs_port}"
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        auth = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "0" * 64} if token else {"RAY_AUTH_MODE": "disabled"}
        # With short health checks, a lost node is noticed in seconds.
        health = {"RAY_health_check_period_ms": "1000", "RAY_health_check_failure_threshold": "3"}
        self.env = {**os.environ, **LOCAL_ONLY, **PROXY_SHIELD, **auth, **health, "PATH": path}

    def start_head(self, cpus=0, options=()):
        ports = [f"--port={self.port}", f"--dashboard-port={self.jobs_port}", f"--ray-client-server-port={free_port()}"]
        ports += [f"--dashboard-agent-listen-port={free_port()}", "--min-worker-port=0", "--max-worker-port=0"]
        sizes = [f"--num-cpus={cpus}", "--object-store-memory=100000000"]
        self._start("head", [RAY, "start", "--head", "--block", f"--temp-dir={self.folder}", *ports, *sizes, *options])
        wait_for(lambda: is_listening(self.jobs_port))

    def start_with_autoscaler(self, idle_seconds, **kinds):
        """A head with no CPU. Each kind of worker is (resources, the most nodes), and none is up at first."""
        types = {
            name: {
                "resources": resources | {"object_store_memory": 10**8},
                "node_config": {},
                "min_workers": 0,
                "max_workers": most,
            }
            for name, (resources, most) in kinds.items()
        }
        config = {
            "cluster_name": "test",
            "max_workers": sum(most for _, most in kinds.values()),
            "idle_timeout_minutes": idle_seconds / 60,
            "provider": {
                "type": "fake_multinode",
                "gcs_address": self.address,
                "head_node_id": HEAD_ID,
                "use_node_id_as_ip": True,
                "disable_node_updaters": True,
                "disable_launch_config_check": True,
            },
            "available_node_types": types
            | {"ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0}},
            "head_node_type": "ray.head.default",
            "auth": {},
            "file_mounts": {},
            "cluster_synced_files": [],
            **{f"{name}_commands": [] for name in ("initialization", "setup", "head_setup", "worker_setup")},
            **{f"{name}_start_ray_commands": [] for name in ("head", "worker")},
        }
        (file := Path(self.folder, "autoscaling.yaml")).write_text(json.dumps(config))
        shared = self.env | {
            "RAY_FAKE_CLUSTER": "1",
            "RAY_enable_autoscaler_v2": "1",
            "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        }
        self.env = shared | {"RAY_CLOUD_INSTANCE_ID": HEAD_ID, "RAY_NODE_TYPE_NAME": "ray.head.default"}
        self.start_head(options=["--no-monitor", f"--autoscaling-config={file}"])
        self.env = shared
        self._start("autoscaler", [sys.executable, "-c", AUTOSCALER, self.address, file])

    def autoscaled_nodes(self):
        """The raylet of each worker that the autoscaler has up, with its kind."""
        nodes = {}
        for process in self.nodes["autoscaler"].children():
            with suppress(psutil.Error, KeyError):  # One that is starting or ending has no environment.
                if process.name() == "raylet":
                    nodes[process] = process.environ()["RAY_NODE_TYPE_NAME"]
        return nodes

    def start_worker(self, name, prefix=()):
        """A node with one CPU and one declared GPU."""
        self._start(name, [*prefix, sys.executable, "-c", WORKER, self.address, str(free_port())])

    def job(self, verb, *args, **options):
        command = [RAY, "job", verb, "--address", self.url, *map(str, args)]
        return subprocess.run(command, env=self.env, capture_output=True, text=True, timeout=300, **options)

    def job_logs(self, name):
        """`ray job logs` takes seconds to start, so this reads the file."""
        return "".join(log.read_text() for log in Path(self.folder).glob(f"session_latest/logs/job-driver-{name}.log"))

    def kill(self, name):
        node = self.nodes.pop(name)
        for process in [*node.children(recursive=True), node] if node.poll() is None else []:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        node.wait()

    def kill_all(self):
        for name in list(self.nodes):
            self.kill(name)

    def _start(self, name, command):
        """Waits until the node is up: nodes that start together on one machine choose the same socket names."""
        log, env = Path(self.folder, f"{name}.log"), {**self.env, "NODE": name, "PYTHONUNBUFFERED": "1"}
        with log.open("w") as file:
            node = self.nodes[name] = psutil.Popen(command, env=env, stdout=file, stderr=file, start_new_session=True)
        wait_for(lambda: node.poll() is not None or "Ray runtime started" in log.read_text())
        assert node.poll() is None, log.read_text()


@contextmanager
def new_cluster(*, token):
    with ExitStack() as stack:
        folder = tempfile.TemporaryDirectory(dir=os.environ.get("RAY_TMPDIR", "/tmp"), ignore_cleanup_errors=True)
        cluster = Cluster(stack.enter_context(folder), token)
        stack.callback(cluster.kill_all)
        stack.callback(lambda: print(cluster.job_logs("*")))  # pytest shows it for a test that fails.
        yield cluster
