"""Lookups of many tables, by one call to each shard unless they are large.

These coroutines serve the blocking client and asyncio's alike. Their `Transport` does the waiting.
"""

import functools
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, repeat
from typing import Any, Literal, TypeVar

import numpy as np

from ps_client.connection import Connection, FleetEndpoints
from ps_client.lookup.answers import KNOWN_HEADS, Answer, Reply, outline_of, same_rows
from ps_client.lookup.query import Query
from ps_client.lookup.results import Lookup, Pooled
from ps_client.lookup.tables import table_changed
from ps_client.lookup.transport import Call, Transport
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
    """`get_many` and `pool` for one connection. Thread-safe."""

    def __init__(self, connection: Connection, transport: Transport) -> None:
        self._begin = functools.partial(_Read, connection, transport)
        self._row_bytes: dict[str, int] = {}

    async def get_many(
        self, wanted: Mapping[str, Any], encoding: Encoding, snapshot: str | None, label: str | None
    ) -> dict[str, Lookup]:
        query, read = Query.of_rows(wanted), self._begin(encoding, snapshot, label)
        if not query.tables:
            return {}
        return _by_table(query, await self._answer(query, read), read.snapshot)

    async def pool(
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
        read, pooled = self._begin(encoding, snapshot, label), Pooled()
        pooled.missing, pooled.snapshot = {}, snapshot
        if not query.tables:
            return pooled
        answer = await self._answer(query, read)
        if len(answer.overflowed):  # the caller gets float32, which holds them
            answer = await self._answer(query, self._begin("exact", read.snapshot, None))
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

    async def _answer(self, query: Query, read: "_Read") -> Answer:
        """Shards resolve a label by themselves. Only if that fails do we ask where it points."""
        try:
            answer = await self._in_calls(query, read)
        except NotFoundError:
            if read.label is None:
                raise
            answer = await read.at_listed_snapshot(lambda: self._in_calls(query, read))
        if len(self._row_bytes) > _KNOWN_TABLES:
            self._row_bytes.clear()
        self._row_bytes.update(zip(query.tables, answer.outline.row_bytes, strict=True))
        return answer

    async def _in_calls(self, query: Query, read: "_Read") -> Answer:
        row_bytes = list(map(self._row_bytes.get, query.tables, repeat(_WIDEST_ROW)))
        if query.is_one_call(size := query.size(row_bytes)):
            try:
                return await read.ask(query, size)
            except InvalidInputError:  # a table may have come back wider; if not, this recurs
                pass
        return await read.ask_in_pieces(query)


class _Read:
    """The calls of one lookup. The first answer turns a label into a snapshot for the rest."""

    def __init__(
        self,
        connection: Connection,
        transport: Transport,
        encoding: Encoding,
        snapshot: str | None,
        label: str | None,
    ) -> None:
        names.check_snapshot_or_label(snapshot, label)
        self.snapshot, self.label = snapshot, label
        self.encoding, self._encoding_name = encoding, wire.encode_encoding(encoding)
        self._connection, self._transport = connection, transport
        self._asked: list[int] = []
        """The shards of the last call."""

    async def at_listed_snapshot(self, read: Callable[[], Awaitable[_Result]]) -> _Result:
        def read_at(snapshot: str) -> Awaitable[_Result]:
            self.snapshot = snapshot
            return read()

        return await labels.read_at(self._connection, str(self.label), read_at, self._transport.run)

    async def ask(self, query: Query, size: int, idle_shard: int = 0) -> Answer:
        """One call to each shard that has ids, or to `idle_shard` if none has.

        `size` is about the most that the query's rows may take.
        """
        fleet, by_label = await self._fleet(), self.label and not self.snapshot
        shares = query.shares(fleet.placement)
        asked = [i for i, (_, share) in enumerate(shares) if by_label or len(share.ids)]
        self._asked = asked = asked or [idle_shard]
        calls = []
        for index in asked:
            share = shares[index][1]
            # Every shard answers for every bag, but only for its own ids.
            part = size if query.bags else size * len(share.ids) // max(len(query.ids), 1)
            calls.append(Call(fleet.shards[index], self._request(share), part))
        answers = await self._transport.exchange(calls, self._connection.timeout)
        parts = [(*shares[i], Reply(data)) for i, data in zip(asked, answers, strict=True)]
        if by_label:
            self.snapshot = _agreed_snapshot(self.label, tuple([reply.head for *_, reply in parts]))
        return Answer.of_shards(query, self.encoding, parts)

    async def ask_in_pieces(self, query: Query) -> Answer:
        """Learn the tables' widths by a call without ids, and then ask in calls of bounded size."""
        # Shard 0 may be down, which must not stop a read that has no need of it.
        shard = int((await self._fleet()).placement.shard_of(query.ids[:1]).sum())
        described = rpc.LookupResponse()
        for first in range(0, len(query.tables), limits.LOOKUP_TABLES):
            tables = query.tables[first : first + limits.LOOKUP_TABLES]
            empty = Query(tables, [0] * len(tables), NO_IDS)
            heads = (await self.ask(empty, 0, shard)).outline.heads
            described.tables.extend(heads[self._asked.index(shard)].tables)
        outline = outline_of((described.SerializeToString(),), self.encoding, bool(query.bags))
        if query.is_one_call(size := query.size(outline.row_bytes)):
            return await self.ask(query, size, shard)

        answer, seen = Answer.blank(query, outline), [{shard: each} for each in described.tables]
        for piece in query.pieces(outline.row_bytes):
            part = await self.ask(piece.query, size, shard)
            for index, head in zip(self._asked, part.outline.heads, strict=True):
                for known, now in zip(seen[piece.first_table :], head.tables, strict=False):
                    if known.get(index, now).id != now.id or not same_rows(known[shard], now):
                        raise table_changed(now.schema.name)
                    known[index] = now
            answer.add(query, piece, part)
        answer.outline = replace(outline, tables=[wire.decode_table(*s.values()) for s in seen])
        return answer

    async def _fleet(self) -> FleetEndpoints:
        connection = self._connection
        return connection.known_fleet or await self._transport.run(lambda: connection.fleet)

    def _request(self, query: Query) -> bytes:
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
        return request.SerializeToString()


@functools.lru_cache(KNOWN_HEADS)
def _agreed_snapshot(label: str, heads: tuple[bytes, ...]) -> str:
    """The snapshot that all shards found for the label. For `latest`, it must be at one step."""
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
