"""`Contents`: some tables as a source offers them, to be read a batch at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from ps_core.batch import RowBatch
from ps_core.schema import Progress, TableSchema

Meter = Callable[[str, int], Callable[[int], None]]
"""Told that a phase of so many units begins. The result is told of each few units done."""


@dataclass(frozen=True)
class Origin:
    """The columns or tensors in which a table was found."""

    ids: str | None = None
    """None if a row's number is its id."""
    values: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()


@dataclass(frozen=True)
class TableRows:
    schema: TableSchema
    count: int
    """For a backup, whose layers may repeat ids, a bound."""
    batches: Callable[[], Iterator[RowBatch]]
    """May be called again. It may raise after its last batch, if the rows prove to be wrong."""
    origin: Origin = field(default_factory=Origin)


@dataclass(frozen=True)
class Contents:
    tables: list[TableRows]
    progress: Progress
    """Empty for a file that some other program wrote."""
    snapshot: str | None = None
    """That of a backup."""

    def metered(self, meter: Meter, phase: str) -> "Contents":
        """The same, for one pass that reports its rows."""
        advance = meter(phase, sum(table.count for table in self.tables))

        def watched(table: TableRows) -> TableRows:
            def batches() -> Iterator[RowBatch]:
                for batch in table.batches():
                    yield batch
                    advance(0 if batch.column else len(batch))

            return replace(table, batches=batches)

        return replace(self, tables=[watched(table) for table in self.tables])


@dataclass(frozen=True)
class Listing:
    """The tables that some files hold, by name. Only those that are wanted need be looked into."""

    files: list[Path]
    tables: list[tuple[str, Callable[[], TableRows]]]
    progress: Progress = field(default_factory=Progress)
    snapshot: str | None = None
