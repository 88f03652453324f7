"""Lookups over gRPC: hot, cold, and while rows pour in."""

import multiprocessing
import time
from collections.abc import Callable, Iterator
from multiprocessing.synchronize import Event
from pathlib import Path

import numpy as np

from benchmarks import stores
from benchmarks.bare_grpc import bare_calls
from benchmarks.report import Figure, in_turns
from benchmarks.workload import DIM, TABLES, Writes, scattered
from ps_client import Client
from ps_core.arrays import Array, Ids

_IDS = 4096


def _one_table(count: int) -> Writes:
    return Writes([(0, ids) for ids in np.array_split(scattered(0, count), count // 2048)])


def _latencies(store: stores.RowStore, among: Ids, calls: int) -> Array:
    rng, times = np.random.default_rng(), []
    for _ in range(calls):
        ids = among[rng.integers(len(among), size=_IDS)]
        started = time.perf_counter()
        rows = store.read(0, ids)
        times.append(time.perf_counter() - started)
        assert rows.shape == (_IDS, DIM) and rows[:, 0].all()
    return np.array(times)


def _side_by_side(
    repeats: int,
    ours: stores.RowStore,
    theirs: stores.RowStore,
    writes: Writes,
    calls: int,
    **others: Callable[[], float],
) -> dict[str, list[float]]:
    among = scattered(0, writes.count)
    for store in (ours, theirs):
        stores.check(store, writes)
    return in_turns(
        2 * repeats,
        ours=lambda: _IDS / _latencies(ours, among, calls).mean() / 1000,
        theirs=lambda: _IDS / _latencies(theirs, among, calls).mean() / 1000,
        **others,
    )


def hot(repeats: int) -> Iterator[Figure]:
    writes = _one_table(200_000)
    with (
        stores.ours() as ours,
        stores.valkey() as valkey,
        bare_calls(8 * _IDS, (4 * DIM + 9) * _IDS) as bare,
    ):
        ours.write(writes)
        valkey.write(writes)
        got = _side_by_side(
            repeats, ours, valkey, writes, 100, bare=lambda: _IDS / bare(100) / 1000
        )
    yield Figure("Hot lookup", "k rows/s", got["ours"], "Valkey MGET", got["theirs"], at_least=3.5)
    yield Figure("A bare gRPC call as large", "k rows/s", got["bare"], "Valkey MGET", got["theirs"])


def cold(repeats: int) -> Iterator[Figure]:
    cache = 64 << 20
    writes = _one_table(10 * cache // (4 * DIM))
    with stores.ours(f"--cache-size={cache}") as ours, stores.in_process_rocksdict(cache) as rocks:
        ours.write(writes)
        ours.settle()
        rocks.write(writes)
        while rocks.db.property_int_value("rocksdb.num-running-compactions"):
            time.sleep(0.1)
        # Both are measured from the page cache, of which our table files stay out until read.
        for path in (
            *ours.server.data_dir.glob("rows/*/*.sst"),
            *Path(rocks.db.path()).glob("*.sst"),
        ):
            path.read_bytes()
        got = _side_by_side(repeats, ours, rocks, writes, calls=10)
    yield Figure("Cold lookup", "k rows/s", got["ours"], "rocksdict", got["theirs"], at_least=0.7)


def _pour(address: str, rows_per_second: float, ready: Event, on: Event) -> None:
    writes = Writes.reference(2_000_000)
    with Client(address, "poured") as client, client.writer() as writer:
        for name in TABLES:
            client.create_table(name, DIM)
        ready.set()
        due = 0.0
        while True:
            for call, (table, ids) in enumerate(writes.calls):
                if not on.is_set():
                    on.wait()
                    due = time.perf_counter()
                writer.put(TABLES[table], ids, writes.values(call), wait=True)
                due += len(ids) / rows_per_second
                time.sleep(max(due - time.perf_counter(), 0))


def p99_under_ingest(
    repeats: int, what: str, writes: Writes, seconds_of_calls: Callable[[stores.Ours], Array]
) -> Figure:
    context = multiprocessing.get_context("spawn")
    ready, on = context.Event(), context.Event()
    with stores.ours("--cache-size=256MiB") as ours:
        burst = Writes.reference(2_000_000)
        started = time.perf_counter()
        ours.write(burst)
        ours.write_back()
        peak = ours.rows_sent / (time.perf_counter() - started)  # paced calls do not coalesce
        for name in TABLES:
            ours.client.drop_table(name)
        ours.write(writes)
        pouring = context.Process(target=_pour, args=(ours.server.address, peak / 2, ready, on))
        pouring.start()

        def p99(*, loaded: bool) -> float:
            on.set() if loaded else on.clear()
            time.sleep(0.5)
            if not loaded:
                ours.settle()
            return float(np.percentile(seconds_of_calls(ours), 99)) * 1000

        try:
            assert ready.wait(120)
            got = in_turns(repeats, idle=lambda: p99(loaded=False), ours=lambda: p99(loaded=True))
        finally:
            pouring.kill()
            pouring.join()
        stores.check(ours, writes)
    what = f"{what}: p99 under {peak / 2000:.0f} k rows/s of ingest"
    return Figure(what, "ms", got["ours"], "idle", got["idle"], at_most=3)


def under_ingest(repeats: int) -> Iterator[Figure]:
    writes, among = _one_table(50_000), scattered(0, 50_000)
    yield p99_under_ingest(repeats, "Hot lookup", writes, lambda ours: _latencies(ours, among, 600))
