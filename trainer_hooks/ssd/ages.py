"""When training last saw each row, and how often it has seen the ids that have none yet.

Expiry and admission go by those, so a run that is to resume bit for bit streams them too, as two
further tables. Their names end in `.ages` and `.sightings`, so that a lookup by suffix still finds
only the table of rows.
"""

import warnings
from collections.abc import Iterator

import numpy as np

from ps_client.dirty import DirtyIds
from ps_client.sources.source import Source
from ps_core.arrays import Array, Ids, Mask
from ps_core.batch import RowBatch
from ps_core.errors import InvalidInputError
from ps_core.schema import TableSchema
from trainer_hooks.base.part import TRAINER_STATE, Binding
from trainer_hooks.ssd.cache import SlotCache
from trainer_hooks.ssd.database import MAX_DIRTY_IDS
from trainer_hooks.ssd.keyspace import SIGHTING, filed_under
from trainer_hooks.ssd.part import SSDPart
from trainer_hooks.ssd.table import SSDTable

_FIELDS = {"ages": ("seen_step", "seen_time"), "sightings": SIGHTING.names or ()}


def _kinds(table: SSDTable) -> list[str]:
    return ["ages"] * table.expires + ["sightings"] * (table.admit_after > 1)


def _name(table: str, kind: str) -> str:
    return f"{TRAINER_STATE}.{table}.{kind}"


class AgePart:
    """Some fields of a table's stored records, each as the bits of an int64."""

    def __init__(self, cache: SlotCache, rows: SSDPart, kind: str, binding: Binding) -> None:
        self._cache, self._rows, self._binding = cache, rows, binding
        self._fields = _FIELDS[kind]
        name, width = _name(rows.schema.name, kind), len(self._fields)
        self.schema = TableSchema(name, width, np.dtype(np.int64), kind="optimizer")
        self.columns, self.id_range = (0, width), cache.owned
        self.dirty = DirtyIds(MAX_DIRTY_IDS)
        """The cache's lock guards it."""

    def take_dirty(self) -> Ids:
        with self._cache.lock:
            if self.dirty.take_overflow():
                self._binding.resend([self])
            return self.dirty.take()

    def ids_from(self, first: int, limit: int) -> Ids:
        return self._rows.ids_from(first, limit)

    def read(self, ids: Ids) -> RowBatch:
        records, found, step = self._records(ids)
        words = np.stack([records[name][found].view(np.int64) for name in self._fields], axis=1)
        return RowBatch(ids[found], words, np.full(len(words), step), deleted=ids[~found])

    def write(self, batch: RowBatch) -> None:
        raise InvalidInputError("only resume() loads the ages of rows")

    def _records(self, ids: Ids) -> tuple[Array, Mask, int]:
        return self._rows.records(ids)


class SightingPart(AgePart):
    def ids_from(self, first: int, limit: int) -> Ids:
        with self._cache.lock:
            self._cache.check_usable()
            return self._cache.database.sightings[self._rows.table].ids_from(first, limit)

    def _records(self, ids: Ids) -> tuple[Array, Mask, int]:
        with self._cache.lock:
            self._cache.check_usable()
            records, found = self._cache.database.sightings[self._rows.table].get(ids)
            return records, found, self._binding.clock.step


def parts_beside(cache: SlotCache, rows: SSDPart, binding: Binding) -> Iterator[AgePart]:
    """They must be asked for their dirty ids after `rows`, which passes its own on."""
    for kind in _kinds(cache.tables[rows.table]):
        part = (AgePart if kind == "ages" else SightingPart)(cache, rows, kind, binding)
        (cache.aged_ids if kind == "ages" else cache.sighted_ids)[rows.table] = part.dirty
        yield part


def restore(cache: SlotCache, prefix: str, source: Source) -> None:
    """Load the ages and sightings of tables whose rows have just been restored."""
    stored = {table.name for table in source.tables.values() if not table.leftover}
    for number, table in enumerate(cache.tables):
        for kind in _kinds(table):
            name = _name(prefix + table.name, kind)
            if name not in stored:
                warnings.warn(
                    f"the server lacks the {kind} of table {table.name!r}, so expiry and admission "
                    "count from here; they are streamed under resume() or snapshot_every",
                    stacklevel=2,
                )
                continue
            for batch in source.rows(name):
                _write(cache, number, kind, batch.take(cache.owned.holds(batch.ids)))


def _write(cache: SlotCache, table: int, kind: str, batch: RowBatch) -> None:
    keyspace = (cache.database.rows if kind == "ages" else cache.database.sightings)[table]
    with cache.lock:
        records, found = keyspace.get(batch.ids)
        filed = filed_under(records, found)
        for column, name in enumerate(_FIELDS[kind]):
            records[name] = batch.rows[:, column].view(records.dtype[name])
        wanted = found if kind == "ages" else slice(None)
        keyspace.put(batch.ids[wanted], records[wanted], filed[wanted])
