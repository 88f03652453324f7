"""From a batch's changes to records.

Whole rows are stored without reading anything. So is a column slice that may be logged alone, which
the hot rows then merge. Otherwise a slice is merged into its row here, since followers are sent
whole rows from the log, and the raw-id index must forget what the row had.
"""

from collections.abc import Callable

import numpy as np

from ps_core.arrays import NO_IDS, Ids, last_of_each
from ps_core.batch import RowBatch
from ps_core.schema import NO_RAW_ID, Columns
from ps_server.state.entries import StoredTable
from ps_server.state.records import MISSING, Block, Records, Space

Lookup = Callable[[Space, Ids], Records]
"""Gives a record for each id as it stands before the commit, blank where there is none."""


class RowEdits:
    """Collects the blocks of one commit."""

    def __init__(self, lookup: Lookup, *, slices_alone: bool = False) -> None:
        self._lookup = lookup
        self._slices_alone = slices_alone
        self.blocks: list[Block] = []

    def put(
        self, table: StoredTable, batch: RowBatch, stamp: int, *, unlogged: bool = False
    ) -> None:
        """`unlogged` is heeded only for whole rows without raw ids."""
        layout = table.rows.layout
        if not len(batch):
            return
        if batch.columns != layout.columns and self._slices_alone and not layout.raw_ids:
            if len(newest := last_of_each(batch.ids)) < len(batch):
                batch = batch.take(newest)
            records = layout.part(batch.columns).records(batch, stamp)
            self.blocks.append(
                Block(table.id, batch.ids, records, NO_IDS, batch.columns, layout.size)
            )
            return
        if batch.columns != layout.columns or layout.raw_ids:
            batch, unlogged = batch.take(last_of_each(batch.ids)), False
            records = self._read(table.rows, batch.ids)
            self._unindex(table, batch.ids, records)
        else:
            records = np.empty((len(batch), layout.size), np.uint8)
        layout.fill(records, batch, stamp)
        self.blocks.append(Block(table.id, batch.ids, records, NO_IDS, unlogged=unlogged))
        self._index(table, batch.ids, records)

    def delete(self, table: StoredTable, ids: Ids, columns: Columns) -> None:
        layout = table.rows.layout
        if not len(ids):
            return
        if columns == layout.columns and not layout.raw_ids:
            self.blocks.append(Block.deleting(table.id, ids))
            return
        records = self._read(table.rows, ids)
        self._unindex(table, ids, records)
        # Followers see the row go. Its other slices are put back, unseen until it is whole again.
        self.blocks.append(Block.deleting(table.id, ids))
        left = layout.clear(records, columns)
        self.blocks.append(Block(table.id, ids[left], records[left], NO_IDS))

    def restamp(self, table: StoredTable, ids: Ids, stamp: int) -> None:
        """Count the stored rows of these ids as sent, so that the end of a load keeps them."""
        records = self._read(table.rows, ids)
        fields = table.rows.layout.fields(records)
        fields["stamp"] = stamp
        stored = (fields["steps"] != MISSING).any(axis=1)
        self.blocks.append(Block(table.id, ids[stored], records[stored], NO_IDS))

    def _index(self, table: StoredTable, ids: Ids, records: Records) -> None:
        if table.rows.layout.raw_ids:
            raw_ids = table.rows.layout.fields(records)["raw_id"]
            mapped = raw_ids != NO_RAW_ID
            entries = RowBatch(raw_ids[mapped], ids[mapped, None], np.zeros(mapped.sum(), np.int64))
            index = table.raw_index
            records = index.layout.blank(len(entries))
            index.layout.fill(records, entries, stamp=0)
            self.blocks.append(Block(index.id, entries.ids, records, NO_IDS))

    def _unindex(self, table: StoredTable, ids: Ids, records: Records) -> None:
        """Remove these rows' raw ids from the index, unless they now point at other rows."""
        if table.rows.layout.raw_ids:
            raw_ids = np.ascontiguousarray(table.rows.layout.fields(records)["raw_id"])
            index = table.raw_index
            entries = index.layout.fields(self._read(index, raw_ids))
            ours = (entries["steps"][:, 0] != MISSING) & (entries["row"][:, 0] == ids)
            self.blocks.append(Block.deleting(index.id, raw_ids[ours]))

    def _read(self, space: Space, ids: Ids) -> Records:
        """Records as they will be once the blocks so far are stored."""
        records = self._lookup(space, ids)
        for block in self.blocks:
            if block.space != space.id:
                continue
            if len(block.ids):
                order = last_of_each(block.ids)
                nearest = order[np.searchsorted(block.ids[order], ids).clip(max=len(order) - 1)]
                hit = block.ids[nearest] == ids
                if block.columns:
                    offsets = np.flatnonzero(hit) * space.layout.size
                    part = space.layout.part(block.columns)
                    part.merge(block.records[nearest[hit]], records.reshape(-1), offsets)
                else:
                    records[hit] = block.records[nearest[hit]]
            records[np.isin(ids, block.deleted)] = space.layout.blank(1)
        return records
