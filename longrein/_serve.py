"""Load policies and connect to Ray for the server. The serving package lies below the layers that do either."""

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from longrein_base.errors import InputError, Interrupted, LongreinError
from longrein_cluster.runtime.connect import connect, starts_own_ray
from longrein_experiments.console import chatter_to, say
from longrein_experiments.runs.sources import load_source, source_stamp
from longrein_experiments.signals import interrupt, on_stop_signal
from longrein_policy.file import to_bytes, version_of
from longrein_policy.policy import Policy
from longrein_serving.access import check_exposure, reserved_port, resolve
from longrein_serving.spec import Arguments, ServeSpec, check_name, name_sources
from longrein_serving.watch import PolicySource


def serve_app(args: Mapping[str, Any]) -> Any:
    """Build the Ray Serve application, for `serve deploy` or a RayService. See docs/serving.md for the arguments."""
    given = Arguments.parse(args)
    spec = _serve_spec(given.policies, given.facts, given.watch, given.replicas)

    from longrein_serving.deployment import application

    return application(spec)


@contextmanager
def serve_locally(policy: Policy) -> Iterator[str]:
    """Serve one policy as `default` on a free loopback port, inside `connect()`. Yields the URL."""
    from longrein_serving.launch import launch

    with launch(ServeSpec({"default": to_bytes(policy)}, {}), "127.0.0.1", 0, no_auth=False, report=say) as server:
        yield server.url


def serve_until_stopped(
    words: Sequence[str],
    *,
    host: str,
    port: int,
    replicas: int,
    watch: bool,
    no_auth: bool,
    address: str | None,
    import_options: Mapping[str, Any],
) -> None:
    host = resolve(host)
    check_exposure(host, no_auth)
    if starts_own_ray(address):  # A cluster's own Serve may hold the port.
        with reserved_port(host, port):
            pass
    spec = _serve_spec(name_sources(words), import_options, watch, replicas)
    say("Starting Ray Serve...")
    with _logged(), _stopping(), connect(address) as embedded:
        from longrein_serving.launch import launch

        with launch(spec, host, port, no_auth, say, own_ray=embedded) as server:
            if server.fallback:
                say(f"Not using the fast proxy: {server.fallback}.")
            noun = "replica" if replicas == 1 else "replicas"
            routes = "".join(f"\n  POST {server.url}/v1/policies/{name}/act" for name in spec.files)
            say(f"Serving at {server.url} with {replicas} {noun}. Ctrl-C stops.{routes}")
            server.follow(say, watch)


def _serve_spec(sources: Mapping[str, str], import_options: Mapping[str, Any], watch: bool, replicas: int) -> ServeSpec:
    files, watched = {}, {}
    for name, source in sources.items():
        check_name(name)
        loaded = load_source(source, **import_options)
        files[name] = to_bytes(loaded.policy)
        say("\n  ".join([f"{name}: version {version_of(loaded.policy)} from {source}", *loaded.notes]))
        if watch:
            watched[name] = PolicySource(partial(_load, source, import_options), partial(source_stamp, source))
    return ServeSpec(files, watched, replicas)


def _load(source: str, import_options: Mapping[str, Any]) -> Policy:
    return load_source(source, **import_options).policy


@contextmanager
def _logged() -> Iterator[None]:
    """Keep Ray's output in a file, which stays only after a failure."""
    with ExitStack() as cleanup:
        descriptor, log = tempfile.mkstemp(prefix="longrein-serve-", suffix=".log")
        os.close(descriptor)
        cleanup.callback(Path(log).unlink, missing_ok=True)
        try:
            with chatter_to(Path(log)):
                yield
        except InputError:
            raise
        except LongreinError as error:
            cleanup.pop_all()
            raise LongreinError(f"{error}\nRay's output is in {log}") from None


@contextmanager
def _stopping() -> Iterator[None]:
    """Raise Interrupted for a stop signal. Ray drops the signal's number if it arrives inside one of Ray's calls."""
    signals: list[int] = []

    def stop(number: int) -> None:
        signals.append(number)
        say("Stopping...")
        interrupt(number)

    try:
        with on_stop_signal(stop):
            yield
    except KeyboardInterrupt:
        raise Interrupted(signals[0]) from None
