"""Waiting for a slow start, on a clock of the test's own."""

from types import SimpleNamespace

import psutil
import pytest
from starlette.responses import PlainTextResponse

from commands import wait_for
from longrein import LongreinError
from longrein_serving import progress
from longrein_serving.access import reserved_port
from longrein_serving.progress import PATIENCE_SECONDS, Progress, proxy_lacks_route, reported_progress


@pytest.fixture
def wait(monkeypatch):
    """Waits through steps that each take half of the patience, at a load for each core."""

    def through(steps, load):
        clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
        clock.sleep = lambda _: setattr(clock, "now", clock.now + PATIENCE_SECONDS / 2)
        monkeypatch.setattr(progress, "time", clock)
        monkeypatch.setattr(psutil, "getloadavg", lambda: [load * psutil.cpu_count()] * 3)
        Progress().wait(iter([*steps, None]).__next__)
        return clock.now

    return through


def test_a_start_that_gets_on_has_no_time_limit(wait):
    assert wait(["the proxy"] * 3 + ["two replicas"] * 3 + ["one replica"] * 2, load=0) == 4 * PATIENCE_SECONDS


def test_a_stuck_step_fails_by_name_but_later_on_a_busy_machine(wait):
    with pytest.raises(LongreinError, match="waited too long for the proxy"):
        wait(["the proxy"] * 4, load=1)
    assert wait(["the proxy"] * 16, load=8) == 8 * PATIENCE_SECONDS
    with pytest.raises(LongreinError, match="the proxy"):
        wait(["the proxy"] * 18, load=8)


def test_the_step_is_told_while_a_call_blocks(monkeypatch):
    monkeypatch.setattr(progress, "REPORT_SECONDS", 0.01)
    told = []
    with reported_progress(told.append) as starting:
        starting.waiting_for("the proxy")
        assert wait_for(lambda: told and told[-1].startswith("Waiting for the proxy"), 30)


def test_the_start_waits_while_the_proxy_answers_without_the_route(serve, policies):
    statuses = [503, 404]

    def slow_proxy(app):
        async def proxied(scope, receive, send):
            is_early = statuses and scope["type"] == "http"
            await (PlainTextResponse("no route", statuses.pop()) if is_early else app)(scope, receive, send)

        return proxied

    url = serve({"default": policies["plain"]}, slow_proxy).url
    assert [proxy_lacks_route(url) for _ in range(3)] == [True, True, False]
    with reserved_port("127.0.0.1", 0) as closed_port:
        assert not proxy_lacks_route(f"http://127.0.0.1:{closed_port}")
