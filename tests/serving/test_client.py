import asyncio
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from starlette.responses import JSONResponse, PlainTextResponse

from longrein import Client, InputError, LongreinError
from longrein_policy.file import version_of
from longrein_serving.access import token_digest

NESTED = {"state": np.eye(2), "arm": (np.int64(2), np.ones(3))}


@pytest.mark.parametrize(
    ("name", "observation"),
    [
        ("plain", np.ones(17)),
        ("plain", np.ones((1, 17), np.float32)),
        ("memory", np.ones((3, 17))),
        ("keyed", {"a": [1, 2, 3], "z": np.zeros(3), "unused": object()}),
        ("keyed", {"a": np.ones((3, 3)), "z": np.zeros((3, 3))}),
        ("choice", 4),
        ("choice", np.arange(5)),
        ("nested", NESTED),
    ],
)
def test_step_gives_what_a_local_policy_gives(server, policies, name, observation):
    state = local_state = None
    with Client(server.url, name) as client:
        for _ in range(3):
            action, state = client.step(observation, state)
            local_action, local_state = policies[name].step(observation, local_state)
            np.testing.assert_array_equal(action, local_action, strict=True)
            np.testing.assert_array_equal(state, local_state, strict=True)
            assert type(action) is type(local_action)
        assert client.version == version_of(policies[name])


def test_the_name_comes_from_the_url_or_from_a_server_with_one_policy(server, serve, policies):
    lone = serve({"arm": policies["plain"]})
    for url in (f"{server.url}/v1/policies/plain/act", f"{lone.url}/", f"127.0.0.1:{lone.port}"):
        with Client(url) as client:
            assert (client.version, client.control_period) == (version_of(policies["plain"]), 0.05)
    with pytest.raises(InputError, match=r"several policies.*plain, memory"):
        Client(server.url)
    with pytest.raises(InputError, match="Did you mean 'plain'"):
        Client(server.url, "plian")


def test_bad_input_raises_the_servers_cause_and_the_client_goes_on(server, policies):
    with Client(server.url, "plain") as client:
        for bad, cause in [
            ([np.nan] * 17, "NaN"),
            (np.ones(3), "shape"),
            ("text", "numbers"),
            (np.ones(10**6), "limit"),
        ]:
            with pytest.raises(InputError, match=cause):
                client.act(bad)
        np.testing.assert_array_equal(client.act(np.ones(17)), policies["plain"].act(np.ones(17)))
    with Client(server.url, "memory") as client, pytest.raises(InputError, match="has a state"):
        client.act(np.ones(17))


def test_threads_share_one_kept_connection(serve, policies, observations):
    ports = set()

    def noting_ports(app):
        async def noted(scope, receive, send):
            ports.update(scope.get("client", ())[1:])
            await app(scope, receive, send)

        return noted

    with Client(serve({"default": policies["plain"]}, noting_ports).url) as client, ThreadPoolExecutor(4) as pool:
        actions = list(pool.map(client.act, observations))
    np.testing.assert_allclose(actions, policies["plain"].act(observations), atol=1e-5)
    assert len(ports) == 1


def test_a_proxys_failures_are_tried_again_until_the_timeout(serve, policies):
    failures = []

    def failing(app):
        async def proxied(scope, receive, send):
            await (PlainTextResponse("down", failures.pop()) if failures else app)(scope, receive, send)

        return proxied

    url = serve({"default": policies["plain"]}, failing).url
    with Client(url) as patient, Client(url, timeout=1) as hasty:
        failures += [500, 404, 503]
        np.testing.assert_array_equal(patient.act(np.ones(17)), policies["plain"].act(np.ones(17)))
        failures += [503] * 1000
        with pytest.raises(LongreinError, match="within 1 s"):
            hasty.act(np.ones(17))
        failures.clear()


def test_a_late_answer_is_never_taken_for_the_next_call(serve, policies):
    delays = []

    def delaying(app):
        async def delayed(scope, receive, send):
            await asyncio.sleep(delays.pop() if delays else 0)
            await app(scope, receive, send)

        return delayed

    with Client(serve({"default": policies["plain"]}, delaying).url, timeout=1) as client:
        delays.append(1.2)
        with pytest.raises(LongreinError, match="within 1 s: timed out"):
            client.act(np.zeros(17))
        np.testing.assert_array_equal(client.act(np.ones(17)), policies["plain"].act(np.ones(17)))


def test_a_silent_closed_or_foreign_server_is_named(serve):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(LongreinError, match=f"No answer from {url} within 0.1 s"):
            Client(url, timeout=0.1)
    with pytest.raises(LongreinError, match=f"No Longrein server answers at {url}.*refused"):
        Client(url)

    def foreign(app):
        async def answer(scope, receive, send):
            await (JSONResponse({"hello": 1}) if scope["type"] == "http" else app)(scope, receive, send)

        return answer

    with pytest.raises(LongreinError, match="not a Longrein server"):
        Client(serve({}, foreign).url)


@pytest.mark.parametrize(
    "url", ["", "ws://127.0.0.1", "http://127.0.0.1:port", "http://me:pw@127.0.0.1", "http://[::1"]
)
def test_a_malformed_url_is_refused(url):
    with pytest.raises(InputError, match="http://HOST:PORT"):
        Client(url)


def test_the_token_comes_from_the_argument_or_the_environment(serve, policies, monkeypatch):
    monkeypatch.setenv("LONGREIN_TOKEN", "secret")
    url = serve({"default": policies["plain"]}, token_digest=token_digest()).url
    with Client(url) as client:
        assert client.act(np.ones(17)).shape == (6,)
    with pytest.raises(InputError, match="token is missing or wrong"):
        Client(url, token="other")
    with pytest.raises(InputError, match="one line"):
        Client(url, token="secret\r\nX-Injected: 1")


def test_the_client_loads_no_ray_and_no_learner(server):
    code = f"import longrein, sys; longrein.Client({server.url!r}, 'choice').act(1); print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "numpy" in loaded
    assert not loaded & {"ray", "jax", "torch", "mujoco", "pydantic", "starlette"}


def test_the_example_drives_a_robot_at_its_own_rate(serve, policies):
    server = serve({"default": policies["plain"]})
    example = Path(__file__).parents[2] / "examples/remote_control.py"
    report = subprocess.check_output(
        [sys.executable, example, server.url, "--env=HalfCheetah-v5", "--seconds=1"], text=True
    )
    assert "20 steps at 20 Hz" in report
    assert "missed deadlines" in report
    assert server.metric('longrein_requests_total{policy="default"}') == 20
