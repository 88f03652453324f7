"""Acknowledged ingest, beside Valkey, Kvrocks, rocksdict and the disk."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from unittest import mock

from benchmarks import stores
from benchmarks.distance import delayed
from benchmarks.report import Figure, in_turns
from benchmarks.workload import DIM, TABLES, Writes
from ps_client import Client, TableSchema
from ps_client.writer import call

_CACHE = 1 << 30
_BASELINE_ROWS = 2_000_000
"""The baselines get only the start of a long run, which if anything is to their advantage."""
_UNIT = "k rows/s"


def rate(opening: AbstractContextManager[stores.RowStore], writes: Writes) -> float:
    with opening as store:
        started = time.perf_counter()
        count = store.write(writes)
        if isinstance(store, stores.Ours):
            store.write_back()
        seconds = time.perf_counter() - started
        stores.check(store, writes)
    return count / seconds / 1000


def disk_rate(count: int) -> float:
    block = os.urandom(4 << 20)
    blocks = count * 4 * DIM // len(block)
    with stores.scratch() as folder, (folder / "file").open("wb", buffering=0) as file:
        started = time.perf_counter()
        for _ in range(blocks):
            file.write(block)
        os.fsync(file.fileno())
        return blocks * len(block) / (4 * DIM) / (time.perf_counter() - started) / 1000


def reference(repeats: int) -> Iterator[Figure]:
    writes = Writes.reference(4 * _CACHE // (4 * DIM))
    start = writes.first(_BASELINE_ROWS)
    got = in_turns(
        repeats,
        ours=lambda: rate(stores.ours(), writes),
        valkey=lambda: rate(stores.valkey(), start),
        kvrocks=lambda: rate(stores.kvrocks(_CACHE), start),
        rocks=lambda: rate(stores.in_process_rocksdict(_CACHE), start),
        disk=lambda: disk_rate(2 * _BASELINE_ROWS),
    )
    yield Figure("Ingest", _UNIT, got["ours"], "Valkey MSET", got["valkey"], at_least=4)
    yield Figure("Ingest", _UNIT, got["ours"], "Kvrocks MSET", got["kvrocks"], at_least=4)
    yield Figure("Ingest", _UNIT, got["ours"], "rocksdict", got["rocks"])
    yield Figure("Ingest", _UNIT, got["ours"], "the disk", got["disk"], at_least=0.7)


def _beside_valkey(
    what: str, repeats: int, writes: Writes, *flags: str, at_least: float | None = None
) -> Figure:
    sync = "always" if "--sync" in flags else "everysec"
    got = in_turns(
        repeats,
        ours=lambda: rate(stores.ours(*flags), writes),
        valkey=lambda: rate(stores.valkey(sync), writes.first(_BASELINE_ROWS // 2)),
    )
    against = "Valkey MSET, fsync always" if "--sync" in flags else "Valkey MSET"
    return Figure(what, _UNIT, got["ours"], against, got["valkey"], at_least=at_least)


def uniform(repeats: int) -> Iterator[Figure]:
    writes, cache = Writes.uniform(_CACHE // (4 * DIM)), f"--cache-size={_CACHE // 4}"
    yield _beside_valkey("Ingest, uniform ids", repeats, writes, cache, at_least=2.5)


def ranks(repeats: int) -> Iterator[Figure]:
    """Rewrites rows that are only in RocksDB. Four slices of a row count as one row."""
    writes = Writes.uniform(1_500_000)

    def rewrite(count: int, *, sliced: bool = False) -> float:
        with stores.ours() as store:
            store.write(Writes(writes.calls[::-1]))
            store.write_back()
            store.server.stop()
            store.server.start()
            started = time.perf_counter()
            rows = store.write(writes, count, sliced=sliced)
            store.write_back()
            seconds = time.perf_counter() - started
            stores.check(store, writes)
        return rows / seconds / 1000

    got = in_turns(
        repeats,
        one=lambda: rewrite(1),
        four=lambda: rewrite(4),
        sliced=lambda: rewrite(4, sliced=True),
    )
    yield Figure("Ingest from four ranks", _UNIT, got["four"], "one rank", got["one"])
    yield Figure(
        "Four column slices into cold rows", _UNIT, got["sliced"], "whole", got["one"], at_least=0.5
    )


def distant(repeats: int) -> Iterator[Figure]:
    """The baseline is our writer on one stream, to our server with gRPC's own flow control."""
    writes = Writes.uniform(1_000_000)

    def write(module: str) -> float:
        with (
            stores.ours(module=module) as store,
            delayed(store.server.address, 0.03) as address,
            Client(address) as store.client,
        ):
            with store.client.writer() as writer:
                for name in TABLES:
                    writer.declare(TableSchema(name, DIM))
                writer.flush()
                started = time.perf_counter()
                for number, (table, ids) in enumerate(writes.calls):
                    writer.put(TABLES[table], ids, writes.values(number), 1, wait=True)
                writer.flush(600)
                seconds = time.perf_counter() - started
            stores.check(store, writes)
        return writes.count / seconds / 1000

    def by_default() -> float:
        with mock.patch.object(call, "_FAR_SECONDS", math.inf):
            return write("benchmarks.probing_server")

    got = in_turns(repeats, ours=lambda: write("ps_server"), default=by_default)
    what = "A writer at a 30 ms round trip"
    yield Figure(what, _UNIT, got["ours"], "gRPC's defaults", got["default"], at_least=0.6)


def variants(repeats: int) -> Iterator[Figure]:
    """Shorter runs, with a cache that is smaller in proportion."""
    count = 3_000_000
    for what, writes, *flags in (
        ("Ingest, dimension 16", Writes.reference(count, dim=16)),
        ("Ingest, dimension 256", Writes.reference(count // 3, dim=256)),
        ("Ingest, 64 rows a call", Writes.reference(count // 2, call_rows=64)),
        ("Ingest with --sync", Writes.reference(count), "--sync"),
    ):
        cache = f"--cache-size={writes.count * writes.dim}"
        yield _beside_valkey(what, repeats, writes, cache, *flags)


def encodings(_: int) -> Iterator[Figure]:
    """What a subscriber is sent for each changed row, by the server's own count of bytes."""
    writes = Writes.reference(200_000)
    with stores.ours() as store:
        names = ("exact", "float16", "int8", "int4")
        subscriptions = [store.client.subscribe(encoding=name, name=name) for name in names]
        for subscription in subscriptions:
            next(subscription)
        store.write(writes)
        count = store.rows_sent
        for subscription in subscriptions:
            received = 0
            while received < count:
                received += len(getattr(next(subscription), "batch", ()))
        stores.check(store, writes)
        assert len(store.client.tables()) == len(TABLES)
        sent = {f["name"]: f["bytes_sent"] for f in store.client.stats()[0]["followers"]}
    for name in names:
        yield Figure(
            f"Subscriber, {name}", "bytes a row", [sent[name] / count], "values", [4 * DIM]
        )
