"""`longrein serve` and the application builder on real Ray. The tests of each server run in order and share it."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import yaml
from websockets.exceptions import ConnectionClosed, InvalidStatus

import stores
from commands import longrein, start, wait_for
from longrein import Client, InputError
from longrein_base.storage import Location
from longrein_policy.file import save_policy, version_of
from longrein_policy.probes import episode_actions
from longrein_serving.access import reserved_port
from longrein_serving.app import MAX_SOCKETS
from policies import random_policy
from stalled_callers import crowd, large_bodies, last_words, stalled

pytestmark = pytest.mark.ray
TOKEN = "a secret"
ZEROS = [0] * 17
# A sitecustomize.py for the command: Serve's calls give up at once, as they do after a minute on a busy machine.
HASTY_SERVE = """
import sys
if "serve" in sys.orig_argv:
    from ray.serve._private import api, client
    api.HTTP_PROXY_TIMEOUT = client.HTTP_PROXY_TIMEOUT = 0.05
    from longrein_serving import progress
    progress.REPORT_SECONDS = 0.1
"""


@contextmanager
def command(caller, folder, *args, token="", **env):
    log = folder / "stderr.txt"
    with (
        log.open("w") as stderr,
        start("serve", *args, cwd=folder, stderr=stderr, env={"LONGREIN_TOKEN": token, **env}) as process,
    ):
        try:
            wait_for(lambda: "Serving at" in log.read_text() or process.poll() is not None, 400)
            assert process.poll() is None, log.read_text()
            server = caller(re.search(r"Serving at (\S+)", log.read_text())[1], token)
            server.process, server.log, server.folder = process, log, folder
            yield server
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(60)
            process.kill()


def publish(folder, policy):
    save_policy(policy, Location(str(folder / "live.safetensors")))
    return version_of(policy)


def replicas(server):
    found = []
    for process in psutil.Process(server.process.pid).children(recursive=True):
        with suppress(psutil.Error):
            if " ".join(process.cmdline()).startswith("ray::ServeReplica:longrein:policies"):
                found.append(process)
    return found


def each_replica(server, caller):
    """Callers that go past HAProxy, straight to each replica's own port."""
    sockets = [c for process in replicas(server) for c in process.net_connections() if c.status == "LISTEN"]
    return [caller(f"http://127.0.0.1:{c.laddr.port}", TOKEN) for c in sockets if 30000 <= c.laddr.port <= 31000]


@contextmanager
def under_load(call):
    """Repeats `call` in two threads. Yields the results so far, and raises what any call raised."""
    stop, results = threading.Event(), []

    def repeat():
        while not stop.wait(0.002) and len(results) < 200_000:
            results.append(call())

    with ThreadPoolExecutor(2) as pool:
        loops = [pool.submit(repeat) for _ in range(2)]
        try:
            yield results
        finally:
            stop.set()
    for loop in loops:
        loop.result()


def assert_outlasts_stalled_callers(server):
    path = "/v1/policies/arm/act"
    with server.stream("arm") as live:
        with stalled(server.address, crowd(path, TOKEN) + large_bodies(path, TOKEN)) as connections:
            assert len(server.act("arm", observation=ZEROS)["action"]) == 6
            assert server.get("/v2/health/ready").status_code == 200
            statuses = [last_words(connection)[9:12] for connection in connections]
        assert b"408" in statuses[2:2400:3]
        assert b"503" in statuses[2400:]
        live.send(bytes(68))
        assert len(live.recv(30)) == 24


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems have one loopback address.")
class TestBehindThePythonProxy:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, caller, policies, tmp_path_factory):
        folder = tmp_path_factory.mktemp("python-proxy")
        publish(folder, policies["plain"])
        (folder / "sitecustomize.py").write_text(HASTY_SERVE)
        path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
        with stores.running("s3") as store, pytest.MonkeyPatch.context() as patch:
            for name, value in store.variables.items():
                patch.setenv(name, value)
            save_policy(policies["plain"], in_bucket := store.new_bucket() / "policy.safetensors")
            args = ["arm=live.safetensors", f"far={in_bucket}", "--watch", "--host", "127.0.0.2", "--port", 0]
            with command(caller, folder, *args, token=TOKEN, PYTHONPATH=path) as running:
                running.in_bucket = in_bucket
                yield running

    def test_it_follows_a_policy_in_a_bucket(self, server, policies):
        assert server.act("far", observation=ZEROS)["version"] == version_of(policies["plain"])
        save_policy(second := random_policy(seed=1), server.in_bucket)
        wait_for(lambda: server.act("far", observation=ZEROS)["version"] == version_of(second), 60)

    def test_the_start_goes_on_after_serve_gives_up_and_says_what_it_waits_for(self, server):
        said = server.log.read_text()
        assert "Not using the fast proxy" in said
        assert "Waiting for Serve's proxy to start" in said
        assert "Waiting for the replicas to start (0 running)" in said

    def test_stalled_callers_are_dropped_while_others_are_served(self, server):
        assert_outlasts_stalled_callers(server)


@pytest.mark.skipif(sys.platform != "linux", reason="HAProxy mode exists only on Linux.")
class TestEmbedded:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, caller, policies, tmp_path_factory):
        folder = tmp_path_factory.mktemp("embedded")
        publish(folder, policies["plain"])
        save_policy(policies["memory"], Location(str(folder / "memory.safetensors")))
        args = ["arm=live.safetensors", "memory.safetensors", "--port", 0, "--replicas", 2, "--watch"]
        with command(caller, folder, *args, token=TOKEN) as running:
            yield running

    def test_the_fast_proxy_gives_the_files_actions_to_those_with_the_token(
        self, server, caller, policies, observations
    ):
        assert "Not using the fast proxy" not in server.log.read_text()
        answer = server.act("arm", observations=observations.tolist())
        np.testing.assert_allclose(answer["actions"], policies["plain"].act(observations), atol=1e-5)
        for stranger in map(caller, [server.url, *(replica.url for replica in each_replica(server, caller))]):
            assert stranger.get("/v1/policies").status_code == 401
            assert stranger.get("/v2/health/ready").status_code == 200

    def test_two_clients_interleave_episodes_over_two_replicas(self, server, caller, policies, observations):
        first, second = each_replica(server, caller)
        episodes, states, actions = (observations[:20], observations[12:]), [None, None], ([], [])
        for step in range(20):
            for who in (0, 1):
                state = None if (who, step) == (1, 10) else states[who]
                answer = (first, second)[(step + who) % 2].act(
                    "memory", observation=list(episodes[who][step]), state=state
                )
                states[who] = answer["state"]
                actions[who].append(answer["action"])
        offline = [
            episode_actions(policies["memory"], {"observation": rows})
            for rows in (episodes[0], *np.split(episodes[1], 2))
        ]
        np.testing.assert_allclose(np.concatenate(actions), np.concatenate(offline), atol=1e-5)

    def test_every_replica_reports_the_metrics_of_all(self, server, caller):
        first, second = each_replica(server, caller)
        series = 'longrein_errors_total{policy="memory",status="405"}'
        for replica in (first, second, second):
            replica.get("/v1/policies/memory/act")
        assert wait_for(lambda: first.metric(series) == 3, 60)
        assert second.metric(series) == 3

    def test_replicas_have_the_priority_of_the_command(self, server):
        assert [process.nice() for process in replicas(server)] == [psutil.Process().nice()] * 2

    def test_replicas_load_no_learner_or_simulator(self, server):
        assert len(replicas(server)) == 2
        for process in replicas(server):
            libraries = " ".join(region.path for region in process.memory_maps())
            assert "/numpy/" in libraries
            assert not re.search("/(jaxlib|torch|mujoco)/", libraries)

    def test_a_huge_body_is_refused_through_the_proxy_with_flat_memory(self, server):
        before = sum(process.memory_info().rss for process in replicas(server))
        with Client(server.url, "arm", token=TOKEN) as client:
            with pytest.raises(InputError, match="larger than the limit"):
                client.act(np.ones((200_000, 17)))
            assert client.act(ZEROS).shape == (6,)
        endless = server.post("/v1/policies/arm/act", data=(b" " * 2**16 for _ in range(8000)))
        assert endless.status_code == 413
        assert sum(process.memory_info().rss for process in replicas(server)) < before + 50e6

    def test_stalled_callers_are_dropped_while_others_are_served(self, server):
        assert_outlasts_stalled_callers(server)

    def test_a_second_server_on_the_same_port_is_refused(self, server):
        assert (
            "is in use"
            in longrein("serve", "live.safetensors", "--port", server.port, cwd=server.folder, code=2).stderr
        )

    def test_idle_sockets_are_limited_and_do_not_starve_http(self, server):
        with ExitStack() as idle:
            for _ in range(2 * MAX_SOCKETS):
                idle.enter_context(server.stream("arm"))
            with pytest.raises(InvalidStatus, match="429"), server.stream("arm"):
                pass
            assert len(server.act("arm", observation=ZEROS)["action"]) == 6

    def test_swaps_under_load_fail_no_request_and_spare_an_open_episode(self, server, policies):
        # The last is past the 4 MB that a gRPC message can hold.
        swaps = [random_policy(seed=1), random_policy(seed=2), random_policy(hidden=(1100, 1100))]
        actions = {version_of(policy): policy.act(ZEROS) for policy in (policies["plain"], *swaps)}
        with server.stream("arm") as socket, under_load(lambda: server.act("arm", observation=ZEROS)) as answers:
            for policy in swaps:
                version = publish(server.folder, policy)
                wait_for(lambda version=version: answers and answers[-1]["version"] == version, 60)
            socket.send(json.dumps({"observation": ZEROS}))
            assert json.loads(socket.recv(30))["version"] == version_of(policies["plain"])
        for answer in answers:
            np.testing.assert_allclose(answer["action"], actions[answer["version"]], atol=1e-5)

    def test_a_killed_replica_is_hidden_and_returns_with_the_last_good_version(self, server, caller):
        version = publish(server.folder, random_policy(seed=3))
        wait_for(lambda: f"now serving version {version}" in server.log.read_text(), 60)
        (server.folder / "live.safetensors").write_bytes(b"broken")
        wait_for(lambda: f"keeping version {version}" in server.log.read_text(), 60)
        with Client(server.url, "arm", token=TOKEN) as client, under_load(lambda: client.act(ZEROS)) as actions:
            wait_for(lambda: len(actions) > 20, 60)
            victim = replicas(server)[0]
            victim.kill()
            wait_for(lambda: victim not in replicas(server) and len(each_replica(server, caller)) == 2)
        assert [replica.act("arm", observation=ZEROS)["version"] for replica in each_replica(server, caller)] == [
            version
        ] * 2

    def test_sigterm_finishes_a_request_closes_sockets_and_leaves_no_process(self, server):
        family = psutil.Process(server.process.pid).children(recursive=True)

        def body(socket):
            """Blanks, fast enough not to count as a stall, until the server has begun to stop."""
            yield b" "
            server.act("arm", observation=ZEROS)
            os.killpg(server.process.pid, signal.SIGTERM)
            with pytest.raises(ConnectionClosed, match="1012"):
                while True:
                    yield b" " * 4096
                    with suppress(TimeoutError):
                        socket.recv(0.1)
            yield json.dumps({"observation": ZEROS}).encode()

        with server.stream("arm") as socket:
            assert len(server.post("/v1/policies/arm/act", data=body(socket)).json()["action"]) == 6
        assert server.process.wait(60) == 128 + signal.SIGTERM
        assert [p for p in family if p.is_running() and p.status() != psutil.STATUS_ZOMBIE] == []
        assert "Traceback" not in server.log.read_text()


class TestOnACluster:
    @pytest.fixture(scope="class")
    @classmethod
    def deployed(cls, ray_address, caller, policies, tmp_path_factory):
        """An application from a Serve config, behind Serve's default proxy."""
        folder = tmp_path_factory.mktemp("cluster")
        publish(folder, policies["plain"])
        with reserved_port("127.0.0.1", 0) as port:
            pass
        app = {
            "name": "robots",
            "import_path": "longrein:serve_app",
            "route_prefix": "/robots",
            "args": {"policies": {"arm": str(folder / "live.safetensors")}, "watch": True},
            "runtime_env": {"env_vars": {"LONGREIN_TOKEN": TOKEN}},
        }
        config = {"http_options": {"host": "127.0.0.1", "port": port}, "applications": [app]}
        manifest = yaml.safe_load((Path(__file__).parents[2] / "infra/kuberay/rayservice.yaml").read_text())
        options = config["controller_options"] = yaml.safe_load(manifest["spec"]["serveConfigV2"])["controller_options"]
        # On a busy machine, Serve would give up after 15 s.
        options["runtime_env"]["env_vars"]["RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S"] = "20"
        (folder / "serve.yaml").write_text(yaml.safe_dump(config))
        server = caller(f"http://127.0.0.1:{port}/robots", TOKEN)
        server.folder = folder
        try:
            run = [
                Path(sys.executable).with_name("serve"),
                "run",
                "serve.yaml",
                "--address",
                ray_address,
                "--non-blocking",
            ]
            subprocess.run(run, cwd=folder, check=True, timeout=400)
            wait_for(lambda: server.get("/v2/health/ready").status_code == 200)
            yield server
        finally:
            clean = f"import ray; from ray import serve; ray.init({ray_address!r}); serve.shutdown()"
            subprocess.run([sys.executable, "-c", clean], check=True, timeout=400)

    def test_the_builder_serves_and_watches_under_a_route_prefix(self, deployed, caller, policies):
        with Client(deployed.url, token=TOKEN) as client:
            np.testing.assert_array_equal(client.act(ZEROS), policies["plain"].act(ZEROS))
        assert deployed.get("/openapi.json").json()["servers"] == [{"url": "/robots"}]
        assert deployed.metric('longrein_requests_total{policy="arm"}') == 1
        with pytest.raises(InvalidStatus, match="401"), caller(deployed.url).stream("arm"):
            pass
        with ExitStack() as stack:
            sockets = [stack.enter_context(deployed.stream("arm")) for _ in range(10)]  # Serve's own limit is 5.
            version = publish(deployed.folder, random_policy(seed=1))
            wait_for(lambda: deployed.act("arm", observation=ZEROS)["version"] == version, 60)
            sockets[-1].send(bytes(68))
            assert sockets[-1].recv(30) == policies["plain"].act(ZEROS).tobytes()

    def test_the_guard_that_a_config_names_limits_headers_in_the_proxy(self, deployed):
        with stalled(deployed.address, [b"GET / HTTP/1.1\r\n" + b"a: a\r\n" * 200]) as (connection,):
            assert last_words(connection) == b""

    def test_the_command_falls_back_beside_it_and_ctrl_c_leaves_it_alone(self, deployed, caller, ray_address):
        with command(caller, deployed.folder, "live.safetensors", "--address", ray_address) as server:
            assert "Not using the fast proxy: this cluster's Serve was already running" in server.log.read_text()
            assert server.url == f"http://127.0.0.1:{deployed.port}/longrein"
            answer = server.act("default", observation=ZEROS)
            server.process.send_signal(signal.SIGINT)
            assert server.process.wait(60) == 128 + signal.SIGINT
        assert server.get("/v1/policies").status_code == 404
        assert deployed.act("arm", observation=ZEROS) == answer
