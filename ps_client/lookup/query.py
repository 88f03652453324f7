"""What one read asks of many tables, in flat arrays, and its division by size and by shard."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ps_core import limits, names
from ps_core.arrays import NO_IDS, Array, Ids, Mask, as_array, as_ids
from ps_core.errors import InvalidInputError
from ps_core.placement import Placement

CALL_BYTES = 8 * limits.MIB
"""One call's rows before encoding: a quarter of a shard's limit, so that other reads get a turn."""

_NO_WEIGHTS = np.empty(0, np.float32)


@dataclass(eq=False)
class Query:
    """As in a `LookupRequest`. It is pooled unless `bags` is empty."""

    tables: list[str]
    counts: list[int]
    ids: Ids
    bags: list[int] = field(default_factory=list)
    lengths: Ids = field(default_factory=lambda: NO_IDS)
    weights: Array = field(default_factory=lambda: _NO_WEIGHTS)

    @staticmethod
    def of_rows(wanted: Mapping[str, Any]) -> "Query":
        tables = _table_names(wanted, "ids")
        return Query(tables, *_joined(list(wanted.values()), "ids"))

    @staticmethod
    def of_bags(wanted: Mapping[str, Sequence[Any]], include_last_offset: bool) -> "Query":
        tables = _table_names(wanted, "(ids, offsets)")
        for table, given in wanted.items():
            if not isinstance(given, tuple | list) or len(given) not in (2, 3):
                raise InvalidInputError(
                    f"table {table!r}: give (ids, offsets) or (ids, offsets, weights)"
                )
        counts, ids = _joined([given[0] for given in wanted.values()], "ids")
        sizes, offsets = _joined([given[1] for given in wanted.values()], "offsets")
        bags = [size - include_last_offset for size in sizes]
        lengths, wrong = _lengths(offsets, sizes, counts, include_last_offset)
        if wrong.any():
            table, count = tables[wrong.argmax()], counts[wrong.argmax()]
            raise InvalidInputError(
                f"table {table!r}: offsets must begin at 0, never fall, and "
                f"{'end at' if include_last_offset else 'not pass'} {count}, the number of its ids"
            )
        weights = [given[2] if len(given) > 2 else None for given in wanted.values()]
        query = Query(tables, counts, ids, bags, lengths)
        if any(each is not None for each in weights):
            query.weights = np.concatenate(list(map(_weights, tables, weights, counts)))
        return query

    @property
    def rows(self) -> list[int]:
        """How many rows each table has in the answer."""
        return self.bags or self.counts

    def size(self, row_bytes: Sequence[int]) -> int:
        """The bytes that its rows take, or its sums if those are more."""
        most = map(max, self.counts, self.bags) if self.bags else self.counts
        return sum(map(int.__mul__, most, row_bytes))

    def is_one_call(self, size: int) -> bool:
        return size <= CALL_BYTES and len(self.tables) <= limits.LOOKUP_TABLES

    def pieces(self, row_bytes: Sequence[int]) -> Iterator["Piece"]:
        """Consecutive parts that are one call each. A table, or even a bag, may be cut."""
        ends = np.cumsum(self.lengths)
        piece, room = Piece(0, 0, 0, Query([], [], NO_IDS)), CALL_BYTES
        at = row = last_id = last_row = 0
        for index, (table, size) in enumerate(zip(self.tables, row_bytes, strict=True)):
            last_id, last_row = last_id + self.counts[index], last_row + self.rows[index]
            while True:
                if room < size or len(piece.query.tables) == limits.LOOKUP_TABLES:
                    yield self._filled(piece, ends)
                    piece, room = Piece(index, at, row, Query([], [], NO_IDS)), CALL_BYTES
                most = room // size
                stop, done = min(at + most, last_id), min(row + most, last_row)
                begun = done
                if self.bags and done > row:
                    stop = min(stop, int(ends[done - 1]))
                    whole = max(int(np.searchsorted(ends, stop, side="right")), row)
                    begun, done = min(whole + 1, done), min(whole, done)
                piece.query.tables.append(table)
                piece.query.counts.append(stop - at)
                piece.query.bags += [begun - row] if self.bags else []
                room -= size * max(stop - at, begun - row)
                at, row = stop, done
                if row == last_row:
                    break
        yield self._filled(piece, ends)

    def _filled(self, piece: "Piece", ends: Ids) -> "Piece":
        query, start = piece.query, piece.first_id
        stop, bags = start + sum(query.counts), sum(query.bags)
        query.ids, query.weights = self.ids[start:stop], self.weights[start:stop]
        query.lengths = np.diff(ends[piece.first_row :][:bags].clip(start, stop), prepend=start)
        return piece

    def shares(self, placement: Placement) -> list[tuple[Ids | slice, "Query"]]:
        """For each shard, where its ids are, and the same tables and bags with only those."""
        if len(placement) == 1:
            return [(slice(None), self)]
        starts, ends = np.cumsum([0, *self.counts]), np.cumsum(np.append(0, self.lengths))
        shares: list[tuple[Ids | slice, Query]] = []
        for positions in placement.split(self.ids):
            assert not isinstance(positions, slice)
            counts, lengths = (np.diff(positions.searchsorted(each)) for each in (starts, ends))
            weights = self.weights[positions] if len(self.weights) else self.weights
            ids = self.ids[positions]
            shares.append(
                (positions, Query(self.tables, counts.tolist(), ids, self.bags, lengths, weights))
            )
        return shares


class Piece(NamedTuple):
    """Part of a query, and where in the whole it begins."""

    first_table: int
    first_id: int
    first_row: int
    query: Query


def _table_names(wanted: Mapping[str, Any], values: str) -> list[str]:
    if not isinstance(wanted, Mapping):
        raise InvalidInputError(
            f"give a dict from table names to {values}, not a {type(wanted).__name__}"
        )
    return list(_checked(tuple(wanted)))


@functools.lru_cache(64)
def _checked(tables: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(names.check_name(table, "table") for table in tables)


def _joined(vectors: list[Any], what: str) -> tuple[list[int], Ids]:
    """The length of each vector, and all their values in one new array."""
    if not all(type(v) is np.ndarray and v.dtype is NO_IDS.dtype and v.ndim == 1 for v in vectors):
        vectors = [as_ids(vector, what) for vector in vectors]
    return list(map(len, vectors)), np.concatenate([NO_IDS, *vectors])


def _lengths(offsets: Ids, sizes: list[int], counts: list[int], has_last: bool) -> tuple[Ids, Mask]:
    """The length of every bag, and which tables have bad offsets. Each has `sizes` offsets."""
    size, count = np.array([sizes, counts], np.int64)
    ends, given = size.cumsum(), size > 0
    last = ends[given] - 1
    following = np.empty_like(offsets)
    following[:-1], following[last] = offsets[1:], count[given]
    lengths = following - offsets
    wrong = (count > 0) | has_last  # which stands for a table that has no offset
    wrong[given] = (offsets[(ends - size)[given]] != 0) | (has_last & (lengths[last] != 0))
    wrong[ends.searchsorted((following < offsets).nonzero()[0], side="right")] = True
    return np.delete(lengths, last) if has_last else lengths, wrong


def _weights(table: str, given: Any, count: int) -> Array:
    weights = np.ones(count) if given is None else as_array(given)
    if weights.shape != (count,) or not np.can_cast(weights.dtype, np.float32, "same_kind"):
        raise InvalidInputError(
            f"table {table!r}: give a number as the weight of each of its {count} ids, not "
            f"{weights.dtype} of shape {weights.shape}"
        )
    return weights.astype(np.float32, copy=False)
