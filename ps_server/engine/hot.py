"""Rows in memory: an arena of records, indexed by id. `LiveRows` guards it with its lock."""

from array import array
from collections.abc import Callable, Sequence

import numpy as np

from ps_core.arrays import NO_IDS, Ids, Mask, distinct
from ps_core.id_map import ABSENT, IdMap
from ps_server.state.commit import INDEX_BYTES
from ps_server.state.records import UNREAD, Block, Records, Space, gather

_MAX_UNORDERED = 1 << 17


def is_deleted(offsets: Ids) -> Mask:
    """A deleted row hides older copies. Its offset counts down from ABSENT, a step for a commit."""
    return offsets < ABSENT


class HotRows:
    """Records are appended and never moved, so storing a batch is one copy.

    The index keeps each id's newest record, which is all that a write-back writes. The arena is
    used again and again, so its pages are faulted in once.

    A column slice is written into its row's record, in place. If no layer in memory has the row,
    the record's other slices are UNREAD, and the record is partial until they have come too.
    Whoever reads a partial record takes those slices from RocksDB, which has their newest values.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._allocate(capacity)
        self.clear(0)

    def _allocate(self, size: int) -> None:
        self.arena = np.empty(size, np.uint8)
        self.address: int = self.arena.ctypes.data

    def clear(self, position: int) -> None:
        """Be ready for the log records that follow `position`."""
        self.start = position
        self.index: dict[int, IdMap] = {}
        self._ordered: dict[int, list[Ids]] = {}
        """For spaces that are being scanned: the ids in order, then those that have come since."""
        self._commits = array("q")
        """The offset in the arena at which each commit's records begin."""
        self.sliced = IdMap()
        """By offset, for records with a slice in place: twice its commit, plus 1 if partial."""
        self.cost = 0
        """The bytes that it holds, index and catalog entries included."""
        self._used = 0
        if len(self.arena) > self.capacity:
            self._allocate(self.capacity)

    @property
    def end(self) -> int:
        """The last log record that it holds."""
        return self.start + len(self._commits)

    def has_room(self, cost: int) -> bool:
        """An empty arena takes a commit of any size, so that a small cache refuses nothing."""
        return not self.cost or self.cost + cost <= self.capacity

    def add(
        self,
        blocks: list[Block],
        cost: int,
        spaces: Callable[[int], Space] | None = None,
        older: Sequence["HotRows"] = (),
    ) -> None:
        """Slices need their `spaces`, and the `older` layers in memory, newest first."""
        if cost > len(self.arena):
            self._allocate(cost)
        self.cost += cost
        self._commits.append(self._used)
        for block in blocks:
            if block.space not in self.index:
                self.index[block.space] = IdMap()
            index = self.index[block.space]
            if block.space in self._ordered:
                self._ordered[block.space].append(np.concatenate((block.ids, block.deleted)))
            if block.columns:
                assert spaces
                self._merge(block, spaces(block.space), older)
            elif len(block.ids):
                start, self._used = self._used, self._used + block.records.nbytes
                self.arena[start : self._used] = block.records.reshape(-1)
                index.put(block.ids, np.arange(start, self._used, block.records.shape[1]))
            if len(block.deleted):
                index.put(block.deleted, np.full(len(block.deleted), ABSENT - len(self._commits)))

    def _merge(self, block: Block, space: Space, older: Sequence["HotRows"]) -> None:
        assert block.columns
        layout, index = space.layout, self.index[space.id]
        offsets = index.get(block.ids)
        in_place = offsets >= 0
        numbers = gather(self.arena, offsets[in_place], 4).view("<u4")[:, 0]
        in_place[in_place] = numbers == layout.number
        if len(ids := block.ids[~in_place]):
            start, self._used = self._used, self._used + len(ids) * layout.size
            self.arena[start : self._used] = _newest_in_memory(space, ids, (self, *older)).reshape(
                -1
            )
            offsets[~in_place] = added = np.arange(start, self._used, layout.size)
            index.put(ids, added)
        layout.part(block.columns).merge(block.records, self.arena, offsets)
        partial = (layout.steps_at(self.arena, offsets) == UNREAD).any(axis=1)
        self.sliced.put(offsets, 2 * len(self._commits) + partial)
        # The commit's cost allowed for a new record for every id. These take room only in the log.
        saved = layout.size + 2 * INDEX_BYTES - block.records.shape[1] - block.ids.itemsize
        self.cost -= saved * (len(block.ids) - len(ids))

    def is_partial(self, offsets: Ids) -> Mask:
        """Which records have unread slices. A number that is no record's offset gives False."""
        marks = self.sliced.get(offsets)
        return np.asarray((marks != ABSENT) & (marks % 2 == 1))

    def forget(self, blocks: list[Block]) -> None:
        for block in blocks:
            if index := self.index.get(block.space):
                index.remove(block.ids)
                index.remove(block.deleted)

    def offsets(self, space: int, ids: Ids) -> Ids:
        """Where each id's record starts in the arena, or ABSENT, or less if it is deleted."""
        index = self.index.get(space)
        return index.get(ids) if index else np.full(len(ids), ABSENT)

    def positions(self, offsets: Ids) -> Ids:
        """The log record that wrote each of these records, or deleted the row."""
        written = np.searchsorted(np.frombuffer(self._commits, np.int64), offsets, side="right")
        if len(self.sliced):
            marks = self.sliced.get(offsets)
            written = np.where(marks == ABSENT, written, marks // 2)
        return self.start + np.where(offsets < 0, ABSENT - offsets, written)

    def between(self, space: int, first: int, last: int, limit: int) -> tuple[Ids, Ids]:
        """The lowest `limit` ids from `first` to `last`, ascending, and their offsets."""
        if space not in self.index:
            return NO_IDS, NO_IDS
        runs = self._ordered.get(space)
        if runs is None or sum(map(len, runs[1:])) > _MAX_UNORDERED:
            runs = self._ordered[space] = [np.sort(self.index[space].items()[0])]
        elif len(runs) > 2:
            runs[1:] = [np.concatenate(runs[1:])]
        start, stop = runs[0].searchsorted(first), runs[0].searchsorted(last, side="right")
        ids = runs[0][start:stop][:limit]
        if len(runs) > 1:
            since = runs[1][(runs[1] >= first) & (runs[1] <= last)]
            ids = distinct(np.concatenate((ids, since)))[:limit]
        return ids, self.index[space].get(ids)


def _newest_in_memory(space: Space, ids: Ids, layers: Sequence[HotRows]) -> Records:
    """Each id's record in the first layer that knows of the id, or else one that is all unread."""
    records, waiting = space.layout.blank(len(ids)), np.arange(len(ids))
    for layer in layers:
        if len(waiting) and space.id in layer.index:
            offsets = layer.offsets(space.id, ids[waiting])
            if (here := offsets >= 0).any():
                records[waiting[here]] = space.decode(layer.arena, offsets[here])
            waiting = waiting[offsets == ABSENT]
    space.layout.fields(records)["steps"][waiting] = UNREAD
    return records
