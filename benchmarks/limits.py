"""Ten times the usual size should cost about ten times the time; past a limit, next to none.

The server runs under a cap of 4 GiB on its data segment, and every call under a deadline.
"""

import contextlib
import functools
import itertools
import resource
import time
from collections.abc import Callable, Iterator

import grpc
import numpy as np

from benchmarks import stores
from benchmarks.report import Figure, in_turns
from ps_client import Client, TableSchema, events
from ps_core import limits
from ps_core.v1 import service_pb2 as rpc
from tests.support.raw import raw_stub

_models = (f"m{number}" for number in itertools.count())


def _milliseconds(work: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    work(*arguments)
    return (time.perf_counter() - started) * 1000


def _round_trip(
    address: str, ids: int = 100, dim: int = 64, tables: int = 1, name: int = 8
) -> None:
    rows, names = np.ones((ids, dim), np.float32), [f"{n:0{name}}" for n in range(tables)]
    with Client(address, next(_models)) as client:
        with client.writer(paced=True) as writer:
            for table in names:
                writer.declare(TableSchema(table, dim))
                writer.put(table, range(ids), rows)
        for table in names:
            assert np.array_equal(client.get(table, np.arange(ids)).rows, rows)


def _connections(address: str, count: int) -> None:
    with contextlib.ExitStack() as clients:
        for _ in range(count):
            assert clients.enter_context(Client(address, "none")).tables() == []


def _subscribers(address: str, count: int) -> None:
    with Client(address, next(_models)) as client:
        subscriptions = [client.subscribe() for _ in range(count)]
        client.create_table("t", 64)
        with client.writer() as writer:
            writer.put("t", range(100), np.ones((100, 64), np.float32))
        for subscription in subscriptions:
            assert next(e for e in subscription if isinstance(e, events.Changes)).batch.rows.all()


def _refused(call: Callable[..., object], request: object) -> None:
    try:
        call(request, timeout=10)
    except grpc.RpcError as error:
        assert error.code().name in ("INVALID_ARGUMENT", "RESOURCE_EXHAUSTED"), error
    else:
        raise AssertionError("the server took it")


def sizes(repeats: int) -> Iterator[Figure]:
    with stores.ours() as store, raw_stub(store.server.address) as stub:
        resource.prlimit(store.server.process.pid, resource.RLIMIT_DATA, (4 << 30, 4 << 30))
        address = store.server.address
        trip = functools.partial(_round_trip, address)
        for what, usual, work in (
            ("ids in a call", 50_000, lambda size: trip(ids=size)),
            ("columns", 512, lambda size: trip(ids=2000, dim=size)),
            ("tables", 300, lambda size: trip(tables=size)),
            ("bytes of name", 50, lambda size: trip(tables=100, name=size)),
            ("connections", 50, functools.partial(_connections, address)),
            ("subscribers", 20, functools.partial(_subscribers, address)),
        ):
            got = in_turns(
                repeats,
                usual=functools.partial(_milliseconds, work, usual),
                tenfold=functools.partial(_milliseconds, work, 10 * usual),
            )
            yield Figure(f"{10 * usual:,} {what}", "ms", got["tenfold"], f"{usual:,}", got["usual"])

        def table(**schema: object) -> rpc.CreateTableRequest:
            usual = {"name": "t", "dim": 1, "dtype": "DATA_TYPE_FLOAT32"}
            return rpc.CreateTableRequest(schema=usual | schema)

        def get(size: int) -> rpc.GetEmbeddingsRequest:
            return rpc.GetEmbeddingsRequest(selection={"table": "t"}, ids=bytes(size))

        stub.CreateTable(table())
        refusals = [
            _milliseconds(_refused, call, request)
            for call, request in (
                (stub.CreateTable, table(dim=2**32 - 1)),
                (stub.CreateTable, table(name="x" * limits.MIB)),
                (stub.GetEmbeddings, get(8 * limits.IDS_PER_CALL + 8)),
                (stub.GetEmbeddings, get(2 * limits.MESSAGE_BYTES)),
            )
        ]
        usual = [_milliseconds(trip)]
    yield Figure("Refusing a dim, name, call and message", "ms", refusals, "a small write", usual)
