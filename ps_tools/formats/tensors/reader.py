"""The tables in safetensors files."""

import fnmatch
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import numpy as np

from ps_core import limits
from ps_core.arrays import EMBEDDING_DTYPES, FLOAT_DTYPES, Ids, as_ids, as_steps
from ps_core.batch import RowBatch
from ps_core.errors import CorruptionError, InvalidInputError
from ps_core.schema import Progress, TableSchema
from ps_tools.formats.hints import Hints, converted
from ps_tools.formats.manifest import warn_if_changed, with_room_for
from ps_tools.formats.source import Listing, Provenance, TableRows
from ps_tools.formats.tensors.layout import (
    DTYPES,
    IDS,
    RAW_IDS,
    STATE,
    STEPS,
    VALUES,
    Tensor,
    TensorCursor,
    key_of,
    tensors_of,
)
from ps_tools.formats.tensors.safetensors_reader import Checkpoint, StoredTensor

_Entries = dict[str, StoredTensor]
"""A table's tensors, by what follows its key in theirs."""


def list_safetensors(checkpoint: Checkpoint, hints: Hints) -> Listing:
    hints.allow_only("safetensors", "dense", "dtype")
    for pattern in hints.dense:
        if not any(fnmatch.fnmatchcase(key, pattern) for key in checkpoint.entries):
            raise InvalidInputError(
                f"--dense {pattern!r} matches no key of {str(checkpoint.path)!r}; match whole "
                "keys, as in 'mlp.*' or 'mlp.0.weight'"
            )
    left = dict(checkpoint.entries)
    tables: list[tuple[str, Callable[[], TableRows]]] = []
    for export in checkpoint.exports:
        step = export.about.progress.step or 0
        for claim in export.about.schemas:
            key = key_of(claim)
            if export.intact:
                entries = _take(left, key, claim)
                tables.append((claim.name, partial(_exported, key, entries, claim, step, hints)))
            elif key in left:
                entries = _take(left, key, claim)
                tables.append((claim.name, partial(_edited, key, entries, claim, step, hints)))
    for key in sorted(left):  # a key sorts before its extensions
        if key not in left:
            continue
        entries = _take(left, key)
        if entries[VALUES].code in DTYPES:
            schema = _guess(key, entries, checkpoint, hints)
            tables.append((schema.name, partial(_table, key, entries, schema, 0)))
        else:
            tables.append((key, partial(_refuse_type, entries[VALUES])))
    progress = Progress.of_tables(export.about.progress for export in checkpoint.exports)
    return Listing(checkpoint.files, tables, progress)


def _take(left: dict[str, StoredTensor], key: str, claim: TableSchema | None = None) -> _Entries:
    suffixes = [VALUES, IDS, STEPS]
    if claim:
        suffixes += [RAW_IDS] * claim.raw_ids + [STATE + field.name for field in claim.state]
    return {suffix: left.pop(key + suffix) for suffix in suffixes if key + suffix in left}


def _refuse_type(entry: StoredTensor) -> TableRows:
    raise InvalidInputError(
        f"tensor {entry.key!r} of {str(entry.path)!r} is {entry.code}; convert it to one of "
        f"{', '.join(DTYPES)}, or name the tables to import without it"
    )


def _guess(key: str, entries: _Entries, checkpoint: Checkpoint, hints: Hints) -> TableSchema:
    """A float matrix is an embedding table, unless a bias stands beside it."""
    name = key.removesuffix(".weight")
    known = hints.existing.get(name) or hints.existing.get(key)
    if known and key_of(known) == key and _fits(known, entries):
        dtype = hints.dtype if known.kind == "embedding" else None
        if known.dtype == (dtype or entries[VALUES].tensor.dtype):
            return replace(known, state=(), raw_ids=False)
    dense = name + ".bias" in checkpoint.entries
    dense |= any(fnmatch.fnmatchcase(key, pattern) for pattern in hints.dense)
    return _from_shape(key, entries, hints, dense=dense)


def _fits(schema: TableSchema, entries: _Entries) -> bool:
    shape = entries[VALUES].tensor.shape
    if schema.num_rows is None or IDS in entries:
        return shape[1:] == (schema.dim,)
    return shape == ((schema.num_rows, schema.dim) if schema.shape is None else schema.shape)


def _from_shape(key: str, entries: _Entries, hints: Hints, *, dense: bool) -> TableSchema:
    dtype, shape = entries[VALUES].tensor.dtype, entries[VALUES].tensor.shape
    is_matrix = len(shape) == 2 and 0 < shape[1] <= limits.DIM and dtype in FLOAT_DTYPES
    # A float64 matrix is a parameter, unless it has ids or is to be converted.
    if is_matrix and not dense and (dtype in EMBEDDING_DTYPES or hints.dtype or IDS in entries):
        dtype = hints.embedding_dtype(dtype, f"tensor {key!r}")
        num_rows = None if IDS in entries else shape[0]
        return TableSchema(key.removesuffix(".weight"), shape[1], dtype, num_rows, state_key=key)
    kind = "parameter" if dtype in FLOAT_DTYPES else "buffer"
    return TableSchema.for_tensor(key, shape, dtype, kind=kind, state_key=key)


def _exported(
    key: str, entries: _Entries, schema: TableSchema, step: int, hints: Hints
) -> TableRows:
    if VALUES not in entries or entries[VALUES].tensor.dtype != schema.dtype:
        raise CorruptionError(
            f"tensor {key!r} is missing, or not of the type that was exported; export it again"
        )
    if schema.kind == "embedding":
        schema = replace(schema, dtype=hints.embedding_dtype(schema.dtype, f"tensor {key!r}"))
    return _table(key, entries, schema, step)


def _edited(key: str, entries: _Entries, claim: TableSchema, step: int, hints: Hints) -> TableRows:
    """An export's table, less what its tensors do not bear out."""
    values = entries[VALUES]
    if values.code not in DTYPES:
        return _refuse_type(values)
    schema = replace(claim, state=(), raw_ids=False)
    if not _fits(claim, entries):
        found = _from_shape(key, entries, hints, dense=claim.kind != "embedding")
        kind = found.kind if claim.kind == "embedding" else claim.kind
        schema = replace(found, name=claim.name, kind=kind, allow_non_finite=claim.allow_non_finite)
    dtype = values.tensor.dtype
    if schema.kind == "embedding":
        dtype = hints.embedding_dtype(dtype, f"tensor {key!r}")
    count = _count(entries, schema)
    shapes = {STATE + field.name: field.shape(count, schema.dim) for field in claim.state}
    shapes |= {STEPS: (count,), RAW_IDS: (count,)}
    stale = [s for s in entries if s in shapes and entries[s].tensor.shape != shapes[s]]
    entries = {suffix: entry for suffix, entry in entries.items() if suffix not in stale}
    state = tuple(
        replace(field, dtype=entries[STATE + field.name].tensor.dtype)
        for field in claim.state
        if STATE + field.name in entries
    )
    schema = replace(schema, dtype=dtype, state=state, raw_ids=RAW_IDS in entries)
    if IDS in entries:
        _check(key, entries, schema)
        schema = with_room_for(schema, _id_batches(entries[IDS]), count)
    warn_if_changed(claim, schema)
    table = _table(key, entries, schema, step)
    return replace(
        table, provenance=replace(table.provenance, ignored=tuple(key + s for s in stale))
    )


def _table(key: str, entries: _Entries, schema: TableSchema, step: int) -> TableRows:
    """`step` is that of every row, unless a tensor has them."""
    _check(key, entries, schema)
    provenance = Provenance(key + IDS if IDS in entries else None, (entries[VALUES].key,))
    batches = partial(_batches, entries, schema, step)
    return TableRows(schema, _count(entries, schema), batches, provenance)


def _count(entries: _Entries, schema: TableSchema) -> int:
    shape = entries[VALUES].tensor.shape
    return (
        shape[0] if shape and (IDS in entries or schema.num_rows is None) else schema.num_rows or 0
    )


def _check(key: str, entries: _Entries, schema: TableSchema) -> None:
    plan = tensors_of(schema, _count(entries, schema), ids=IDS in entries, steps=STEPS in entries)
    for suffix, wanted in plan.items():
        found = entries.get(suffix)
        if found is None or not _serves_as(found.tensor, wanted, suffix):
            actual = f"{found.code} of shape {found.tensor.shape}" if found else "missing"
            raise InvalidInputError(
                f"tensor {key + suffix!r} of {str(entries[VALUES].path)!r} should be "
                f"{wanted.dtype} of shape {wanted.shape}, but is {actual}; save it so"
            )


def _serves_as(found: Tensor, wanted: Tensor, suffix: str) -> bool:
    if suffix in (IDS, STEPS, RAW_IDS):
        return found.shape == wanted.shape and found.dtype.kind in "iu"
    return found.shape == wanted.shape and (suffix == VALUES or found.dtype == wanted.dtype)


def _id_batches(entry: StoredTensor) -> Iterator[Ids]:
    (count,), most = entry.tensor.shape, limits.BATCH_BYTES // 8
    with entry.path.open("rb") as file:
        cursor = TensorCursor(file, entry.data_start, entry.tensor)
        for first in range(0, count, most):
            yield as_ids(cursor.read(min(most, count - first)))


def _batches(entries: _Entries, schema: TableSchema, step: int) -> Iterator[RowBatch]:
    count, most = _count(entries, schema), max(limits.BATCH_BYTES // schema.row_bytes, 1)
    where = f"tensor {entries[VALUES].key!r}"
    with ExitStack() as files:
        cursors = {
            suffix: TensorCursor(
                files.enter_context(entry.path.open("rb")), entry.data_start, entry.tensor
            )
            for suffix, entry in entries.items()
        }
        for first in range(0, count, most):
            size = min(most, count - first)
            yield RowBatch(
                as_ids(cursors[IDS].read(size)) if IDS in cursors else np.arange(size) + first,
                converted(cursors[VALUES].read(size, schema.dim), schema.dtype, where),
                as_steps(cursors[STEPS].read(size)) if STEPS in cursors else np.full(size, step),
                {
                    field.name: cursors[STATE + field.name].read(*field.shape(size, schema.dim))
                    for field in schema.state
                },
                as_ids(cursors[RAW_IDS].read(size)) if schema.raw_ids else None,
            )
    for suffix, entry in entries.items():
        if entry.checksum not in (None, cursors[suffix].hash.hexdigest()):
            raise CorruptionError(
                f"tensor {entry.key!r} of {str(entry.path)!r} fails its checksum; export it again "
                "or, if you changed its bytes, load it and save it with the safetensors library"
            )
