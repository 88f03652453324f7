"""The write path: each Hello and each batch is one job for the committer, and gets one Ack."""

import functools
import logging
import uuid

from ps_core import key_tables, wire
from ps_core.errors import UnavailableError
from ps_core.v1 import service_pb2 as rpc
from ps_server.engine.committer import Transaction
from ps_server.engine.pacer import Pacer
from ps_server.engine.workers import outcome
from ps_server.rpc.side_calls import SideCalls
from ps_server.shard import Shard
from ps_server.state import batches, garbage_collection, history, loads, losses, residence, runs
from ps_server.state.batches import CheckedChange
from ps_server.state.catalog import Catalog

logger = logging.getLogger(__name__)


class Writes:
    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._committer = shard.engine.committer
        self._leases = shard.leases
        self._pacer = Pacer()
        self.side_calls = SideCalls()

    async def greet(self, hello: rpc.Hello) -> rpc.Ack:
        with self._leases.attending(hello.writer):  # it keeps what it holds while it waits for more
            await self._pacer.wait()
            if hello.origin.preserve:
                await self._preserve(hello)
            return await outcome(self._committer.submit(functools.partial(self._greet, hello)))

    async def _preserve(self, hello: rpc.Hello) -> None:
        """Take a snapshot of the model, if this Hello is about to begin overwriting it."""

        def needed(transaction: Transaction) -> rpc.Snapshot | None:
            transaction.commit(residence.admit(transaction.catalog, hello))
            catalog = transaction.catalog
            if runs.has_lost_batches(catalog, hello) or not (
                wanted := history.to_preserve(catalog, hello)
            ):
                return None
            runs.join(catalog, self._leases, hello)  # which raises while another run is in the way
            return wanted

        if wanted := await outcome(self._committer.submit(needed)):
            await self._shard.workers.snapshots.run(self._shard.snapshots.create, wanted)

    async def write(self, writer: str, batch: rpc.Batch) -> rpc.Ack:
        with self._leases.attending(writer):
            if batches.is_heartbeat(batch):
                return self._acknowledge(self._committer.acknowledged, writer)
            await self._pacer.wait()
            job = functools.partial(self._write, writer, batch)
            return await outcome(self._committer.submit(job))

    async def write_once(self, hello: rpc.Hello, batch: rpc.Batch) -> rpc.Ack:
        """A Hello and a batch in one call. The Hello claims all the batch's tables."""
        if not hello.writer:
            hello.writer = uuid.uuid4().hex
            hello.run = hello.run or wire.CALL_RUN + hello.writer[:12]
            batch.sequence, batch.flushed, batch.close = 1, True, True
        with self._leases.attending(hello.writer):
            job = functools.partial(self._write_once, hello, batch)
            ack = await outcome(self._committer.submit(job))
            if batch.HasField("cut") and not ack.lost:
                await self.conclude_cut(hello.writer, batch, ack)
            return ack

    async def write_back(self, ack: rpc.Ack) -> None:
        """Wait until the batches that an Ack covers are in table files, and say so in it."""
        position = self._committer.catalog.position
        await self._shard.workers.write_backs.run(self._committer.write_back_all, position)
        ack.written = ack.sequence

    async def conclude_cut(self, writer: str, marker: rpc.Batch, ack: rpc.Ack) -> None:
        """Wait for the cut of a marker that has been stored, and add its outcome to the Ack."""
        entry = runs.admitted_writer(self._committer.catalog, writer)
        ack.MergeFrom(await self._shard.cuts.mark(entry, marker))

    def _acknowledge(self, catalog: Catalog, writer_id: str) -> rpc.Ack:
        writer = runs.admitted_writer(catalog, writer_id)
        if writer.reset or losses.must_refill(catalog, writer):
            raise _hello_needed_error()
        sweeping = self._shard.sweeper.is_sweeping((writer.model, writer.run))
        ack = rpc.Ack(sequence=writer.sequence, sweeping=sweeping, protocol=wire.PROTOCOL)
        if written := self._committer.written.writers.get(writer_id):
            ack.written = written.sequence
        if run := catalog.run(writer.model, writer.run):
            ack.progress.CopyFrom(wire.encode_progress(run.progress))
        model = catalog.model(writer.model)
        if model.keyed or model.entry.loss.tables:
            lost = filter(None, map(key_tables.owner_of, model.entry.loss.tables))
            ack.keyed_tables.extend(model.keyed.union(lost))
        return ack

    # On the committer.

    def _greet(self, hello: rpc.Hello, transaction: Transaction) -> rpc.Ack:
        transaction.commit(residence.admit(transaction.catalog, hello))
        catalog = transaction.catalog
        if runs.has_lost_batches(catalog, hello):
            logger.warning("batches acknowledged to run %r are not in this store", hello.run)
            self._shard.counters["losses_reported"] += 1
            claimed = [claim.schema.name for claim in hello.claims]
            for claim in hello.claims:
                claimed += key_tables.names_for(claim.schema.name) if claim.has_keys else ()
            transaction.commit(losses.note(catalog, hello.model, claimed, self._shard.first_record))
            repairable = loads.repairable(catalog, hello)
            return rpc.Ack(lost=True, protocol=wire.PROTOCOL, repairable=repairable)
        if known := hello.writer in catalog.writers:
            self._leases.note_hello(hello.writer, new=False)
        transaction.commit(runs.join(catalog, self._leases, hello))
        if not known:
            self._leases.note_hello(hello.writer, new=True)
            logger.info("rank %d of run %r joined model %r", hello.rank, hello.run, hello.model)
            model = transaction.catalog.models[hello.model]
            replaced = self._leases.replaced(model.runs[hello.run].ranks[hello.rank])
            transaction.commit(garbage_collection.retire_writers(transaction.catalog, replaced))
            if model.runs[hello.run].all_joined:
                loading = transaction.catalog.models[hello.model].loading
                self._shard.sweeper.review(transaction, loading.values())
        ack = self._acknowledge(transaction.catalog, hello.writer)
        ack.filling.extend(loads.filling(transaction.catalog, hello))
        return ack

    def _write(self, writer_id: str, batch: rpc.Batch, transaction: Transaction) -> rpc.Ack:
        catalog = transaction.catalog
        writer = runs.admitted_writer(catalog, writer_id)
        if writer.reset:
            raise _hello_needed_error()
        checked = batches.check(
            batch,
            lambda name: batches.claimed_table(catalog, writer_id, name).schema,
            self._shard.membership,
        )
        if batch.sequence > writer.sequence:
            lookup, followed = transaction.lookup, self._shard.tailer.is_followed(writer.model)
            transaction.commit(
                batches.store(catalog, lookup, writer, batch, checked, followed=followed)
            )
            self._count(catalog, writer_id, checked)
        else:
            self._shard.counters["duplicate_batches"] += 1
        catalog = transaction.catalog
        if ended := {change.table for change in batch.changes if change.ends_load}:
            tables = (batches.claimed_table(catalog, writer_id, name) for name in ended)
            self._shard.sweeper.review(transaction, tables)
        ack = self._acknowledge(transaction.catalog, writer_id)
        for item in checked:
            if len(item.refused):
                ack.refusals.add(table=item.change.table, ids=item.refused.tobytes())
        return ack

    def _write_once(self, hello: rpc.Hello, batch: rpc.Batch, transaction: Transaction) -> rpc.Ack:
        schemas = {claim.schema.name: wire.decode_schema(claim.schema) for claim in hello.claims}
        is_heartbeat = batches.is_heartbeat(batch)
        # The batch is checked before the Hello is granted, so that a bad one leaves no claim.
        batches.check(batch, schemas.__getitem__, self._shard.membership)
        ack = self._greet(hello, transaction)
        return ack if ack.lost or is_heartbeat else self._write(hello.writer, batch, transaction)

    def _count(self, catalog: Catalog, writer: str, checked: list[CheckedChange]) -> None:
        self._shard.counters["batches"] += 1
        claims = catalog.claims_of(writer)
        for item in checked:
            counters = self._shard.table_counters[claims[item.change.table].table]
            counters["rows_written"] += len(item.batch)
            counters["rows_deleted"] += len(item.batch.deleted)
            if refused := len(item.refused) + len(item.withheld):
                if not counters["rows_refused"]:
                    logger.warning("refusing rows of %r with NaN or infinity", item.change.table)
                counters["rows_refused"] += refused


def _hello_needed_error() -> UnavailableError:
    return UnavailableError("this shard has found that it lost history; say Hello again")
