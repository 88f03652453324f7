"""Writing one snapshot's tables, each as a layer of changes on another snapshot's parts."""

import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from itertools import chain

from ps_client.ahead import map_ahead, primed
from ps_client.backup.files import FileWriter, read_layers
from ps_client.backup.manifest import DataFile, SavedSnapshot, SavedTable
from ps_client.backup.stores import ObjectStore
from ps_client.merge import merge
from ps_client.sources.fleet import FleetSource
from ps_client.sources.source import UnknownChangesError, metered
from ps_core.batch import RowBatch
from ps_core.errors import CorruptionError

logger = logging.getLogger(__name__)

MAX_LAYERS = 10
"""This bounds a reader's memory, which holds a part or two of each layer."""
_TABLES_AHEAD = 3
"""How many tables' changes are fetched at once, since most take only a round trip or two."""

_Increment = tuple[SavedTable, Iterator[RowBatch]]
"""A table in another snapshot, and the changes that lead from there."""


def _describe_tables(source: FleetSource) -> dict[str, SavedTable]:
    """The source's tables, with no parts yet."""
    return {
        name: SavedTable(source.slices(name), table.id, table.leftover)
        for name, table in source.tables.items()
    }


@dataclass(frozen=True)
class LayerWriter:
    store: ObjectStore
    source: FleetSource
    writer: FileWriter
    bases: Sequence[SavedSnapshot]
    """The snapshots to build on, best first. The shards know their cursors."""
    advance: Callable[[int], None]

    def write(self) -> dict[str, SavedTable]:
        tables = _describe_tables(self.source)
        begun = map_ahead(self._begin, tables.values(), _TABLES_AHEAD)
        started = {
            name: self._start(table, increment)
            for (name, table), increment in zip(tables.items(), begun, strict=True)
        }
        return {
            name: replace(tables[name], files=(*kept, *(part.result() for part in new)))
            for name, (kept, new) in started.items()
        }

    def _begin(self, table: SavedTable) -> _Increment | None:
        """Fetches the first changes. None if no stored parts are of use."""
        name, unknown = table.schema.name, False
        for base in self.bases:
            if (older := base.tables.get(name)) and table.continues(older):
                changes = self.source.changes(name, base.cursor)
                try:
                    return older, primed(changes)
                except UnknownChangesError:
                    unknown = True
        if unknown:
            _warn_of_unknown_changes(table)
        return None

    def _start(
        self, table: SavedTable, increment: _Increment | None
    ) -> tuple[Sequence[DataFile], list[Future[DataFile]]]:
        """Begin storing a table. Returns the older parts that it keeps, and its new parts."""
        if increment:
            older, changes = increment
            try:
                if (first := next(changes, None)) is None:
                    return older.files, []
                layers = older.layers
                if kept := layers_to_keep([sum(part.rows for part in each) for each in layers]):
                    folded = read_layers(self.store, table, layers[kept:])
                    new = self._write(table, merge([folded, chain([first], changes)]))
                    return list(chain(*layers[:kept])), new
            except UnknownChangesError:
                _warn_of_unknown_changes(table)
            except CorruptionError as error:
                logger.warning("%s, so all of that table is written", error)
        return (), self._write(table, self.source.changes(table.schema.name))

    def _write(self, table: SavedTable, batches: Iterator[RowBatch]) -> list[Future[DataFile]]:
        return self.writer.write(table, metered(batches, self.advance))


def _warn_of_unknown_changes(table: SavedTable) -> None:
    logger.warning(
        "the shards no longer know what has changed in %r since the last backup, so all of it is "
        "written; back up more often, or raise their --changes-size",
        table.schema.name,
    )


def layers_to_keep(sizes: Sequence[int]) -> int:
    """How many layers stay under new changes. The rest are folded into those; 0 is a new base.

    A base is written only after as many rows of changes, so it at most doubles their cost. Past
    the bound, a layer is folded once the newer ones outweigh it, so that large ones seldom are.
    """
    if not sizes or sum(sizes[1:]) >= sizes[0]:
        return 0
    if len(sizes) < MAX_LAYERS:
        return len(sizes)
    outweighed = (at for at in range(1, len(sizes)) if sizes[at] <= sum(sizes[at + 1 :]))
    return next(outweighed, len(sizes) - 1)
