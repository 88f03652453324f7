"""The Lookup call: rows of many tables, or their sums by bag.

A call of a ranking request's size whose rows are all in memory is answered on the event loop, as
going to a thread and back would take longer than the work. Any other goes on in a worker.
"""

import asyncio
import functools
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from ps_core import framing, limits, names, row_loops, wire
from ps_core.arrays import BFLOAT16, Array, Ids
from ps_core.errors import InvalidInputError, NotFoundError, UnavailableError
from ps_core.quantize import LEVELS, Encoding, encoded_row
from ps_core.v1 import service_pb2 as rpc
from ps_server.engine.gathering import Gathering, Plan, matrix_places
from ps_server.engine.view import SnapshotView
from ps_server.rpc.bounds import Budget, Context
from ps_server.shard import Shard
from ps_server.state.catalog import Catalog
from ps_server.state.entries import Model, StoredTable

_LOOP_BYTES = 6 * limits.MIB
"""About a millisecond's work."""
_ID_BYTES = 40
"""What an id takes beside its row, while it is looked up."""
_KNOWN_TABLES = 16_384
_FLOAT32 = np.dtype(np.float32)
_KINDS = {
    _FLOAT32: row_loops.FLOAT32,
    np.dtype(np.float16): row_loops.FLOAT16,
    BFLOAT16: row_loops.BFLOAT16,
}
_Response = rpc.LookupResponse


class _Tables:
    """What all calls that name the same tables share, until a table of the model changes."""

    def __init__(self, model: Model, tables: Sequence[StoredTable]) -> None:
        self.among, self.tables = model.tables, tables
        self.schemas = schemas = [table.schema for table in tables]
        self.dims = np.array([schema.dim for schema in schemas], np.int64)
        self.kinds = np.array([_KINDS.get(s.dtype, row_loops.OTHER) for s in schemas], np.int64)
        sizes = np.array([schema.dtype.itemsize for schema in schemas], np.int64)
        self.plan = Plan([table.rows for table in tables], self.dims * sizes)
        self.unpoolable = [schema for schema in schemas if schema.dtype not in _KINDS]
        self._runs = {table.entry.run for table in tables} - {""}
        self._described: tuple[object, bytes] = (None, b"")
        self._encoded: dict[tuple[Encoding, bool], tuple[Ids, Ids]] = {}

    def described(self, model: Model) -> bytes:
        """The answer's field `tables`."""
        progress = [model.runs[run].progress for run in self._runs]
        known, data = self._described
        if known != progress:
            data = _Response(tables=map(model.describe, self.tables)).SerializeToString()
            self._described = progress, data
        return data

    def encoded(self, encoding: Encoding, pooled: bool) -> tuple[Ids, Ids]:
        """For each table, what kind of rows it has to encode, and the bytes of one afterwards."""
        if (encoding, pooled) not in self._encoded:
            kinds, sizes = np.empty((2, len(self.schemas)), np.int64)
            for index, schema in enumerate(self.schemas):
                dtype, applies = _FLOAT32 if pooled else schema.dtype, schema.kind == "embedding"
                kinds[index] = _KINDS[dtype] if applies else row_loops.OTHER
                dtype, width = encoded_row(dtype, schema.dim, encoding if applies else "exact")
                sizes[index] = dtype.itemsize * width
            self._encoded[encoding, pooled] = kinds, sizes
        return self._encoded[encoding, pooled]


class _Call:
    """A request that has been checked, as the loops trust their arrays."""

    def __init__(self, request: rpc.LookupRequest, tables: _Tables) -> None:
        self.tables, self.pooling, self.with_steps = tables, request.pooling, request.with_steps
        self.encoding = wire.decode_encoding(request.encoding)
        self.ids, self.counts = wire.decode_ids(request.ids), request.counts[:]
        self.starts = self._starts(self.counts, "counts", len(self.ids), "ids")
        self.places = _bounded(matrix_places(self.starts, tables.plan.row_bytes))
        self.size = int(self.places[-1]) + _ID_BYTES * len(self.ids)
        if self.pooling:
            self._take_bags(request)
        elif request.bags or request.lengths or request.weights:
            raise InvalidInputError("bags, lengths and weights need a pooling; set it")

    def _starts(self, counts: list[int], name: str, total: int, of: str) -> Ids:
        if len(counts) != len(self.tables.dims) or sum(counts) != total:
            raise InvalidInputError(
                f"{name} needs a number for each of the {len(self.tables.dims)} tables, and they "
                f"must add up to the {total} {of}; it has {len(counts)}, which make {sum(counts)}"
            )
        return np.fromiter(accumulate(counts, initial=0), np.int64, len(counts) + 1)

    def _take_bags(self, request: rpc.LookupRequest) -> None:
        lengths, weights = request.lengths, request.weights
        if self.pooling not in (rpc.POOLING_SUM, rpc.POOLING_MEAN):
            raise InvalidInputError(f"{self.pooling} is not a valid Pooling; see service.proto")
        if self.with_steps or (weights and self.pooling != rpc.POOLING_SUM):
            raise InvalidInputError("pooling gives no steps, and only a sum takes weights")
        for schema in self.tables.unpoolable:
            raise InvalidInputError(
                f"table {schema.name!r} holds {schema.dtype}, and only float32, float16 and "
                "bfloat16 can be pooled; read its rows"
            )
        if len(lengths) % 4 or len(lengths) > 4 * limits.IDS_PER_CALL:
            raise InvalidInputError(f"lengths are up to {limits.IDS_PER_CALL} packed uint32")
        if len(weights) not in (0, 4 * len(self.ids)):
            raise InvalidInputError("weights are a packed float32 for each id, or nothing")
        self.lengths, self.weights = np.frombuffer(lengths, "u4"), np.frombuffer(weights, "f4")
        self.bag_starts = self._starts(request.bags[:], "bags", len(self.lengths), "lengths")
        ends = np.zeros(len(self.lengths) + 1, np.int64)
        np.add.accumulate(self.lengths, dtype=np.int64, out=ends[1:])
        if (ends[self.bag_starts] != self.starts).any():
            raise InvalidInputError("the lengths of a table's bags must add up to its count")
        self.bag_places = _bounded(matrix_places(self.bag_starts, 4 * self.tables.dims))
        self.size += int(self.bag_places[-1]) + _ID_BYTES * len(self.lengths)

    def begin(self) -> Gathering:
        return Gathering(self.tables.plan, self.ids, self.starts, self.places)

    def finish(self, rows: Gathering) -> tuple[framing.Parts, int]:
        """The answer's arrays, with `values` first, and how many rows overflowed."""
        tables, values, steps = self.tables, rows.values, rows.steps
        places, starts, count = self.places, self.starts, 0
        arrays: dict[int, Array] = {}
        if self.pooling:
            sums = np.zeros(self.bag_places[-1], np.uint8)
            row_loops.pool_matrices(
                *(values, places, starts, tables.dims, tables.kinds),
                *(self.lengths, self.weights, self.pooling == rpc.POOLING_MEAN),
                *(sums, self.bag_places, self.bag_starts),
            )
            values, places, starts = sums, self.bag_places, self.bag_starts
            steps = np.zeros(len(self.lengths), np.int64)
        if self.encoding != "exact":
            kinds, sizes = tables.encoded(self.encoding, bool(self.pooling))
            encoded_places = matrix_places(starts, sizes)
            encoded, overflowed = np.zeros(encoded_places[-1], np.uint8), np.empty(len(steps), "u4")
            count = row_loops.encode_matrices(
                *(values, places, starts, tables.dims, kinds, steps),
                *(LEVELS.get(self.encoding, 0), encoded, encoded_places, overflowed),
            )
            values, arrays[_Response.OVERFLOWED_FIELD_NUMBER] = encoded, overflowed[:count]
        arrays[_Response.MISSING_FIELD_NUMBER] = (rows.steps < 0).nonzero()[0].astype(np.uint32)
        if self.with_steps:
            arrays[_Response.STEPS_FIELD_NUMBER] = rows.steps
            arrays[_Response.RAW_IDS_FIELD_NUMBER] = rows.raw_ids
        parts = framing.field(_Response.VALUES_FIELD_NUMBER, [values.data])
        for number, array in arrays.items():
            if len(array):
                parts += framing.field(number, [array.data.cast("B")])
        return parts, count


def _bounded(places: Ids) -> Ids:
    if places[-1] > limits.LOOKUP_BYTES + 8 * len(places):  # the padding does not count
        raise InvalidInputError(
            f"those rows take {places[-1]} bytes, and one call may read {limits.LOOKUP_BYTES}; "
            "split it"
        )
    return places


def load_loops() -> None:
    """Or Numba would load or compile them in the first call, which would hold up all others."""
    tables = _Tables(Catalog().model(""), [])
    call = _Call(rpc.LookupRequest(pooling="POOLING_SUM", encoding="ENCODING_INT8"), tables)
    rows = call.begin()
    rows.take_hot([], [])
    call.finish(rows)


class Lookups:
    """It belongs to the event loop, but for `_finish`."""

    def __init__(self, shard: Shard, budget: Budget) -> None:
        self._shard = shard
        self._live = shard.engine.live
        self._budget = budget
        self._known: dict[tuple[object, ...], _Tables] = {}
        self._known_count = 0

    async def answer(self, request: rpc.LookupRequest, context: Context) -> bytes:
        """A serialized `LookupResponse`."""
        shard, workers = self._shard, self._shard.workers.lookups
        snapshot, tail = None, b""
        if name := self._snapshot_name(request):
            snapshot = shard.snapshots.if_open(request.model, name) or await workers.run(
                shard.snapshots.open, request.model, name
            )
            if (kept := shard.snapshots.find(request.model, name)) is None:
                raise UnavailableError(f"snapshot {name!r} went during the read; try again")
            tail = _Response(snapshot=kept).SerializeToString()
        model = (snapshot or self._live).catalog.model(request.model)
        model.check_whole()
        call = _Call(request, await self._tables(model, request.tables[:], snapshot))
        await self._budget.hold(call.size, context)

        def finish(rows: Gathering | None) -> tuple[bytes, int]:
            if rows is None:
                shard.membership.check_own(call.ids)
                rows = call.begin()
            if rows.waiting:
                self._live.gather(rows, snapshot)
            parts, overflowed = call.finish(rows)
            return b"".join([*parts, call.tables.described(model), tail]), overflowed

        rows = None
        if call.size <= _LOOP_BYTES:
            shard.membership.check_own(call.ids)
            rows = call.begin()
        is_hot = rows is not None and self._live.gather_hot(rows, snapshot)
        answer, overflowed = finish(rows) if is_hot else await workers.run(finish, rows)
        if not snapshot:
            self._check_unreplaced(call.tables, request.model)
        shard.counters["rows_overflowed"] += overflowed
        for key, count in zip(call.tables.plan.keys, call.counts, strict=True):
            shard.table_counters[key]["rows_read"] += count
        return answer

    def _snapshot_name(self, request: rpc.LookupRequest) -> str:
        if not request.label:
            return request.snapshot
        if request.snapshot:
            raise InvalidInputError("give a snapshot or a label, not both")
        if names.check_name(request.label, "label") == "latest":
            found = self._latest(request.model, self._shard.snapshots_changed)
        else:
            label = self._live.catalog.model(request.model).labels.get(request.label)
            found = label.history[-1].snapshot if label else ""
        if not found:
            raise NotFoundError(
                f"model {request.model!r} has no label {request.label!r}; take a snapshot at one "
                "step for 'latest', or promote one for any other"
            )
        return found

    @functools.lru_cache(64)  # noqa: B019 - this lasts as long as the process
    def _latest(self, model: str, _until: asyncio.Event) -> str:
        settled = [s.name for s in self._shard.snapshots.of_model(model) if s.progress.settled]
        return settled[-1] if settled else ""

    async def _tables(
        self, model: Model, wanted: list[str], snapshot: SnapshotView | None
    ) -> _Tables:
        if len(wanted) > limits.LOOKUP_TABLES:
            raise InvalidInputError(f"one call may name {limits.LOOKUP_TABLES} tables; split it")
        key = (model.entry.name, snapshot and snapshot.number, *wanted)
        tables = self._known.get(key)
        if tables is None or tables.among is not model.tables:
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
        if catalog.model(model).tables is not tables.among:
            for table in tables.tables:
                if table.id not in catalog.tables:  # its rows may have been freed
                    raise UnavailableError(
                        f"table {table.name!r} was replaced during the read; try again"
                    )
