"""The tables in safetensors files."""

import fnmatch
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import safetensors

from ps_client._transfer import manifest
from ps_client._transfer.contents import Contents, Hints, TableRows
from ps_client._transfer.manifest import Manifest
from ps_client._transfer.safetensors.layout import (
    DTYPES,
    IDS,
    LENGTH,
    METADATA,
    RAW_IDS,
    STATE,
    STEPS,
    VALUES,
    Cursor,
    Tensor,
    key_of,
    tensors_of,
)
from ps_core import limits
from ps_core.arrays import EMBEDDING_DTYPES, FLOAT_DTYPES
from ps_core.batch import RowBatch
from ps_core.errors import CorruptionError, InvalidInputError
from ps_core.schema import TableSchema


@dataclass(frozen=True)
class _File:
    path: Path
    data_start: int
    tensors: dict[str, Tensor]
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
    described = iter([(key_of(schema), schema) for schema in file.about.schemas])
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
        (length,) = LENGTH.unpack(file.read(LENGTH.size))
        entries = json.loads(file.read(length))
    entries.pop(METADATA, None)
    tensors = {}
    for key, entry in entries.items():
        if entry["dtype"] not in DTYPES:
            raise InvalidInputError(
                f"tensor {key!r} is {entry['dtype']}; convert it to one of {', '.join(DTYPES)}"
            )
        tensors[key] = Tensor(
            DTYPES[entry["dtype"]], tuple(entry["shape"]), entry["data_offsets"][0]
        )
    about = Manifest() if text is None else Manifest.decode(text, path)
    return _File(path, LENGTH.size + length, tensors, about)


def _guess(file: _File, key: str, hints: Hints) -> TableSchema:
    """A float matrix is an embedding table, unless a bias stands beside it."""
    dtype, shape = file.tensors[key].dtype, file.tensors[key].shape
    name = key.removesuffix(".weight")
    sparse = key + IDS in file.tensors
    known = hints.existing.get(name) or hints.existing.get(key)
    if known and key_of(known) == key and known.dtype == dtype:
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
    ids, values = file.tensors.get(key + IDS), file.tensors.get(key)
    count = schema.num_rows or 0
    if values and values.shape and (ids or schema.num_rows is None):
        count = values.shape[0]
    plan = tensors_of(schema, count, ids=bool(ids), steps=key + STEPS in file.tensors)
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
        cursors = {s: Cursor(stream, file.data_start, file.tensors[key + s]) for s in suffixes}
        for first in range(0, count, most):
            size = min(most, count - first)
            yield RowBatch(
                cursors[IDS].read(size) if IDS in cursors else np.arange(first, first + size),
                cursors[VALUES].read(size, schema.dim),
                cursors[STEPS].read(size) if STEPS in cursors else np.full(size, step),
                {
                    field.name: cursors[STATE + field.name].read(*field.shape(size, schema.dim))
                    for field in schema.state
                },
                cursors[RAW_IDS].read(size) if schema.raw_ids else None,
            )
    for suffix, cursor in cursors.items():
        if file.about.checksums.get(key + suffix) not in (None, cursor.hash.hexdigest()):
            raise CorruptionError(
                f"tensor {key + suffix!r} of {str(file.path)!r} fails its checksum; export it "
                "again or, if you edited it, save it without its metadata"
            )
