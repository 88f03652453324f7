"""A model as one safetensors file: its `state_dict`, and further tensors where that is not enough.

The library can only write tensors that are whole in memory, and reads by mapping the file. So it
checks the header, and the bytes are moved here, a batch at a time.
"""

import fnmatch
import json
import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
import safetensors
import xxhash

from ps_client._transfer import manifest
from ps_client._transfer.contents import Contents, Hints, TableRows
from ps_client._transfer.manifest import Manifest
from ps_core import limits
from ps_core.arrays import BFLOAT16, EMBEDDING_DTYPES, FLOAT_DTYPES, Array, DType
from ps_core.batch import RowBatch
from ps_core.errors import CorruptionError, InvalidInputError
from ps_core.schema import TableSchema

_DTYPES: dict[str, DType] = {
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    "BF16": BFLOAT16,
    "U8": np.dtype("uint8"),
    "BOOL": np.dtype("bool"),
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_INT64 = _DTYPES["I64"]
_METADATA = "__metadata__"
_LENGTH = struct.Struct("<Q")

# What follows a table's key in the keys of its tensors.
_VALUES, _IDS, _STEPS, _RAW_IDS, _STATE = "", ":ids", ":steps", ":raw_ids", ":state:"


@dataclass(frozen=True)
class _Tensor:
    dtype: DType
    shape: tuple[int, ...]
    offset: int = 0
    """From the end of the header."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class _Cursor:
    """Writes or reads one tensor from its start to its end, and hashes what passes."""

    def __init__(self, file: BinaryIO, data_start: int, tensor: _Tensor) -> None:
        self._file = file
        self._dtype = tensor.dtype
        self._at = data_start + tensor.offset
        self._end = self._at + tensor.nbytes
        self.hash = xxhash.xxh3_64()

    def write(self, values: Array) -> None:
        """The zeros that pad a table's last row are left out."""
        data = values.tobytes()[: self._end - self._at]
        self._file.seek(self._at)
        self._file.write(data)
        self._passed(data)

    def read(self, *shape: int) -> Array:
        size = math.prod(shape) * self._dtype.itemsize
        wanted = min(size, self._end - self._at)
        self._file.seek(self._at)
        data = self._file.read(wanted)
        if len(data) < wanted:
            raise CorruptionError(f"{self._file.name!r} was cut short while it was read")
        self._passed(data)
        return np.frombuffer(data.ljust(size, b"\0"), self._dtype).reshape(shape)

    def _passed(self, data: bytes) -> None:
        self._at += len(data)
        self.hash.update(data)


def _key_of(schema: TableSchema) -> str:
    return schema.state_key or schema.name + ".weight" * (schema.kind == "embedding")


def _tensors_of(schema: TableSchema, count: int, *, ids: bool, steps: bool) -> dict[str, _Tensor]:
    shape = (count, schema.dim) if ids or schema.shape is None else schema.shape
    numbers = [_IDS] * ids + [_STEPS] * steps + [_RAW_IDS] * schema.raw_ids
    return {
        _VALUES: _Tensor(schema.dtype, shape),
        **dict.fromkeys(numbers, _Tensor(_INT64, (count,))),
        **{_STATE + f.name: _Tensor(f.dtype, f.shape(count, schema.dim)) for f in schema.state},
    }


def write_safetensors(contents: Contents, path: Path, everything: bool) -> None:
    """Unless `everything` is asked for, leave out what a strict `load_state_dict` would refuse."""
    schemas = [
        t.schema if everything else replace(t.schema, raw_ids=False) for t in contents.tables
    ]
    plans = [
        _tensors_of(schema, table.count, ids=table.count != schema.num_rows, steps=everything)
        for schema, table in zip(schemas, contents.tables, strict=True)
    ]
    tensors = _placed(
        (_key_of(schema) + suffix, tensor)
        for schema, plan in zip(schemas, plans, strict=True)
        for suffix, tensor in plan.items()
    )
    # The header is written last, when the checksums are known. Its length does not depend on them.
    about = Manifest(schemas, contents.progress, dict.fromkeys(tensors, "0" * 16))
    data_start = len(_header(tensors, about))
    with path.open("wb") as file:
        for schema, plan, table in zip(schemas, plans, contents.tables, strict=True):
            key = _key_of(schema)
            cursors = {suffix: _Cursor(file, data_start, tensors[key + suffix]) for suffix in plan}
            for batch in table.batches():
                arrays = {_VALUES: batch.rows, _IDS: batch.ids, _STEPS: batch.steps}
                arrays.update({_STATE + name: values for name, values in batch.state.items()})
                if batch.raw_ids is not None:
                    arrays[_RAW_IDS] = batch.raw_ids
                for suffix, cursor in cursors.items():
                    cursor.write(arrays[suffix])
            about.checksums.update({key + s: c.hash.hexdigest() for s, c in cursors.items()})
        file.seek(0)
        file.write(_header(tensors, about))


def _placed(tensors: Iterator[tuple[str, _Tensor]]) -> dict[str, _Tensor]:
    """Widest types first, which aligns every tensor though the format allows no gaps."""
    placed: dict[str, _Tensor] = {}
    offset = 0
    for key, tensor in sorted(tensors, key=lambda item: -item[1].dtype.itemsize):
        if key in placed or key == _METADATA:
            raise InvalidInputError(
                f"the key {key!r} would be used twice; export those tables apart, or as Parquet"
            )
        placed[key] = replace(tensor, offset=offset)
        offset += tensor.nbytes
    return placed


def _header(tensors: dict[str, _Tensor], about: Manifest) -> bytes:
    entries: dict[str, object] = {_METADATA: {"format": "pt", manifest.KEY: about.encode()}}
    for key, tensor in tensors.items():
        span = (tensor.offset, tensor.offset + tensor.nbytes)
        entries[key] = {"dtype": _CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return _LENGTH.pack(len(text)) + text


@dataclass(frozen=True)
class _File:
    path: Path
    data_start: int
    tensors: dict[str, _Tensor]
    about: Manifest


def read_safetensors(path: Path, hints: Hints) -> Contents:
    if hints.name or hints.id_column or hints.values_column or hints.dtype:
        raise InvalidInputError("--name, --dtype and the column options are only for Parquet files")
    file = _open(path)
    for pattern in hints.dense:
        if not any(fnmatch.fnmatchcase(key, pattern) for key in file.tensors):
            raise InvalidInputError(
                f"--dense {pattern!r} matches no key of {str(path)!r}; match whole keys, "
                "as in 'mlp.*' or 'mlp.0.weight'"
            )
    tables, left = [], dict.fromkeys(sorted(file.tensors))  # a key sorts before its extensions
    described = iter([(_key_of(schema), schema) for schema in file.about.schemas])
    while (found := next(described, None)) or left:
        key = found[0] if found else next(iter(left))
        table, suffixes = _table(file, key, found[1] if found else _guess(file, key, hints))
        tables.append(table)
        for suffix in suffixes:
            left.pop(key + suffix, None)
    return Contents(tables, file.about.progress)


def _open(path: Path) -> _File:
    try:
        with safetensors.safe_open(path, "numpy") as checked:
            text = (checked.metadata() or {}).get(manifest.KEY)
    except safetensors.SafetensorError as error:
        raise InvalidInputError(f"{str(path)!r} is not a whole safetensors file: {error}") from None
    with path.open("rb") as file:
        (length,) = _LENGTH.unpack(file.read(_LENGTH.size))
        entries = json.loads(file.read(length))
    entries.pop(_METADATA, None)
    tensors = {}
    for key, entry in entries.items():
        if entry["dtype"] not in _DTYPES:
            raise InvalidInputError(
                f"tensor {key!r} is {entry['dtype']}; convert it to one of {', '.join(_DTYPES)}"
            )
        tensors[key] = _Tensor(
            _DTYPES[entry["dtype"]], tuple(entry["shape"]), entry["data_offsets"][0]
        )
    about = Manifest() if text is None else Manifest.decode(text, path)
    return _File(path, _LENGTH.size + length, tensors, about)


def _guess(file: _File, key: str, hints: Hints) -> TableSchema:
    """A float matrix is an embedding table, unless a bias stands beside it."""
    dtype, shape = file.tensors[key].dtype, file.tensors[key].shape
    name = key.removesuffix(".weight")
    sparse = key + _IDS in file.tensors
    known = hints.existing.get(name) or hints.existing.get(key)
    if known and _key_of(known) == key and known.dtype == dtype:
        rows = shape[:1] if known.num_rows is None or sparse else (known.num_rows,)
        if shape == ((*rows, known.dim) if known.shape is None else known.shape):
            return replace(known, state=(), raw_ids=False)
    dense = name + ".bias" in file.tensors or any(fnmatch.fnmatchcase(key, p) for p in hints.dense)
    if len(shape) == 2 and 0 < shape[1] <= limits.DIM and dtype in EMBEDDING_DTYPES and not dense:
        return TableSchema(name, shape[1], dtype, None if sparse else shape[0], state_key=key)
    kind = "parameter" if dtype in FLOAT_DTYPES else "buffer"
    return TableSchema.for_tensor(key, shape, dtype, kind=kind, state_key=key)


def _table(file: _File, key: str, schema: TableSchema) -> tuple[TableRows, list[str]]:
    """The table whose values are at `key`, and the suffixes of all its tensors."""
    ids, values = file.tensors.get(key + _IDS), file.tensors.get(key)
    count = schema.num_rows or 0
    if values and values.shape and (ids or schema.num_rows is None):
        count = values.shape[0]
    plan = _tensors_of(schema, count, ids=bool(ids), steps=key + _STEPS in file.tensors)
    for suffix, wanted in plan.items():
        found = file.tensors.get(key + suffix)
        if found is None or (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
            actual = f"{found.dtype} of shape {found.shape}" if found else "missing"
            raise InvalidInputError(
                f"tensor {key + suffix!r} of {str(file.path)!r} should be {wanted.dtype} of shape "
                f"{wanted.shape}, but is {actual}"
            )
    suffixes = list(plan)
    return TableRows(schema, count, partial(_batches, file, key, schema, count, suffixes)), suffixes


def _batches(
    file: _File, key: str, schema: TableSchema, count: int, suffixes: list[str]
) -> Iterator[RowBatch]:
    most = max(limits.BATCH_BYTES // schema.row_bytes, 1)
    step = file.about.progress.step or 0
    with file.path.open("rb") as stream:
        cursors = {s: _Cursor(stream, file.data_start, file.tensors[key + s]) for s in suffixes}
        for first in range(0, count, most):
            size = min(most, count - first)
            yield RowBatch(
                cursors[_IDS].read(size) if _IDS in cursors else np.arange(first, first + size),
                cursors[_VALUES].read(size, schema.dim),
                cursors[_STEPS].read(size) if _STEPS in cursors else np.full(size, step),
                {
                    field.name: cursors[_STATE + field.name].read(*field.shape(size, schema.dim))
                    for field in schema.state
                },
                cursors[_RAW_IDS].read(size) if schema.raw_ids else None,
            )
    for suffix, cursor in cursors.items():
        if file.about.checksums.get(key + suffix) not in (None, cursor.hash.hexdigest()):
            raise CorruptionError(
                f"tensor {key + suffix!r} of {str(file.path)!r} fails its checksum; export it "
                "again or, if you edited it, save it without its metadata"
            )
