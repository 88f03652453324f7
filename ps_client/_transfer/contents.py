"""`Contents`: some tables as a source offers them, to be read a batch at a time."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ps_core import names
from ps_core.arrays import DType
from ps_core.batch import RowBatch
from ps_core.schema import Progress, TableSchema

Meter = Callable[[str, int], Callable[[int], None]]
"""Told that a phase of so many units begins. The result is told of each few units done."""


@dataclass(frozen=True)
class TableRows:
    schema: TableSchema
    count: int
    batches: Callable[[], Iterator[RowBatch]]
    """May be called again. It may raise after its last batch, if the rows prove to be wrong."""


@dataclass(frozen=True)
class Contents:
    tables: list[TableRows]
    progress: Progress
    """Empty for a file that some other program wrote."""

    def only(self, wanted: Collection[str], source: str) -> "Contents":
        by_name = {table.schema.name: table for table in self.tables}
        chosen = dict.fromkeys(names.resolve(name, by_name, source) for name in wanted)
        return replace(self, tables=[by_name[name] for name in chosen]) if wanted else self

    def metered(self, meter: Meter, phase: str) -> "Contents":
        """The same, for one pass that reports its rows."""
        advance = meter(phase, sum(table.count for table in self.tables))

        def watched(table: TableRows) -> TableRows:
            def batches() -> Iterator[RowBatch]:
                for batch in table.batches():
                    yield batch
                    advance(len(batch))

            return replace(table, batches=batches)

        return replace(self, tables=[watched(table) for table in self.tables])


@dataclass(frozen=True)
class Hints:
    """What a file from another program does not say about its tables."""

    existing: Mapping[str, TableSchema] = field(default_factory=dict)
    """The destination's tables. Rows that fit one of them take its schema."""
    dense: Sequence[str] = ()
    """Patterns for the keys of matrices that are not embedding tables."""
    name: str | None = None
    id_column: str | None = None
    values_column: str | None = None
    dtype: DType | None = None
