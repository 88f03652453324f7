"""`LinearIndex`: between a TBE's linear indices and (table, global row id).

A TBE numbers the rows of all its tables in one run, table after table. Each of those tables may be
a shard, which starts at some row and column of the table that the server knows.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from ps_core.arrays import MAX_ID, Ids, as_ids
from ps_core.errors import InvalidInputError
from ps_core.names import check_name

PADDING = -1


@dataclass(frozen=True)
class Segment:
    """One of the TBE's tables."""

    name: str
    start: int
    """Its first linear index."""
    size: int
    offset: int
    """The global id of its first row."""
    dim: int | None
    """How many leading values of a padded row are its own. None means all."""
    column: int | None
    """Where its values start in the whole row. None means that they are the whole row."""
    shape: tuple[int, int] | None
    """Of the whole table, if known."""


class LinearIndex:
    """`table_sizes` has a size for each table, or is cumulative: `[0, n0, n0 + n1, ...]`."""

    def __init__(
        self,
        table_names: Sequence[str],
        table_offsets: Sequence[int],
        table_sizes: Sequence[int],
        *,
        table_dims: Sequence[int] | None = None,
        table_shapes: Sequence[tuple[int, int]] | None = None,
        column_offsets: Sequence[int] | None = None,
    ) -> None:
        if isinstance(table_names, str) or not len(table_names):
            raise InvalidInputError(f"table_names must be a list of names, not {table_names!r}")
        count = len(table_names)
        edges = _edges(as_ids(table_sizes, "table_sizes").tolist(), count)
        offsets = _one_each(table_offsets, count, "table_offsets")
        dims = _one_each(table_dims, count, "table_dims")
        columns = _one_each(column_offsets, count, "column_offsets")
        shapes = _shapes(table_shapes, count)
        self.segments = tuple(
            Segment(check_name(name, "table"), start, stop - start, *rest)
            for name, (start, stop), *rest in zip(
                table_names, pairwise(edges), offsets, dims, columns, shapes, strict=True
            )
        )
        self.by_name: dict[str, list[Segment]] = {}
        for segment in self.segments:
            _check(segment)
            self.by_name.setdefault(segment.name, []).append(segment)
        for segments in self.by_name.values():
            _check_together(segments)
        self._edges = np.array(edges, np.int64)
        self._offsets = np.array(offsets, np.int64)

    def __len__(self) -> int:
        return int(self._edges[-1])

    def locate(self, indices: Any) -> tuple[Ids, Ids]:
        """Each index's position in `segments`, and its global id. Padding gets -1 for both."""
        indices = as_ids(indices, "indices")
        stray = (indices < PADDING) | (indices >= len(self))
        if stray.any():
            raise InvalidInputError(
                f"linear index {indices[stray][0]} is out of range: the tables have {len(self)} "
                "rows in all, and only -1 is padding; check table_sizes"
            )
        tables = np.searchsorted(self._edges, indices, side="right") - 1
        ids = indices - self._edges[tables] + self._offsets[tables]
        return tables, np.where(tables < 0, PADDING, ids)

    def split(self, indices: Any) -> Iterator[tuple[Segment, Ids, Ids]]:
        """For each table that occurs: its segment, its positions in `indices`, and its global ids.

        Positions keep their order and padding is left out. A bad index raises before any result.
        """
        tables, ids = self.locate(indices)
        narrow = len(self.segments) < 1 << 15  # NumPy sorts 16-bit keys by radix
        order = np.argsort(tables.astype(np.int16) if narrow else tables, kind="stable")
        ends = np.cumsum(np.bincount(tables + 1))
        groups = ((t, order[ends[t] : ends[t + 1]]) for t in np.flatnonzero(np.diff(ends)))
        return ((self.segments[t], positions, ids[positions]) for t, positions in groups)


def _edges(sizes: list[int], count: int) -> list[int]:
    if len(sizes) == count:
        sizes = [0, *np.cumsum(sizes, dtype=object)]
    elif len(sizes) != count + 1:
        raise InvalidInputError(
            f"{count} tables need {count} table_sizes, or {count + 1} cumulative ones, "
            f"not {len(sizes)}"
        )
    if sizes[0] or sizes[-1] > MAX_ID or any(low > high for low, high in pairwise(sizes)):
        raise InvalidInputError(
            "table_sizes must not be negative, nor add up to 2^63; "
            "cumulative ones start at 0 and never fall"
        )
    return sizes


def _one_each(values: Sequence[int] | None, count: int, what: str) -> list[Any]:
    if values is None and what != "table_offsets":
        return [None] * count
    numbers: list[int] = as_ids(values, what).tolist()
    if len(numbers) != count:
        raise InvalidInputError(f"{count} tables need {count} {what}, not {len(numbers)}")
    return numbers


def _shapes(shapes: Sequence[tuple[int, int]] | None, count: int) -> list[Any]:
    if shapes is None:
        return [None] * count
    if len(shapes) != count or any(np.shape(shape) != (2,) for shape in shapes):
        raise InvalidInputError(f"{count} tables need {count} table_shapes, each (rows, columns)")
    return [tuple(as_ids(shape, "table_shapes").tolist()) for shape in shapes]


def _check(segment: Segment) -> None:
    stop = segment.offset + segment.size
    rows, dim = segment.shape or (None, None)
    if stop - 1 > MAX_ID:
        problem = "its ids pass 2^63-1; lower its offset or size"
    elif segment.dim is not None and segment.dim < 1:
        problem = f"its dim must be positive, not {segment.dim}"
    elif segment.column is not None and (segment.column < 0 or segment.dim is None):
        problem = "column_offsets must not be negative, and need table_dims"
    elif rows is not None and (segment.offset < 0 or stop > rows):
        problem = f"rows {segment.offset} to {stop} do not fit the {rows} of its table_shapes"
    elif dim is not None and (segment.column or 0) + (segment.dim or dim) > dim:
        problem = f"its columns do not fit the {dim} of its table_shapes"
    else:
        return
    raise InvalidInputError(f"table {segment.name!r}: {problem}")


def _check_together(segments: list[Segment]) -> None:
    """Shards of one table must agree on its shape, and not overlap."""
    name = segments[0].name
    if len(segments) > 1 and segments[0].column is None:
        raise InvalidInputError(
            f"table {name!r} is named {len(segments)} times; if these are column shards of one "
            "table, give column_offsets and table_dims"
        )
    if len({segment.shape for segment in segments}) > 1:
        raise InvalidInputError(f"table {name!r} is given different table_shapes")
    boxes = np.array(
        [(s.offset, s.offset + s.size - 1, s.column or 0, (s.column or 0) + (s.dim or 1) - 1)
         for s in segments if s.size],
        np.int64,
    )  # fmt: skip
    for i, (top, bottom, left, right) in enumerate(boxes[:-1], 1):
        tops, bottoms, lefts, rights = boxes[i:].T
        if ((tops <= bottom) & (top <= bottoms) & (lefts <= right) & (left <= rights)).any():
            raise InvalidInputError(
                f"two shards of table {name!r} overlap; check table_offsets and column_offsets"
            )
