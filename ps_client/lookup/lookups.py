"""Lookups of many tables, by one call to each shard unless they are large."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, repeat
from typing import Any, Literal, TypeVar

import numpy as np

from ps_client.connection import Connection, Endpoint
from ps_client.lookup.answers import Answer, Reply, outline_of, same_rows
from ps_client.lookup.query import Query
from ps_client.lookup.results import Lookup, Pooled
from ps_client.lookup.tables import table_changed
from ps_client.snapshots import labels
from ps_client.snapshots.history import LATEST
from ps_core import limits, names, wire
from ps_core.arrays import NO_IDS
from ps_core.errors import InvalidInputError, NotFoundError
from ps_core.quantize import Encoding
from ps_core.v1 import service_pb2 as rpc

_Result = TypeVar("_Result")

_WIDEST_ROW = 8 * limits.DIM
_KNOWN_TABLES = 4096


class Lookups:
    """Thread-safe."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._row_bytes: dict[str, int] = {}

    def get_many(
        self, wanted: Mapping[str, Any], encoding: Encoding, snapshot: str | None, label: str | None
    ) -> dict[str, Lookup]:
        query, read = Query.of_rows(wanted), _Read(self._connection, encoding, snapshot, label)
        if not query.tables:
            return {}
        return _by_table(query, self._answer(query, read), read.snapshot)

    def pool(
        self,
        wanted: Mapping[str, Sequence[Any]],
        mode: Literal["sum", "mean"],
        include_last_offset: bool,
        encoding: Encoding,
        snapshot: str | None,
        label: str | None,
    ) -> Pooled:
        query = Query.of_bags(wanted, include_last_offset)
        if mode not in ("sum", "mean") or (mode == "mean" and len(query.weights)):
            raise InvalidInputError(f"mode must be 'sum' or, without weights, 'mean', not {mode!r}")
        read, pooled = _Read(self._connection, encoding, snapshot, label), Pooled()
        pooled.missing, pooled.snapshot = {}, snapshot
        if not query.tables:
            return pooled
        answer = self._answer(query, read)
        if len(answer.overflowed):  # the caller gets float32, which holds them
            answer = self._answer(query, _Read(self._connection, "exact", read.snapshot, None))
        pooled.update(zip(query.tables, answer.rows, strict=True))
        pooled.snapshot = read.snapshot
        if mode == "mean":  # here, as only we know of the ids on all shards
            sizes = np.maximum(query.lengths, 1).astype(np.float32)[:, None]
            for rows, start in zip(answer.rows, accumulate(query.bags, initial=0), strict=False):
                rows /= sizes[start : start + len(rows)]
        if len(answer.missing):
            parts = np.split(
                query.ids[answer.missing], answer.missing.searchsorted(np.cumsum(query.counts))
            )
            pooled.missing = {
                t: ids for t, ids in zip(query.tables, parts, strict=False) if len(ids)
            }
        return pooled

    def _answer(self, query: Query, read: "_Read") -> Answer:
        """Shards resolve a label by themselves. Only if that fails do we ask where it points."""
        try:
            answer = self._in_calls(query, read)
        except NotFoundError:
            if read.label is None:
                raise
            answer = read.at_listed_snapshot(lambda: self._in_calls(query, read))
        if len(self._row_bytes) > _KNOWN_TABLES:
            self._row_bytes.clear()
        self._row_bytes.update(zip(query.tables, answer.outline.row_bytes, strict=True))
        return answer

    def _in_calls(self, query: Query, read: "_Read") -> Answer:
        if query.is_one_call(list(map(self._row_bytes.get, query.tables, repeat(_WIDEST_ROW)))):
            try:
                return read.ask(query)
            except InvalidInputError:  # a table may have come back wider; if not, this recurs
                pass
        return read.ask_in_pieces(query)


class _Read:
    """The calls of one lookup. The first answer turns a label into a snapshot for the rest."""

    def __init__(
        self, connection: Connection, encoding: Encoding, snapshot: str | None, label: str | None
    ) -> None:
        if snapshot is not None and label is not None:
            raise InvalidInputError("give a snapshot or a label, not both")
        self.snapshot = None if snapshot is None else names.check_name(snapshot, "snapshot")
        self.label = None if label is None else names.check_name(label, "label")
        self.encoding, self._encoding_name = encoding, wire.encode_encoding(encoding)
        self._connection = connection
        self._asked: list[int] = []
        """The shards of the last call."""

    def at_listed_snapshot(self, read: Callable[[], _Result]) -> _Result:
        assert self.label

        def at(snapshot: str) -> _Result:
            self.snapshot = snapshot
            return read()

        return labels.read_at(self._connection, self.label, at)

    def ask(self, query: Query, idle_shard: int = 0) -> Answer:
        """One call to each shard that has ids, or to `idle_shard` if none has."""
        fleet, by_label = self._connection.fleet, self.label and not self.snapshot
        shares = query.shares(fleet.placement)
        asked = [i for i, (_, share) in enumerate(shares) if by_label or len(share.ids)]
        self._asked = asked = asked or [idle_shard]
        parts = fleet.each(lambda i: (*shares[i], self._call(fleet.shards[i], shares[i][1])), asked)
        if by_label:
            self.snapshot = _agreed(self.label, tuple([reply.head for *_, reply in parts]))
        return Answer.of_shards(query, self.encoding, parts)

    def ask_in_pieces(self, query: Query) -> Answer:
        """First without ids, for the widths of the tables."""
        # Shard 0 may be down, which must not stop a read that has no need of it.
        shard = int(self._connection.fleet.placement.shard_of(query.ids[:1]).sum())
        described = rpc.LookupResponse()
        for first in range(0, len(query.tables), limits.LOOKUP_TABLES):
            tables = query.tables[first : first + limits.LOOKUP_TABLES]
            heads = self.ask(Query(tables, [0] * len(tables), NO_IDS), shard).outline.heads
            described.tables.extend(heads[self._asked.index(shard)].tables)
        outline = outline_of((described.SerializeToString(),), self.encoding, bool(query.bags))
        if query.is_one_call(outline.row_bytes):
            return self.ask(query, shard)

        answer, seen = Answer.blank(query, outline), [{shard: each} for each in described.tables]
        for piece in query.pieces(outline.row_bytes):
            part = self.ask(piece.query, shard)
            for index, head in zip(self._asked, part.outline.heads, strict=True):
                for known, now in zip(seen[piece.first_table :], head.tables, strict=False):
                    if known.get(index, now).id != now.id or not same_rows(known[shard], now):
                        raise table_changed(now.schema.name)
                    known[index] = now
            answer.add(query, piece, part)
        answer.outline = replace(outline, tables=[wire.decode_table(*s.values()) for s in seen])
        return answer

    def _call(self, shard: Endpoint, query: Query) -> Reply:
        request = rpc.LookupRequest(
            model=self._connection.model,
            tables=query.tables,
            counts=query.counts,
            ids=query.ids.tobytes(),
            snapshot=self.snapshot,
            label=None if self.snapshot else self.label,
            encoding=self._encoding_name,
            with_steps=not query.bags,
        )
        if query.bags:
            request.pooling = rpc.POOLING_SUM
            request.bags.extend(query.bags)
            request.lengths = query.lengths.astype(np.uint32).tobytes()
            request.weights = query.weights.tobytes()
        return Reply(shard.call("Lookup", request, self._connection.timeout))


@functools.lru_cache(32)
def _agreed(label: str, heads: tuple[bytes, ...]) -> str:
    """A label may be on a snapshot whose shards are at different steps, but never `latest`."""
    parts = [rpc.LookupResponse.FromString(head).snapshot for head in heads]
    marks = {(part.name, part.token) for part in parts}
    steps = {(part.progress.epoch, part.progress.step) for part in parts}
    if len(marks) > 1 or (label == LATEST and len(steps) > 1):
        raise NotFoundError(f"the shards do not agree on label {label!r}")
    return parts[0].name


def _by_table(query: Query, answer: Answer, snapshot: str | None) -> dict[str, Lookup]:
    outline, ids, steps, overflowed = answer.outline, query.ids, answer.steps, answer.overflowed
    found, lookups, stop = steps >= 0, {}, 0
    columns = query.tables, query.counts, answer.rows, outline.tables, outline.encodings
    for name, count, rows, table, encoding in zip(*columns, strict=True):
        start, part = stop, slice(stop, stop := stop + count)
        fields = {
            "ids": ids[part],
            "rows": rows,
            "steps": steps[part],
            "state": {},
            "raw_ids": answer.raw_ids[part] if table.raw_ids else None,
            "deleted": NO_IDS,
            "column": 0,
            "found": found[part],
            "table": table,
            "snapshot": snapshot,
            "encoding": encoding,
            "overflowed": overflowed,
        }
        if len(overflowed):
            fields["overflowed"] = overflowed[(overflowed >= start) & (overflowed < stop)] - start
        # A frozen dataclass's `__init__` takes several times as long, for each table.
        lookups[name] = object.__new__(Lookup)
        object.__setattr__(lookups[name], "__dict__", fields)
    return lookups
