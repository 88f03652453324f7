"""`Slices`: whole rows that keep the optimizer state of each of their column slices."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from ps_core.batch import RowBatch
from ps_core.schema import Columns, StateField, TableSchema


@dataclass(frozen=True)
class Slices:
    """Under column-wise sharding, state such as row-wise Adagrad's has one value for each slice.

    A server gives their mean for a whole row, from which training cannot go on exactly. So an exact
    copy keeps each value under a name of its own: `sum:0` and `sum:32` for the field `sum`.
    """

    schema: TableSchema
    starts: tuple[int, ...] = ()
    """Where the second and later slices begin. Empty if no state is kept per row."""

    @staticmethod
    def of(schema: TableSchema, starts: Iterable[int]) -> "Slices":
        matters = any(field.per_row for field in schema.state)
        return Slices(schema, tuple(sorted(starts)) if matters else ())

    @property
    def columns(self) -> list[Columns]:
        return list(pairwise((0, *self.starts, self.schema.dim)))

    @cached_property
    def state(self) -> dict[str, StateField]:
        """The state that such rows have, by its name in them."""
        return {
            self.state_name(field, start): field
            for field in self.schema.state
            for start, _ in self.columns
        }

    def state_name(self, field: StateField, column: int) -> str:
        return f"{field.name}:{column}" if field.per_row and self.starts else field.name

    def split(self, batch: RowBatch) -> Iterator[RowBatch]:
        """The batch slice by slice, as a writer takes it."""
        return (self.take(batch, each) for each in self.columns) if self.starts else iter([batch])

    def take(self, batch: RowBatch, columns: Columns) -> RowBatch:
        """Some columns. State that is kept per row is averaged over the slices that they span."""
        start, stop = columns
        spanned = [
            (a, min(b, stop) - max(a, start)) for a, b in self.columns if a < stop and b > start
        ]
        state = {}
        for field in self.schema.state:
            values = [batch.state[self.state_name(field, first)] for first, _ in spanned]
            if not field.per_row:
                state[field.name] = values[0][:, start:stop]
            elif len(values) == 1:
                state[field.name] = values[0]
            else:
                mean = np.average(values, axis=0, weights=[width for _, width in spanned])
                state[field.name] = mean.astype(field.dtype)
        return replace(batch, rows=batch.rows[:, start:stop], state=state, column=start)
