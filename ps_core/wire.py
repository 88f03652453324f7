"""Between our types and protobuf messages. Decoding trusts nothing that it is given."""

from typing import Any, get_args

import numpy as np

from ps_core import limits
from ps_core.arrays import DTYPES, Array, DType, Ids
from ps_core.batch import RowBatch
from ps_core.errors import InvalidInputError
from ps_core.quantize import Encoding, check_encoding
from ps_core.schema import Kind, Progress, StateField, TableInfo, TableSchema
from ps_core.v1 import data_pb2 as pb

ERROR_KEY = "ps-error"
MOVED_KEY = "ps-moved-to"
STAY_KEY = "ps-stay"
SHARD_KEY = "ps-shard"
CALL_RUN = "call-"
"""Begins the name of a run that is one SetEmbeddings or DeleteEmbeddings call to one shard."""
PROTOCOL = 3
"""The newest version of the protocol that service.proto describes."""

_DTYPE_NUMBERS: dict[DType, Any] = {
    dtype: pb.DataType.Value(f"DATA_TYPE_{dtype.name.upper()}") for dtype in DTYPES
}
_DTYPES = {number: dtype for dtype, number in _DTYPE_NUMBERS.items()}
_KINDS = {pb.TableKind.Value(f"TABLE_KIND_{kind.upper()}"): kind for kind in get_args(Kind)}
_ENCODINGS = {pb.Encoding.Value(f"ENCODING_{name.upper()}"): name for name in get_args(Encoding)}
_INT64 = np.dtype(np.int64)


def _known(choices: dict[Any, Any], number: int, what: str) -> Any:
    if number not in choices:
        raise InvalidInputError(f"{number} is not a valid {what}; see data.proto for the values")
    return choices[number]


def encode_encoding(encoding: Encoding) -> str:
    check_encoding(encoding)
    return f"ENCODING_{encoding.upper()}"


def decode_encoding(number: int) -> Encoding:
    encoding: Encoding = _known(_ENCODINGS, number, "Encoding")
    return encoding


def encode_field(field: StateField) -> pb.StateField:
    return pb.StateField(name=field.name, dtype=_DTYPE_NUMBERS[field.dtype], per_row=field.per_row)


def decode_field(message: pb.StateField) -> StateField:
    return StateField(message.name, _known(_DTYPES, message.dtype, "DataType"), message.per_row)


def encode_schema(schema: TableSchema) -> pb.Schema:
    return pb.Schema(
        name=schema.name,
        kind=f"TABLE_KIND_{schema.kind.upper()}",
        dtype=_DTYPE_NUMBERS[schema.dtype],
        dim=schema.dim,
        num_rows=schema.num_rows,
        state_key=schema.state_key,
        shape=None if schema.shape is None else pb.Shape(sizes=schema.shape),
        state=map(encode_field, schema.state),
        raw_ids=schema.raw_ids,
        allow_non_finite=schema.allow_non_finite,
        shared_rows=schema.shared_rows,
        input_hash_size=schema.input_hash_size,
    )


def decode_schema(message: pb.Schema) -> TableSchema:
    return TableSchema(**_schema_fields(message))


def _schema_fields(message: pb.Schema) -> dict[str, Any]:
    return {
        "name": message.name,
        "dim": message.dim,
        "dtype": _known(_DTYPES, message.dtype, "DataType"),
        "num_rows": message.num_rows if message.HasField("num_rows") else None,
        "kind": _known(_KINDS, message.kind, "TableKind"),
        "state_key": message.state_key,
        "shape": tuple(message.shape.sizes) if message.HasField("shape") else None,
        "state": tuple(map(decode_field, message.state)),
        "raw_ids": message.raw_ids,
        "allow_non_finite": message.allow_non_finite,
        "shared_rows": tuple(message.shared_rows),
        "input_hash_size": message.input_hash_size,
    }


def encode_progress(progress: Progress) -> pb.Progress:
    return pb.Progress(
        run=progress.run, epoch=progress.epoch, step=progress.step, settled=progress.settled
    )


def decode_progress(message: pb.Progress) -> Progress:
    step = message.step if message.HasField("step") else None
    return Progress(message.run, message.epoch, step, message.settled)


def decode_table(*shards: pb.Table) -> TableInfo:
    """One table, from what each of some shards says of it."""
    table_id = 0
    for shard in shards:
        table_id ^= shard.id
    return TableInfo(
        **_schema_fields(max(shards, key=lambda shard: shard.progress.epoch).schema),
        id=table_id,
        loading=any(shard.loading for shard in shards),
        leftover=all(shard.leftover for shard in shards),
        progress=Progress.of_shards(decode_progress(shard.progress) for shard in shards),
    )


def encode_rows(batch: RowBatch, into: pb.Rows, *, values: bool = True) -> None:
    """Fill a message where it stands, since protobuf copies one that is handed to a constructor."""
    into.dtype = _DTYPE_NUMBERS[batch.rows.dtype]
    into.column, into.width = batch.column, batch.rows.shape[1]
    into.deleted = batch.deleted.tobytes()
    if len(batch):
        into.ids = batch.ids.tobytes()
        into.values = batch.rows.tobytes() if values else b""
        one_step = batch.steps[0] == batch.steps[-1] and (batch.steps == batch.steps[0]).all()
        into.steps = (batch.steps[:1] if one_step else batch.steps).tobytes()
    if batch.raw_ids is not None:
        into.raw_ids = batch.raw_ids.tobytes()
    for name, state in batch.state.items():
        field = encode_field(StateField(name, state.dtype, per_row=state.ndim == 1))
        into.state.add(field=field, values=state.tobytes())


def decode_rows(message: pb.Rows, values: memoryview | None = None) -> RowBatch:
    """`values` stands in for that field, if it was split off before parsing."""
    dtype = _known(_DTYPES, message.dtype, "DataType")
    ids = decode_ids(message.ids)
    count, width = len(ids), message.width
    steps = decode_ids(message.steps, "steps")
    if len(steps) != count:
        if len(steps) > 1:
            raise InvalidInputError(f"{count} ids need 1 or {count} steps, not {len(steps)}")
        steps = np.full(count, steps[0] if len(steps) else 0, np.int64)
    if len(message.state) > limits.STATE_FIELDS:
        raise InvalidInputError(f"rows may have at most {limits.STATE_FIELDS} state fields")
    state = {}
    for entry in message.state:
        field = decode_field(entry.field)
        state[field.name] = _unpack(entry.values, field.dtype, field.shape(count, width), "state")
    raw_ids = message.raw_ids
    return RowBatch(
        ids,
        _unpack(values or message.values, dtype, (count, width), "rows"),
        steps,
        state,
        _unpack(raw_ids, _INT64, (count,), "raw ids") if raw_ids else None,
        decode_ids(message.deleted, "deleted ids"),
        message.column,
    )


def decode_ids(data: bytes, what: str = "ids") -> Ids:
    if len(data) % 8:
        raise InvalidInputError(
            f"{what} are packed int64, but {len(data)} bytes do not divide by 8"
        )
    if len(data) > 8 * limits.IDS_PER_CALL:
        raise InvalidInputError(f"a message may hold {limits.IDS_PER_CALL} {what}; split the call")
    return np.frombuffer(data, _INT64)


def _unpack(data: bytes | memoryview, dtype: DType, shape: tuple[int, ...], what: str) -> Array:
    size = shape[0] * (shape[1] if len(shape) > 1 else 1) * dtype.itemsize
    if len(data) != size:
        raise InvalidInputError(
            f"{what} of shape {shape} and type {dtype} take {size} bytes, but {len(data)} came"
        )
    return np.frombuffer(data, dtype).reshape(shape)
