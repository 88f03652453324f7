"""The tables in a checkpoint of any format."""

import fnmatch
from collections.abc import Callable, Iterator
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
from ps_tools.formats.tensors.checkpoint import Checkpoint, StoredTensor, as_prefix
from ps_tools.formats.tensors.layout import (
    CODES,
    IDS,
    KEYS,
    RAW_IDS,
    STATE,
    STEPS,
    VALUES,
    Tensor,
    key_of,
    tensors_of,
)
from ps_tools.formats.tensors.row_names import with_row_names

_Entries = dict[str, StoredTensor]
"""A table's tensors, by the suffix of their keys, such as "" or ":ids"."""


def list_tensors(checkpoint: Checkpoint, hints: Hints, format_: str) -> Listing:
    # A safetensors file gives ids as `KEY:ids`. In the others, any array may hold them.
    has_bare_arrays = format_ in (".npz", "torch.save")
    options = ["name", "id_column", "key_column", "row_numbers"] * has_bare_arrays
    prefix = checkpoint.model_prefix() if hints.prefix is None else as_prefix(hints.prefix)
    if checkpoint.rank_files:
        options.append("files")
        checkpoint.rank_files.check(hints.files, prefix)
    hints.allow_only(format_, "dense", "dtype", "prefix", *options)
    checkpoint = checkpoint.under(prefix)
    if has_bare_arrays:
        checkpoint = _renamed(with_row_names(checkpoint, hints), hints.name)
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
        if entries[VALUES].dtype in CODES:
            schema = _infer_schema(key, entries, checkpoint, hints)
            tables.append((schema.name, partial(_table, key, entries, schema, 0)))
        else:
            tables.append((key, partial(_refuse_type, entries[VALUES])))
    progress = Progress.of_tables(export.about.progress for export in checkpoint.exports)
    return Listing(checkpoint.files, tables, progress)


def _renamed(checkpoint: Checkpoint, name: str | None) -> Checkpoint:
    if name is None:
        return checkpoint
    keys = [key for key in checkpoint.entries if not key.endswith((IDS, STEPS, KEYS))]
    if len(keys) != 1:
        raise InvalidInputError(
            f"--name is for one table, and {str(checkpoint.path)!r} holds {len(keys)}; leave it out"
        )
    entries = {name + key.removeprefix(keys[0]): e for key, e in checkpoint.entries.items()}
    return replace(checkpoint, entries=entries)


def _take(left: dict[str, StoredTensor], key: str, claim: TableSchema | None = None) -> _Entries:
    suffixes = [VALUES, IDS, STEPS]
    if key + KEYS in left and left[key + KEYS].dtype.kind in "SU":
        suffixes.append(KEYS)
    if claim:
        suffixes += [RAW_IDS] * claim.raw_ids + [STATE + field.name for field in claim.state]
    return {suffix: left.pop(key + suffix) for suffix in suffixes if key + suffix in left}


def _refuse_type(entry: StoredTensor) -> TableRows:
    as_keys = ", or pass it as --key-column" if entry.dtype.kind in "SU" else ""
    raise InvalidInputError(
        f"{entry} is {entry.code}; convert it to one of "
        f"{', '.join(map(str, CODES))}, or name the tables to import without it{as_keys}"
    )


def _infer_schema(key: str, entries: _Entries, checkpoint: Checkpoint, hints: Hints) -> TableSchema:
    """A float matrix is an embedding table, unless a bias stands beside it."""
    name = key.removesuffix(".weight")
    known = hints.existing.get(name) or hints.existing.get(key)
    if known and key_of(known) == key and _fits(known, entries):
        dtype = hints.dtype if known.kind == "embedding" else None
        if known.dtype == (dtype or entries[VALUES].dtype):
            return replace(known, state=(), raw_ids=False)
    dense = name + ".bias" in checkpoint.entries
    dense |= any(fnmatch.fnmatchcase(key, pattern) for pattern in hints.dense)
    return _from_shape(key, entries, hints, dense=dense)


def _fits(schema: TableSchema, entries: _Entries) -> bool:
    shape = entries[VALUES].shape
    if schema.num_rows is None or IDS in entries:
        return shape[1:] == (schema.dim,)
    return shape == ((schema.num_rows, schema.dim) if schema.shape is None else schema.shape)


def _from_shape(key: str, entries: _Entries, hints: Hints, *, dense: bool) -> TableSchema:
    dtype, shape = entries[VALUES].dtype, entries[VALUES].shape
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
    if VALUES not in entries or entries[VALUES].dtype != schema.dtype:
        raise CorruptionError(
            f"tensor {key!r} is missing, or not of the type that was exported; export it again"
        )
    if schema.kind == "embedding":
        schema = replace(schema, dtype=hints.embedding_dtype(schema.dtype, f"tensor {key!r}"))
    return _table(key, entries, schema, step)


def _edited(key: str, entries: _Entries, claim: TableSchema, step: int, hints: Hints) -> TableRows:
    """A table of an export that was saved again. Its tensors outrank the claimed schema."""
    values = entries[VALUES]
    if values.dtype not in CODES:
        return _refuse_type(values)
    schema = replace(claim, state=(), raw_ids=False)
    if not _fits(claim, entries):
        found = _from_shape(key, entries, hints, dense=claim.kind != "embedding")
        kind = found.kind if claim.kind == "embedding" else claim.kind
        schema = replace(found, name=claim.name, kind=kind, allow_non_finite=claim.allow_non_finite)
    dtype = values.dtype
    if schema.kind == "embedding":
        dtype = hints.embedding_dtype(dtype, f"tensor {key!r}")
    count = _count(entries, schema)
    shapes = {STATE + field.name: field.shape(count, schema.dim) for field in claim.state}
    shapes |= {STEPS: (count,), RAW_IDS: (count,)}
    stale = [s for s in entries if s in shapes and entries[s].shape != shapes[s]]
    entries = {suffix: entry for suffix, entry in entries.items() if suffix not in stale}
    state = tuple(
        replace(field, dtype=entries[STATE + field.name].dtype)
        for field in claim.state
        if STATE + field.name in entries
    )
    schema = replace(schema, dtype=dtype, state=state, raw_ids=RAW_IDS in entries)
    if IDS in entries:
        _check(key, entries, schema)
        schema = with_room_for(schema, _id_batches(entries[IDS]), count)
    warn_if_changed(claim, schema)
    return _table(key, entries, schema, step, tuple(key + suffix for suffix in stale))


def _table(
    key: str, entries: _Entries, schema: TableSchema, step: int, ignored: tuple[str, ...] = ()
) -> TableRows:
    """Every row gets `step`, unless a tensor holds the rows' steps."""
    _check(key, entries, schema)
    ids, keys = entries.get(IDS), entries.get(KEYS)
    values = (entries[VALUES].key,)
    provenance = Provenance(ids.key if ids else None, values, ignored, keys.key if keys else None)
    batches = partial(_batches, entries, schema, step)
    key_batches = partial(_keys, keys, ids) if keys else None
    return TableRows(schema, _count(entries, schema), batches, provenance, key_batches)


def _count(entries: _Entries, schema: TableSchema) -> int:
    if (shape := entries[VALUES].shape) and (IDS in entries or schema.num_rows is None):
        return shape[0]
    return schema.num_rows or 0


def _check(key: str, entries: _Entries, schema: TableSchema) -> None:
    plan = tensors_of(schema, _count(entries, schema), ids=IDS in entries, steps=STEPS in entries)
    for suffix, wanted in plan.items():
        found = entries.get(suffix)
        if found is None or not _serves_as(found, wanted, suffix):
            actual = f"{found.code} of shape {found.shape}" if found else "missing"
            raise InvalidInputError(
                f"tensor {key + suffix!r} of {str(entries[VALUES].path)!r} should be "
                f"{wanted.dtype} of shape {wanted.shape}, but is {actual}; save it so"
            )


def _serves_as(found: StoredTensor, wanted: Tensor, suffix: str) -> bool:
    if suffix in (IDS, STEPS, RAW_IDS):
        return found.shape == wanted.shape and found.dtype.kind in "iu"
    return found.shape == wanted.shape and (suffix == VALUES or found.dtype == wanted.dtype)


def _id_batches(entry: StoredTensor) -> Iterator[Ids]:
    (count,), most = entry.shape, limits.BATCH_BYTES // 8
    reader = entry.reader()
    for first in range(0, count, most):
        yield as_ids(reader.read(min(most, count - first)))


def _keys(keys: StoredTensor, ids: StoredTensor | None) -> Iterator[tuple[Ids, list[str]]]:
    (count,), most = keys.shape, max(limits.BATCH_BYTES // (keys.dtype.itemsize + 64), 1)
    key_reader, id_reader = keys.reader(), ids and ids.reader()
    for first in range(0, count, most):
        size = min(most, count - first)
        texts = key_reader.read(size)
        if texts.dtype.kind == "S":
            texts = np.char.decode(texts, "utf-8", "surrogateescape")
        numbers = as_ids(id_reader.read(size)) if id_reader else np.arange(size) + first
        yield numbers[texts != ""], texts[texts != ""].tolist()


def _batches(entries: _Entries, schema: TableSchema, step: int) -> Iterator[RowBatch]:
    count, most = _count(entries, schema), max(limits.BATCH_BYTES // schema.row_bytes, 1)
    where = f"tensor {entries[VALUES].key!r}"
    readers = {suffix: entry.reader() for suffix, entry in entries.items()}
    for first in range(0, count, most):
        size = min(most, count - first)
        yield RowBatch(
            as_ids(readers[IDS].read(size)) if IDS in readers else np.arange(size) + first,
            converted(readers[VALUES].read(size, schema.dim), schema.dtype, where),
            as_steps(readers[STEPS].read(size)) if STEPS in readers else np.full(size, step),
            {
                field.name: readers[STATE + field.name].read(*field.shape(size, schema.dim))
                for field in schema.state
            },
            as_ids(readers[RAW_IDS].read(size)) if schema.raw_ids else None,
        )
    for suffix, entry in entries.items():
        if entry.checksum not in (None, readers[suffix].hash.hexdigest()):
            raise CorruptionError(
                f"{entry} fails its checksum; export it again "
                "or, if you changed its bytes, load it and save it with the safetensors library"
            )
