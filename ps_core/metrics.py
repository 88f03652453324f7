"""Prometheus metrics that are read off `stats()` objects when scraped, so the work pays nothing.

They sit in prometheus_client's default registry, where an exporter that the process already runs
finds them.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

from prometheus_client import REGISTRY, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ps_core.errors import InvalidInputError


def serve_metrics(host: str, port: int) -> None:
    """For a command's `--metrics-host` and `--metrics-port`."""
    try:
        start_http_server(port, host)
    except OSError as error:
        raise InvalidInputError(
            f"cannot serve metrics on {host}, port {port}: {error}; choose another --metrics-port"
        ) from None


class StatsCollector(Collector):
    """Labels, counters and gauges name fields of the stats. A field that is None is left out."""

    def __init__(
        self,
        prefix: str,
        labels: Sequence[str],
        counters: Mapping[str, str],
        gauges: Mapping[str, str],
    ) -> None:
        """`counters` and `gauges` say what each field means."""
        self._prefix, self._labels = prefix, labels
        self._kinds = ((CounterMetricFamily, counters), (GaugeMetricFamily, gauges))
        self._sources: list[Callable[[], object]] = []
        REGISTRY.register(self)

    def publish(self, source: Callable[[], object]) -> Callable[[], None]:
        """Report what `source` returns, until the returned function is called."""
        self._sources.append(source)
        return partial(self._sources.remove, source)

    def collect(self) -> Iterator[Metric]:
        reports = [source() for source in list(self._sources)]
        for kind, fields in self._kinds:
            for field, meaning in fields.items():
                family = kind(f"{self._prefix}_{field}", meaning, labels=self._labels)
                for stats in reports:
                    if (value := getattr(stats, field)) is not None:
                        family.add_metric([str(getattr(stats, n)) for n in self._labels], value)
                yield family
