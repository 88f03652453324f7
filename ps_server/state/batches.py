"""The write path: check a writer's batch, turn it into one commit, and acknowledge it."""

import logging
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ps_core import limits, wire
from ps_core.arrays import NO_IDS, Ids, finite_rows
from ps_core.batch import RowBatch
from ps_core.errors import InvalidInputError
from ps_core.schema import TableSchema
from ps_core.v1 import service_pb2 as rpc
from ps_server.engine.committer import Store
from ps_server.state import tables
from ps_server.state.catalog import StoredTable, edited
from ps_server.state.commit import Commit
from ps_server.state.edits import RowEdits
from ps_server.state.loads import Loads
from ps_server.state.membership import Fleet
from ps_server.state.runs import Runs, dropped_error
from ps_server.v1 import store_pb2 as pb

logger = logging.getLogger(__name__)

TableCounters = defaultdict[int, Counter[str]]
"""By table id."""


@dataclass(frozen=True)
class _Checked:
    change: rpc.Change
    batch: RowBatch
    """Without the refused rows."""
    refused: Ids
    withheld: Ids


class Ingest:
    """Thread-safe. Batches are decoded and checked side by side, and committed one at a time."""

    def __init__(
        self, store: Store, fleet: Fleet, runs: Runs, loads: Loads, counters: TableCounters
    ) -> None:
        self._store = store
        self._catalog = store.catalog
        self._fleet = fleet
        self._runs = runs
        self._loads = loads
        self._counters = counters

    def greet(self, hello: rpc.Hello) -> rpc.Ack:
        self._runs.touch(hello.writer)  # it keeps what it holds while it waits for more
        with self._store.writing:
            self._runs.check_unfenced((hello.model, hello.run))
            known = self._catalog.writers.get(hello.writer)
            if (known.sequence if known else 0) < hello.acknowledged:
                logger.warning("batches acknowledged to run %r are not in this store", hello.run)
                self._store.counters["losses_reported"] += 1
                return rpc.Ack(lost=True)
            self._loads.review(self._runs.join(hello))
        return self._acknowledge(hello.writer, [])

    def write(self, writer_id: str, batch: rpc.Batch) -> rpc.Ack:
        self._runs.touch(writer_id)
        if not batch.sequence:
            if batch.changes or batch.close or batch.HasField("step"):
                raise InvalidInputError("a batch needs a sequence number, counted from 1")
            return self._acknowledge(writer_id, [])
        with self._store.lock:
            self._runs.admitted(writer_id)
        checked = self._check(batch, lambda name: self._claimed(writer_id, name).schema)
        with self._store.writing:
            writer = self._runs.admitted(writer_id)
            if batch.sequence > writer.sequence:
                self._commit(writer, batch, checked)
            else:
                self._store.counters["duplicate_batches"] += 1
            ended = [change.table for change in batch.changes if change.ends_load]
            claims = self._catalog.claims_of(writer_id)
            self._loads.review([claims[name].table for name in ended if name in claims])
        return self._acknowledge(writer_id, checked)

    def write_once(self, hello: rpc.Hello, batch: rpc.Batch) -> rpc.Ack:
        """A Hello and a batch in one call, claiming whatever tables the batch names."""
        if not hello.writer:
            hello.writer = uuid.uuid4().hex
            hello.run = hello.run or f"call-{hello.writer[:12]}"
            batch.sequence, batch.flushed, batch.close = 1, True, True
        schemas = {claim.schema.name: wire.decode_schema(claim.schema) for claim in hello.claims}
        with self._store.writing:
            for name in {change.table for change in batch.changes} - schemas.keys():
                table = self._catalog.find(hello.model, name, exact=True)
                schemas[name] = table.schema
                hello.claims.add(schema=table.entry.schema)
            self._check(batch, schemas.__getitem__)  # a bad batch must leave no claim behind
            ack = self.greet(hello)
            return ack if ack.lost else self.write(hello.writer, batch)

    def _claimed(self, writer_id: str, name: str) -> StoredTable:
        with self._store.lock:
            claim = self._catalog.claims_of(writer_id).get(name)
            if claim is None:
                raise InvalidInputError(f"table {name!r} is not claimed; name it in a Hello first")
            if claim.table not in self._catalog.tables:
                raise dropped_error(name)
            return self._catalog.tables[claim.table]

    def _check(self, batch: rpc.Batch, find: Callable[[str], TableSchema]) -> list[_Checked]:
        if batch.step < 0:
            raise InvalidInputError(f"a step cannot be negative, but this is {batch.step}")
        checked, size = [], 0
        for change in batch.changes:
            schema = find(change.table)
            rows = wire.decode_rows(change.rows) if change.HasField("rows") else None
            if rows is None:
                rows = RowBatch.empty(schema)
            elif not change.rows.HasField("column") and change.rows.width != schema.dim:
                raise InvalidInputError(
                    f"table {schema.name!r} has rows of width {schema.dim}, not {change.rows.width}"
                )
            rows.check(schema)
            withheld = wire.decode_ids(change.withheld)
            size += (len(rows) + len(rows.deleted) + len(withheld)) * schema.row_bytes
            if size > limits.MESSAGE_BYTES:  # a slice or a delete can make us handle the whole row
                raise InvalidInputError(
                    f"the whole rows that a batch touches may take {limits.MESSAGE_BYTES} bytes; "
                    "split it"
                )
            self._fleet.check_own(rows.ids)
            self._fleet.check_own(rows.deleted)
            refused = NO_IDS
            if schema.refuses_non_finite and (finite := finite_rows(rows.rows)) is not None:
                rows, refused = rows.take(finite, rows.deleted), rows.ids[~finite]
            checked.append(_Checked(change, rows, refused, withheld))
        return checked

    def _commit(self, writer: pb.Writer, batch: rpc.Batch, checked: list[_Checked]) -> None:
        if writer.closed:
            raise InvalidInputError(f"writer {writer.id!r} has closed; start a new one")
        commit = Commit()
        targets = self._targets(writer, checked, commit)
        edits = RowEdits(self._store)
        for item in checked:
            table, rows = targets[item.change.table], item.batch
            claim = self._catalog.claims_of(writer.id)[table.name]
            current = item.change.load == claim.load
            stamp = claim.stamp if current else 0
            if table.entry.loading and len(item.refused) + len(item.withheld):
                edits.restamp(table, np.concatenate((item.refused, item.withheld)), stamp)
            edits.put(table, rows, stamp)
            edits.delete(table, rows.deleted, rows.columns)
            if item.change.ends_load and current and claim.loading:
                commit.stored.claims.append(edited(claim, loading=False))
        commit.blocks = edits.blocks
        # A row that was refused is a difference from the trainer, so the model is not settled.
        flushed = batch.flushed or (writer.flushed and not checked and not batch.HasField("step"))
        flushed &= not any(len(item.refused) for item in checked)
        entry = edited(writer, sequence=batch.sequence, flushed=flushed, closed=batch.close)
        if batch.HasField("step"):
            entry.step = batch.step
        commit.stored.writers.append(entry)
        self._store.commit(commit)
        self._count(targets, checked)

    def _targets(
        self, writer: pb.Writer, checked: list[_Checked], commit: Commit
    ) -> dict[str, StoredTable]:
        """The batch's tables, with whatever it changes in their entries put into the commit."""
        targets: dict[str, StoredTable] = {}
        changed = set()
        for item in checked:
            name, rows = item.change.table, item.batch
            table = targets.get(name) or self._claimed(writer.id, name)
            entry = table.entry
            if rows.columns != table.rows.layout.columns:
                entry = tables.with_cuts(entry, rows.columns)
            if len(rows) and not entry.written:
                entry = edited(entry, written=True)
            claim = self._catalog.claims_of(writer.id)[name]
            if item.change.load != claim.load and not entry.stale:
                entry = edited(entry, stale=True)
            if entry is not table.entry:
                table = StoredTable(entry)
                changed.add(name)
            targets[name] = table
        commit.stored.tables.extend(targets[name].entry for name in changed)
        return targets

    def _count(self, targets: dict[str, StoredTable], checked: list[_Checked]) -> None:
        self._store.counters["batches"] += 1
        for item in checked:
            counters = self._counters[targets[item.change.table].id]
            counters["rows_written"] += len(item.batch)
            counters["rows_deleted"] += len(item.batch.deleted)
            if refused := len(item.refused) + len(item.withheld):
                if not counters["rows_refused"]:
                    logger.warning("refusing rows of %r with NaN or infinity", item.change.table)
                counters["rows_refused"] += refused

    def _acknowledge(self, writer_id: str, checked: list[_Checked]) -> rpc.Ack:
        with self._store.lock:
            writer = self._runs.admitted(writer_id)
            run = (writer.model, writer.run)
            ack = rpc.Ack(sequence=writer.sequence, sweeping=self._loads.is_sweeping(run))
            if run in self._catalog.runs:
                ack.progress.CopyFrom(wire.encode_progress(self._catalog.run_progress(run)))
        for item in checked:
            if len(item.refused):
                ack.refusals.add(table=item.change.table, ids=item.refused.tobytes())
        self._store.sync()
        return ack
