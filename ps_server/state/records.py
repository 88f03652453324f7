"""A row as it is stored: the same bytes in the log, in the hot rows and in RocksDB.

A record is its layout's number, its writer's stamp, a step for each column slice, the raw id, the
values and the optimizer state. Records are handled in bulk, as the rows of a uint8 matrix. The log
may also hold a column slice alone, as a record of only those columns.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ps_core import wire
from ps_core.arrays import MIN_ID, NO_IDS, Array, DType, Ids, Mask
from ps_core.batch import RowBatch
from ps_core.errors import UnavailableError
from ps_core.schema import NO_RAW_ID, Columns
from ps_server.v1 import store_pb2

Records = NDArray[np.uint8]

MISSING = MIN_ID
"""The step of a slice that has not been written. Being the lowest, it survives a `min`."""
UNREAD = MISSING + 1
"""In the hot rows only, the step of a slice whose values have been left in RocksDB."""


def gather(buffer: Records, offsets: Ids, size: int) -> Records:
    """The `size` bytes at each offset of a flat buffer."""
    if not len(offsets):
        return np.empty((0, size), np.uint8)
    return _windows(buffer, size)[offsets].view(np.uint8).reshape(-1, size)


def _windows(buffer: Records, size: int) -> Array:
    """Item `n` is the `size` bytes that begin at byte `n` of a flat buffer."""
    return np.ndarray((len(buffer) - size + 1,), f"V{size}", buffer, strides=(1,))


class Layout:
    """One arrangement of a table's records."""

    def __init__(self, number: int, dtype: DType, message: store_pb2.Layout) -> None:
        self.number = number
        self.boundaries = np.array(message.boundaries)
        self.state = tuple(map(wire.decode_field, message.state))
        self.raw_ids = message.raw_ids
        dim, slices = message.boundaries[-1], len(message.boundaries) - 1
        self.columns = (0, dim)
        members: list[Any] = [("layout", "<u4"), ("stamp", "<u4"), ("steps", "<i8", (slices,))]
        if self.raw_ids:
            members.append(("raw_id", "<i8"))
        members.append(("row", dtype, (dim,)))
        for field in self.state:
            members.append(
                (f"state.{field.name}", field.dtype, (slices if field.per_row else dim,))
            )
        self._struct = np.dtype(members)
        self.size = self._struct.itemsize
        self.row_start = 8 + 8 * slices + 8 * self.raw_ids
        self._dtype, self._message = dtype, message
        self._parts: dict[Columns, Part] = {}

    def fields(self, records: Records) -> Array:
        """A view by member name."""
        return records.view(self._struct)[:, 0]

    def blank(self, count: int) -> Records:
        """Records of which no slice is there."""
        records = np.zeros((count, self.size), np.uint8)
        fields = self.fields(records)
        fields["layout"], fields["steps"] = self.number, MISSING
        if self.raw_ids:
            fields["raw_id"] = NO_RAW_ID
        return records

    def fill(self, records: Records, batch: RowBatch, stamp: int) -> None:
        """Write the batch's columns, which begin and end at boundaries, into each row's record."""
        fields, columns, slices = self.fields(records), batch.columns, self._slices(batch.columns)
        fields["layout"], fields["stamp"] = self.number, stamp
        fields["steps"][:, slices] = batch.steps[:, None]
        fields["row"][:, slice(*columns)] = batch.rows
        if self.raw_ids:
            fields["raw_id"] = NO_RAW_ID if batch.raw_ids is None else batch.raw_ids
        for field in self.state:
            values = batch.state[field.name].reshape(len(batch), -1) if batch.state else 0
            fields[f"state.{field.name}"][:, slices if field.per_row else slice(*columns)] = values

    def part(self, columns: Columns) -> "Part":
        """The form of a slice that is stored alone. Its columns begin and end at boundaries."""
        if columns not in self._parts:
            slices = self._slices(columns)
            first, stop, _ = slices.indices(len(self.boundaries) - 1)
            boundaries = (self.boundaries[first : stop + 1] - columns[0]).tolist()
            message = store_pb2.Layout(boundaries=boundaries, state=self._message.state)
            narrow = Layout(self.number, self._dtype, message)
            starts = {"steps": first, "row": columns[0]}
            starts |= {f"state.{f.name}": first if f.per_row else columns[0] for f in self.state}
            spans = [(0, 0, 8)]
            for name, start in starts.items():
                (member, offset), (_, whole) = narrow._member(name), self._member(name)
                spans.append((whole + start * member.base.itemsize, offset, member.itemsize))
            self._parts[columns] = Part(narrow, spans)
        return self._parts[columns]

    def _member(self, name: str) -> tuple[DType, int]:
        assert self._struct.fields
        return self._struct.fields[name][:2]

    def steps_at(self, buffer: Records, offsets: Ids) -> Array:
        """The step of each slice, for the records that start at these offsets of a flat buffer."""
        return gather(buffer, offsets + 8, 8 * (len(self.boundaries) - 1)).view("<i8")

    def fill_unread(self, records: Records, stored: Callable[[Ids], Records]) -> bool:
        """Fill unread slices from the records that `stored` gives. False if no slice was unread."""
        unread = self.fields(records)["steps"] == UNREAD
        if not unread.any():
            return False
        partial = np.flatnonzero(unread.any(axis=1))
        older = stored(partial)
        for index in np.flatnonzero(unread.any(axis=0)):
            wanted = unread[partial, index]
            start, stop = self.boundaries[index : index + 2].tolist()
            for whole, _, size in self.part((start, stop)).spans[1:]:
                span = slice(whole, whole + size)
                records[partial[wanted], span] = older[wanted, span]
        return True

    def clear(self, records: Records, columns: Columns) -> Mask:
        """Mark these columns missing, and tell which records still have others."""
        steps = self.fields(records)["steps"]
        steps[:, self._slices(columns)] = MISSING
        return np.asarray((steps != MISSING).any(axis=1))

    def complete(self, records: Records, columns: Columns) -> Mask:
        steps = self.fields(records)["steps"][:, self._slices(columns)]
        return np.asarray(steps.min(axis=1) != MISSING)

    def to_batch(
        self, ids: Ids, records: Records, columns: Columns, *, with_state: bool = False
    ) -> RowBatch:
        """The records that have all of `columns`. The batch's arrays may be views."""
        complete = self.complete(records, columns)
        if not complete.all():
            ids, records = ids[complete], records[complete]
        fields = self.fields(records)
        state = {}
        for field in self.state if with_state else ():
            values = fields[f"state.{field.name}"]
            state[field.name] = (
                self._mean(values, columns) if field.per_row else values[:, slice(*columns)]
            )
        return RowBatch(
            ids,
            fields["row"][:, slice(*columns)],
            fields["steps"][:, self._slices(columns)].min(axis=1),
            state,
            np.ascontiguousarray(fields["raw_id"]) if self.raw_ids else None,
            column=columns[0],
        )

    def adopt(self, records: Records, older: "Layout") -> Records:
        """Rewrite records of an older layout, whose boundaries are among ours."""
        adopted = self.blank(len(records))
        old, new = older.fields(records), self.fields(adopted)
        parents = np.searchsorted(older.boundaries, self.boundaries[:-1], side="right") - 1
        new["stamp"], new["row"], new["steps"] = old["stamp"], old["row"], old["steps"][:, parents]
        if self.raw_ids and older.raw_ids:
            new["raw_id"] = old["raw_id"]
        for field in set(self.state) & set(older.state):
            values = old[f"state.{field.name}"]
            new[f"state.{field.name}"] = values[:, parents] if field.per_row else values
        return adopted

    def _slices(self, columns: Columns) -> slice:
        """The slices that overlap these columns."""
        if columns == self.columns:
            return slice(None)
        first = np.searchsorted(self.boundaries, columns[0], side="right") - 1
        return slice(first, np.searchsorted(self.boundaries, columns[1]))

    def _mean(self, values: Array, columns: Columns) -> Array:
        """Per-row state over some columns. Row-wise Adagrad's is a mean, so weigh it by width."""
        slices = self._slices(columns)
        values = values[:, slices]
        widths = np.diff(self.boundaries.clip(*columns))[slices]
        mean = np.average(values.astype(np.float64), axis=1, weights=widths).astype(values.dtype)
        return np.where((values == values[:, :1]).all(axis=1), values[:, 0], mean)


@dataclass(frozen=True)
class Part:
    """Records of some columns only, which bear the number of the whole records' layout."""

    layout: Layout
    spans: Sequence[tuple[int, int, int]]
    """For the header and each field: its offsets in a whole record and in ours, and its size."""

    def records(self, batch: RowBatch, stamp: int) -> Records:
        records = np.empty((len(batch), self.layout.size), np.uint8)
        self.layout.fill(records, replace(batch, column=0), stamp)
        return records

    def merge(self, records: Records, buffer: Records, offsets: Ids) -> None:
        """Write them into the whole records that start at these offsets of a flat buffer."""
        for whole, own, size in self.spans:
            values = records[:, own : own + size].view(f"V{size}")
            _windows(buffer, size)[offsets + whole] = values[:, 0]


@dataclass(frozen=True)
class Space:
    """A range of keys and the layouts of its records: a table's rows, or its raw-id index."""

    id: int
    layouts: Sequence[Layout]

    @property
    def layout(self) -> Layout:
        return self.layouts[-1]

    def decode(self, buffer: Records, offsets: Ids) -> Records:
        """Copy out the records that start at `offsets`, all in the newest layout."""
        newest = self.layout
        if offsets.max(initial=0) + newest.size <= len(buffer):  # as it is if all are the newest
            records = gather(buffer, offsets, newest.size)
            if (newest.fields(records)["layout"] == newest.number).all():
                return records
        numbers = gather(buffer, offsets, 4).view("<u4")[:, 0]
        if numbers.max(initial=0) > self.layout.number:
            raise UnavailableError("the table's layout changed during the read; try again")
        records = np.empty((len(offsets), self.layout.size), np.uint8)
        for number in np.unique(numbers):
            older, chosen = self.layouts[number], numbers == number
            records[chosen] = self.layout.adopt(gather(buffer, offsets[chosen], older.size), older)
        return records

    def with_blanks(self, found: Mask, values: list[bytes]) -> Records:
        """The records of these stored values, with a blank one wherever nothing was found."""
        records = self.layout.blank(len(found))
        records[found] = self.decode_values(values)
        return records

    def decode_values(self, values: Sequence[bytes]) -> Records:
        stored, newest = np.frombuffer(bytearray().join(values), np.uint8), self.layout
        if len(stored) == len(values) * newest.size:
            records = stored.reshape(-1, newest.size)
            if (newest.fields(records)["layout"] == newest.number).all():
                return records
        sizes = np.fromiter(map(len, values), np.int64, len(values))
        return self.decode(stored, np.cumsum(sizes) - sizes)


@dataclass(frozen=True)
class Block:
    """Records to store in one space, and then ids to delete from it."""

    space: int
    ids: Ids
    records: Records
    deleted: Ids
    columns: Columns | None = None
    """If set, the records are a `Part` of the newest layout. The ids are then distinct."""
    whole_size: int = 0
    """If `columns` is set, the size of a whole record."""
    unlogged: bool = False
    """The log is not given its rows, so the block is empty when it is read back from there."""

    @property
    def is_whole_in_log(self) -> bool:
        return not (self.columns or self.unlogged)

    @staticmethod
    def deleting(space: int, ids: Ids) -> "Block":
        return Block(space, NO_IDS, np.empty((0, 0), np.uint8), ids)
