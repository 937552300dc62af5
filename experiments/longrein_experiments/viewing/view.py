"""Checks the arguments of `longrein view`, and runs its loop in real time."""

import socket
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NoReturn

from longrein_base.errors import InputError, missing_extra
from longrein_base.redaction import redacting_errors
from longrein_base.storage import Location
from longrein_experiments.evaluation.conditions import check_env_kwargs
from longrein_experiments.evaluation.loading import load_targets
from longrein_experiments.evaluation.selection import select
from longrein_experiments.runs.sources import load_source
from longrein_experiments.viewing.following import POLL_SECONDS, Follower, wait_for_checkpoint
from longrein_experiments.viewing.live import Live
from longrein_training.user_code import user_code

if TYPE_CHECKING:
    from longrein_experiments.viewing.page import Page

_HOST = "127.0.0.1"
_FIRST_PORT = 8080
_FRAME_SECONDS, _STATUS_SECONDS = 1 / 60, 0.5
_MOST_LAG = 0.2  # Seconds. What the simulation falls behind beyond this is given up, and not raced through later.


def view(
    source: str,
    env_kwargs: Any,
    seed: int,
    port: int | None,
    watch: bool,
    import_options: Mapping[str, Any],
    on_ready: Callable[[str], None],
) -> NoReturn:
    """Serve the page until interrupted, on `port` or the first free one from 8080. `on_ready` gets its address."""
    check_env_kwargs(env_kwargs)
    if port:
        _check_free(port)
    if not (find_spec("viser") and find_spec("mjviser")):
        raise missing_extra("`longrein view`", "view")
    from longrein_experiments.viewing.page import Page

    origin = Location.parse(source)
    if watch:
        wait_for_checkpoint(origin)
    (target,) = load_targets(select(origin, None), env_kwargs, None, import_options)
    with redacting_errors(target.policy.env_kwargs), user_code(f"Showing {target.env}"), target.make_env() as env:
        live = Live(target.policy, env, seed)
        follower = Follower(
            target.policy, target.trial, origin, partial(load_source, origin, env_kwargs, **import_options), env
        )
        if watch:
            threading.Thread(target=_follow, args=[follower], daemon=True).start()
        page = Page(live, target, _HOST, _FIRST_PORT if port is None else port)
        try:
            on_ready(f"http://{_HOST}:{page.server.get_port()}")
            _run(live, page, follower)
        finally:
            page.server.stop()


def _check_free(port: int) -> None:
    """Refuse a port that is in use, as viser would silently take the next one."""
    try:
        socket.create_server((_HOST, port)).close()
    except OSError as error:
        raise InputError(f"Cannot listen on port {port}: {error.strerror}. Give another --port.") from None


def _follow(follower: Follower) -> None:
    while True:
        time.sleep(POLL_SECONDS)
        follower.poll()


def _run(live: Live, page: "Page", follower: Follower) -> NoReturn:
    """Step and draw in real time. The simulation stands still while no browser is open."""
    due = drawn = reported = time.monotonic()
    simulated = 0.0
    while True:
        if follower.policy is not live.policy:
            live.swap(follower.policy)
        page.trial = follower.trial
        page.take_input()
        is_running = not page.is_paused and bool(page.server.get_clients())
        if is_running:
            live.step()
            simulated += live.dt
        now = time.monotonic()
        if now >= drawn + _FRAME_SECONDS:
            drawn = now
            page.draw()
        if now >= reported + _STATUS_SECONDS:
            page.show_status(simulated / (now - reported))
            reported, simulated = now, 0.0
        due = max(due + (live.dt if is_running else 0.1), now - _MOST_LAG)
        time.sleep(max(0, due - time.monotonic()))
