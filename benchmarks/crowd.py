"""One shard at production shape: many followers, many ranks, and a follower that comes back late.

Its health is checked throughout.
"""

import contextlib
import functools
import itertools
import json
import statistics
import time
from collections.abc import Callable, Iterator

import numpy as np

from benchmarks import bare_grpc, ranks, stores
from benchmarks.peers import Followers, HealthProbe, cpu_seconds, in_own_process
from benchmarks.report import Figure, in_turns
from benchmarks.workload import BATCH, DIM, TABLES, draw, scattered
from ps_client import Client, TableSchema, events
from ps_core.arrays import Array, distinct
from ps_core.v1 import service_pb2 as rpc
from tests.support.raw import raw_stub

_IDLE_FOLLOWERS, _FLUSH_SECONDS = 200, 1.5
_FURTHER_FOLLOWERS, _BUSY_STEPS = 24, 8
_FEW_RANKS, _MANY_RANKS = 64, 1024
_STORED_ROWS, _CHANGED_ROWS, _LOG_BYTES = 400_000, 8000, 16 << 20

Shard = Callable[..., contextlib.AbstractContextManager[stores.Ours]]
"""Starts a server with these flags, and has its health checked."""


def _from_now(address: str, model: str) -> bytes:
    """A request to follow a model from where it stands, with no copy."""
    with raw_stub(address) as stub:
        request = rpc.SubscribeRequest(model=model, changes_only=TABLES)
        stream = stub.Subscribe(request, timeout=60)
        event = next(e for e in stream if e.HasField("position") and not e.position.loading)
    return rpc.SubscribeRequest(model=model, cursor=event.cursor).SerializeToString()


def _idle_followers(shard: Shard, repeats: int) -> Iterator[Figure]:
    with shard() as store, in_own_process(Followers) as followers, store.client.writer() as writer:
        address = store.server.address
        with Client(address, "idle") as idle, idle.writer() as once:
            for table in TABLES:
                once.declare(TableSchema(table, DIM))
            once.advance(1)
        writer.declare(TableSchema("busy", DIM))
        ids, rows, steps = np.arange(100), np.ones((100, DIM), np.float32), itertools.count()

        def flushes_a_second() -> float:
            started, count = time.perf_counter(), 0
            while (elapsed := time.perf_counter() - started) < _FLUSH_SECONDS:
                writer.put("busy", ids, rows, next(steps))
                writer.flush()
                count += 1
            return count / elapsed

        def crowded() -> float:
            followers.subscribe(address, _from_now(address, "idle"), _IDLE_FOLLOWERS)
            followers.reach(1)
            rate = flushes_a_second()
            with Client(address, "idle") as client:
                assert len(client.stats()[0]["followers"]) >= _IDLE_FOLLOWERS
            followers.leave()
            return rate

        flushes_a_second()  # to warm up
        got = in_turns(repeats, alone=flushes_a_second, crowded=crowded)
    what = f"A writer beside {_IDLE_FOLLOWERS} idle followers of another model"
    yield Figure(what, "flushes/s", got["crowded"], "alone", got["alone"], at_least=0.9)


def _busy_followers(shard: Shard, repeats: int) -> Iterator[Figure]:
    drawn = [[distinct(ids) for ids in draw(step)] for step in range(_BUSY_STEPS)]
    values = np.random.default_rng(0).standard_normal((BATCH, DIM), np.float32)
    steps, sent = itertools.count(1), []

    with (
        shard() as store,
        store.client.writer(paced=True) as writer,
        in_own_process(Followers) as followers,
        bare_grpc.bare_server(bare_grpc.stream_from_threads) as threaded,
        bare_grpc.bare_server(bare_grpc.stream_from_asyncio) as asynchronous,
    ):
        for table in TABLES:
            writer.declare(TableSchema(table, DIM))

        def ours(count: int) -> tuple[float, int]:
            address, pid = store.server.address, store.server.process.pid
            writer.advance(step := next(steps))
            writer.flush()
            followers.subscribe(address, _from_now(address, store.client.model), count)
            followers.reach(step)
            before = cpu_seconds(pid)
            for step_ids in drawn:
                step = next(steps)
                for table, ids in zip(TABLES, step_ids, strict=True):
                    writer.put(table, ids, values[: len(ids)], step)
                writer.flush()
            sizes = followers.reach(step)
            seconds = cpu_seconds(pid) - before
            followers.leave()
            assert min(map(sum, sizes)) > sum(map(len, itertools.chain(*drawn))) * 4 * DIM
            sent[:] = sizes[0]
            return seconds, sum(map(sum, sizes))

        def bare(address: str, pid: int, count: int) -> tuple[float, int]:
            followers.connect(address, count)
            followers.drain(bare_grpc.STREAM, b"[1]")  # which connects
            before = cpu_seconds(pid)
            size = followers.drain(bare_grpc.STREAM, json.dumps(sent).encode())
            seconds = cpu_seconds(pid) - before
            followers.leave()
            return seconds, size

        def further(send: Callable[[int], tuple[float, int]]) -> float:
            (one, its_bytes), (many, their_bytes) = send(1), send(1 + _FURTHER_FOLLOWERS)
            return (many - one) / (their_bytes - its_bytes) * 1e12

        ours(1)  # to warm up
        got = in_turns(
            repeats,
            ours=lambda: further(ours),
            sync=lambda: further(functools.partial(bare, *threaded)),
            aio=lambda: further(functools.partial(bare, *asynchronous)),
        )
    cheaper = min("sync", "aio", key=lambda kind: statistics.median(got[kind]))
    what, against = "Server CPU for each further follower", f"a bare gRPC send ({cheaper})"
    yield Figure(what, "ms/GB", got["ours"], against, got[cheaper], at_most=1.5)


def _many_ranks(shard: Shard, repeats: int) -> Iterator[Figure]:
    few, many = [], []
    for _ in range(repeats):
        with shard() as store:  # a new one, so that the small runs pay nothing for a large one
            ranks.launch(store.server, 2)  # to warm up
            few.append(ranks.launch(store.server, _FEW_RANKS, times=4))
            many.append(ranks.launch(store.server, _MANY_RANKS))
    for index, action in enumerate(("one rank's join", "one batch")):
        what = f"Server CPU for {action} at {_MANY_RANKS:,} ranks"
        ours, theirs = ([costs[index] for costs in series] for series in (many, few))
        yield Figure(what, "ms", ours, f"at {_FEW_RANKS}", theirs, at_most=1.5)


def _catch_up(client: Client, cursor: str | None, step: int, table: Array) -> tuple[str, int]:
    """Follow up to the step. Gives the cursor, and the rows and deletes that came."""
    received = 0
    with client.subscribe(cursor=cursor) as subscription:
        while True:
            match subscription.poll(120):
                case events.CopyStarted():
                    table[:] = 0
                case events.Changes(batch=batch):
                    table[batch.ids], table[batch.deleted] = batch.rows, 0
                    received += len(batch.ids) + len(batch.deleted)
                case events.Position(progress, loading=False) if progress.step == step:
                    return subscription.cursor, received
                case None:
                    raise AssertionError(f"the follower never reached step {step}")


def _late_follower(shard: Shard, _: int) -> Iterator[Figure]:
    rng = np.random.default_rng(0)
    truth = rng.standard_normal((_STORED_ROWS, DIM), np.float32)
    followed, changed = np.zeros_like(truth), np.zeros(_STORED_ROWS, bool)
    busy = distinct(scattered(0, _CHANGED_ROWS) % _STORED_ROWS)
    with shard(f"--log-size={_LOG_BYTES}") as store, store.client.writer() as writer:
        writer.declare(TableSchema("t", DIM))
        for ids in np.array_split(np.arange(_STORED_ROWS), 20):
            writer.put("t", ids, truth[ids], step := 0, wait=True)
        writer.flush()
        cursor, _ = _catch_up(store.client, None, step, followed)
        written = 0
        while written < 10 * _LOG_BYTES:
            gone, ids = np.split(rng.permutation(busy)[: len(busy) // 4], [20])
            truth[ids], truth[gone] = truth[ids] + 1, 0
            changed[ids] = changed[gone] = True
            writer.put("t", ids, truth[ids], step := step + 1)
            writer.delete("t", gone, step)
            writer.flush()
            written += truth[ids].nbytes
        _, received = _catch_up(store.client, cursor, step, followed)
    assert np.array_equal(followed, truth)
    what = "Sent to a follower that was away for ten times the log"
    yield Figure(
        what, "rows", [received], "distinct rows changed", [int(changed.sum())], at_most=1.1
    )


_PARTS = {
    "idle followers": _idle_followers,
    "busy followers": _busy_followers,
    "many ranks": _many_ranks,
    "a late follower": _late_follower,
}


def _measure(parts: list[str], repeats: int) -> Iterator[Figure]:
    ranks.allow_many_connections()
    slowest = dict.fromkeys(parts, 0.0)
    with in_own_process(HealthProbe) as probe:

        @contextlib.contextmanager
        def shard(part: str, *flags: str) -> Iterator[stores.Ours]:
            with stores.ours(*flags) as store:
                probe.start(store.server.address)
                yield store
                slowest[part] = max(slowest[part], probe.stop() * 1000)

        for part in parts:
            yield from _PARTS[part](functools.partial(shard, part), repeats)
    worst = max(parts, key=slowest.__getitem__)
    what = f"The slowest health check, which came with {worst}"
    yield Figure(what, "ms", [slowest[worst]], "the bound", [100], at_most=1)


everything = functools.partial(_measure, list(_PARTS))
idle_followers, busy_followers, many_ranks, late_follower = (
    functools.partial(_measure, [part]) for part in _PARTS
)
