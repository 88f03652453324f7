"""One SSD-backed table as a stream, `verify` and `restore` see it."""

import time
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from ps_core.arrays import Array, Ids, Mask, distinct
from ps_core.batch import RowBatch
from ps_core.schema import TableSchema
from trainer_hooks.base.clock import StepClock
from trainer_hooks.ssd.cache import SlotCache
from trainer_hooks.ssd.keyspace import opaque, to_batch, to_records

_Cached = TypeVar("_Cached")
_Stored = TypeVar("_Stored")


class SSDPart:
    """Reads look in the cache first and then, without holding up training, in the database.

    A row that moves meanwhile is still found: it is stored before it leaves its slot, and stays
    stored when it gets one. If it has changed, it is dirty again and will be read again.
    """

    def __init__(
        self,
        cache: SlotCache,
        table: int,
        schema: TableSchema,
        clock: StepClock,
        resend: Callable[[], None] = lambda: None,
    ) -> None:
        self._resend = resend
        self._cache = cache
        self.table = table
        self._keyspace = cache.database.rows[table]
        self._clock = clock
        self.schema = schema
        self.columns = (0, schema.dim)
        self.id_range = cache.owned

    def ids_from(self, first: int, limit: int) -> Ids:
        unfiled, stored, _ = self._look(
            lambda: self._cache.unfiled_ids(self.table),
            lambda _: self._keyspace.ids_from(first, limit),
        )
        wanted = unfiled >= first
        if len(stored) == limit:
            wanted &= unfiled <= stored[-1]
        return distinct(np.concatenate((stored, unfiled[wanted])))[:limit]

    def records(self, ids: Ids) -> tuple[Array, Mask, int]:
        """Each id's record, whether it has one, and the step."""
        (records, cached), (stored, on_disk), step = self._look(
            lambda: self._cache.peek(self.table, ids),
            lambda peeked: self._keyspace.get(ids[~peeked[1]]),
        )
        found = cached.copy()
        opaque(records)[~cached], found[~cached] = opaque(stored), on_disk
        return records, found, step

    def _look(
        self, in_cache: Callable[[], _Cached], in_database: Callable[[_Cached], _Stored]
    ) -> tuple[_Cached, _Stored, int]:
        cache = self._cache
        while True:
            # This may wait for a lookup's disk reads, but then training is not waiting for us.
            with self._clock.reading() as step, cache.lock:
                cache.check_usable()
                clearings, cached = cache.clearings, in_cache()
            with cache.disk:
                cache.check_open()
                stored = in_database(cached)
            if clearings == cache.clearings:  # or else that was a table half loaded
                return cached, stored, step

    def read(self, ids: Ids) -> RowBatch:
        records, found, step = self.records(ids)
        return to_batch(ids, records, found, self.schema, step)

    def take_dirty(self) -> Ids:
        with self._cache.lock:
            departed = self._cache.dirty_ids.get(self.table)
            if departed and departed.take_overflow():
                self._resend()
            return self._cache.take_unsent(self.table)

    def write(self, batch: RowBatch) -> None:
        records = to_records(batch, self._keyspace.dtype)
        records["seen_step"], records["seen_time"] = self._cache.clock.step, time.time()
        self._cache.overwrite(self.table, batch.ids, records)

    def clear(self, step: int) -> None:
        self._cache.clear(self.table)
        self._cache.resume_at(step)

    def cache_counts(self) -> tuple[int, int]:
        misses = int(self._cache.misses[self.table])
        return int(self._cache.lookups[self.table]) - misses, misses

    @property
    def nbytes(self) -> int:
        """What it takes to remember which rows are unsent."""
        dirty = self._cache.dirty_ids.get(self.table)
        return self._cache.slots.unsent[self.table].nbytes + (dirty.nbytes if dirty else 0)
