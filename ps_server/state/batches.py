"""A writer's batch: checking it, and turning it into one commit."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ps_core import limits, names, tags, wire
from ps_core.arrays import NO_IDS, Ids, finite_rows
from ps_core.batch import RowBatch
from ps_core.errors import InvalidInputError
from ps_core.schema import TableSchema
from ps_core.v1 import service_pb2 as rpc
from ps_server.state import tables
from ps_server.state.catalog import Catalog
from ps_server.state.commit import Commit
from ps_server.state.edits import Lookup, RowEdits
from ps_server.state.entries import StoredTable, edited
from ps_server.state.membership import Membership
from ps_server.state.runs import dropped_error
from ps_server.v1 import store_pb2 as pb


@dataclass(frozen=True)
class CheckedChange:
    change: rpc.Change
    batch: RowBatch
    """Without the refused rows."""
    refused: Ids
    withheld: Ids


def claimed_table(catalog: Catalog, writer: str, name: str) -> StoredTable:
    claim = catalog.claims_of(writer).get(name)
    if claim is None:
        raise InvalidInputError(f"table {name!r} is not claimed; name it in a Hello first")
    if claim.table not in catalog.tables:
        raise dropped_error(name)
    return catalog.tables[claim.table]


def is_heartbeat(batch: rpc.Batch) -> bool:
    if batch.sequence:
        return False
    if batch.changes or batch.close or batch.HasField("step") or batch.HasField("cut"):
        raise InvalidInputError("a batch needs a sequence number, counted from 1")
    return True


def check(
    batch: rpc.Batch, find: Callable[[str], TableSchema], membership: Membership
) -> list[CheckedChange]:
    if (step := min(batch.step, batch.cut.step)) < 0:
        raise InvalidInputError(f"a step cannot be negative, but this is {step}")
    if batch.cut.name:
        names.check_name(batch.cut.name, "snapshot")
    tags.check(batch.cut.tags)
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
        membership.check_own(rows.ids)
        membership.check_own(rows.deleted)
        refused = NO_IDS
        if schema.refuses_non_finite and (finite := finite_rows(rows.rows)) is not None:
            rows, refused = rows.take(finite, rows.deleted), rows.ids[~finite]
        checked.append(CheckedChange(change, rows, refused, withheld))
    return checked


def store(
    catalog: Catalog,
    lookup: Lookup,
    writer: pb.Writer,
    batch: rpc.Batch,
    checked: list[CheckedChange],
    *,
    followed: bool,
) -> Commit:
    """`followed`: a subscriber is reading the model's log records, and needs whole rows in them."""
    if writer.closed:
        raise InvalidInputError(f"writer {writer.id!r} has closed; start a new one")
    commit, claims = Commit(), catalog.claims_of(writer.id)
    targets = _targets(catalog, writer, checked)
    commit.stored.tables.extend(
        table.entry for table in targets.values() if table is not catalog.tables[table.id]
    )
    edits = RowEdits(lookup, slices_alone=not followed)
    for item in checked:
        table, claim, rows = targets[item.change.table], claims[item.change.table], item.batch
        stamp = claim.stamp if _counts_as_sent(item.change, claim) else 0
        if table.entry.loading and len(item.refused) + len(item.withheld):
            edits.restamp(table, np.concatenate((item.refused, item.withheld)), stamp)
        unlogged = item.change.unlogged and table.is_in_first_load and not followed
        edits.put(table, rows, stamp, unlogged=unlogged)
        edits.delete(table, rows.deleted, rows.columns)
        if item.change.ends_load and item.change.load == claim.load and claim.loading:
            commit.stored.claims.append(edited(claim, loading=False))
    commit.blocks = edits.blocks
    # A row that was refused is a difference from the trainer, so the model is not settled.
    flushed = batch.flushed or (writer.flushed and not checked and not batch.HasField("step"))
    flushed &= not any(len(item.refused) for item in checked)
    entry = edited(
        writer, sequence=batch.sequence, flushed=flushed, closed=batch.close, time=time.time()
    )
    if batch.HasField("step"):
        entry.step = batch.step
    commit.stored.writers.append(entry)
    return commit


def _counts_as_sent(change: rpc.Change, claim: pb.Claim) -> bool:
    """False for rows read before the load began, unless the load is a repair, which keeps them."""
    return claim.repair or change.load == claim.load


def _targets(
    catalog: Catalog, writer: pb.Writer, checked: list[CheckedChange]
) -> dict[str, StoredTable]:
    """The batch's tables, with whatever it changes in their entries."""
    targets: dict[str, StoredTable] = {}
    claims = catalog.claims_of(writer.id)
    for item in checked:
        name, rows = item.change.table, item.batch
        table = targets.get(name) or claimed_table(catalog, writer.id, name)
        entry = table.entry
        if rows.columns != table.rows.layout.columns:
            entry = tables.with_boundaries(entry, rows.columns)
        if len(rows) and not entry.written:
            entry = edited(entry, written=True)
        if entry.full and len(rows.deleted) + len(item.refused) + len(item.withheld):
            entry = edited(entry, full=False)
        if not entry.stale and not _counts_as_sent(item.change, claims[name]):
            entry = edited(entry, stale=True)
        targets[name] = table if entry is table.entry else StoredTable(entry)
    return targets
