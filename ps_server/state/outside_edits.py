"""Edits from outside: what runs other than trainers write to a trained model.

A trainer that resumes from a snapshot would undo them. So each table notes where in the log its
edits began, and `resume` lays the rows that have changed since then over the snapshot's.
"""

from collections.abc import Iterator

from ps_core import key_tables, wire
from ps_core.v1 import service_pb2 as rpc
from ps_server.state.catalog import Catalog
from ps_server.state.entries import Model, StoredTable
from ps_server.v1 import store_pb2 as pb

BEFORE_ANY_SNAPSHOT = 1
"""The log position of an edit that this shard did not see being made."""
_KEPT_EDITS = 8


def is_trainer(hello: rpc.Hello) -> bool:
    return hello.whole_model or hello.HasField("origin")


def note(
    catalog: Catalog,
    model: Model,
    hello: rpc.Hello,
    claim: rpc.Claim,
    table: StoredTable | None,
    entry: pb.Table,
) -> None:
    """Update `entry`, the draft of `table`'s, as it is claimed or a load of it begins."""
    if is_trainer(hello):
        entry.ClearField("trained")
        if not hello.origin.keeps_edits:
            entry.ClearField("edits")
    elif model.entry.trained and not key_tables.holds_keys(entry.schema.name):
        if not entry.HasField("trained"):
            entry.trained.SetInParent()
            if table:
                entry.trained.CopyFrom(wire.encode_progress(model.progress(table)))
        if not entry.edits or entry.edits[-1].position < model.entry.snapshot_noted:
            entry.edits.add(position=catalog.position + 1)
            del entry.edits[:-_KEPT_EDITS]
        entry.edits[-1].whole_table |= table is None or claim.load > 0


def pending(model: Model, since: int | None) -> Iterator[tuple[StoredTable, pb.Edit, bool]]:
    """Each edited table, its edits after the log record `since` as one, and if they are unfinished.

    Without `since`, these are the tables that no trainer has claimed since they were edited.
    """
    for table in model.tables.values():
        held = table.entry.HasField("trained")
        later = [edit for edit in table.entry.edits if edit.position > (since or 0)]
        if later and (held or since is not None):
            whole_table = any(edit.whole_table for edit in later)
            unfinished = held and (table.entry.loading or not model.is_edit_finished(table))
            rows_unknown = any(edit.rows_unknown for edit in later)
            position = BEFORE_ANY_SNAPSHOT if rows_unknown else later[0].position
            yield table, pb.Edit(position=position, whole_table=whole_table), unfinished
