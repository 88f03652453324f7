"""The Lookup call: rows of many tables, or their sums by bag."""

import numpy as np

from ps_core import wire
from ps_core.errors import NotFoundError
from ps_core.quantize import contain_overflow, encode_rows
from ps_core.schema import NO_RAW_ID
from ps_core.v1 import service_pb2 as rpc
from ps_server.engine.view import View
from ps_server.shard import Shard


def _snapshot(shard: Shard, request: rpc.LookupRequest) -> str:
    if not request.label:
        return request.snapshot
    if request.label == "latest":
        found = [s.name for s in shard.snapshots.of_model(request.model) if s.progress.settled]
    else:
        label = shard.engine.live.catalog.model(request.model).labels.get(request.label)
        found = [each.snapshot for each in label.history] if label else []
    if not found or not found[-1]:
        raise NotFoundError(f"model {request.model!r} has no label {request.label!r}")
    return found[-1]


def look_up(shard: Shard, request: rpc.LookupRequest) -> rpc.LookupResponse:
    view: View = shard.engine.live
    response = rpc.LookupResponse()
    if name := _snapshot(shard, request):
        view = shard.snapshots.open(request.model, name)
        response.snapshot.CopyFrom(shard.snapshots.find(request.model, name) or rpc.Snapshot())
    model, ids = view.catalog.model(request.model), wire.decode_ids(request.ids)
    shard.membership.check_own(ids)
    encoding = wire.decode_encoding(request.encoding)
    lengths, weights = np.frombuffer(request.lengths, "u4"), np.frombuffer(request.weights, "f4")
    steps, raw_ids = np.full(len(ids), -1), np.full(len(ids), NO_RAW_ID)
    start = row = 0
    for index, (name, count) in enumerate(zip(request.tables, request.counts, strict=True)):
        table, part = model.find(name), slice(start, start + count)
        response.tables.append(model.describe(table))
        layout, records = table.rows.layout, view.lookup(table.rows, ids[part])
        found, fields = layout.complete(records, layout.columns), layout.fields(records)
        rows = fields["row"].copy()
        rows[~found] = 0
        steps[part][found] = fields["steps"].min(axis=1)[found]
        if layout.raw_ids:
            raw_ids[part][found] = fields["raw_id"][found]
        if request.pooling:
            sizes = lengths[row : row + request.bags[index]]
            terms = rows.astype(np.float32) * (weights[part, None] if len(weights) else 1)
            rows = np.zeros((len(sizes), table.schema.dim), np.float32)
            np.add.at(rows, np.repeat(np.arange(len(sizes)), sizes), terms)
            if request.pooling == rpc.POOLING_MEAN:
                rows /= np.maximum(sizes, 1).astype(np.float32)[:, None]
        if table.schema.kind == "embedding":
            encoded = encode_rows(rows, encoding)
            rows = contain_overflow(encoded, encoding)[0].copy()
            spoilt = np.flatnonzero((rows.view(np.uint8) != encoded.view(np.uint8)).any(axis=1))
            response.overflowed += (spoilt + row).astype(np.uint32).tobytes()
        if not request.pooling:
            rows[~found] = 0
        response.values += bytes(-len(response.values) % 8) + rows.tobytes()
        start, row = start + count, row + len(rows)
    response.missing = np.flatnonzero(steps < 0).astype(np.uint32).tobytes()
    if request.with_steps:
        response.steps = steps.tobytes()
        if any(table.schema.raw_ids for table in response.tables):
            response.raw_ids = raw_ids.tobytes()
    return response
