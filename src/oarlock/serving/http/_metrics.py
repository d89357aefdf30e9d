"""The server's Prometheus metrics. No label has any text from a request."""

import functools
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from oarlock.serving.http._versions import Versions

_LATENCY_BUCKETS_S = 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10


class Metrics(Collector):
    """Counts requests and batches, and reads the state of the versions when it is scraped."""

    def __init__(self, name: str, versions: Versions, queued_rows: Callable[[], int]) -> None:
        self.registry = CollectorRegistry()
        self._name = name
        self._versions = versions
        self._queued_rows = queued_rows
        requests = Counter(
            "oarlock_requests", "Answers, by status.", ["route", "status"], registry=self.registry
        )
        latency = Histogram(
            "oarlock_request_duration_seconds",
            "From a request's headers to its answer, for those that succeed.",
            ["route"],
            buckets=_LATENCY_BUCKETS_S,
            registry=self.registry,
        )
        self._requests = functools.cache(requests.labels)
        self._latency = functools.cache(latency.labels)
        self._batch_rows = Histogram(
            "oarlock_batch_rows",
            "The rows of each batch.",
            buckets=[2**n for n in range(14)],
            registry=self.registry,
        )
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def count_request(self, route: str, status: int, duration_s: float) -> None:
        self._requests(route, status).inc()
        # Quick refusals would make an overloaded server look fast.
        if status == 200:
            self._latency(route).observe(duration_s)

    def count_batch(self, rows: int) -> None:
        self._batch_rows.observe(rows)

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("oarlock_queued_rows", "Rows that wait.", self._queued_rows())
        refused = len(self._versions.refused)
        yield GaugeMetricFamily(
            "oarlock_refused_versions", "Versions that failed to load.", refused
        )
        current = self._versions.current
        if current is None:
            return
        version = GaugeMetricFamily(
            "oarlock_model_version", "The version being served.", labels=["model"]
        )
        version.add_metric([self._name], current.number)
        yield version
        coverage = current.model.coverage
        if coverage is None:
            return
        yield CounterMetricFamily("oarlock_rows", "Rows that this version scored.", coverage.rows)
        for kind, counts in ("missing", coverage.missing), ("unknown", coverage.unknown):
            meaning = f"this version's rows in which the value was {kind}."
            totals = CounterMetricFamily(
                f"oarlock_{kind}_values", f"The number of {meaning}", labels=["column"]
            )
            shares = GaugeMetricFamily(
                f"oarlock_{kind}_share", f"The share of {meaning}", labels=["column"]
            )
            for column, count in counts.items():
                totals.add_metric([column], count)
                shares.add_metric([column], count / max(coverage.rows, 1))
            yield from (totals, shares)
