"""The gRPC methods. Each hands its request to one part of the shard; `guard` wraps them all."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import grpc
import numpy as np

from ps_core import names, wire
from ps_core.errors import ExhaustedError, InvalidInputError, UnavailableError
from ps_core.v1 import data_pb2
from ps_core.v1 import service_pb2 as rpc
from ps_server.admin.rollback import roll_back
from ps_server.feed.subscriber import Feed
from ps_server.rpc.stats import collect_stats
from ps_server.shard import Shard
from ps_server.state import tables

Context = grpc.ServicerContext


class _Seats:
    """A stream keeps a thread for its whole life, so each kind has a limit that spares the rest."""

    def __init__(self, count: int, flag: str) -> None:
        self._free = threading.Semaphore(count)
        self._refusal = f"the server is at its limit of {count} such streams; raise {flag}"

    @contextmanager
    def taken(self) -> Iterator[None]:
        if not self._free.acquire(blocking=False):
            raise ExhaustedError(self._refusal)
        try:
            yield
        finally:
            self._free.release()


def _model(name: str) -> str:
    return names.check_name(name or names.DEFAULT_MODEL, "model")


class Service:
    def __init__(self, shard: Shard, max_writers: int, max_subscribers: int) -> None:
        self._shard = shard
        self._store = shard.store
        self._writers = _Seats(max_writers, "--max-writers")
        self._subscribers = _Seats(max_subscribers, "--max-subscribers")

    def DescribeFleet(self, _: rpc.DescribeFleetRequest, __: Context) -> rpc.DescribeFleetResponse:
        fleet = self._shard.fleet
        with self._store.lock:
            epoch = self._store.catalog.highest_epoch()
        response = rpc.DescribeFleetResponse(index=fleet.index, highest_epoch=epoch)
        for address, buckets in zip(fleet.addresses, fleet.placement.buckets, strict=True):
            response.shards.add(address=address, buckets=buckets)
        return response

    def CreateTable(self, request: rpc.CreateTableRequest, _: Context) -> data_pb2.Table:
        schema = wire.decode_schema(request.schema)
        table = tables.create_table(self._store, _model(request.model), schema)
        self._store.sync()
        with self._store.lock:
            return self._store.catalog.describe(table)

    def ListTables(self, request: rpc.ListTablesRequest, _: Context) -> rpc.ListTablesResponse:
        request.model = _model(request.model)
        return self._shard.reads.list_tables(request)

    def DropTable(self, request: rpc.DropTableRequest, _: Context) -> rpc.DropTableResponse:
        tables.drop_table(self._store, _model(request.model), request.table)
        self._store.sync()
        return rpc.DropTableResponse()

    def Write(self, requests: Iterator[rpc.WriteRequest], _: Context) -> Iterator[rpc.Ack]:
        writer = None
        with self._writers.taken():
            for request in requests:
                self._check_running()
                if request.HasField("hello"):
                    request.hello.model = _model(request.hello.model)
                    ack = self._shard.ingest.greet(request.hello)
                    writer = None if ack.lost else request.hello.writer
                elif writer is None:
                    raise InvalidInputError("a Write stream begins with a Hello that is accepted")
                else:
                    ack = self._shard.ingest.write(writer, request.batch)
                yield ack

    def SetEmbeddings(self, request: rpc.SetEmbeddingsRequest, _: Context) -> rpc.Ack:
        request.hello.model = _model(request.hello.model)
        return self._shard.ingest.write_once(request.hello, request.batch)

    def DeleteEmbeddings(self, request: rpc.DeleteEmbeddingsRequest, _: Context) -> rpc.Ack:
        request.hello.model = _model(request.hello.model)
        with self._store.lock:
            table = self._store.catalog.find(request.hello.model, request.table, exact=True)
        rows = data_pb2.Rows(
            dtype=table.entry.schema.dtype,
            width=table.schema.dim,
            deleted=np.array(request.ids, np.int64).tobytes(),
        )
        batch = rpc.Batch(sequence=request.sequence, changes=[{"table": table.name, "rows": rows}])
        return self._shard.ingest.write_once(request.hello, batch)

    def GetEmbeddings(self, request: rpc.GetEmbeddingsRequest, _: Context) -> bytes:
        request.selection.model = _model(request.selection.model)
        return self._shard.reads.get(request)

    def Scan(self, request: rpc.ScanRequest, _: Context) -> rpc.ScanResponse:
        request.selection.model = _model(request.selection.model)
        return self._shard.reads.scan(request)

    def Digest(self, request: rpc.DigestRequest, _: Context) -> rpc.DigestResponse:
        request.selection.model = _model(request.selection.model)
        return self._shard.reads.digest(request)

    def Subscribe(self, request: rpc.SubscribeRequest, context: Context) -> Iterator[rpc.Event]:
        request.model = _model(request.model)
        if request.name:
            names.check_name(request.name, "subscriber")
        feed = Feed(self._store, self._shard.encodings, request, context.peer())
        with self._subscribers.taken():
            self._shard.feeds.add(feed)
            try:
                yield from feed.events(
                    lambda: context.is_active() and not self._shard.stopping.is_set()
                )
            finally:
                self._shard.feeds.remove(feed)
        self._check_running()

    def CreateSnapshot(self, request: rpc.CreateSnapshotRequest, _: Context) -> rpc.Snapshot:
        request.model = _model(request.model)
        if request.token:
            names.check_name(request.token, "token")
        return self._shard.snapshots.create(request)

    def ListSnapshots(
        self, request: rpc.ListSnapshotsRequest, _: Context
    ) -> rpc.ListSnapshotsResponse:
        snapshots = self._shard.snapshots.of_model(_model(request.model))
        return rpc.ListSnapshotsResponse(snapshots=snapshots)

    def DeleteSnapshot(
        self, request: rpc.DeleteSnapshotRequest, _: Context
    ) -> rpc.DeleteSnapshotResponse:
        self._shard.snapshots.delete(_model(request.model), request.name)
        return rpc.DeleteSnapshotResponse()

    def Rollback(self, request: rpc.RollbackRequest, _: Context) -> rpc.RollbackResponse:
        request.model = _model(request.model)
        roll_back(self._store, self._shard.runs, self._shard.snapshots, request)
        return rpc.RollbackResponse()

    def GetStats(self, request: rpc.GetStatsRequest, _: Context) -> rpc.Stats:
        return collect_stats(self._shard, _model(request.model))

    def ListChanges(self, *_: object) -> None:
        raise InvalidInputError("this server speaks protocol 1; upgrade it")

    ExpireSnapshot = Promote = ListChanges

    def _check_running(self) -> None:
        if self._shard.stopping.is_set():
            raise UnavailableError("the server is shutting down")
