import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from commands import wait_for
from launches import is_alive
from longrein_base.errors import InputError
from longrein_cluster.runtime.connect import connect

SCRIPT = """
import os, time
from longrein_cluster.runtime.connect import connect
with connect():
    import ray
    print(ray.get(ray.remote(lambda: os.environ["http_proxy"]).remote()), flush=True)
    time.sleep(300)
"""


@pytest.mark.ray
def test_the_head_is_lean_only_workers_get_the_users_proxy_and_a_killed_command_leaves_no_ray():
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        env = {**os.environ, "http_proxy": url, "HTTP_PROXY": url}
        with psutil.Popen([sys.executable, "-c", SCRIPT], env=env, stdout=subprocess.PIPE, text=True) as command:
            try:
                assert command.stdout.readline().strip() == url
                family = command.children(recursive=True)
                running = {Path(word).name: p for p in filter(is_alive, family) for word in p.cmdline()[:4]}
                assert running["longrein_cluster.runtime.head"].environ()["http_proxy"] == "http://127.0.0.1:9"
                assert running.keys() & {"log_monitor.py", "dashboard.py", "monitor.py"} == {"log_monitor.py"}
            finally:
                command.kill()
        wait_for(lambda: not any(map(is_alive, family)), timeout=20)
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()


@pytest.mark.parametrize(
    ("address", "message"), [("http://127.0.0.1:8265", "ray job submit"), (None, "No Ray cluster")]
)
def test_a_wrong_address_is_refused_at_once(address, message):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match=message), connect(address or f"127.0.0.1:{deaf.getsockname()[1]}"):
            pass
