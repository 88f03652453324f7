"""What a shard says about itself, for `GetStats` and for Prometheus."""

import time
from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ps_core.v1 import service_pb2 as rpc
from ps_server.shard import Shard

COUNTERS = {
    "batches": "Batches stored.",
    "duplicate_batches": "Repeated or late batches that were ignored.",
    "losses_reported": "Times that a writer was told of lost batches.",
    "rows_swept": "Rows removed because a full send left them out.",
    "cache_hits": "Ids looked up in memory.",
    "cache_misses": "Ids looked up in RocksDB.",
    "log_written_bytes": "Bytes appended to the change log.",
    "write_backs": "Sorted runs handed to RocksDB.",
    "write_back_bytes": "Bytes in those runs.",
    "write_back_errors": "Write-backs that failed and were tried again.",
    "write_stall_seconds": "Time that writers waited for a write-back or for compaction.",
    "compaction_stall_seconds": "Time that write-backs waited for RocksDB's compaction.",
    "full_copies": "Full copies begun for subscribers.",
    "encodings_made": "Blocks of the log encoded for subscribers.",
    "encodings_shared": "Blocks that a subscriber found already encoded.",
}
GAUGES = {
    "hot_bytes": "Rows in memory.",
    "log_bytes": "Size of the change log.",
    "log_position": "Number of the last log record.",
    "write_back_pending": "1 while a write-back is under way.",
    "disk_free_bytes": "Free space under the data directory.",
    "disk_total_bytes": "Size of that file system.",
    "rocksdb_bytes": "Size of RocksDB's table files.",
    "rocksdb_keys": "RocksDB's estimate of its keys.",
    "rocksdb_level0_files": "Sorted runs that await compaction.",
    "rocksdb_pending_compaction_bytes": "RocksDB's estimate of the compaction it owes.",
    "rocksdb_running_compactions": "Compactions under way.",
    "rocksdb_background_errors": "Errors in RocksDB's own threads.",
}
_TABLE_COUNTERS = ("rows_written", "rows_deleted", "rows_refused", "rows_read")


def collect_stats(shard: Shard, model: str | None) -> rpc.Stats:
    """Of one model, or of all."""
    store, catalog = shard.store, shard.store.catalog
    counters = {name: store.counters[name] for name in COUNTERS}
    counters["errors"] = shard.errors.total()
    stats = rpc.Stats(shard=shard.fleet.index, counters=counters, gauges=store.gauges())
    with store.lock:
        stats.models.extend(catalog.model_names())
        for table in catalog.tables.values():
            if model in (None, table.entry.model):
                counts = shard.table_counters.get(table.id, Counter())
                stats.tables.add(
                    model=table.entry.model,
                    table=catalog.describe(table),
                    **{name: counts[name] for name in _TABLE_COUNTERS},
                )
        for key, run in catalog.runs.items():
            for writer in catalog.members(key) if model in (None, run.model) else ():
                if not writer.closed and not run.fenced:
                    stats.writers.add(
                        model=run.model,
                        run=run.name,
                        writer=writer.id,
                        rank=writer.rank,
                        sequence=writer.sequence,
                        step=writer.step if writer.HasField("step") else None,
                        idle_seconds=shard.runs.idle_seconds(writer.id),
                    )
    for feed in list(shard.feeds):
        if model in (None, feed.request.model):
            behind = max(store.position - feed.position, 0)
            stats.followers.add(
                model=feed.request.model,
                name=feed.request.name,
                peer=feed.peer,
                encoding=feed.request.encoding,
                lag_records=behind,
                lag_seconds=time.monotonic() - feed.caught_up_at if behind else 0,
                bytes_sent=feed.bytes_sent,
                copying=feed.copying,
            )
    return stats


class ShardCollector(Collector):
    """Reads the shard when it is scraped, so that metrics cost the write path nothing."""

    def __init__(self, shard: Shard) -> None:
        self._shard = shard

    def collect(self) -> Iterator[Metric]:
        stats = collect_stats(self._shard, None)
        for name, text in COUNTERS.items():
            yield CounterMetricFamily(f"ps_server_{name}", text, stats.counters[name])
        for name, text in GAUGES.items():
            yield GaugeMetricFamily(f"ps_server_{name}", text, stats.gauges[name])
        errors = CounterMetricFamily(
            "ps_server_errors", "Failed calls and chores.", labels=["error"]
        )
        for name, count in list(self._shard.errors.items()):
            errors.add_metric([name], count)
        yield errors
        yield from _table_metrics(stats)
        yield from _model_metrics(stats)


def _table_metrics(stats: rpc.Stats) -> Iterator[Metric]:
    for name in _TABLE_COUNTERS:
        text = name.replace("_", " ").capitalize() + "."
        family = CounterMetricFamily(f"ps_server_{name}", text, labels=["model", "table"])
        for table in stats.tables:
            family.add_metric([table.model, table.table.schema.name], getattr(table, name))
        yield family


def _model_metrics(stats: rpc.Stats) -> Iterator[Metric]:
    gauges = {
        "step": "The step that all ranks of the newest run have delivered.",
        "tables_loading": "Tables whose full send has not ended.",
        "writers": "Writers that have not closed.",
        "writer_idle_seconds": "The longest that one of them has been silent.",
        "followers": "Open subscriptions.",
        "follower_lag_seconds": "How far the slowest of them is behind.",
    }
    families = {
        name: GaugeMetricFamily(f"ps_server_{name}", text, labels=["model"])
        for name, text in gauges.items()
    }
    for model in stats.models:
        tables = [entry.table for entry in stats.tables if entry.model == model]
        idle = [writer.idle_seconds for writer in stats.writers if writer.model == model]
        lags = [follower.lag_seconds for follower in stats.followers if follower.model == model]
        values = (
            max((table.progress for table in tables), key=lambda progress: progress.epoch).step,
            sum(table.loading for table in tables),
            len(idle),
            max(idle, default=0),
            len(lags),
            max(lags, default=0),
        )
        for family, value in zip(families.values(), values, strict=True):
            family.add_metric([model], value)
    yield from families.values()
