"""Keep Prometheus metrics as plain counts, so that those of several replicas can be added up."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    InfoMetricFamily,
    Metric,
)
from prometheus_client.exposition import generate_latest

_BOUNDS = (25e-6, 50e-6, 100e-6, 250e-6, 500e-6, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 1.0)


def _buckets() -> list[int]:
    return [0] * (len(_BOUNDS) + 1)


@dataclass
class Counts:
    """Counts requests by policy. An unknown policy counts under the empty name, so callers cannot create labels."""

    buckets: dict[str, list[int]] = field(default_factory=lambda: defaultdict(_buckets))
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    errors: dict[tuple[str, int], int] = field(default_factory=lambda: defaultdict(int))
    sockets: dict[str, int] = field(default_factory=lambda: defaultdict(int))

    def answered(self, name: str, seconds: float) -> None:
        self.buckets[name][bisect_left(_BOUNDS, seconds)] += 1
        self.seconds[name] += seconds

    def refused(self, name: str, status: int) -> None:
        self.errors[name, status] += 1


def add_up(parts: Iterable[Counts]) -> Counts:
    total = Counts()
    for part in parts:
        for name, buckets in part.buckets.items():
            total.buckets[name] = [a + b for a, b in zip(total.buckets[name], buckets, strict=True)]
            total.seconds[name] += part.seconds[name]
        for key, count in part.errors.items():
            total.errors[key] += count
        for name, count in part.sockets.items():
            total.sockets[name] += count
    return total


@dataclass(frozen=True)
class Page:
    """Renders the counts as the text that Prometheus scrapes."""

    counts: Counts
    versions: Mapping[str, str]

    def __bytes__(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        counts, labels = self.counts, ["policy"]
        requests = CounterMetricFamily("longrein_requests", "Requests and frames that were answered.", labels=labels)
        errors = CounterMetricFamily("longrein_errors", "Requests and frames refused.", labels=[*labels, "status"])
        latency = HistogramMetricFamily("longrein_latency_seconds", "Time to read, act and encode.", labels=labels)
        sockets = GaugeMetricFamily("longrein_open_sockets", "Open WebSockets.", labels=labels)
        info = InfoMetricFamily("longrein_policy", "The version that is served.", labels=labels)
        for name, version in self.versions.items():
            running = list(accumulate(counts.buckets[name]))
            requests.add_metric([name], running[-1])
            bounds = [*map(str, _BOUNDS), "+Inf"]
            latency.add_metric([name], list(zip(bounds, running, strict=True)), counts.seconds[name])
            sockets.add_metric([name], counts.sockets[name])
            info.add_metric([name], {"version": version})
        # A series that starts at zero lets `increase` see the first error.
        for (name, status), count in ({(name, 400): 0 for name in self.versions} | counts.errors).items():
            errors.add_metric([name, str(status)], count)
        yield from (requests, errors, latency, sockets, info)
