"""Decoding the answers to a `Query`, and joining those of several shards or calls.

Small NumPy calls for each table would cost more than the rows do. So neighbouring tables whose rows
look alike, as all of a DLRM's do, are handled as one matrix.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from ps_client.lookup.query import Piece, Query
from ps_core import framing, wire
from ps_core.arrays import NO_IDS, Array, DType, Ids
from ps_core.errors import NotReadyError
from ps_core.quantize import Encoding, decode_rows, encoded_row
from ps_core.schema import NO_RAW_ID, TableInfo
from ps_core.v1 import data_pb2
from ps_core.v1 import service_pb2 as rpc

KNOWN_HEADS = 256
"""How many decoded heads are cached. Each snapshot has its own, and a shard keeps 256 open."""

_FLOAT32 = np.dtype(np.float32)
_ARRAYS = [
    rpc.LookupResponse.DESCRIPTOR.fields_by_name[name].number
    for name in ("values", "missing", "overflowed", "steps", "raw_ids")
]
"""The numbers of the array fields, in the order in which they begin an answer."""


class Reply:
    """One shard's `LookupResponse`, with its values left where gRPC put them."""

    def __init__(self, data: bytes) -> None:
        self.values, missing, overflowed, steps, raw_ids, rest = framing.split(_ARRAYS, data)
        self.missing = _positions(missing) if missing else NO_IDS
        self.overflowed = _positions(overflowed) if overflowed else NO_IDS
        self.steps = np.frombuffer(bytes(steps), np.int64)  # the copy is aligned
        self.raw_ids = np.frombuffer(bytes(raw_ids), np.int64) if raw_ids else NO_IDS
        self.head = bytes(rest)
        """Its tables and its snapshot, which seldom change and so are seldom decoded."""


def _positions(data: memoryview) -> Ids:
    return np.frombuffer(data, np.uint32).astype(np.int64)


class _Group(NamedTuple):
    """Tables `first` up to `stop`, whose matrices join without padding."""

    first: int
    stop: int
    dtype: DType
    width: int
    encoding: Encoding
    dim: int


@dataclass(frozen=True)
class Outline:
    """All of an answer but its rows."""

    heads: list[rpc.LookupResponse]
    """The head of each shard that was asked."""
    tables: list[TableInfo]
    encodings: list[Encoding]
    row_bytes: list[int]
    """The most that an exact row, or a pooled one, takes with its id."""
    groups: list[_Group]


@functools.lru_cache(KNOWN_HEADS)
def outline_of(shards: tuple[bytes, ...], encoding: Encoding, pooled: bool) -> Outline:
    """Decode and join the `Reply.head` of each shard."""
    heads = list(map(rpc.LookupResponse.FromString, shards))
    serialized = (map(data_pb2.Table.SerializeToString, head.tables) for head in heads)
    tables = [_table(*parts) for parts in zip(*serialized, strict=True)]
    encodings: list[Encoding] = [encoding if t.kind == "embedding" else "exact" for t in tables]
    groups: list[_Group] = []
    for index, (table, used) in enumerate(zip(tables, encodings, strict=True)):
        dtype, width = encoded_row(_FLOAT32 if pooled else table.dtype, table.dim, used)
        alike = groups and groups[-1][2:] == (dtype, width, used, table.dim)
        first = groups.pop().first if alike and not dtype.itemsize * width % 8 else index
        groups.append(_Group(first, index + 1, dtype, width, used, table.dim))
    row_bytes = [table.dim * max(table.dtype.itemsize, 4) + 16 for table in tables]
    return Outline(heads, tables, encodings, row_bytes, groups)


def same_rows(one: data_pb2.Table, other: data_pb2.Table) -> bool:
    a, b = one.schema, other.schema
    return (a.dim, a.dtype, a.kind) == (b.dim, b.dtype, b.kind)


@functools.lru_cache(4096)
def _table(*shards: bytes) -> TableInfo:
    parts = list(map(data_pb2.Table.FromString, shards))
    if not all(same_rows(parts[0], part) for part in parts[1:]):
        raise NotReadyError(
            f"table {parts[0].schema.name!r} differs between shards, as it does while it is "
            "re-created; read again"
        )
    return wire.decode_table(*parts)


@dataclass(eq=False)
class Answer:
    """The answer to an entire query. Pooled rows are decoded, and have no steps or raw ids."""

    outline: Outline
    rows: list[Array]
    missing: Ids
    overflowed: Ids
    steps: Ids
    raw_ids: Ids

    @staticmethod
    def of_shards(
        query: Query, encoding: Encoding, shares: Sequence[tuple[Ids | slice, Query, Reply]]
    ) -> "Answer":
        pooled, replies = bool(query.bags), [reply for *_, reply in shares]
        outline = outline_of(tuple([reply.head for reply in replies]), encoding, pooled)
        starts = list(accumulate(query.rows, initial=0))
        matrices = [_matrices(outline, share, reply) for _, share, reply in shares]
        only = replies[0]
        answer = Answer(outline, [], only.missing, only.overflowed, only.steps, only.raw_ids)
        if len(shares) > 1:
            answer._interleave(len(query.ids), pooled, shares)
        for group, *parts in zip(outline.groups, *matrices, strict=True):
            bounds = starts[group.first : group.stop + 1]
            if pooled:
                decoded = (decode_rows(part, group.encoding, group.dim) for part in parts)
                matrix = functools.reduce(np.ndarray.__iadd__, decoded)
            elif len(parts) == 1:
                matrix = parts[0].copy()  # which is aligned, and the caller's to change
            else:
                matrix = np.empty((bounds[-1] - bounds[0], group.width), group.dtype)
                for (positions, *_), part in zip(shares, parts, strict=True):
                    assert not isinstance(positions, slice)
                    here = positions[positions.searchsorted(bounds[0]) :][: len(part)]
                    _whole_rows(matrix)[here - bounds[0]] = _whole_rows(part)
            base = bounds[0]
            answer.rows += [matrix[a - base : b - base] for a, b in pairwise(bounds)]
        return answer

    def _interleave(
        self, count: int, pooled: bool, shares: Sequence[tuple[Ids | slice, Query, Reply]]
    ) -> None:
        self.steps = NO_IDS if pooled else np.empty(count, np.int64)
        has_raw_ids = not pooled and any(table.raw_ids for table in self.outline.tables)
        self.raw_ids = np.full(count, NO_RAW_ID) if has_raw_ids else NO_IDS
        missing, overflowed = [], []
        for positions, _, reply in shares:
            assert not isinstance(positions, slice)
            missing.append(positions[reply.missing])
            overflowed.append(reply.overflowed if pooled else positions[reply.overflowed])
            for ours, theirs in ((self.steps, reply.steps), (self.raw_ids, reply.raw_ids)):
                if len(ours) and len(theirs):
                    ours[positions] = theirs
        self.missing = np.sort(np.concatenate(missing))
        self.overflowed = np.sort(np.concatenate(overflowed))

    @staticmethod
    def blank(query: Query, outline: Outline) -> "Answer":
        """An answer of the right shape, which `add` fills piece by piece."""
        pooled = bool(query.bags)
        rows = [
            np.zeros((count, group.dim), _FLOAT32)
            if pooled
            else np.empty((count, group.width), group.dtype)
            for group in outline.groups
            for count in query.rows[group.first : group.stop]
        ]
        count = 0 if pooled else len(query.ids)
        raw_ids = np.full(count if any(t.raw_ids for t in outline.tables) else 0, NO_RAW_ID)
        return Answer(outline, rows, NO_IDS, NO_IDS, np.empty(count, np.int64), raw_ids)

    def add(self, whole: Query, piece: Piece, part: "Answer") -> None:
        at = piece.first_row - sum(whole.rows[: piece.first_table])
        for index, rows in enumerate(part.rows, piece.first_table):
            target, at = self.rows[index][at : at + len(rows)], 0
            target[:] = target + rows if whole.bags else rows
        self.missing = np.concatenate((self.missing, part.missing + piece.first_id))
        self.overflowed = np.concatenate((self.overflowed, part.overflowed + piece.first_row))
        for ours, theirs in ((self.steps, part.steps), (self.raw_ids, part.raw_ids)):
            if len(ours):
                ours[piece.first_id :][: len(theirs)] = theirs


def _matrices(outline: Outline, query: Query, reply: Reply) -> list[Array]:
    """A view of the reply's values for each group of tables."""
    matrices, at = [], 0
    for first, stop, dtype, width, *_ in outline.groups:
        matrix: Array = np.ndarray((sum(query.rows[first:stop]), width), dtype, reply.values, at)
        matrices.append(matrix)
        at += matrix.nbytes + -matrix.nbytes % 8
    return matrices


def _whole_rows(matrix: Array) -> Array:
    """A view in which each row is one item, so that NumPy copies it in one piece."""
    return matrix.view(f"V{matrix.shape[1] * matrix.itemsize}")[:, 0]
