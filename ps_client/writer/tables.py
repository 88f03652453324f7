"""The tables that a writer holds, and the lanes in which their changes travel."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from ps_client.row_source import RowSource
from ps_core import limits
from ps_core.arrays import NO_IDS, Ids, distinct, finite_rows, last_of_each
from ps_core.batch import RowBatch
from ps_core.errors import InvalidInputError, NonFiniteError
from ps_core.schema import Columns, TableSchema

PIECE_BYTES = limits.BATCH_BYTES // 2
"""The most of one table that is read, copied or spilled at a time."""
_MAX_REFUSED = 1 << 20


@dataclass(eq=False)
class HeldTable:
    schema: TableSchema
    declared: bool
    """The schema is ours to impose, not one that we read from the server."""
    lanes: list["Lane"] = field(default_factory=list)
    granted: bool = False
    """Some shard has granted the writer's claim on the table."""
    replacing: bool = False
    """It was declared with `replace`, and more of its rows may yet be put."""

    @property
    def sources(self) -> list["Lane"]:
        return [lane for lane in self.lanes if lane.source]

    @property
    def has_every_row(self) -> bool:
        """True of tensors. Other sources may create each row when it is first used."""
        return {getattr(lane.source, "has_every_row", False) for lane in self.lanes} == {True}

    def lane_for(self, columns: Columns) -> "Lane":
        """The lane for rows that are handed over. Lanes never overlap, so they need no order."""
        for lane in self.lanes:
            if lane.columns == columns and not lane.source:
                return lane
            if lane.source or (lane.columns[0] < columns[1] and columns[0] < lane.columns[1]):
                raise InvalidInputError(
                    f"this writer already sends columns {lane.columns} of {self.schema.name!r}"
                    f"{' from a source' if lane.source else ''}; keep to one way of slicing it"
                )
        self.lanes.append(Lane(self, columns))
        return self.lanes[-1]


@dataclass(eq=False)
class Lane:
    """The route of some columns of a table, which are read from a source or handed over by row."""

    table: HeldTable
    columns: Columns
    source: RowSource | None = None
    refused: Ids = field(default_factory=lambda: NO_IDS)
    """Ids whose newest values were not finite."""
    overflowed: bool = False
    """Too many ids were refused to remember, so only a full send can show them mended."""

    @property
    def rows_per_piece(self) -> int:
        """A column slice counts as an entire row, since that is what the server stores and logs."""
        return max(PIECE_BYTES // self.table.schema.row_bytes, 1)

    def note_refusals(self, sent: RowBatch, withheld: Ids) -> None:
        if len(self.refused):
            mended = np.isin(self.refused, np.concatenate((sent.ids, sent.deleted)))
            self.refused = self.refused[~mended]
        if len(withheld):
            refused = distinct(np.concatenate((self.refused, withheld)))
            self.overflowed |= len(refused) > _MAX_REFUSED
            self.refused = refused[:_MAX_REFUSED]


def screen(schema: TableSchema, batch: RowBatch) -> tuple[RowBatch, Ids]:
    """The finite rows, and the ids whose last row is not.

    The server checks too. But here, a bad row cannot overwrite a good one that is still waiting.
    """
    finite = finite_rows(batch.rows) if schema.refuses_non_finite else None
    if finite is None:
        return batch, NO_IDS
    last = last_of_each(batch.ids)
    return batch.take(finite, batch.deleted), batch.ids[last[~finite[last]]]


def non_finite_error(tables: Iterable[HeldTable]) -> NonFiniteError | None:
    """Names the rows whose newest values have been left out, if there are any."""
    refused: dict[str, list[int]] = {}
    for table in tables:
        for lane in table.lanes:
            if len(lane.refused) or lane.overflowed:
                name = table.schema.name
                refused[name] = sorted({*refused.get(name, ()), *lane.refused[:1000].tolist()})
    if not refused:
        return None
    where = "; ".join(
        f"table {name!r}, ids {', '.join(map(str, ids[:8]))}{', ...' * (len(ids) > 8)}"
        for name, ids in list(refused.items())[:5]
    )
    return NonFiniteError(
        f"rows hold NaN or infinity, so the server keeps their last good values ({where}); "
        "write finite values, or give the table allow_non_finite=True",
        refused,
    )
