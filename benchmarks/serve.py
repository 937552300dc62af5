"""Latency and throughput of `longrein serve`, beside stock Ray Serve and bare uvicorn."""

import argparse
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from serve_load import OBSERVATION, http_caller, load, server, socket_caller, write_policy
from targets import at_least, at_most, exit_on_a_miss

import longrein

PEERS = Path(__file__).with_name("serve_peers.py")
PERIOD = 1 / 500
SECONDS = 0.8  # Of one measurement.


class Figures(NamedTuple):
    http_p50: float  # Milliseconds.
    http_p99: float
    per_second: float
    socket_p50: float
    socket_p99: float


def latency(call: Callable[[], object], expected: np.ndarray) -> list[float]:
    """The median and p99 in milliseconds, one call at a time."""
    for _ in range(10):
        np.testing.assert_allclose(call(), expected, atol=1e-5)
    ticks = [time.perf_counter()]
    while ticks[-1] < ticks[0] + SECONDS:
        call()
        ticks.append(time.perf_counter())
    return list(np.percentile(np.diff(ticks), [50, 99]) * 1000)


def measure(port: int, expected: np.ndarray) -> Figures:
    with http_caller(port) as call:
        http = latency(call, expected)
    with socket_caller(port) as call:
        frames = latency(call, expected)
    start = time.perf_counter()
    answered = load(port, 32, SECONDS)[200]
    return Figures(*http, answered / (time.perf_counter() - start), *frames)


def missed_deadlines(port: int, seconds: float) -> int:
    """The ticks of a fixed 500 Hz schedule whose action was not back by the next tick. A stall costs all it spans."""
    missed = 0
    with socket_caller(port) as call:
        start = time.perf_counter()
        for tick in range(round(seconds / PERIOD)):
            due = start + (tick + 1) * PERIOD
            if time.perf_counter() < due:
                call()
            missed += time.perf_counter() > due
            time.sleep(max(0, due - time.perf_counter()))
    return missed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="each figure is the median of this many")
    parser.add_argument("--loop-seconds", type=float, default=60, help="of the 500 Hz loop")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "policy.safetensors")
        write_policy(path)
        expected = longrein.load_policy(path).act(OBSERVATION)
        with (
            server("-m", "longrein", "serve", path) as (port, _),
            server(PEERS, "bare", path) as (bare_port, _),
        ):
            with server(PEERS, "stock", path) as (stock_port, _), longrein.Client(f"127.0.0.1:{port}") as client:
                rounds, client_rounds = [], []
                for _ in range(args.rounds):  # In turns, because a shared machine's speed drifts.
                    rounds.append([measure(each, expected) for each in (port, stock_port, bare_port)])
                    client_rounds.append(latency(lambda: client.act(OBSERVATION), expected))
            with ProcessPoolExecutor(2) as pool:  # At the same time, so that both meet the machine's own pauses.
                missed = list(pool.map(missed_deadlines, [port, bare_port], [args.loop_seconds] * 2))
    ours, stock, bare = map(Figures._make, np.median(rounds, axis=0))

    print("| Server | HTTP p50, ms | p99 | Requests/s, 32 connections | WebSocket p50, ms | p99 |\n" + "|---" * 6 + "|")
    for name, figures in {"Longrein": ours, "Stock Ray Serve, FastAPI": stock, "Bare uvicorn": bare}.items():
        print("| {} | {:.3f} | {:.2f} | {:,.0f} | {:.3f} | {:.2f} |".format(name, *figures))
    print("\nThrough longrein.Client: p50 {:.3f} ms, p99 {:.2f} ms".format(*np.median(client_rounds, axis=0)))
    ticks = round(args.loop_seconds / PERIOD)
    print(f"Missed deadlines at 500 Hz, of {ticks:,}: Longrein {missed[0]}, bare uvicorn {missed[1]}")
    at_least("HTTP, times as quick as stock", stock.http_p50 / ours.http_p50, 8)
    at_least("Requests a second, times stock's", ours.per_second / stock.per_second, 15)
    at_most("WebSocket, times bare uvicorn's latency", ours.socket_p50 / bare.socket_p50, 3)


if __name__ == "__main__":
    main()
    exit_on_a_miss()
