"""Followers' Prometheus metrics, computed when scraped, in prometheus_client's default registry."""

from collections.abc import Callable, Iterator
from functools import partial

from prometheus_client import REGISTRY
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from serving_hooks.follower.status import FollowerStats

_COUNTERS = {
    "rows_applied": "Rows received and applied.",
    "rows_deleted": "Deletes received and applied.",
    "bytes_received": "Bytes of rows, ids and steps received.",
    "table_copies": "Full copies begun, one for each table and shard.",
    "errors": "Failures, those that a retry mended too.",
}
_GAUGES = {
    "ready": "1 once the follower has had a full copy of every table.",
    "connected": "1 if the follower is connected to every shard.",
    "copying": "1 while a full copy is under way.",
    "failed": "1 if a lasting error has ended following.",
    "step": "The step up to which all changes are applied.",
    "lag_steps": "Steps that the server has and the follower has not applied.",
    "lag_seconds": "Time since the last moment for which the follower has all changes.",
}


class FollowerMetrics(Collector):
    def __init__(self, prefix: str, counters: dict[str, str], gauges: dict[str, str]) -> None:
        self._prefix = prefix
        self._kinds = (
            (CounterMetricFamily, _COUNTERS | counters),
            (GaugeMetricFamily, _GAUGES | gauges),
        )
        self._sources: list[Callable[[], FollowerStats]] = []
        REGISTRY.register(self)

    def publish(self, source: Callable[[], FollowerStats]) -> Callable[[], None]:
        """Report a follower until the returned function is called."""
        self._sources.append(source)
        return partial(self._sources.remove, source)

    def collect(self) -> Iterator[Metric]:
        followers = [source() for source in list(self._sources)]
        for kind, fields in self._kinds:
            for field, meaning in fields.items():
                family = kind(f"{self._prefix}_{field}", meaning, labels=("model", "name"))
                for stats in followers:
                    if (value := getattr(stats, field)) is not None:
                        family.add_metric((stats.model, stats.name), value)
                yield family
