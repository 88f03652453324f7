"""The live rows: two generations of hot rows and a read cache, over RocksDB.

The one lock guards the rows in memory, and has each catalog appear together with its rows. It is
never held across I/O, and no other is taken under it.
"""

import threading
from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np

from ps_core.arrays import MAX_ID, NO_IDS, Ids, is_among, last_of_each
from ps_core.id_map import ABSENT
from ps_server.engine.changed_ids import Window
from ps_server.engine.cold import PAGE_SECONDS, Page
from ps_server.engine.cold_store import ColdStore
from ps_server.engine.hot import HotRows, is_deleted
from ps_server.engine.lookup import Gathering
from ps_server.engine.view import SnapshotView
from ps_server.state.catalog import Catalog
from ps_server.state.commit import Commit
from ps_server.state.records import Block, Records, Space

_LOOP_PATIENCE_SECONDS = 0.002


def _cache_key(snapshot: SnapshotView, space: int) -> int:
    return snapshot.number << 64 | space


def _records_from_page(space: Space, page: Page, ids: Ids, positions: Ids) -> Records:
    """The page's records for some of these ids, blank where it has none."""
    ids, records = ids[positions], space.layout.blank(len(positions))
    found = is_among(ids, page.ids)
    records[found] = page.records[page.ids.searchsorted(ids[found])]
    return records


class LiveRows:
    """A `View`. Only the committer may `publish` and `rotate`."""

    def __init__(self, cold: ColdStore, catalog: Catalog, generation: int, read_cache: int) -> None:
        self.catalog = catalog
        self.counters: Counter[str] = Counter()
        self.cold_position = catalog.position
        """RocksDB has no later record. The write-back raises this before it hands a file over."""
        self._cold = cold
        self._lock = threading.Lock()
        self._active = HotRows(generation)
        self._active.clear(catalog.position)
        self._previous = HotRows(generation)  # is written back, then serves reads until reused
        self._read_cache = HotRows(read_cache)

    @property
    def cost(self) -> int:
        return self._active.cost + self._previous.cost + self._read_cache.cost

    def has_room(self, cost: int) -> bool:
        return self._active.has_room(cost)

    def publish(self, catalog: Catalog, commit: Commit, cost: int) -> None:
        older = (self._previous, self._read_cache)
        with self._lock:
            self._active.add(commit.blocks, cost, lambda table: catalog.tables[table].rows, older)
            self._read_cache.forget(commit.blocks)
            self.catalog = catalog

    def rotate(self) -> HotRows:
        """Begin a new generation. The one returned stays as it is until the next call."""
        with self._lock:
            self._previous.clear(self.catalog.position)
            self._active, self._previous = self._previous, self._active
            return self._previous

    def lookup(self, space: Space, ids: Ids) -> Records:
        return self._lookup(space, ids, remember=True)[1]

    def pinned_lookup(self, space: Space, ids: Ids) -> tuple[Catalog, Records]:
        while True:  # again only if a whole write-back fits into the lookup
            catalog, records = self._lookup(space, ids, remember=False)
            if self.cold_position <= catalog.position:
                return catalog, records

    def _lookup(self, space: Space, ids: Ids, *, remember: bool) -> tuple[Catalog, Records]:
        parts, may_be_partial = [], False
        waiting = np.arange(len(ids))
        with self._lock:
            catalog, generation = self.catalog, self._active.start
            for layer in (self._active, self._previous, self._read_cache):
                if len(waiting) and space.id in layer.index:
                    offsets = layer.offsets(space.id, ids[waiting])
                    here = offsets >= 0
                    parts.append((waiting[here], space.decode(layer.arena, offsets[here])))
                    waiting = waiting[offsets == ABSENT]
                    may_be_partial |= bool(len(layer.sliced))
            self.counters["cache_hits"] += len(ids) - len(waiting)
            self.counters["cache_misses"] += len(waiting)
        if may_be_partial:
            for positions, records in parts:
                if not self._complete(space, ids[positions], records, catalog.position):
                    return self._lookup(space, ids, remember=remember)
        if len(waiting):
            found, values = self._cold.values(space.id, ids[waiting])
            parts.append((waiting[found], records := space.decode_values(values)))
            if remember:
                self._remember([Block(space.id, ids[waiting[found]], records, NO_IDS)], generation)
        if parts and len(parts[0][0]) == len(ids):
            return catalog, parts[0][1]
        result = space.layout.blank(len(ids))
        for positions, records in parts:
            result[positions] = records
        return catalog, result

    def _complete(self, space: Space, ids: Ids, records: Records, position: int) -> bool:
        """Fill in records that were copied as of `position`.

        False if a whole write-back has passed since, so that they may mix old and new slices.
        """
        return not self._cold.fill_unread(space, ids, records) or self.cold_position <= position

    def gather_hot(self, rows: Gathering, snapshot: SnapshotView | None) -> bool:
        """Like `gather`, but False unless all rows are in memory. The event loop may call this."""
        if not self._lock.acquire(timeout=_LOOP_PATIENCE_SECONDS):
            return False
        try:
            self._take_hot(rows, snapshot)
            rows.keep() if rows.waiting else rows.write()
        finally:
            self._lock.release()
        return not rows.waiting

    def gather(self, rows: Gathering, snapshot: SnapshotView | None) -> None:
        """Find and write live rows, or those of a snapshot, which share the read cache."""
        with self._lock:
            generation = self._active.start
            self._take_hot(rows, snapshot)
            rows.keep()
            self.counters["cache_misses"] += rows.waiting
        for blocks in rows.take_cold(snapshot.cold if snapshot else self._cold):
            if snapshot:
                blocks = [
                    replace(block, space=_cache_key(snapshot, block.space)) for block in blocks
                ]
            self._remember(blocks, None if snapshot else generation)
        for aside in rows.partial:
            space, ids, records = aside.space, aside.ids, aside.records
            is_sound = self._complete(space, ids, records, aside.log_position)
            rows.take_completed(aside, records if is_sound else self.lookup(space, ids))
        rows.write()

    def _take_hot(self, rows: Gathering, snapshot: SnapshotView | None) -> None:
        waiting = rows.waiting
        if snapshot:
            rows.take_hot(
                [self._read_cache], [_cache_key(snapshot, each) for each in rows.plan.keys]
            )
        else:
            rows.take_hot([self._active, self._previous, self._read_cache], rows.plan.keys)
            for layer in (self._active, self._previous):
                if len(layer.sliced):
                    rows.set_aside_partial(layer, self.catalog.position)
        self.counters["cache_hits"] += waiting - rows.waiting

    def _remember(self, blocks: list[Block], generation: int | None) -> None:
        """Cache RocksDB's rows and misses, except for ids written since that generation began."""
        with self._lock:
            if generation is not None:
                if generation != self._active.start:
                    return
                blocks = list(map(self._without_rewritten_rows, blocks))
            if (cost := Commit(blocks=blocks).cost) <= self._read_cache.capacity:
                if not self._read_cache.has_room(cost):
                    self._read_cache.clear(0)
                self._read_cache.add(blocks, cost)

    def _without_rewritten_rows(self, block: Block) -> Block:
        if block.space not in self._active.index:
            return block
        rows, deleted = (
            self._active.offsets(block.space, ids) == ABSENT for ids in (block.ids, block.deleted)
        )
        return Block(block.space, block.ids[rows], block.records[rows], block.deleted[deleted])

    def page(self, space: Space, first: int, last: int, limit: int) -> tuple[Catalog, Page]:
        seconds = PAGE_SECONDS
        while True:
            with self._lock:
                generation, end = self._active.start, self._hot_ids(space, first, last, limit)[0]
            cold = self._cold.page(space, first, end, limit, seconds)
            end = end if cold.next is None else cold.next - 1
            with self._lock:
                if generation == self._active.start:  # so memory has all that RocksDB lacked
                    catalog, (stop, hot) = self.catalog, self._hot_page(space, first, end, limit)
                    break
            seconds /= 4
        if not any(len(block.ids) or len(block.deleted) for block in hot):
            return catalog, Page(cold.ids, cold.records, stop + 1 if stop < last else None)
        for block in hot:
            space.layout.fill_unread(
                block.records, partial(_records_from_page, space, cold, block.ids)
            )
        parts = [Block(space.id, cold.ids, cold.records, NO_IDS), *hot]
        columns = [ids for part in parts for ids in (part.ids, part.deleted)]
        ids = np.concatenate(columns)
        is_row = np.repeat([True, False] * len(parts), list(map(len, columns)))
        newest = last_of_each(ids)
        newest = newest[is_row[newest] & (ids[newest] <= stop)]
        if len(newest) > limit:
            newest, stop = newest[:limit], int(ids[newest[limit - 1]])
        records = np.concatenate([part.records for part in parts])[np.cumsum(is_row)[newest] - 1]
        return catalog, Page(ids[newest], records, stop + 1 if stop < last else None)

    def _hot_ids(
        self, space: Space, first: int, last: int, limit: int
    ) -> tuple[int, list[tuple[HotRows, Ids, Ids]]]:
        """An id up to which no generation has more than `limit`, and their ids and offsets."""
        layers = [
            (layer, *layer.between(space.id, first, last, limit))
            for layer in (self._previous, self._active)
        ]
        return min([last, *(int(ids[-1]) for _, ids, _ in layers if len(ids) == limit)]), layers

    def _hot_page(self, space: Space, first: int, last: int, limit: int) -> tuple[int, list[Block]]:
        """What each generation has up to some id, the older first."""
        end, layers = self._hot_ids(space, first, last, limit)
        blocks = []
        for layer, ids, offsets in layers:
            here, gone = (ids <= end) & (offsets >= 0), (ids <= end) & is_deleted(offsets)
            records = space.decode(layer.arena, offsets[here])
            blocks.append(Block(space.id, ids[here], records, ids[gone]))
        return end, blocks

    def windows(self, table: int, since: int, until: int, first: int, limit: int) -> list[Window]:
        """The changed ids that are not yet in files, or have only just gone there."""
        with self._lock:
            windows = []
            for layer in (self._previous, self._active):
                if layer.start < until and since < layer.end:
                    ids, offsets = layer.between(table, first, MAX_ID, limit)
                    windows.append(Window(ids, layer.positions(offsets), len(ids) == limit))
            return windows
