"""`RowBatch`, the one type that carries rows from the trainer to a follower."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ps_core.arrays import NO_IDS, Array, Ids, Mask, last_of_each
from ps_core.errors import InvalidInputError
from ps_core.schema import Columns, TableSchema


@dataclass(frozen=True, eq=False)
class RowBatch:
    """Rows of one table, column by column, and ids to delete once those rows are applied.

    Arrays that come from a server may be read-only.
    """

    ids: Ids
    rows: Array
    """One row for each id: the table's columns from `column` on."""
    steps: Ids
    state: dict[str, Array] = field(default_factory=dict)
    raw_ids: Ids | None = None
    deleted: Ids = field(default_factory=lambda: NO_IDS)
    column: int = 0

    @staticmethod
    def empty(schema: TableSchema, columns: Columns | None = None) -> "RowBatch":
        """No rows, but every array that the schema has."""
        start, stop = schema.check_columns(columns)
        return RowBatch(
            NO_IDS,
            np.empty((0, stop - start), schema.dtype),
            NO_IDS,
            {f.name: np.empty(f.shape(0, stop - start), f.dtype) for f in schema.state},
            NO_IDS if schema.raw_ids else None,
            column=start,
        )

    @staticmethod
    def concat(batches: Sequence["RowBatch"]) -> "RowBatch":
        """Join batches that have the same arrays and columns."""
        first = batches[0]
        if len(batches) == 1:
            return first
        raw_ids = [batch.raw_ids for batch in batches if batch.raw_ids is not None]
        return RowBatch(
            np.concatenate([batch.ids for batch in batches]),
            np.concatenate([batch.rows for batch in batches]),
            np.concatenate([batch.steps for batch in batches]),
            {name: np.concatenate([b.state[name] for b in batches]) for name in first.state},
            np.concatenate(raw_ids) if raw_ids else None,
            np.concatenate([batch.deleted for batch in batches]),
            first.column,
        )

    @staticmethod
    def coalesce(batches: Sequence["RowBatch"]) -> "RowBatch":
        """The net effect of applying `batches` in order, with each id once."""
        parts = [part for batch in batches for part in (batch.ids, batch.deleted)]
        ids = np.concatenate(parts)
        last = last_of_each(ids)
        if len(last) == len(ids):
            return RowBatch.concat(batches)
        is_row = np.repeat(np.resize([True, False], len(parts)), [len(part) for part in parts])
        kept = (np.cumsum(is_row) - 1)[last[is_row[last]]]
        return RowBatch.concat(batches).take(kept, deleted=ids[last[~is_row[last]]])

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def columns(self) -> Columns:
        return self.column, self.column + self.rows.shape[1]

    @property
    def nbytes(self) -> int:
        arrays = (self.ids, self.rows, self.steps, self.deleted, *self.state.values())
        return sum(a.nbytes for a in arrays) + (0 if self.raw_ids is None else self.raw_ids.nbytes)

    def take(self, index: Ids | Mask | slice, deleted: Ids = NO_IDS) -> "RowBatch":
        """Some of the rows, with `deleted` in place of this batch's deletes."""
        return RowBatch(
            self.ids[index],
            self.rows[index],
            self.steps[index],
            {name: values[index] for name, values in self.state.items()},
            None if self.raw_ids is None else self.raw_ids[index],
            deleted,
            self.column,
        )

    def pieces(self, count: int) -> Iterator["RowBatch"]:
        """Views of at most `count` ids each, to be applied in order."""
        if 0 < len(self) + len(self.deleted) <= count:
            yield self
            return
        for start in range(0, len(self), count):
            yield self.take(slice(start, start + count))
        for start in range(0, len(self.deleted), count):
            yield self.take(slice(0), self.deleted[start : start + count])

    def copy(self) -> "RowBatch":
        return RowBatch(
            self.ids.copy(),
            self.rows.copy(),
            self.steps.copy(),
            {name: values.copy() for name, values in self.state.items()},
            None if self.raw_ids is None else self.raw_ids.copy(),
            self.deleted.copy(),
            self.column,
        )

    def without_state(self) -> "RowBatch":
        return replace(self, state={})

    def check(self, schema: TableSchema) -> None:
        """Raise unless this batch can be written to a table of that schema."""
        if problem := self._problem(schema):
            raise InvalidInputError(f"table {schema.name!r}: {problem}")
        schema.check_columns(self.columns)
        schema.check_ids(self.ids)
        schema.check_ids(self.deleted)

    def _problem(self, schema: TableSchema) -> str | None:
        count = len(self.ids)
        if self.rows.ndim != 2 or len(self.rows) != count:
            return f"{count} ids need rows of shape ({count}, {schema.dim}), not {self.rows.shape}"
        if self.rows.dtype != schema.dtype:
            return f"its rows are {schema.dtype}, but these are {self.rows.dtype}; convert them"
        if self.steps.shape != (count,) or (count and self.steps.min() < 0):
            return "give one step for all ids or one for each, and none below 0"
        if self.raw_ids is not None and not (schema.raw_ids and self.raw_ids.shape == (count,)):
            return "raw ids need a table created with raw_ids=True, and one for each id"
        given = {name: (values.dtype, values.shape) for name, values in self.state.items()}
        wanted = {f.name: (f.dtype, f.shape(count, self.rows.shape[1])) for f in schema.state}
        if given and given != wanted:
            return f"its optimizer state for these rows is {wanted}, not {given}"
        return None
