import threading
from contextlib import ExitStack, contextmanager
from socket import create_server
from urllib.parse import urlsplit

import numpy as np
import pytest
import requests
import uvicorn
from websockets.sync.client import connect

from commands import wait_for
from longrein_policy.file import to_bytes
from longrein_policy.heads import BoxHead, ChoiceHead
from longrein_policy.inputs import Input
from longrein_serving.app import App
from longrein_serving.served import Served
from policies import random_policy

POLICIES = {
    "plain": random_policy(env="HalfCheetah-v5", control_period=0.05),
    "memory": random_policy(hidden=(16,), memory="lstm"),
    "keyed": random_policy((Input((3,), ("z",)), Input((3,), ("a",)))),
    "camera": random_policy(
        (Input((5, 3), ("eye",), image="uint8"), Input((2,), ("arm",)), Input((2, 2), ("depth",), image="float32")),
        history=2,
    ),
    "one-key": random_policy((Input((17,), ("state",)),)),
    "choice": random_policy((Input((), categories=(5,)),), head=ChoiceHead((3,), start=(-1,))),
    "nested": random_policy(
        (Input((2, 2), ("state",)), Input((), ("arm", 0), categories=(4,)), Input((3,), ("arm", 1))),
        head=BoxHead("clip", np.array([[-np.inf, 0]]), np.array([[np.inf, 1]]), "float64"),
        memory="gru",
    ),
}


class Caller:
    """A server as third-party HTTP and WebSocket clients see it."""

    def __init__(self, url, token=None, app=None):
        self.url, self.app = url, app
        self.port = urlsplit(url).port
        self.address = urlsplit(url).hostname, self.port
        self.headers = {"Authorization": f"Bearer {token}"} if token else {}

    def get(self, path):
        return requests.get(self.url + path, headers=self.headers, timeout=30)

    def post(self, path, headers=(), **body):
        return requests.post(self.url + path, headers=self.headers | dict(headers), timeout=30, **body)

    def act(self, name, **request):
        response = self.post(f"/v1/policies/{name}/act", json=request)
        assert response.status_code == 200, response.text
        return response.json()

    def stream(self, name):
        url = f"ws{self.url.removeprefix('http')}/v1/policies/{name}/stream"
        return connect(url, additional_headers=self.headers, proxy=None, compression=None, open_timeout=30)

    def metric(self, series):
        lines = [line for line in self.get("/metrics").text.splitlines() if line.startswith(f"{series} ")]
        return float(lines[0].split()[-1]) if lines else None


@contextmanager
def under_uvicorn(app, port=0):
    with create_server(("127.0.0.1", port)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            wait_for(lambda: server.started, 30)
            yield Caller(f"http://127.0.0.1:{listener.getsockname()[1]}", app=app)
        finally:
            server.should_exit = True
            thread.join()


def app_of(policies, **options):
    return App([Served.load(name, to_bytes(policy)) for name, policy in policies.items()], **options)


@pytest.fixture(autouse=True)
def no_token(monkeypatch):
    monkeypatch.delenv("LONGREIN_TOKEN", raising=False)


@pytest.fixture(scope="session")
def policies():
    return POLICIES


@pytest.fixture(scope="session")
def caller():
    return Caller


@pytest.fixture(scope="module")
def server():
    """Every kind of policy under bare uvicorn, for tests that change nothing."""
    with under_uvicorn(app_of(POLICIES)) as running:
        yield running


@pytest.fixture
def serve():
    """Starts a server of the test's own. `wrap` takes the app and gives what uvicorn runs."""
    with ExitStack() as stack:

        def start(policies, wrap=lambda app: app, **options):
            return stack.enter_context(under_uvicorn(wrap(app_of(policies, **options))))

        yield start


@pytest.fixture
def observations():
    """32 raw observations of 17 values, the last ones far enough out to saturate."""
    return np.random.default_rng(0).normal(size=(32, 17)) * np.geomspace(0.1, 100, 32)[:, None]
