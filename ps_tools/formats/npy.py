"""A matrix in a .npy file as an embedding table, with its ids in a second file or in none."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tokenize import TokenError

import numpy as np
from numpy.lib.format import open_memmap

from ps_core import limits
from ps_core.arrays import Array, Ids, as_ids
from ps_core.batch import RowBatch
from ps_core.errors import InvalidInputError
from ps_core.schema import TableSchema
from ps_tools.formats.hints import Hints, converted
from ps_tools.formats.source import Listing, Provenance, TableRows


def list_npy(path: Path, hints: Hints) -> Listing:
    hints.allow_only(".npy", "name", "dtype", "ids_file" if hints.ids_file else "row_numbers")
    name = hints.name or re.sub(r"(?i)\.npy$", "", path.name)
    return Listing([path], [(name, partial(_table, path, name, hints))])


def _table(path: Path, name: str, hints: Hints) -> TableRows:
    matrix, ids_file = _mapped(path), hints.ids_file
    if matrix.ndim != 2 or matrix.dtype.kind not in "fiu":
        raise InvalidInputError(
            f"{str(path)!r} holds {matrix.dtype} of shape {matrix.shape}; save a matrix of "
            "numbers with a row for each id, and any ids in a second file, for --ids-file"
        )
    count, dim = matrix.shape
    if ids_file and (shape := _mapped(ids_file).shape) not in ((count,), (count, 1)):
        raise InvalidInputError(
            f"{str(ids_file)!r} has the shape {shape}; give one id for each of the {count:,} rows"
        )
    dtype = hints.embedding_dtype(matrix.dtype.newbyteorder("="), repr(str(path)))
    schema = hints.fitted(TableSchema(name, dim, dtype, None if ids_file else count))
    provenance = Provenance(ids_file.name if ids_file else None, (path.name,))
    return TableRows(schema, count, partial(_batches, path, ids_file, schema, count), provenance)


def _batches(
    path: Path, ids_file: Path | None, schema: TableSchema, count: int
) -> Iterator[RowBatch]:
    most = max(limits.BATCH_BYTES // schema.row_bytes, 1)
    for start in range(0, count, most):
        stop = min(start + most, count)
        # Map the file anew for each batch. A lasting mapping would keep every page resident.
        rows = np.array(_mapped(path)[start:stop], order="C")
        yield RowBatch(
            _ids(ids_file, start, stop) if ids_file else np.arange(start, stop),
            converted(rows, schema.dtype, repr(str(path))),
            np.zeros(stop - start, np.int64),
        )


def _ids(path: Path, start: int, stop: int) -> Ids:
    ids = np.array(_mapped(path)[start:stop]).reshape(-1)
    if ids.dtype.kind in "iu":
        return as_ids(ids)
    import pyarrow as pa  # which loads slowly

    from ps_tools.formats.columns.cells import Cells

    if ids.dtype.kind not in "fSU" or ids.dtype == np.longdouble:
        raise InvalidInputError(f"{str(path)!r} holds {ids.dtype}; save the ids as integers")
    column = pa.array(ids.astype(ids.dtype.newbyteorder("=")))
    return Cells({path.stem: column}, path, start + np.arange(len(column))).ids(path.stem)


def _mapped(path: Path) -> Array:
    try:
        return open_memmap(path, "r")
    except (ValueError, OverflowError, SyntaxError, TokenError) as error:
        raise InvalidInputError(
            f"cannot read {str(path)!r} as a whole .npy file of numbers ({error}); if it was cut "
            "short, fetch it again, and else save an array of a numeric type with numpy.save"
        ) from None
