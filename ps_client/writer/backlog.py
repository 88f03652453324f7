"""Changes that wait for one shard. The writer's lock guards them until a round takes them whole."""

from collections import defaultdict, deque
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ps_client.dirty import DirtyIds
from ps_client.writer.spill import Spill
from ps_client.writer.tables import HeldTable, Lane
from ps_core.arrays import NO_IDS, Ids, is_among
from ps_core.batch import RowBatch

_CHUNK_OVERHEAD = 1024
"""What the Python objects of one chunk take, so that a flood of tiny calls is bounded too."""
_MAX_WITHHELD = 1 << 16


class RowBacklog:
    """Rows of which we hold the only copy, oldest first."""

    def __init__(self) -> None:
        self.chunks: deque[RowBatch] = deque()
        self.nbytes = 0
        self.count = 0
        self._compacted_bytes = 0

    def add(self, batch: RowBatch) -> None:
        self.chunks.append(batch)
        self._tally(batch, 1)

    def drop_oldest(self) -> None:
        self._tally(self.chunks.popleft(), -1)

    def compact(self, rows_per_chunk: int) -> None:
        """Keep only each id's newest row, if enough has come since last time to be worth it."""
        if self.nbytes > 2 * self._compacted_bytes and len(self.chunks) > 1:
            merged = RowBatch.coalesce(self.chunks)
            self.chunks.clear()
            self.nbytes = self.count = 0
            for piece in merged.pieces(rows_per_chunk):
                self.add(piece.copy())  # so that each is freed as it is spilled
            self._compacted_bytes = self.nbytes

    def _tally(self, batch: RowBatch, sign: int) -> None:
        self.nbytes += sign * (batch.nbytes + _CHUNK_OVERHEAD)
        self.count += sign * (len(batch) + len(batch.deleted))


class Backlog:
    def __init__(self) -> None:
        self.dirty: defaultdict[Lane, DirtyIds] = defaultdict(DirtyIds)
        self.rows: defaultdict[Lane, RowBacklog] = defaultdict(RowBacklog)
        self.spill: Spill | None = None
        """The rows on the disk, which are older than those in `rows`."""
        self.withheld: dict[Lane, Ids] = {}
        """The ids whose rows were left out for holding NaN or infinity."""
        self.dirty_count = 0
        self.memory = 0

    @property
    def count(self) -> int:
        in_memory = sum(backlog.count for backlog in self.rows.values())
        return self.dirty_count + in_memory + (self.spill.rows if self.spill else 0)

    @property
    def spilled(self) -> int:
        return self.spill.nbytes if self.spill else 0

    @property
    def row_lanes(self) -> list[Lane]:
        """The lanes that have rows waiting, on the disk or in memory."""
        return list(dict.fromkeys([*(self.spill.lanes if self.spill else ()), *self.rows]))

    def newest_rows(self, lane: Lane, count: int) -> Iterator[RowBatch]:
        """The newest row or delete of each id in the lane, in batches of at most `count`."""
        chunks = self.rows[lane].chunks if lane in self.rows else ()
        newer = RowBatch.coalesce(chunks) if len(chunks) > 1 else next(iter(chunks), None)
        if spill := self.spill:
            outdated = NO_IDS if newer is None else np.sort(np.append(newer.ids, newer.deleted))
            for batch in spill.read(lane, count):
                yield batch.take(~is_among(batch.ids, outdated), batch.deleted)
        if newer is not None:
            yield from newer.pieces(count)

    def add_dirty(self, lane: Lane, ids: Ids) -> None:
        ids_of_lane = self.dirty[lane]
        self.dirty_count -= ids_of_lane.count
        ids_of_lane.add(ids)
        self.dirty_count += ids_of_lane.count

    def compact_dirty(self) -> None:
        for backlog in self.dirty.values():
            backlog.compact()
        self.dirty_count = sum(backlog.count for backlog in self.dirty.values())

    def drop_dirty(self, table: HeldTable) -> None:
        for lane in table.lanes:
            self.dirty_count -= self.dirty.pop(lane, DirtyIds()).count

    def add_rows(self, lane: Lane, batch: RowBatch, withheld: Ids) -> None:
        if len(withheld):
            known = self.withheld.get(lane, NO_IDS)
            self.withheld[lane] = np.concatenate((known, withheld))[:_MAX_WITHHELD]
        if len(batch) or len(batch.deleted):
            self.rows[lane].add(batch)
            self.memory += batch.nbytes + _CHUNK_OVERHEAD

    def compact_rows(self) -> None:
        for lane, backlog in self.rows.items():
            backlog.compact(lane.rows_per_piece)
        self.memory = sum(backlog.nbytes for backlog in self.rows.values())

    def spill_some(self, folder: str | Path | None) -> None:
        """Move the oldest rows of the largest lane to the disk. A failure loses nothing."""
        lane, backlog = max(self.rows.items(), key=lambda item: item[1].nbytes)
        self.spill = self.spill or Spill(folder)
        for piece in backlog.chunks[0].pieces(lane.rows_per_piece):
            self.spill.add(lane, piece)
        self.memory -= backlog.nbytes
        backlog.drop_oldest()
        self.memory += backlog.nbytes
