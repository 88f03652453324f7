"""ps-server and its baselines behind one interface, each in a folder that is deleted afterwards."""

import contextlib
import os
import tempfile
import uuid
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, product, starmap
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import redis
import rocksdict

from benchmarks.workload import TABLES, Writes
from ps_client import Client
from ps_client.backup.archive import Archive
from ps_client.backup.writer import Job, back_up
from ps_core import keys
from ps_core.arrays import Array, Ids
from tests.support.servers import ServerProcess, wait_until
from tests.support.valkey import Node

_KEYS_PER_COMMAND = 1024
_COMMANDS_IN_FLIGHT = 16


class RowStore(Protocol):
    def write(self, writes: Writes) -> int:
        """Return once all is acknowledged, with the number of rows that were."""

    def read(self, table: int, ids: Ids) -> Array: ...


def check(store: RowStore, writes: Writes) -> None:
    for table, ids, rows in writes.sample:
        assert np.array_equal(store.read(table, ids), rows), f"wrong rows in {TABLES[table]}"


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="ps-bench-") as folder:
        yield Path(folder)
    os.sync()  # so that the next contender does not pay for this one's writes


def _as_rows(values: list[bytes]) -> Array:
    return np.frombuffer(b"".join(values), np.float32).reshape(len(values), -1)


class Ours:
    def __init__(self, server: ServerProcess) -> None:
        self.server = server
        self.client = Client(server.address)
        self.rows_sent = 0
        """By the last `write`: fewer than it was given, if the writer coalesced some."""

    def write(self, writes: Writes, ranks: int = 1, *, sliced: bool = False) -> int:
        """Each rank has some of the tables or, if `sliced`, a column slice of all."""
        tables = {table for table, _ in writes.calls}
        schemas = {t: self.client.create_table(TABLES[t], writes.dim).schema for t in tables}
        run, width = uuid.uuid4().hex, writes.dim // ranks
        writers = [self.client.writer(run, rank=rank, world_size=ranks) for rank in range(ranks)]
        for writer, schema in product(writers, schemas.values()):
            writer.declare(schema)
        for call, (table, ids) in enumerate(writes.calls):
            name, rows, step = TABLES[table], writes.values(call), call // len(TABLES)
            if not sliced:
                writers[table % ranks].put(name, ids, rows, step, wait=True)
                continue
            for writer, column in zip(writers, range(0, writes.dim, width), strict=True):
                writer.put(name, ids, rows[:, column:][:, :width], step, column=column, wait=True)
        for writer in writers:
            writer.flush(600)
        for writer in writers:
            writer.close()
        self.rows_sent = sum(w.stats().rows_sent for w in writers) // (ranks if sliced else 1)
        return self.rows_sent

    def write_back(self) -> None:
        self.client.create_snapshot("all in RocksDB")
        self.client.delete_snapshot("all in RocksDB")

    def back_up(self, folder: str | Path) -> None:
        back_up(Job(self.client, Archive(str(folder))), lambda *_: lambda _: None)

    def read(self, table: int, ids: Ids) -> Array:
        return self.client.get(TABLES[table], ids).rows

    def settle(self) -> None:
        """Wait until RocksDB has no compaction left to do."""
        busy = ("write_back_pending", "rocksdb_running_compactions")
        wait_until(lambda: not any(map(self.client.stats()[0]["gauges"].get, busy)), 1800)


@contextlib.contextmanager
def ours(*flags: str, module: str = "ps_server") -> Iterator[Ours]:
    with scratch() as folder:
        server = ServerProcess(folder / "data", *flags, launcher=("-m", module))
        try:
            store = Ours(server.start())
            with store.client:
                yield store
        finally:
            server.kill()


class Resp:
    """Valkey or Kvrocks, through redis-py and hiredis. Server and client work at the same time."""

    def __init__(self, node: Node) -> None:
        assert redis.utils.HIREDIS_AVAILABLE, "the baseline needs hiredis"
        self.port = node.port
        self._connection = redis.Connection("127.0.0.1", node.port, protocol=2, socket_timeout=120)

    def write(self, writes: Writes) -> int:
        assert all(reply == b"OK" for reply in self._replies(_msets(writes)))
        return writes.count

    def read(self, table: int, ids: Ids) -> Array:
        pieces = np.split(ids, range(_KEYS_PER_COMMAND, len(ids), _KEYS_PER_COMMAND))
        commands = ([b"MGET", *keys.row_keys(table, piece)] for piece in pieces)
        return _as_rows(list(chain.from_iterable(self._replies(commands))))

    def read_many(self, wanted: Mapping[int, Ids]) -> Array:
        """The rows of all these tables, one after the other, by one MGET."""
        names = chain.from_iterable(starmap(keys.row_keys, wanted.items()))
        (values,) = self._replies([[b"MGET", *names]])
        return _as_rows(values)

    def _replies(self, commands: Iterable[list[bytes]]) -> Iterator[Any]:
        """Each command goes out once it is packed: redis-py's pipeline would pack all first."""
        in_flight = 0
        for command in commands:
            self._connection.send_command(*command)
            if in_flight == _COMMANDS_IN_FLIGHT:
                yield self._connection.read_response()
            else:
                in_flight += 1
        for _ in range(in_flight):
            yield self._connection.read_response()


def _msets(writes: Writes) -> Iterator[list[bytes]]:
    words: list[bytes] = []
    for call, (table, ids) in enumerate(writes.calls):
        pairs = [b""] * (2 * len(ids))
        pairs[::2], pairs[1::2] = keys.row_keys(table, ids), keys.split_bytes(writes.values(call))
        words += pairs
        while len(words) >= 2 * _KEYS_PER_COMMAND:
            yield [b"MSET", *words[: 2 * _KEYS_PER_COMMAND]]
            del words[: 2 * _KEYS_PER_COMMAND]
    if words:
        yield [b"MSET", *words]


@contextlib.contextmanager
def valkey(sync: str = "everysec") -> Iterator[Resp]:
    """With an append-only file."""
    with scratch() as folder:
        node = Node(folder, "--appendonly", "yes", "--appendfsync", sync)
        try:
            yield Resp(node)
        finally:
            node.client.config_set("appendonly", "no")  # which ends a rewriting child too
            node.kill()


@contextlib.contextmanager
def kvrocks(cache_bytes: int = 1 << 30) -> Iterator[Resp]:
    """With its write-ahead log, and without compression, which random floats defeat."""
    flags = ["--rocksdb.block_cache_size", str(cache_bytes >> 20), "--rocksdb.compression", "no"]
    with scratch() as folder:
        node = Node(folder, *flags, program="kvrocks")
        try:
            yield Resp(node)
        finally:
            node.kill()


class Rocks:
    def __init__(self, db: rocksdict.Rdict) -> None:
        self.db = db

    def write(self, writes: Writes) -> int:
        for call, (table, ids) in enumerate(writes.calls):
            batch = rocksdict.WriteBatch(raw_mode=True)
            deque(
                map(batch.put, keys.row_keys(table, ids), keys.split_bytes(writes.values(call))), 0
            )
            self.db.write(batch)
        return writes.count

    def read(self, table: int, ids: Ids) -> Array:
        return _as_rows(self.db.get(keys.row_keys(table, ids)))


@contextlib.contextmanager
def in_process_rocksdict(cache_bytes: int) -> Iterator[Rocks]:
    table = rocksdict.BlockBasedOptions()
    table.set_bloom_filter(10, False)
    table.set_block_cache(rocksdict.Cache(cache_bytes))
    options = rocksdict.Options(raw_mode=True)
    options.set_block_based_table_factory(table)
    options.set_compression_type(rocksdict.DBCompressionType.none())
    with scratch() as folder, rocksdict.Rdict(str(folder), options) as db:
        yield Rocks(db)
