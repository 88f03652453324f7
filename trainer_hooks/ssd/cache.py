"""`SlotCache`: moves rows between a TBE's tensors and the database.

A row's current value is in its slot if it has one, and otherwise in the database. The training
thread makes every change. A stream's threads only read, and a prefetch only stores copies of rows.

Lock order: a stream's clock, then `disk`, then `lock`.
"""

import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch

from ps_client.dirty import DirtyIds
from ps_client.exits import uninterrupted
from ps_core.arrays import NO_IDS, Array, Ids, Mask
from ps_core.digest import IdRange
from ps_core.errors import CorruptionError, InvalidInputError
from ps_core.id_map import ABSENT
from trainer_hooks.base.clock import StepClock
from trainer_hooks.base.device import Device
from trainer_hooks.ssd import retention
from trainer_hooks.ssd.database import Database
from trainer_hooks.ssd.keyspace import NOT_FILED, filed_under, opaque
from trainer_hooks.ssd.prefetch import Fetch, Prefetcher
from trainer_hooks.ssd.slots import Batch, Slots, Survey
from trainer_hooks.ssd.table import SSDTable

_INTERRUPTED = "was interrupted while it moved rows"
RESTORE_FAILED = "holds part of a model, whose restore failed"


@dataclass(eq=False)
class Pin:
    """The slots of one lookup. No row leaves them until it is released or dropped."""

    slots: Ids
    places: Ids
    generation: int
    turn: int
    """The value of `Slots.turn` when its slots were last held."""


class SlotCache:
    """Tables are known by their numbers. `tensors` has each one's slots, by field of its record."""

    def __init__(
        self,
        tables: Sequence[SSDTable],
        tensors: Sequence[dict[str, torch.Tensor]],
        database: Database,
        owned: IdRange,
        seed: int,
    ) -> None:
        self.tables, self.tensors, self.database, self.owned = tables, tensors, database, owned
        self._seed = seed
        self._device = Device(tensors[0]["row"].device)
        self.slots = Slots([len(fields["row"]) for fields in tensors])
        self.lock = threading.RLock()
        """Guards the slots, and all writes to the database."""
        self.disk = threading.RLock()
        """Held by a stream while it reads the database, which must not be closed under it."""
        self.dirty_ids: dict[int, DirtyIds] = {}
        """For the tables that a stream watches: changed ids that are in no slot."""
        self.aged_ids: dict[int, DirtyIds] = {}
        self.sighted_ids: dict[int, DirtyIds] = {}
        """For the tables whose ages, and whose sightings, a stream sends too."""
        self.lookups = np.zeros(len(tables), np.int64)
        self.misses = np.zeros(len(tables), np.int64)
        self.clock = StepClock()
        """Ages the rows. Unlike a stream's step, which a caller may set, it is saved with them."""
        self.expired_at = 0
        """The step of the last check for expiry."""
        self.closed = False
        self.clearings = 0
        """Counts the times that a table was emptied, so that a reader can tell."""
        self.suspects: dict[int, str] = {}
        """Tables that may not be used until they are replaced, and why."""
        self._pins: weakref.WeakSet[Pin] = weakref.WeakSet()
        self._generation = 0  # rises whenever a slot may get another row
        self._prefetcher = Prefetcher(self._fetch, self._make_room)
        self.resume_at(database.step)
        if database.crashed:
            self.distrust("was left by a crash, so its rows are of different steps")
        for table in range(len(tables)):
            if table not in self.suspects:
                self._keep_track(table)

    def distrust(self, reason: str) -> None:
        self.suspects = dict.fromkeys(range(len(self.tables)), reason)
        self.resume_at(0)

    def resume_at(self, step: int) -> None:
        self.clock.set_step(step)
        self.expired_at = max(step - 1, 0)  # as the run that stopped here would have gone on

    def check_usable(self) -> None:
        """Raise if the cache is closed or any table is suspect. The caller holds the lock."""
        self.check_open()
        for reason in self.suspects.values():
            raise CorruptionError(
                f"the KV-DB in {self.database} {reason}; call trainer_hooks.load_tables() or "
                "restore() first, or reset() to start from empty tables"
            )

    @contextmanager
    def _moving(self, table: int) -> Iterator[None]:
        """Around changes to slots, marks and database that make sense only together.

        Ctrl-C waits for their end. Any other interrupt leaves the table suspect.
        """
        with uninterrupted():
            self.suspects[table] = _INTERRUPTED
            try:
                yield
            except Exception:  # each step that can fail leaves every row where it was
                del self.suspects[table]
                raise
            del self.suspects[table]

    def acquire(self, batch: Batch, step: int | None) -> Pin:
        """Give each id a slot that holds its row. Without a `step` to train, create nothing."""
        seen = None if step is None else (step, time.time())
        with self.lock:
            self.check_usable()
            self._device.follow()
            if seen:
                self.database.begin_changes()
            fetch = self._prefetcher.claim(batch.ids)
            survey = self.slots.survey(batch)
            places, misses = self.slots.hold(batch, survey.slots, seen)
            if seen and self.aged_ids:  # their ages have changed, even if no update follows
                self.slots.mark_updated(places)
            np.add.at(self.lookups, batch.tables, np.diff(batch.edges))
            if misses:
                places = np.concatenate([places, *self._fill(survey, places, seen, fetch)])
            pin = Pin(survey.slots, places, self._generation, self.slots.turn)
            self._pins.add(pin)
            return pin

    def begin_update(self, pin: Pin) -> None:
        with self.lock:
            self.check_usable()
            if pin not in self._pins and pin.generation != self._generation:
                raise InvalidInputError(
                    "a second backward pass came after a lookup that may have evicted this "
                    "output's rows; run both passes before the next lookup"
                )
            self.database.begin_changes()
            self._pins.add(pin)  # again, if this is a second pass
            self.slots.mark_updated(pin.places)
        self.clock.backward(hold=False)

    def release(self, pin: Pin) -> None:
        with self.lock:
            self._pins.discard(pin)

    def prefetch(self, batch: Batch) -> None:
        with self.lock:
            self.check_usable()
            survey = self.slots.survey_ahead(batch)
            if ids := {table: found for table, (found, _, _) in survey.missing.items()}:
                with uninterrupted():  # a thread pool does not survive one
                    self._prefetcher.start(survey.batch.ids, ids)

    def peek(self, table: int, ids: Ids) -> tuple[Array, Mask]:
        """The records of those ids that are in slots, and zeros for the others."""
        with self.lock:
            self.check_usable()
            slots = self.slots.maps[table].get(ids)
            cached = slots != ABSENT
            records = np.zeros(len(ids), self.database.rows[table].dtype)
            opaque(records)[cached] = opaque(self._gather(table, slots[cached]))
            return records, cached

    def unfiled_ids(self, table: int) -> Ids:
        """The rows that the database has never had."""
        with self.lock:
            self.check_usable()
            records = self.slots.records[table]
            return np.asarray(records["id"][records["live"] & (records["filed"] == NOT_FILED)])

    def count(self, table: int) -> int:
        with self.lock:
            self.check_usable()
            return (self.database.rows[table].count or 0) + len(self.unfiled_ids(table))

    def take_unsent(self, table: int) -> Ids:
        with self.lock:
            if _INTERRUPTED in self.suspects.values():  # and may have lost marks
                self.check_usable()
            slots = np.flatnonzero(self.slots.unsent[table])
            self.slots.unsent[table][slots] = False
            departed = self.dirty_ids[table].take() if table in self.dirty_ids else NO_IDS
            ids = np.concatenate((self.slots.records[table]["id"][slots], departed))
            if table in self.aged_ids:
                self.aged_ids[table].add(ids)
            return ids

    def write_back(self, table: int) -> None:
        """Bring the database up to date. The rows stay in their slots."""
        with self.lock:
            self.check_usable()
            dirty = np.flatnonzero(self.slots.records[table]["dirty"])
            page = self.database.rows[table].page_rows
            for start in range(0, len(dirty), page):
                with self._moving(table):
                    self._store(table, dirty[start : start + page])

    def expire(self, table: int) -> int:
        """Delete the rows, and forget the sightings, that are overdue. Gives the number of rows."""
        self.write_back(table)  # so that the database's index speaks for every row
        rows, sightings = self.database.rows[table], self.database.sightings[table]
        rule, shards, expired = self.tables[table], self.owned.modulus, 0
        step, now = self.clock.step, time.time()
        with self.lock:
            self.check_usable()
            for ages in retention.overdue(rule, rows, shards, step, now):
                ids = ages["id"].copy()
                with self._moving(table):
                    rows.delete(ids, ages["seen_step"])
                    self._drop(table, ids)
                    self._mark_unsent(table, ids)
                expired += len(ids)
            for ages in retention.overdue(rule, sightings, shards, step, now):
                with self._moving(table):
                    sightings.delete(ids := ages["id"].copy(), ages["seen_step"])
                    self._mark_sighted(table, ids)
        return expired

    def overwrite(self, table: int, ids: Ids, records: Array) -> None:
        """Set the rows of distinct ids, wherever they are now."""
        with self.lock:
            self.check_open()
            keyspace = self.database.rows[table]
            with self._moving(table):
                keyspace.put(ids, records, filed_under(*keyspace.get(ids)))
                self._drop(table, ids)

    def clear(self, table: int) -> None:
        """Empty a table, after which it is trusted again."""
        with self.lock:
            self.check_open()
            self.suspects[table] = RESTORE_FAILED
            self._empty(table)
            del self.suspects[table]

    def replace_all(self, fill: Callable[[], None]) -> None:
        """Empty all tables, and have `fill` write their rows. No reader sees them half full."""
        with self.lock:
            self.check_open()
            self.distrust("holds part of a checkpoint, whose loading failed")
            for table in range(len(self.tables)):
                self._empty(table)
            fill()
            self.suspects = {}

    def _empty(self, table: int) -> None:
        self.clearings += 1
        self.database.rows[table].clear()
        self.database.sightings[table].clear()
        self._keep_track(table)
        self._prefetcher.forget()
        self.slots.empty(table)

    def commit(self) -> None:
        with self.lock:
            self.check_usable()
            for table in range(len(self.tables)):
                self.write_back(table)
            self.database.step = self.clock.step
            self.database.commit()

    def close(self) -> None:
        self._prefetcher.close()
        with self.disk, self.lock:
            try:
                if not self.suspects:
                    self.commit()
            finally:
                self.closed = True
                self.database.close()

    def check_open(self) -> None:
        if self.closed:
            raise InvalidInputError(f"the tables in {self.database} are closed")

    def _keep_track(self, table: int) -> None:
        for keyspace in (self.database.rows[table], self.database.sightings[table]):
            keyspace.keep_track(indexed=self.tables[table].expires)

    def _fill(
        self, survey: Survey, held: Ids, seen: tuple[int, float] | None, fetch: Fetch
    ) -> list[Ids]:
        """Replace each ABSENT in the survey's slots, and give the places that this takes."""
        slots, positions, missing = survey.slots, survey.positions, survey.missing
        waiting = [self.slots.hold_too(pin.places) for pin in self._pins]
        own = self.slots.count_by_table(held)
        others = self.slots.count_by_table(np.concatenate([NO_IDS, *waiting]))
        for table, (ids, _, _) in missing.items():
            self._check_fit(table, ids, own[table] + len(ids), others[table])
        self._generation += 1
        places = []
        with uninterrupted():  # once for all tables, which is cheaper
            for table, (ids, inverse, occurrences) in missing.items():
                with self._moving(table):
                    taken = self._load(table, ids, occurrences, seen, fetch)
                slots[positions[table]] = taken[inverse]
                self.misses[table] += len(inverse)
                places.append(taken + self.slots.starts[table])
        return places

    def _check_fit(self, table: int, ids: Ids, own: int, others: int) -> None:
        name, shards = self.tables[table].name, self.owned.modulus
        if shards > 1 and not (mine := self.owned.holds(ids)).all():
            raise InvalidInputError(
                f"id {ids[~mine][0]} of table {name!r} belongs to another of its {shards} shards; "
                "send each id to shard uint64(id) % shards"
            )
        if own + others > len(self.slots.records[table]):
            waiting = f", and lookups that await their backward pass hold {others} more"
            raise InvalidInputError(
                f"the cache of table {name!r} is too small: this batch has {own} distinct ids"
                f"{' on one shard' * (shards > 1)}{waiting * bool(others)}; raise cache_rows from "
                f"{self.tables[table].cache_rows} to at least {(own + others) * shards}"
            )

    def _load(
        self, table: int, ids: Ids, occurrences: Ids, seen: tuple[int, float] | None, fetch: Fetch
    ) -> Ids:
        # All that can fail comes first, and leaves every row where it was.
        records, stored = fetch(table, ids)
        slots = self.slots.choose(table, len(ids))
        self._store(table, slots[self.slots.records[table]["dirty"][slots]])
        filed, exists = filed_under(records, stored), stored.copy()
        if seen:
            records["seen_step"], records["seen_time"] = seen
            new = ~stored
            self._mark_sighted(table, ids[new])
            exists[new] = retention.admit(
                self.tables[table], self.database.sightings[table], ids[new], occurrences[new], seen
            )

        self._mark_unsent(table, self.slots.vacate(table, slots))
        for name, tensor in self.tensors[table].items():
            # Through `data`, or autograd would object that an earlier lookup saved this tensor.
            self._device.scatter(tensor.data, slots, records[name])
        columns = (slots, ids, records["seen_step"], records["seen_time"], filed)
        self.slots.occupy(table, *(column[exists] for column in columns))
        # An id without a row borrows a slot for this lookup. Its update, if any, is thrown away.
        self.slots.offer(table, slots[~exists])
        if seen:
            self.slots.mark_updated(slots + self.slots.starts[table])
        return slots

    def _fetch(self, table: int, ids: Ids) -> tuple[Array, Mask]:
        """Ids that have no row get their initial values. The prefetch thread calls this too."""
        records, stored = self.database.rows[table].get(ids)
        records["row"][~stored] = self.tables[table].initial_rows(ids[~stored], self._seed)
        return records, stored

    def _make_room(self, needed: dict[int, int]) -> None:
        """Store the rows that are next to be evicted, so that no lookup has to wait for that."""
        for table, count in needed.items():
            with self.lock:
                self.check_usable()
                for pin in self._pins:  # whose rows may be changing
                    if pin.turn != self.slots.turn:
                        self.slots.hold_too(pin.places)
                        pin.turn = self.slots.turn
                slots = self.slots.next_to_go(table, count + count // 4)  # some will yet be hit
                self._store(table, slots[self.slots.records[table]["dirty"][slots]])

    def _gather(self, table: int, slots: Ids) -> Array:
        records = np.empty(len(slots), self.database.rows[table].dtype)
        for name in ("seen_step", "seen_time"):
            records[name] = self.slots.records[table][name][slots]
        with self._device.in_order():
            index = self._device.upload(slots)
            gathered = [tensor.index_select(0, index) for tensor in self.tensors[table].values()]
        for name, values in zip(self.tensors[table], self._device.download(gathered), strict=True):
            records[name] = values
        return records

    def _store(self, table: int, slots: Ids) -> None:
        if not len(slots):
            return
        state = self.slots.records[table]
        slots = slots[np.argsort(state["id"][slots])]  # RocksDB inserts faster in order
        ids, records = state["id"][slots], self._gather(table, slots)
        self.database.rows[table].put(ids, records, state["filed"][slots])
        state["filed"][slots], state["dirty"][slots] = records["seen_step"], False
        self._prefetcher.note_written(table, ids)

    def _drop(self, table: int, ids: Ids) -> None:
        """Forget all copies of these rows, which have changed in the database."""
        if len(ids):
            self._prefetcher.forget()
            slots = self.slots.maps[table].get(ids)
            slots = slots[slots != ABSENT]
            self._mark_unsent(table, self.slots.vacate(table, slots))
            self.slots.offer(table, slots)

    def _mark_unsent(self, table: int, ids: Ids) -> None:
        if table in self.dirty_ids:
            self.dirty_ids[table].add(ids)

    def _mark_sighted(self, table: int, ids: Ids) -> None:
        if table in self.sighted_ids:
            self.sighted_ids[table].add(ids)
