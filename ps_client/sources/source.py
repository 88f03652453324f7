"""`Source`: one version of a model, wherever it is kept."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Self

import numpy as np

from ps_client.slices import Slices
from ps_client.snapshots.history import SnapshotInfo
from ps_client.text_keys import KeyReader
from ps_core import names
from ps_core.arrays import MAX_ID, Array, Ids, Mask, is_among
from ps_core.batch import RowBatch
from ps_core.digest import IdRange, row_hashes
from ps_core.errors import NotFoundError, NotReadyError
from ps_core.key_tables import holds_keys, names_for
from ps_core.schema import Columns, Progress, TableInfo, TableSchema

logger = logging.getLogger(__name__)

ALL_IDS = IdRange()

Meter = Callable[[str, int], Callable[[int], None]]
"""Called with a phase's name and its total, or 0 if unknown. The result counts what is done."""


class UnknownChangesError(NotFoundError):
    """The source cannot tell which rows of a table have changed."""


@dataclass(frozen=True)
class Digest:
    """The sum of a table's row hashes, and the number of its rows."""

    total: int = 0
    count: int = 0

    def plus(self, batch: RowBatch) -> "Digest":
        total = self.total + int(row_hashes(batch).sum(dtype=np.uint64))
        return Digest(total % 2**64, self.count + len(batch))


@dataclass(frozen=True)
class Read:
    """The arguments of one call of `Source.rows`."""

    table: str
    scope: IdRange = ALL_IDS
    columns: Columns | None = None
    with_state: bool = True


@dataclass(frozen=True, kw_only=True)
class Source(ABC):
    """Nothing is fetched until it is asked for, and no call holds more than a few batches.

    Rows come with the optimizer state that their table's schema in `tables` has, and in ascending
    order of id, unless they are those of another program's file. Their arrays may be read-only.
    """

    model: str
    """The model's name, or the path of a file."""
    address: str | None = None
    """The fleet's address, if the model is read from a fleet."""
    tables: Mapping[str, TableInfo]
    snapshot: str | None = None
    info: SnapshotInfo | None = None
    """What is known of that snapshot. Only `History` can tell whether it has been abandoned."""
    cursor: str | None = None
    """The position of this version in its fleet's logs, for `changes` and for subscriptions."""
    slice_starts: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """For tables that were written in column slices, where the second and later slices begin."""
    edited: frozenset[str] = frozenset()
    """Tables that were changed from outside, after their trainer had last written them."""
    with_state: bool = True
    key_tables: Mapping[str, TableInfo] = field(default_factory=dict)
    """The companion tables of text keys. `tables` lacks them, except after `with_key_tables`."""
    lists_key_tables: bool = False

    def __post_init__(self) -> None:
        found = {name: table for name, table in self.tables.items() if holds_keys(name)}
        if found and not self.lists_key_tables:
            object.__setattr__(self, "key_tables", found)
            object.__setattr__(
                self, "tables", {n: t for n, t in self.tables.items() if n not in found}
            )

    @abstractmethod
    def rows(
        self, table: str, scope: IdRange = ALL_IDS, columns: Columns | None = None
    ) -> Iterator[RowBatch]:
        """Some or all of a table. State that is kept per row is averaged over column slices."""

    def read_all(self, reads: Sequence[Read]) -> Iterator[tuple[int, RowBatch]]:
        """The batches of all the reads, each with its position in `reads`. Reads may swap turns.

        A source that is far away has many reads in flight, where `rows` would wait for each.
        """
        bare = self.without_state()
        for position, read in enumerate(reads):
            source = self if read.with_state else bare
            for batch in source.rows(read.table, read.scope, read.columns):
                yield position, batch

    def changes(self, table: str, since: str | None = None) -> Iterator[RowBatch]:
        """The rows and deletes that lead here from the cursor `since`, or else all rows.

        Nothing is averaged: the batches have the state of each column slice, as `Slices` describes.
        Raises `UnknownChangesError` if the source does not know what has changed.
        """
        if since is not None:
            raise UnknownChangesError(f"{self} does not record what has changed")
        return self.rows(table)

    def get(self, table: str, ids: Ids, columns: Columns | None = None) -> RowBatch:
        """The rows of some ascending ids. Those without a row are in `deleted`."""
        batches = self.rows(table, IdRange(int(ids[0]), int(ids[-1])), columns) if len(ids) else ()
        found = [batch.take(is_among(batch.ids, ids)) for batch in batches]
        rows = RowBatch.concat([RowBatch.empty(self.tables[table], columns), *found])
        return replace(rows, deleted=np.setdiff1d(ids, rows.ids))

    def count(self, table: str, scope: IdRange = ALL_IDS) -> int:
        """How many rows `rows` gives. It may have to read them all."""
        return sum(map(len, self.rows(table, scope)))

    def expected_rows(self, table: str) -> int:
        """A cheap estimate of `count` for a progress bar, or 0."""
        return self.tables[table].num_rows or 0

    def check_unchanged(self) -> None:  # noqa: B027 - most sources cannot change
        """Raise `NotReadyError` unless all that was read is still of this version."""

    def __str__(self) -> str:
        return repr(self.model)

    @property
    def progress(self) -> Progress:
        """Leftovers of an earlier run have their own step, which counts only if they are alone."""
        tables = self.tables.values()
        current = [t for t in tables if not (t.leftover or holds_keys(t.name))] or tables
        return Progress.of_tables(table.progress for table in current)

    def slices(self, table: str) -> Slices:
        return Slices.of(self.tables[table].schema, self.slice_starts.get(table, ()))

    def table(self, name: str) -> TableInfo:
        """The table with this name, or with this dotted suffix."""
        return self.tables[names.resolve(name, self.tables, self.model)]

    def without_state(self) -> Self:
        """The same version, whose rows come without their optimizer state."""
        tables = {name: replace(table, state=()) for name, table in self.tables.items()}
        return replace(self, tables=tables, with_state=False)

    def with_key_tables(self) -> Self:
        """The same version, with its tables' keys among its tables, to be copied as those are."""
        found: dict[str, TableInfo] = {}
        for table in self.tables:
            companions = [self.key_tables.get(name) for name in names_for(table)]
            if self.has_keys(table):
                found |= {each.name: each for each in companions if each}
            elif any(companions):
                logger.warning("the text keys of table %r are incomplete, and are left out", table)
        return replace(self, tables={**self.tables, **found}, lists_key_tables=True)

    def has_keys(self, table: str) -> bool:
        companions = map(self.key_tables.get, names_for(table))
        return all(each and not each.loading for each in companions)

    def key_reader(self, table: str) -> KeyReader:
        """For a table that `has_keys`."""
        source = replace(self, tables=self.key_tables, lists_key_tables=True)

        def read(name: str, ids: Ids) -> tuple[Mask, Array]:
            batch, schema = source.get(name, np.unique(ids)), source.tables[name]
            found, rows = is_among(ids, batch.ids), np.zeros((len(ids), schema.dim), schema.dtype)
            rows[found] = batch.rows[np.searchsorted(batch.ids, ids[found])]
            return found, rows

        return KeyReader(read, table)

    def includes(self, table: TableInfo) -> bool:
        """Whether the table is read when none is named. Those of dense optimizers are state too."""
        return self.with_state or table.kind != "optimizer"

    def select(self, wanted: Collection[str], *, leftovers: bool) -> Self:
        """Only the `wanted` tables, each of which must be complete.

        If none is named, all are taken, and `leftovers` says whether those of earlier runs are.
        """
        named = [self.table(name) for name in wanted]
        chosen = named or list(filter(self.includes, self.tables.values()))
        if not wanted and (old := [table.name for table in chosen if table.leftover]):
            chosen = [table for table in chosen if leftovers or not table.leftover]
            logger.warning(
                "tables that an earlier run left over, such as %r (%d in all), are %s",
                *(old[0], len(old)),
                "included; `ps-inspect drop` removes them"
                if leftovers
                else "left out; to include one, name it",
            )
        if not chosen:
            raise NotFoundError(f"{self} has no tables; check the address and the model name")
        for table in (table for table in chosen if table.loading):
            raise NotReadyError(
                f"an earlier run left table {table.name!r} half sent; drop it, or name the others"
                if table.leftover
                else f"table {table.name!r} is loading; wait for its trainer's flush, or use "
                "--snapshot"
            )
        kept = {table.name for table in chosen}
        return replace(self, tables={n: t for n, t in self.tables.items() if n in kept})


def stored_table(
    schema: TableSchema, progress: Progress, *, table_id: int = 0, leftover: bool = False
) -> TableInfo:
    """Describe a table that is kept outside a fleet."""
    described = {each.name: getattr(schema, each.name) for each in fields(TableSchema)}
    return TableInfo(**described, id=table_id, loading=False, progress=progress, leftover=leftover)


def within(batch: RowBatch, scope: IdRange) -> RowBatch:
    """The rows of an ascending batch that are in the scope, as a view unless it has a modulus."""
    if scope.modulus > 1:
        return batch.take(scope.holds(batch.ids))
    stop = np.searchsorted(batch.ids, min(scope.last, MAX_ID), "right")
    return batch.take(slice(np.searchsorted(batch.ids, scope.first), stop))


def metered(batches: Iterator[RowBatch], advance: Callable[[int], None]) -> Iterator[RowBatch]:
    for batch in batches:
        yield batch
        advance(len(batch))
