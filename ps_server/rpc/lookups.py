"""The Lookup call: rows of many tables, or their sums by bag.

A call of a ranking request's size whose rows are all in memory is answered on the event loop, as
going to a thread and back would take longer than the work. Any other goes on in a worker.
"""

import asyncio
import operator
from collections.abc import Awaitable, Callable, Sequence
from itertools import accumulate

import numpy as np

from ps_core import framing, limits, names, wire
from ps_core.arrays import NO_IDS
from ps_core.errors import InvalidInputError, NotFoundError
from ps_core.v1 import service_pb2 as rpc
from ps_server.engine.lookup import TYPES, Bags, Gathering, Plan
from ps_server.engine.view import SnapshotView
from ps_server.rpc.access import model_name
from ps_server.shard import Shard
from ps_server.state.entries import Model, StoredTable

_LOOP_BYTES = 6 * limits.MIB
"""About a millisecond's work."""
_ID_BYTES = 40
"""What an id or a bag takes beside its row, while it is looked up."""
_KNOWN_TABLES = 65_536
"""Enough for a few kinds of ranking request to each of 256 open snapshots."""
_Response = rpc.LookupResponse


class _Tables:
    """What all calls that name the same tables share, until a table of the model changes."""

    def __init__(self, model: Model, tables: Sequence[StoredTable]) -> None:
        self.all_tables, self.tables, self.plan = model.tables, tables, Plan(tables)
        self.sum_bytes = [4 * table.schema.dim for table in tables]
        self.unpoolable = [table.schema for table in tables if table.schema.dtype not in TYPES]
        self._runs = {table.entry.run for table in tables} - {""}
        self._described: tuple[object, bytes] = (None, b"")

    def described(self, model: Model) -> bytes:
        """The answer's field `tables`."""
        progress = [model.runs[run].progress for run in self._runs]
        known, data = self._described
        if known != progress:
            data = _Response(tables=map(model.describe, self.tables)).SerializeToString()
            self._described = progress, data
        return data


def _checked_size(counts: list[int], name: str, total: int, of: str, row_bytes: list[int]) -> int:
    """Check the counts, which the compiled loops trust, and return the bytes that the rows take."""
    if len(counts) != len(row_bytes) or sum(counts) != total:
        raise InvalidInputError(
            f"{name} needs a number for each of the {len(row_bytes)} tables, and they must add up "
            f"to the {total} {of}; it has {len(counts)}, which make {sum(counts)}"
        )
    if (size := sum(map(operator.mul, counts, row_bytes))) > limits.LOOKUP_BYTES:
        raise InvalidInputError(
            f"those rows take {size} bytes, and one call may read {limits.LOOKUP_BYTES}; split it"
        )
    return int(size + _ID_BYTES * total)


def _bags(request: rpc.LookupRequest, tables: _Tables, counts: list[int]) -> tuple[Bags, int]:
    """The request's bags once they are checked, and the bytes that their sums will take."""
    lengths, weights, pooling = request.lengths, request.weights, request.pooling
    if pooling not in (rpc.POOLING_SUM, rpc.POOLING_MEAN):
        raise InvalidInputError("bags, lengths and weights need POOLING_SUM or POOLING_MEAN")
    if request.with_steps or (weights and pooling != rpc.POOLING_SUM):
        raise InvalidInputError("pooling gives no steps, and only a sum takes weights")
    for schema in tables.unpoolable:
        raise InvalidInputError(
            f"table {schema.name!r} holds {schema.dtype}, and only float32, float16 and bfloat16 "
            "can be pooled; read its rows"
        )
    if len(lengths) % 4 or len(lengths) > 4 * limits.IDS_PER_CALL:
        raise InvalidInputError(f"lengths are up to {limits.IDS_PER_CALL} packed uint32")
    if len(weights) not in (0, 4 * sum(counts)):
        raise InvalidInputError("weights are a packed float32 for each id, or nothing")
    arrays = np.frombuffer(lengths, np.uint32), np.frombuffer(weights, np.float32)
    bags = Bags(request.bags[:], *arrays, pooling == rpc.POOLING_MEAN)
    size = _checked_size(bags.counts, "bags", len(bags.lengths), "lengths", tables.sum_bytes)
    ends = np.zeros(len(bags.lengths) + 1, np.int64)
    np.add.accumulate(bags.lengths, dtype=np.int64, out=ends[1:])
    if ends.take(list(accumulate(bags.counts))).tolist() != list(accumulate(counts)):
        raise InvalidInputError("the lengths of a table's bags must add up to its count")
    return bags, size


def _arrays(rows: Gathering, with_steps: bool) -> framing.Parts:
    """The answer's large fields. Our client counts on their order, and does not parse them."""
    parts = framing.field(_Response.VALUES_FIELD_NUMBER, [rows.values.data])
    missing = (rows.steps < 0).nonzero()[0]
    for number, array in (
        (_Response.MISSING_FIELD_NUMBER, missing.astype(np.uint32) if len(missing) else NO_IDS),
        (_Response.OVERFLOWED_FIELD_NUMBER, rows.overflowed),
        (_Response.STEPS_FIELD_NUMBER, rows.steps if with_steps else NO_IDS),
        (_Response.RAW_IDS_FIELD_NUMBER, rows.raw_ids if with_steps else NO_IDS),
    ):
        if len(array):
            parts += framing.field(number, [array.tobytes()])
    return parts


def load_loops() -> None:
    """Have Numba load or compile the loops now, or the first lookup would hold up all calls."""
    rows = Gathering(Plan([]), wire.decode_ids(b""), [], "exact", None)
    rows.take_hot([], [])
    rows.write()


class Lookups:
    """It belongs to the event loop."""

    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._live = shard.engine.live
        self._known: dict[tuple[object, ...], _Tables] = {}
        self._known_count = 0

    async def answer(
        self, request: rpc.LookupRequest, hold: Callable[[int], Awaitable[None]]
    ) -> bytes:
        """A serialized `LookupResponse`. `hold` waits until so many bytes may be used for it."""
        request.model = model_name(request.model)
        shard, workers = self._shard, self._shard.workers.lookups
        snapshot, tail = None, b""
        if name := self._snapshot_name(request):
            with shard.snapshots.reading(request.model, name) as about:  # a view outlives its files
                snapshot = shard.snapshots.if_open(request.model, name) or await workers.run(
                    shard.snapshots.open, request.model, name
                )
            brief = rpc.Snapshot(
                model=about.model,
                name=name,
                token=about.token,
                time=about.time,
                progress=about.progress,
            )
            tail = _Response(snapshot=brief).SerializeToString()
        model = (snapshot or self._live).catalog.model(request.model)
        model.check_not_rolling_back()
        if model.entry.loss.tables:  # in a snapshot, only text keys can have been lost
            model.check_not_lost(request.tables)
        tables = await self._tables(model, request.tables[:], snapshot)

        encoding, ids = wire.decode_encoding(request.encoding), wire.decode_ids(request.ids)
        counts, bags = request.counts[:], None
        size = _checked_size(counts, "counts", len(ids), "ids", tables.plan.row_bytes)
        if request.pooling or request.bags or request.lengths or request.weights:
            bags, more = _bags(request, tables, counts)
            size += more
        await hold(size)

        def begin() -> Gathering:
            shard.membership.check_own(ids)
            return Gathering(tables.plan, ids, counts, encoding, bags)

        def serialize(rows: Gathering) -> tuple[bytes, int]:
            parts = [*_arrays(rows, request.with_steps), tables.described(model), tail]
            return b"".join(parts), len(rows.overflowed)

        def finish(rows: Gathering | None) -> tuple[bytes, int]:
            self._live.gather(rows := rows or begin(), snapshot)
            return serialize(rows)

        rows = begin() if size <= _LOOP_BYTES else None
        if rows and self._live.gather_hot(rows, snapshot):
            answer, overflowed = serialize(rows)
        else:
            answer, overflowed = await workers.run(finish, rows)
        if not snapshot:
            self._check_unreplaced(tables, request.model)
        # After the answer has set off.
        asyncio.get_running_loop().call_soon(self._count, tables.plan.keys, counts, overflowed)
        return answer

    def _count(self, tables: list[int], counts: list[int], overflowed: int) -> None:
        self._shard.counters["rows_overflowed"] += overflowed
        for table, count in zip(tables, counts, strict=True):
            self._shard.table_counters[table]["rows_read"] += count

    def _snapshot_name(self, request: rpc.LookupRequest) -> str:
        if not request.label:
            return request.snapshot
        if request.snapshot:
            raise InvalidInputError("give a snapshot or a label, not both")
        if names.check_name(request.label, "label") == "latest":
            newest = self._shard.snapshots.latest(request.model)
            found = newest.name if newest else ""
        else:
            label = self._live.catalog.model(request.model).labels.get(request.label)
            found = label.history[-1].snapshot if label else ""
        if not found:
            raise NotFoundError(
                f"model {request.model!r} has no label {request.label!r}; take a snapshot at one "
                "step for 'latest', or promote one for any other"
            )
        return found

    async def _tables(
        self, model: Model, wanted: list[str], snapshot: SnapshotView | None
    ) -> _Tables:
        if len(wanted) > limits.LOOKUP_TABLES:
            raise InvalidInputError(f"one call may name {limits.LOOKUP_TABLES} tables; split it")
        key = (model.entry.name, snapshot and snapshot.number, *wanted)
        tables = self._known.get(key)
        if tables is None or tables.all_tables is not model.tables:
            tables = await self._shard.workers.lookups.run(  # a suffix is sought among all names
                lambda: _Tables(model, list(map(model.find, wanted)))
            )
            self._known_count += len(key) + 64
            if self._known_count > _KNOWN_TABLES:
                self._known, self._known_count = {}, 0
            self._known[key] = tables
        return tables

    def _check_unreplaced(self, tables: _Tables, model: str) -> None:
        catalog = self._live.catalog
        if catalog.model(model).tables is not tables.all_tables:
            for table in tables.tables:
                catalog.check_unreplaced(table)
