"""The tables in Parquet files."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ps_client._transfer import manifest
from ps_client._transfer.contents import Contents, Hints, TableRows
from ps_client._transfer.formats import Format, format_in
from ps_client._transfer.manifest import Manifest
from ps_client._transfer.parquet import ID, RAW_ID, STATE, STEP, VALUES
from ps_core import limits
from ps_core.arrays import BFLOAT16, EMBEDDING_DTYPES, Array, DType, as_ids
from ps_core.batch import RowBatch
from ps_core.errors import InvalidInputError
from ps_core.schema import Progress, TableSchema


@dataclass(frozen=True)
class _Columns:
    """Where a table's arrays are in a file."""

    ids: str
    values: str
    steps: str | None


def read_parquet(path: Path, hints: Hints) -> Contents:
    """Files without our metadata are parts of one table, which is named after `path`."""
    if hints.dense:
        raise InvalidInputError("--dense is only for safetensors files")
    tables, foreign, progresses = [], [], []
    for each in _parts(path) if path.is_dir() else [path]:
        with _opened(each) as file:
            text = (file.schema_arrow.metadata or {}).get(manifest.KEY.encode())
            count = file.metadata.num_rows
        if text is None:
            foreign.append(each)
            continue
        about = Manifest.decode(text, each)
        progresses.append(about.progress)
        for schema in about.schemas:
            batches = partial(_batches, each, schema, _Columns(ID, VALUES, STEP), convert=False)
            tables.append(TableRows(schema, count, batches))
    if foreign:
        name = hints.name or re.sub(r"(?i)\.parquet$", "", path.resolve().name)
        tables.append(_foreign_table(foreign, name, hints))
    elif hints.id_column or hints.values_column or hints.dtype:
        raise InvalidInputError("--dtype and the column options are for files of other programs")
    if hints.name:
        if len(tables) > 1:
            raise InvalidInputError(f"--name is for one table, and {str(path)!r} holds several")
        tables = [_renamed(table, hints.name) for table in tables]
    return Contents(tables, Progress.of_tables(progresses))


def _parts(folder: Path) -> list[Path]:
    """Hive and Trino give parts no suffix. A damaged part may be known by nothing else."""
    parts = []
    for path in sorted(folder.iterdir()):
        if path.name.startswith((".", "_")):
            continue
        if path.is_dir():
            raise InvalidInputError(
                f"{str(folder)!r} has the folder {path.name!r} in it, whose rows would be left "
                "out; put all the parts of one table side by side"
            )
        if path.suffix.lower() == ".parquet" or format_in(path) is Format.PARQUET:
            parts.append(path)
    return parts


def _renamed(table: TableRows, name: str) -> TableRows:
    if name == table.schema.name:
        return table
    return replace(table, schema=replace(table.schema, name=name, state_key=""))


@contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    with path.open("rb") as file:
        try:
            # With a buffer, not even a row group has to fit in memory.
            yield pq.ParquetFile(
                file, buffer_size=limits.MIB, pre_buffer=False, page_checksum_verification=True
            )
        except (pa.ArrowException, OSError) as error:
            raise InvalidInputError(f"cannot read {str(path)!r} as Parquet: {error}") from None


def _is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _foreign_table(paths: list[Path], name: str, hints: Hints) -> TableRows:
    count, first = 0, None
    for path in paths:
        with _opened(path) as file:
            count += file.metadata.num_rows
            if first is None and file.metadata.num_rows:
                first = next(file.iter_batches(1, use_threads=False))
    if first is None:
        raise InvalidInputError(f"{str(paths[0])!r} has no rows, so its width is unknown")
    found = first.schema
    has_steps = STEP in found.names and pa.types.is_integer(found.field(STEP).type)
    columns = _Columns(
        _find(found, hints.id_column, ID, pa.types.is_integer, "integers", "--id-column"),
        _find(found, hints.values_column, VALUES, _is_list, "lists", "--values-column"),
        STEP if has_steps else None,
    )
    sample = first.column(columns.values).flatten().to_numpy(zero_copy_only=False)
    dtype = sample.dtype if hints.dtype is None else hints.dtype
    if sample.dtype.kind not in "fiu" or not len(sample):
        raise InvalidInputError(
            f"column {columns.values!r} must hold a list of numbers in each row"
        )
    if dtype not in EMBEDDING_DTYPES:
        raise InvalidInputError(
            f"embedding rows are float32, float16 or bfloat16, not {dtype}; pass --dtype float32 "
            "to convert them"
        )
    schema = TableSchema(name, len(sample), dtype)
    if (known := hints.existing.get(name)) and (known.dim, known.dtype) == (schema.dim, dtype):
        schema = replace(known, state=(), raw_ids=False)
    read = partial(_batches, schema=schema, columns=columns, convert=hints.dtype is not None)
    return TableRows(schema, count, lambda: chain.from_iterable(map(read, paths)))


def _find(
    schema: pa.Schema,
    asked: str | None,
    usual: str,
    fits: Callable[[pa.DataType], bool],
    what: str,
    flag: str,
) -> str:
    """The column that was asked for, else that of the usual name, else the only one that fits."""
    fitting: list[str] = [field.name for field in schema if fits(field.type)]
    if (asked or usual) in fitting:
        return asked or usual
    if asked is None and len(fitting) == 1 and fitting != [STEP]:
        return fitting[0]
    raise InvalidInputError(
        f"name a column of {what} with {flag}; the file has "
        + ", ".join(f"{field.name!r} ({field.type})" for field in list(schema)[:20])
    )


def _batches(
    path: Path, schema: TableSchema, columns: _Columns, *, convert: bool
) -> Iterator[RowBatch]:
    wanted = [columns.ids, columns.values, *filter(None, [columns.steps])]
    wanted += [RAW_ID] * schema.raw_ids + [STATE + field.name for field in schema.state]
    with _opened(path) as file:
        for name in wanted:
            if file.schema_arrow.names.count(name) != 1:
                raise InvalidInputError(f"{str(path)!r} must have one column named {name!r}")
        most, done = max(limits.BATCH_BYTES // schema.row_bytes, 1), 0
        for rows in file.iter_batches(most, columns=sorted(set(wanted)), use_threads=False):
            take = partial(_array, rows, path, done)
            values = take(columns.values, schema.dim)
            with np.errstate(over="ignore"):  # the infinities are refused later, by id
                values = values.astype(schema.dtype) if convert else _exact(values, schema.dtype)
            yield RowBatch(
                as_ids(take(columns.ids)),
                values,
                as_ids(take(STEP), "steps") if columns.steps else np.zeros(len(rows), np.int64),
                {
                    f.name: _exact(take(STATE + f.name, 0 if f.per_row else schema.dim), f.dtype)
                    for f in schema.state
                },
                as_ids(take(RAW_ID), "raw ids") if schema.raw_ids else None,
            )
            done += len(rows)


def _array(rows: pa.RecordBatch, path: Path, done: int, name: str, width: int = 0) -> Array:
    """A column of numbers or, with `width`, of lists of that many. `done` rows came before."""

    def refuse(flawed: pa.Array, flaw: str, per_row: int = 1) -> None:
        if (index := pc.index(flawed, True).as_py()) >= 0:
            raise InvalidInputError(
                f"row {done + index // per_row} of {str(path)!r}, counted from 0, {flaw} in "
                f"column {name!r}"
            )

    column = rows.column(name)
    kind = column.type.value_type if _is_list(column.type) else column.type
    if bool(width) != _is_list(column.type) or not pa.types.is_primitive(kind):
        raise InvalidInputError(
            f"column {name!r} of {str(path)!r} has the wrong type {column.type}"
        )
    refuse(column.is_null(), "has nothing")
    if width:
        refuse(pc.not_equal(pc.list_value_length(column), width), f"does not have {width} values")
        column = column.flatten()
        refuse(column.is_null(), "has a null", width)
    values: Array = column.to_numpy(zero_copy_only=False)
    return values.reshape(-1, width) if width else values


def _exact(values: Array, dtype: DType) -> Array:
    """Undo the widening of bfloat16. Any other difference in type is left for the check to name."""
    if dtype == BFLOAT16 and values.dtype == np.float32:
        bits = values.view(np.uint32)
        if not (bits & 0xFFFF).any():
            return (bits >> 16).astype(np.uint16).view(BFLOAT16)
    return values
