"""`LookupCache`: a bounded set of one table's int8 rows, which a subscription keeps fresh.

Predictions call `read` and `fetching`; the follower's thread calls the rest. One lock covers all,
and is never held during a call to the server.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from ps_core import limits
from ps_core.arrays import Array, Ids, Mask, last_of_each
from ps_core.batch import RowBatch
from ps_core.id_map import ABSENT, IdMap
from ps_core.schema import NO_RAW_ID

_FRESH = 0
"""Equal to the server's row. An id without a row is cached too, as zeros."""
_STALE = 1
"""To be fetched again at its next use, and served as it is if that fails."""
_KEPT = 2
"""The server lacks the row, but is in the middle of a load: the old value stays until that ends."""

_NO_ROW = -1


@dataclass(eq=False)
class Fetch:
    """What the subscription changed while a call was out, and its answer must not overwrite."""

    keys: list[Ids] = field(default_factory=list)
    row_ids: list[Ids] = field(default_factory=list)
    size: int = 0
    void: bool = False


class LookupCache:
    """Keys are the ids that predictions ask for. In a managed-collision table those are raw ids,
    and a row id is the slot that one occupies on the server; in any other, the two are the same.
    """

    def __init__(self, capacity: int, width: int) -> None:
        self.lock = threading.Lock()
        self._rows = np.zeros((capacity, width), np.uint8)
        self._keys = np.zeros(capacity, np.int64)
        self._row_ids = np.full(capacity, _NO_ROW, np.int64)
        self._states = np.zeros(capacity, np.uint8)
        self._used = np.zeros(capacity, np.int64)
        self._free = np.arange(capacity)
        self._by_key = IdMap(capacity)
        self._by_row_id = IdMap()
        self._clock = 0
        self._fetches: set[Fetch] = set()
        self._copying: set[int] = set()

    def __len__(self) -> int:
        return len(self._by_key)

    def read(self, keys: Ids) -> tuple[Array, Mask, Mask]:
        """These keys' rows or else zeros, which of them to fetch, and which raw ids have a slot."""
        with self.lock:
            places = self._by_key.get(keys)
            absent = places == ABSENT
            self._clock += 1
            self._used[places[~absent]] = self._clock
            rows = self._rows.take(places, axis=0)
            rows[absent] = 0
            mapped = ~absent & (self._row_ids[places] != _NO_ROW)
            return rows, absent | (self._states[places] == _STALE), mapped

    @contextmanager
    def fetching(self) -> Iterator[Fetch]:
        fetch = Fetch()
        with self.lock:
            self._fetches.add(fetch)
        try:
            yield fetch
        finally:
            with self.lock:
                self._fetches.remove(fetch)

    def fill(self, fetch: Fetch, keys: Ids, rows: Array, found: Mask, row_ids: Ids | None) -> Array:
        """Cache the server's answer for distinct keys, and return the rows to serve."""
        with self.lock:
            places = self._by_key.get(keys)
            rows = rows * found[:, None]
            states = np.full(len(keys), _FRESH, np.uint8)
            if self._copying:
                kept = ~found & (places != ABSENT)
                rows[kept], states[~found] = self._rows[places[kept]], _KEPT
            if fetch.void:
                return rows
            current = np.ones(len(keys), bool)
            if fetch.keys:
                current &= ~np.isin(keys, np.concatenate(fetch.keys))
            if fetch.row_ids and row_ids is not None:
                current &= ~(found & np.isin(row_ids, np.concatenate(fetch.row_ids)))

            self._admit(keys[current & (places == ABSENT)])
            places = self._by_key.get(keys)
            stored = current & (places != ABSENT)
            places = places[stored]
            self._rows[places], self._states[places] = rows[stored], states[stored]
            if row_ids is not None:
                self._link(places, np.where(found, row_ids, _NO_ROW)[stored])
            return rows

    def apply(self, batch: RowBatch) -> None:
        """Take the changes that concern cached keys, from a batch of int8 rows."""
        with self.lock:
            if batch.raw_ids is None:
                self._tell_fetches([batch.ids, batch.deleted], [])
                self._update(batch.ids, batch.rows)
                places = self._by_key.get(batch.deleted)
                places = places[places != ABSENT]
                self._rows[places], self._states[places] = 0, _FRESH
                return
            self._tell_fetches([batch.raw_ids], [batch.ids, batch.deleted])
            last = last_of_each(batch.ids)
            self._evicted(batch.ids[last])
            last = last[batch.raw_ids[last] != NO_RAW_ID]
            last = last[last_of_each(batch.raw_ids[last])]
            places, cached = self._update(batch.raw_ids[last], batch.rows[last])
            self._link(places, batch.ids[last][cached])
            self._evicted(batch.deleted)

    def start_copy(self, shard: int, keep_values: bool = True) -> None:
        """Changes may have been missed, so nothing that is cached or on its way can be trusted."""
        with self.lock:
            self._copying.add(shard)
            self._states[:] = _STALE
            if not keep_values:
                self._rows[:] = 0
            for fetch in self._fetches:
                fetch.void = True

    def finish_copy(self, shard: int) -> None:
        with self.lock:
            self._copying.discard(shard)
            if not self._copying:
                self._states[self._states == _KEPT] = _STALE

    def _tell_fetches(self, keys: list[Ids], row_ids: list[Ids]) -> None:
        for fetch in self._fetches:
            fetch.size += sum(map(len, keys + row_ids))
            fetch.void |= fetch.size > limits.IDS_PER_CALL
            if not fetch.void:
                fetch.keys += keys
                fetch.row_ids += row_ids

    def _update(self, keys: Ids, rows: Array) -> tuple[Ids, Mask]:
        places = self._by_key.get(keys)
        cached = places != ABSENT
        places = places[cached]
        self._rows[places], self._states[places] = rows[cached], _FRESH
        return places, cached

    def _evicted(self, row_ids: Ids) -> None:
        """These slots may have passed to other raw ids, and their old ones to other slots."""
        places = self._by_row_id.get(row_ids)
        places = places[places != ABSENT]
        self._rows[places], self._states[places] = 0, _STALE
        self._unlink(places)

    def _link(self, places: Ids, row_ids: Ids) -> None:
        self._unlink(places)
        linked = row_ids != _NO_ROW
        self._evicted(row_ids[linked])
        self._row_ids[places] = row_ids
        self._by_row_id.put(row_ids[linked], places[linked])

    def _unlink(self, places: Ids) -> None:
        row_ids = self._row_ids[places]
        self._by_row_id.remove(row_ids[row_ids != _NO_ROW])
        self._row_ids[places] = _NO_ROW

    def _admit(self, keys: Ids) -> None:
        capacity = len(self._keys)
        keys = keys[:capacity]
        if len(keys) > len(self._free):
            # Finding the least recently used takes a pass over all, so free many at a time.
            count = max(len(keys), capacity // 16)
            self._used[self._free] = -1
            self._free = np.argpartition(self._used, count - 1)[:count].copy()
            victims = self._free[self._used[self._free] >= 0]
            self._by_key.remove(self._keys[victims])
            self._unlink(victims)
        places, self._free = self._free[: len(keys)], self._free[len(keys) :]
        self._keys[places], self._used[places] = keys, self._clock
        self._by_key.put(keys, places)
