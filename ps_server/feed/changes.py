"""Rows as a subscriber gets them: the body of a `Changes` event, serialized."""

from collections.abc import Iterable
from dataclasses import replace

from ps_core import framing, wire
from ps_core.batch import RowBatch
from ps_core.quantize import Encoding, encode_rows
from ps_core.v1 import service_pb2 as rpc
from ps_server.state.entries import StoredTable
from ps_server.state.records import Block


def encode_changes(blocks: Iterable[tuple[StoredTable, Block]], encoding: Encoding) -> bytes:
    """An Event without its cursor, or nothing if the blocks have no whole row and no delete."""
    entries: framing.Parts = []
    for table, block in blocks:
        batch = RowBatch.empty(table.schema).without_state()
        if len(block.ids):
            layout = table.rows.layouts[int(block.records[0, :4].view("<u4")[0])]
            batch = layout.to_batch(block.ids, block.records, layout.columns)
        if len(batch) or len(block.deleted):
            used = encoding if table.schema.kind == "embedding" else "exact"
            batch = replace(batch, rows=encode_rows(batch.rows, used), deleted=block.deleted)
            entry = rpc.Changes.Entry(table=table.name, encoding=wire.encode_encoding(used))
            entries += framing.field(
                rpc.Changes.ENTRIES_FIELD_NUMBER, framing.with_rows(entry, batch)
            )
    return b"".join(framing.field(rpc.Event.CHANGES_FIELD_NUMBER, entries)) if entries else b""
