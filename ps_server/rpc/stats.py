"""What a shard says about itself, for `GetStats` and for Prometheus."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ps_core.v1 import service_pb2 as rpc
from ps_server.shard import Shard
from ps_server.state.entries import Model, is_aside

COUNTERS = {
    "batches": "Batches stored.",
    "duplicate_batches": "Repeated or late batches that were ignored.",
    "losses_reported": "Times that a writer was told of lost batches.",
    "rows_swept": "Rows removed because a full send left them out.",
    "cache_hits": "Ids looked up in memory.",
    "cache_misses": "Ids looked up in RocksDB.",
    "rows_overflowed": "Rows of lookups that did not fit the encoding asked for.",
    "log_written_bytes": "Bytes appended to the change log.",
    "write_backs": "Times that the rows in memory were written to RocksDB.",
    "write_back_bytes": "Bytes in the files of write-backs.",
    "write_back_errors": "Write-backs that failed and were tried again.",
    "write_stall_seconds": "Time that writers waited for a write-back or for compaction.",
    "compaction_stall_seconds": "Time that write-backs waited for RocksDB's compaction.",
    "full_copies": "Full copies begun for subscribers.",
    "catch_ups": "Times that a subscriber was sent just the rows that had changed.",
    "encodings_made": "Log records encoded for subscribers.",
    "encodings_shared": "Log records that a subscriber found already encoded.",
    "cuts_failed": "Snapshots that trainers began, and that could not be taken.",
}
GAUGES = {
    "hot_bytes": "Rows in memory.",
    "log_bytes": "Size of the change log.",
    "log_position": "Number of the last log record.",
    "changed_ids_bytes": "Size of the files of changed ids.",
    "write_back_pending": "1 while a write-back is under way.",
    "disk_free_bytes": "Free space under the data directory.",
    "disk_total_bytes": "Size of the data directory's file system.",
    "rocksdb_bytes": "Size of RocksDB's table files, less those that only snapshots keep.",
    "rocksdb_keys": "RocksDB's estimate of its keys.",
    "rocksdb_level0_files": "Files that await compaction, in the model that has most.",
    "rocksdb_pending_compaction_bytes": "RocksDB's estimate of the compaction it owes.",
    "rocksdb_running_compactions": "Compactions under way.",
    "rocksdb_background_errors": "Errors in RocksDB's own threads.",
}
_MODEL_GAUGES = {
    "step": "The step that all ranks of the newest run have delivered.",
    "tables_loading": "Tables whose full send has not ended.",
    "writers": "Writers that have not closed.",
    "writer_idle_seconds": "The longest that an open writer has been silent.",
    "followers": "Open subscriptions.",
    "follower_lag_seconds": "How far the slowest follower is behind.",
    "snapshot_age_seconds": "The age of the newest snapshot that is at one step.",
    "lost_tables": "Tables whose history this shard has lost, until they are refilled.",
    "damaged_snapshots": "Snapshots that are known to be damaged.",
}
_TABLE_COUNTERS = ("rows_written", "rows_deleted", "rows_refused", "rows_read")


def collect_stats(shard: Shard, model: str | None) -> rpc.Stats:
    """The stats of one model, or with None of all models."""
    engine, catalog = shard.engine, shard.engine.live.catalog
    parts = (shard, shard.sweeper, shard.cuts, shard.tailer)
    counted = engine.counters() | {k: v for part in parts for k, v in list(part.counters.items())}
    counters = {name: counted.get(name, 0) for name in COUNTERS}
    counters["errors"] = sum(list(shard.errors.values()))
    stats = rpc.Stats(shard=shard.membership.index, counters=counters, gauges=engine.gauges())
    names = sorted(name for name in catalog.models if not is_aside(name))
    stats.models.extend(name for name in names if catalog.models[name].tables)
    for name in names if model is None else [model]:
        _add_model(stats, shard, catalog.model(name))
    for subscriber in list(shard.subscribers):
        request = subscriber.request
        if model in (None, request.model):
            behind = subscriber.records_behind(catalog)
            stats.followers.add(
                model=request.model,
                name=request.name,
                peer=subscriber.peer,
                encoding=request.encoding,
                lag_records=behind,
                lag_seconds=time.monotonic() - subscriber.caught_up_at if behind else 0,
                bytes_sent=subscriber.bytes_sent,
                copying=subscriber.copying,
                snapshot=request.snapshot,
            )
    return stats


def _add_model(stats: rpc.Stats, shard: Shard, model: Model) -> None:
    for table in model.ordered_tables():
        counts = shard.table_counters.get(table.id, Counter())
        stats.tables.add(
            model=model.entry.name,
            table=model.describe(table),
            **{name: counts[name] for name in _TABLE_COUNTERS},
        )
    writers = (w for run in model.runs.values() if not run.entry.fenced for w in run.writers)
    for writer in sorted(writers, key=lambda writer: (writer.run, writer.rank)):
        if not writer.closed:
            stats.writers.add(
                model=writer.model,
                run=writer.run,
                writer=writer.id,
                rank=writer.rank,
                sequence=writer.sequence,
                step=writer.step if writer.HasField("step") else None,
                idle_seconds=shard.leases.idle_seconds(writer.id),
            )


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
        errors = list(self._shard.errors.items())
        yield _counter("errors", "Failed calls and background work.", ["error"], errors)
        text = "Snapshots that the model's trainers began, and that could not be taken."
        failures = [(model, self._shard.cuts.failures[model]) for model in stats.models]
        yield _counter("snapshot_failures", text, ["model"], failures)
        for name in _TABLE_COUNTERS:
            counts = [(t.model, t.table.schema.name, getattr(t, name)) for t in stats.tables]
            text = name.replace("_", " ").capitalize() + "."
            yield _counter(name, text, ["model", "table"], counts)
        gauges = {
            name: GaugeMetricFamily(f"ps_server_{name}", text, labels=["model"])
            for name, text in _MODEL_GAUGES.items()
        }
        for model, name, value in chain(_activity(stats), _history(self._shard)):
            gauges[name].add_metric([model], value)
        yield from gauges.values()


def _counter(name: str, text: str, labels: list[str], samples: Iterable[tuple[Any, ...]]) -> Metric:
    """A sample has a value for each label, and then the count."""
    family = CounterMetricFamily(f"ps_server_{name}", text, labels=labels)
    for *values, count in samples:
        family.add_metric(values, count)
    return family


def _history(shard: Shard) -> Iterator[tuple[str, str, float]]:
    """A model, one of `_MODEL_GAUGES` and its value, as `_activity` gives them too."""
    for name, model in shard.engine.live.catalog.models.items():
        if newest := shard.snapshots.latest(name):
            yield name, "snapshot_age_seconds", time.time() - newest.time
        if (not model.is_empty or model.lost_with_keys) and not is_aside(name):
            damaged = sum(bool(each.damage) for each in shard.snapshots.of_model(name))
            yield name, "lost_tables", len(model.lost_with_keys)
            yield name, "damaged_snapshots", damaged


def _activity(stats: rpc.Stats) -> Iterator[tuple[str, str, float]]:
    entries, writers = _by_model(stats.tables), _by_model(stats.writers)
    followers = _by_model(stats.followers)
    for model in stats.models:
        tables = [entry.table for entry in entries[model]]
        idle = [writer.idle_seconds for writer in writers[model]]
        lags = [follower.lag_seconds for follower in followers[model]]
        if tables:  # it has none if all that is here of it is text keys
            yield model, "step", max(tables, key=lambda table: table.progress.epoch).progress.step
        yield model, "tables_loading", sum(table.loading and not table.leftover for table in tables)
        yield model, "writers", len(idle)
        yield model, "writer_idle_seconds", max(idle, default=0)
        yield model, "followers", len(lags)
        yield model, "follower_lag_seconds", max(lags, default=0)


def _by_model(entries: Iterable[Any]) -> defaultdict[str, list[Any]]:
    groups = defaultdict(list)
    for entry in entries:
        groups[entry.model].append(entry)
    return groups
