from contextlib import ExitStack
from functools import cache

import pytest

from longrein_base.storage import Location
from stores import running


@pytest.fixture(scope="session")
def servers():
    """Gives the server for a scheme, and starts it when it is first asked for."""
    with ExitStack() as stack:
        yield cache(lambda scheme: stack.enter_context(running(scheme)))


@pytest.fixture(params=["s3", "gs"])
def server(request, servers):
    return servers(request.param)


@pytest.fixture
def bucket(server, monkeypatch):
    """A new one, with the environment set to reach it."""
    return _bucket_on(server, monkeypatch)


@pytest.fixture(params=["local", "s3", "gs"])
def root(request, servers, tmp_path, monkeypatch):
    """An empty place to keep runs, of each kind."""
    if request.param == "local":
        return Location.parse(tmp_path / "root")
    return _bucket_on(servers(request.param), monkeypatch)


def _bucket_on(server, monkeypatch):
    for name, value in server.variables.items():
        monkeypatch.setenv(name, value)
    return server.new_bucket()
