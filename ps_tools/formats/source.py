"""`FileSource`: the tables in a file or a folder, as the readers of each format find them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from ps_client.sources.source import ALL_IDS, Source, stored_table
from ps_core.batch import RowBatch
from ps_core.digest import IdRange
from ps_core.schema import Columns, Progress, TableSchema
from ps_tools.formats.ledger import KeyLedger, Keys


@dataclass(frozen=True)
class Provenance:
    """The columns or tensors in which a table was found."""

    ids: str | None = None
    """None if a row's number is its id."""
    values: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()
    keys: str | None = None


@dataclass(frozen=True)
class TableRows:
    schema: TableSchema
    count: int
    batches: Callable[[], Iterator[RowBatch]]
    """May be called again. It may raise after its last batch, if the rows prove to be wrong."""
    provenance: Provenance = field(default_factory=Provenance)
    keys: Callable[[], Keys] | None = None

    def key_tables(self) -> list["TableRows"]:
        """The companion tables of its keys, if it has any. This reads and checks all the keys."""
        if self.keys is None:
            return []
        return [TableRows(*each) for each in KeyLedger(self.schema.name, self.keys()).tables()]


@dataclass(frozen=True)
class Listing:
    """The tables that some files hold, by name. Only those that are wanted need be looked into."""

    files: list[Path]
    tables: list[tuple[str, Callable[[], TableRows]]]
    progress: Progress = field(default_factory=Progress)
    """Empty for a file that some other program wrote."""


@dataclass(frozen=True, kw_only=True)
class FileSource(Source):
    """Unlike in other sources, a table's ids may come in any order, and more than once."""

    found: Mapping[str, TableRows]

    @classmethod
    def of(cls, path: str, found: list[TableRows], progress: Progress) -> Self:
        found = [table for each in found for table in (each, *each.key_tables())]
        tables = {each.schema.name: stored_table(each.schema, progress) for each in found}
        return cls(model=path, tables=tables, found={each.schema.name: each for each in found})

    def rows(
        self, table: str, scope: IdRange = ALL_IDS, columns: Columns | None = None
    ) -> Iterator[RowBatch]:
        for batch in self.found[table].batches():
            batch = batch if self.tables[table].state else replace(batch, state={})
            batch = batch if scope == ALL_IDS else batch.take(scope.holds(batch.ids))
            yield self.slices(table).take(batch, columns) if columns else batch

    def expected_rows(self, table: str) -> int:
        return self.found[table].count
