"""The trainer's Prometheus metrics, and the port that serves them."""

import functools
import os
from collections.abc import Callable

from prometheus_client import start_http_server

from ps_core.errors import InvalidInputError
from ps_core.metrics import StatsCollector
from trainer_hooks.stream.stats import StreamStats

_COUNTERS = {
    "rows_sent": "Rows that the server has acknowledged.",
    "bytes_sent": "Bytes that the server has acknowledged.",
    "rows_deleted": "Deletes that the server has acknowledged.",
    "rows_refused": "Rows held back for NaN or infinity.",
    "full_sends": "Sends of a whole table.",
    "errors": "Failures, those that a retry mended too.",
    "cache_hits": "Lookups that SSD-backed tables found in their cache.",
    "cache_misses": "Lookups that SSD-backed tables did not find in their cache.",
    "snapshots": "Snapshots that were taken beside training.",
    "snapshot_failures": "Snapshots that failed.",
}
_GAUGES = {
    "step": "The step at which training is.",
    "delivered_step": "The last step that this rank has delivered.",
    "run_step": "The last step that every rank has delivered.",
    "lag_steps": "Steps that this rank has not yet delivered.",
    "lag_seconds": "How long the oldest change that is due has waited.",
    "backlog_rows": "Rows waiting to be sent.",
    "backlog_bytes": "Memory that the waiting rows take.",
    "connected": "1 if the writer is connected.",
    "failed": "1 if a lasting error has ended streaming.",
}
_streams = StatsCollector("ps_trainer", ("model", "run", "rank"), _COUNTERS, _GAUGES)


def publish(source: Callable[[], StreamStats], port: int | None) -> Callable[[], None]:
    """Report a stream until the returned function is called, and serve HTTP if a port is set."""
    first = os.environ.get("PS_TRAINER_METRICS_PORT") if port is None else str(port)
    if first:
        _serve(os.environ.get("PS_TRAINER_METRICS_HOST", "127.0.0.1"), first)
    return _streams.publish(source)


@functools.cache
def _serve(host: str, first_port: str) -> None:
    """The ranks of a host take consecutive ports. Streams of one process share theirs."""
    try:
        start_http_server(int(first_port) + int(os.environ.get("LOCAL_RANK", "0")), host)
    except (OSError, OverflowError, ValueError) as error:
        raise InvalidInputError(
            f"cannot serve metrics on {host}, port {first_port!r} plus LOCAL_RANK: {error}; "
            "set metrics_port or PS_TRAINER_METRICS_PORT to a free port"
        ) from None
