"""The gRPC methods. Each hands its request to one part of the shard; `guard` wraps them all."""

import numpy as np

from ps_core import limits, names, wire
from ps_core.v1 import data_pb2
from ps_core.v1 import service_pb2 as rpc
from ps_server.engine.workers import outcome
from ps_server.feed.live import LiveSubscriber
from ps_server.feed.snapshot import SnapshotSubscriber
from ps_server.rpc.access import may_see, model_name
from ps_server.rpc.bounds import Budget, Context
from ps_server.rpc.copies import Copies
from ps_server.rpc.listings import Listings
from ps_server.rpc.lookup_stream import LookupStream
from ps_server.rpc.lookups import Lookups
from ps_server.rpc.reads import Reads
from ps_server.rpc.stats import collect_stats
from ps_server.rpc.witnesses import witness
from ps_server.rpc.write_stream import WriteStream
from ps_server.rpc.writes import Writes
from ps_server.shard import Shard
from ps_server.snapshots.rollback import roll_back
from ps_server.state import losses, residence, tables
from ps_server.state.entries import aside

_WRITE_BYTES = 96 * limits.MIB


class Service:
    """Its methods run on the event loop, and so do nothing there that takes long."""

    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._committer = shard.engine.committer
        self._workers = shard.workers
        self._reads = Reads(shard)
        self._lookups = Lookups(shard)
        self._listings = Listings(shard)
        self._writes = Writes(shard)
        self._copies = Copies(shard)
        self._write_budget = Budget(_WRITE_BYTES)

    async def DescribeFleet(
        self, request: rpc.DescribeFleetRequest, context: Context
    ) -> rpc.DescribeFleetResponse:
        if may_see(context)(request.model):
            self._committer.catalog.model(request.model).check_here()
        membership = self._shard.membership
        response = rpc.DescribeFleetResponse(
            index=membership.index,
            highest_epoch=self._committer.catalog.highest_epoch,
            protocol=wire.PROTOCOL,
        )
        for address, buckets in zip(
            membership.addresses, membership.placement.buckets, strict=True
        ):
            response.shards.add(address=address, buckets=buckets)
        return response

    async def ListModels(
        self, _: rpc.ListModelsRequest, context: Context
    ) -> rpc.ListModelsResponse:
        visible = filter(may_see(context), sorted(self._committer.catalog.models))
        return await self._workers.listings.run(self._listings.models, list(visible))

    async def ListWatermarks(
        self, request: rpc.ListWatermarksRequest, context: Context
    ) -> rpc.ListWatermarksResponse:
        catalog, index = self._committer.catalog, self._shard.membership.index
        if request.all_models:
            self._shard.peer_started.set()
        wanted = catalog.models if request.all_models else [model_name(request.model)]
        reports = (losses.report(catalog, name, index) for name in filter(may_see(context), wanted))
        return rpc.ListWatermarksResponse(models=filter(None, reports))

    async def Witness(self, request: rpc.WitnessRequest, _: Context) -> rpc.WitnessResponse:
        for report in request.reports:
            report.model = model_name(report.model)
        await witness(self._shard, request.reports)
        return rpc.WitnessResponse()

    async def AcceptLoss(self, request: rpc.ModelRequest, _: Context) -> rpc.ModelResponse:
        await outcome(self._committer.apply(lambda now: losses.accept(now, request.model)))
        return rpc.ModelResponse()

    async def Retire(self, request: rpc.ModelRequest, _: Context) -> rpc.ModelResponse:
        # On the thread that takes snapshots, so that none is under way.
        await self._workers.snapshots.run(self._shard.snapshots.retire, model_name(request.model))
        return rpc.ModelResponse()

    async def GetStats(self, request: rpc.GetStatsRequest, context: Context) -> rpc.Stats:
        stats = await self._workers.listings.run(collect_stats, self._shard, request.model)
        stats.models[:] = list(filter(may_see(context), stats.models))
        return stats

    # Tables

    async def CreateTable(self, request: rpc.CreateTableRequest, _: Context) -> data_pb2.Table:
        schema, name = wire.decode_schema(request.schema), request.model
        catalog = await outcome(self._committer.apply(lambda c: tables.create(c, name, schema)))
        return catalog.models[name].describe(catalog.models[name].tables[schema.name])

    async def ListTables(self, request: rpc.ListTablesRequest, _: Context) -> bytes:
        return await self._workers.listings.run(self._reads.list_tables, request)

    async def DropTable(self, request: rpc.DropTableRequest, _: Context) -> rpc.DropTableResponse:
        model = request.model
        if request.table not in self._committer.catalog.model(model).lost_with_keys:
            await self._reads.exact_table(model, request.table)
        await outcome(self._committer.apply(lambda now: tables.drop(now, model, request.table)))
        return rpc.DropTableResponse()

    # Writing

    async def Write(self, first: bytes | None, context: Context) -> None:
        await WriteStream(self._shard, self._writes, self._write_budget, context).run(first)

    async def SetEmbeddings(self, request: rpc.SetEmbeddingsRequest, _: Context) -> rpc.Ack:
        claimed = {claim.schema.name for claim in request.hello.claims}
        for name in {change.table for change in request.batch.changes} - claimed:
            table = await self._reads.exact_table(request.hello.model, name)
            request.hello.claims.add(schema=table.entry.schema)
        return await self._writes.write_once(request.hello, request.batch)

    async def DeleteEmbeddings(
        self, request: rpc.DeleteEmbeddingsRequest, context: Context
    ) -> rpc.Ack:
        table = await self._reads.exact_table(request.hello.model, request.table)
        ids = await self._workers.listings.run(np.fromiter, request.ids, np.int64)
        rows = data_pb2.Rows(
            dtype=table.entry.schema.dtype, width=table.schema.dim, deleted=ids.tobytes()
        )
        batch = rpc.Batch(sequence=request.sequence, changes=[{"table": table.name, "rows": rows}])
        write = rpc.SetEmbeddingsRequest(hello=request.hello, batch=batch)
        return await self.SetEmbeddings(write, context)

    # Reading

    async def Lookup(self, request: rpc.LookupRequest, context: Context) -> bytes:
        budget = self._reads.lookups
        return await self._lookups.answer(request, lambda size: budget.hold(size, context))

    async def LookupStream(self, first: bytes | None, context: Context) -> None:
        await LookupStream(self._shard, self._lookups, self._reads.lookups, context).run(first)

    async def GetEmbeddings(self, request: rpc.GetEmbeddingsRequest, context: Context) -> bytes:
        return await self._reads.get(request, context)

    async def Scan(self, request: rpc.ScanRequest, context: Context) -> bytes:
        return await self._reads.paged(self._reads.scan, request, context)

    async def ScanTables(self, request: rpc.ScanTablesRequest, context: Context) -> None:
        await self._reads.scan_tables(request, context)

    async def Digest(self, request: rpc.DigestRequest, context: Context) -> bytes:
        if request.aside:
            request.selection.model = aside(request.selection.model)
        return await self._reads.paged(self._reads.digest, request, context)

    async def ListChanges(self, request: rpc.ListChangesRequest, context: Context) -> bytes:
        return await self._reads.paged(self._reads.list_changes, request, context)

    async def Subscribe(self, request: rpc.SubscribeRequest, context: Context) -> None:
        if request.name:
            names.check_name(request.name, "subscriber")
        kind = SnapshotSubscriber if request.snapshot else LiveSubscriber
        subscriber = kind(self._shard.feed, request, context.peer(), context.write)
        self._shard.subscribers.add(subscriber)
        try:
            await subscriber.run()
        finally:
            self._shard.subscribers.remove(subscriber)

    # Snapshots

    async def CreateSnapshot(self, request: rpc.CreateSnapshotRequest, _: Context) -> rpc.Snapshot:
        if request.token:
            names.check_name(request.token, "token")
        wanted = rpc.Snapshot(model=request.model, name=request.name, token=request.token)
        return await self._workers.snapshots.run(self._shard.snapshots.create, wanted)

    async def ListSnapshots(
        self, request: rpc.ListSnapshotsRequest, _: Context
    ) -> rpc.ListSnapshotsResponse:
        return await self._listings.snapshots(request)

    async def TagSnapshot(self, request: rpc.TagSnapshotRequest, _: Context) -> rpc.Snapshot:
        return await self._workers.labels.run(self._shard.snapshots.tag, request)

    async def LeaseSnapshot(
        self, request: rpc.LeaseSnapshotRequest, _: Context
    ) -> rpc.LeaseSnapshotResponse:
        self._shard.snapshots.lease(request.model, request.name)
        return rpc.LeaseSnapshotResponse(seconds=self._shard.leases.seconds)

    async def Promote(self, request: rpc.PromoteRequest, _: Context) -> rpc.Label:
        return await self._workers.labels.run(self._shard.snapshots.promote, request)

    async def DeleteSnapshot(
        self, request: rpc.DeleteSnapshotRequest, _: Context
    ) -> rpc.DeleteSnapshotResponse:
        delete = self._shard.snapshots.delete
        await self._workers.labels.run(delete, request.model, request.name, request.phase)
        return rpc.DeleteSnapshotResponse()

    async def ExpireSnapshot(
        self, request: rpc.DeleteSnapshotRequest, _: Context
    ) -> rpc.ExpireSnapshotResponse:
        expire = self._shard.snapshots.expire
        kept = await self._workers.labels.run(expire, request.model, request.name, request.phase)
        return rpc.ExpireSnapshotResponse(kept=kept)

    async def Rollback(self, request: rpc.RollbackRequest, _: Context) -> rpc.RollbackResponse:
        shard = self._shard
        await self._workers.rollbacks.run(
            roll_back, shard.engine, shard.snapshots, shard.reclaimer, request
        )
        return rpc.RollbackResponse()

    # Copies and moves

    async def DescribeResidence(
        self, request: rpc.DescribeResidenceRequest, _: Context
    ) -> rpc.DescribeResidenceResponse:
        catalog = self._committer.catalog
        return await self._workers.listings.run(residence.describe, catalog, request)

    async def SetResidence(self, request: rpc.SetResidenceRequest, _: Context) -> rpc.ModelResponse:
        await self._copies.set_residence(request)
        return rpc.ModelResponse()

    async def BeginCopy(self, request: rpc.BeginCopyRequest, _: Context) -> rpc.BeginCopyResponse:
        return await self._copies.begin(request)

    async def CopyRows(self, request: rpc.CopyRowsRequest, _: Context) -> rpc.ModelResponse:
        await self._copies.rows(request)
        return rpc.ModelResponse()

    async def EndCopy(self, request: rpc.EndCopyRequest, _: Context) -> rpc.ModelResponse:
        await self._copies.end(request)
        return rpc.ModelResponse()

    async def CopyHistory(self, request: rpc.CopyHistoryRequest, _: Context) -> rpc.ModelResponse:
        await self._copies.set_history(request)
        return rpc.ModelResponse()
