"""The calls by which `mirror`, `move` and `recover` put a model on this shard."""

from functools import partial

from ps_core.v1 import service_pb2 as rpc
from ps_server.engine.committer import Transaction
from ps_server.engine.pacer import Pacer
from ps_server.engine.workers import outcome
from ps_server.shard import Shard
from ps_server.state import copies, residence


class Copies:
    """It belongs to the event loop. The requests' models have been checked."""

    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._committer = shard.engine.committer
        self._pacer = Pacer()

    async def set_residence(self, request: rpc.SetResidenceRequest) -> None:
        shard = self._shard
        shard.has_moved_models |= request.residence.moved

        def change(transaction: Transaction) -> None:
            transaction.commit(residence.change(transaction.catalog, request))
            if request.residence.role == rpc.Residence.ROLE_HOME:  # writers get time to come
                for run in transaction.catalog.model(request.model).runs.values():
                    for writer in run.writers:
                        shard.leases.renew(writer.id)

        await outcome(self._committer.submit(change))
        await self._sync()

    async def begin(self, request: rpc.BeginCopyRequest) -> rpc.BeginCopyResponse:
        def begin(transaction: Transaction) -> rpc.BeginCopyResponse:
            name = copies.target_name(request.session)
            before = transaction.catalog.model(name)
            transaction.commit(copies.begin(transaction.catalog, self._shard.leases, request))
            tables = transaction.catalog.model(name).tables.values()
            response = rpc.BeginCopyResponse(
                empty_tables=(table.name for table in tables if not table.entry.written)
            )
            if copies.is_current(before):
                response.cursors.extend(before.entry.copy.cursors)
                response.holds = before.entry.copy.snapshot
            return response

        return await outcome(self._committer.submit(begin))

    async def rows(self, request: rpc.CopyRowsRequest) -> None:
        def store(transaction: Transaction) -> None:
            catalog, membership = transaction.catalog, self._shard.membership
            transaction.commit(copies.store_rows(catalog, transaction.lookup, request, membership))

        await self._pacer.wait()
        await outcome(self._committer.submit(store))

    async def end(self, request: rpc.EndCopyRequest) -> None:
        if request.HasField("snapshot"):
            await self._shard.workers.snapshots.run(self._shard.snapshots.keep_copy, request)
        await outcome(self._committer.apply(partial(copies.end, request=request)))
        await self._sync()

    async def set_history(self, request: rpc.CopyHistoryRequest) -> None:
        await outcome(self._committer.apply(partial(copies.set_history, request=request)))
        await self._sync()

    async def _sync(self) -> None:
        """Another fleet acts on the answer, so a power cut must not take it back."""
        await self._shard.workers.labels.run(self._shard.engine.log.sync_all)
