"""A model's first full send, from two ranks that go on training, until RocksDB is at rest."""

import itertools
import json
import time
from collections.abc import Callable, Iterator

import grpc
import numpy as np

from benchmarks import stores
from benchmarks.bare_grpc import STREAM, bare_server, stream_from_threads
from benchmarks.report import Figure, in_turns
from benchmarks.workload import CAPPED_ROWS, DIM, FULL_ROWS, TABLES, draw
from ps_client import IdRange, RowBatch, TableSchema, Writer
from ps_client.sources.fleet import open_fleet
from ps_client.sources.source import Read
from ps_core import limits
from ps_core.arrays import Array, Ids, distinct

_RANKS = 2
_STEP_SECONDS = 0.17
"""A training step of the reference DLRM."""
_LARGE = 50_000_000
_POOL = np.random.default_rng(0).standard_normal((8191, DIM), np.float32)
_UNIT = "k rows/s"


class _Block:
    """A `RowSource`: one rank's consecutive rows of a table, at a byte of memory for each."""

    def __init__(self, name: str, rows: int, rank: int) -> None:
        self.schema, self.columns = TableSchema(name, DIM, num_rows=rows), (0, DIM)
        self.first, self.stop = rows * rank // _RANKS, rows * (rank + 1) // _RANKS
        self.id_range = IdRange(self.first, self.stop - 1)
        self.listed = 0
        """How many rows the full send has asked for."""
        self._updates = np.zeros(self.stop - self.first, np.uint8)

    def ids_from(self, first: int, limit: int) -> Ids:
        first = min(max(first, self.first), self.stop)
        stop = min(first + limit, self.stop)
        self.listed = stop - self.first
        return np.arange(first, stop)

    def read(self, ids: Ids) -> RowBatch:
        return RowBatch(ids, self.values(ids), np.zeros_like(ids))

    def values(self, ids: Ids) -> Array:
        return _POOL.take((ids + self._updates[ids - self.first]) % len(_POOL), axis=0)

    def train(self, drawn: Ids) -> Ids:
        ids = distinct(drawn[(drawn >= self.first) & (drawn < self.stop)])
        self._updates[ids - self.first] += 1
        return ids


def _train_until_sent(
    ranks: dict[Writer, list[_Block]], sizes: list[int]
) -> Iterator[tuple[float, int]]:
    """Gives the time, and how far the full send is, after each step."""
    for step in itertools.count(1):
        drawn = draw(step, sizes)
        for writer, blocks in ranks.items():
            for block, ids in zip(blocks, drawn, strict=True):
                writer.mark(block, block.train(ids))
            writer.advance(step)
        time.sleep(_STEP_SECONDS)
        listed = sum(block.listed for blocks in ranks.values() for block in blocks)
        yield time.perf_counter(), listed
        if listed == sum(sizes):
            return


def send(
    sizes: list[int], then: Callable[[stores.Ours, list[_Block]], None] = lambda *_: None
) -> tuple[float, list[float]]:
    """The rate until all is durable and compacted, and the rate of each tenth of the rows."""
    with stores.ours() as store:
        ranks = {
            store.client.writer("run", rank=rank, world_size=_RANKS, paced=True): [
                _Block(name, rows, rank) for name, rows in zip(TABLES, sizes, strict=True)
            ]
            for rank in range(_RANKS)
        }
        started = time.perf_counter()
        for writer, blocks in ranks.items():
            for block in blocks:
                writer.track(block)
        times, counts = zip((started, 0), *_train_until_sent(ranks, sizes), strict=True)
        for writer in ranks:
            writer.flush(600)
        for writer in ranks:
            writer.close()
        store.write_back()
        store.settle()
        seconds = time.perf_counter() - started
        for blocks in ranks.values():
            for table, (block, drawn) in enumerate(zip(blocks, draw(1, sizes), strict=True)):
                ids = np.append(drawn, np.linspace(0, sizes[table] - 1, 500).astype(np.int64))
                ids = ids[block.id_range.holds(ids)]
                assert np.array_equal(store.read(table, ids), block.values(ids))
        then(store, [block for blocks in ranks.values() for block in blocks])
    tenths = np.diff(np.interp(np.linspace(0, sum(sizes), 11), counts, times))
    return sum(sizes) / seconds / 1000, (sum(sizes) / 10 / tenths / 1000).tolist()


def _bare_stream(rows: int) -> float:
    """The same values, ids and steps, as ready bytes in messages of a batch's size."""
    messages = max(rows * (4 * DIM + 16) // limits.BATCH_BYTES, 1)
    with (
        bare_server(stream_from_threads) as (address, _),
        grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        grpc.channel_ready_future(channel).result(60)
        request, started = json.dumps([limits.BATCH_BYTES] * messages).encode(), time.perf_counter()
        assert sum(1 for _ in channel.unary_stream(STREAM)(request)) == messages
        return rows / (time.perf_counter() - started) / 1000


def while_training(repeats: int) -> Iterator[Figure]:
    got = in_turns(
        repeats, ours=lambda: send(CAPPED_ROWS)[0], bare=lambda: _bare_stream(sum(CAPPED_ROWS))
    )
    what = "A first full send while training, durable and compacted"
    yield Figure(what, _UNIT, got["ours"], "a bare gRPC stream", got["bare"], at_least=0.22)


def fifty_million(_: int) -> Iterator[Figure]:
    """The reference tables, with the large ones shrunk in proportion. It runs once."""
    sizes = [max(rows * _LARGE // sum(FULL_ROWS), min(rows, 1000)) for rows in FULL_ROWS]
    overall, tenths = send(sizes)
    what, first = "A full send of 50 M rows", tenths[:1]
    yield Figure(f"{what}, durable and compacted", _UNIT, [overall], "the first tenth", first)
    yield Figure(f"{what}: the last tenth", _UNIT, tenths[-1:], "the first", first, at_least=0.8)


def reference_size(_: int) -> Iterator[Figure]:
    """All 178 M rows, which take 50 GB of disk. They are read back as `restore` reads them."""
    read_rates, disk = [], []

    def read_back(store: stores.Ours, blocks: list[_Block]) -> None:
        disk.append(sum(path.stat().st_size for path in store.server.data_dir.glob("rows/*/*")))
        store.client.create_snapshot("sent")
        blocks = [block for block in blocks if block.first < block.stop]
        reads = [Read(block.schema.name, block.id_range) for block in blocks]
        started, count = time.perf_counter(), 0
        with open_fleet(store.client, "sent") as source:
            for position, batch in source.read_all(reads):
                assert np.array_equal(batch.rows, blocks[position].values(batch.ids))
                count += len(batch)
        assert count == sum(FULL_ROWS)
        read_rates.append(count / (time.perf_counter() - started) / 1000)

    overall, tenths = send(FULL_ROWS, read_back)
    what, first, values = "178 M rows", tenths[:1], sum(FULL_ROWS) * 4 * DIM
    yield Figure(f"{what}: a full send, compacted", _UNIT, [overall], "its first tenth", first)
    yield Figure(f"{what}: the last tenth", _UNIT, tenths[-1:], "the first", first)
    yield Figure(f"{what}: read back and compared", _UNIT, read_rates, "the send", [overall])
    yield Figure(f"{what}: disk", "GB", [disk[0] / 1e9], "values", [values / 1e9])
