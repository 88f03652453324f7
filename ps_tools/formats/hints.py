"""What a file from another program leaves unsaid, and the user or the server says."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path

import numpy as np

from ps_core.arrays import EMBEDDING_DTYPES, Array, DType
from ps_core.errors import ConflictError, InvalidInputError
from ps_core.schema import TableSchema

SAYS_ID = re.compile(r"(?i:(?:^|[\W_])ids?)\s*$|[a-z]I[dD]s?\s*$")
"""Finds names such as item_id and movieId."""


@dataclass(frozen=True)
class Hints:
    """All but `existing` are options of `import`."""

    existing: Mapping[str, TableSchema] = field(default_factory=dict)
    """The destination's tables. Rows that fit one of them take its schema."""
    dense: Sequence[str] = ()
    """Patterns for the keys of matrices that are not embedding tables."""
    name: str | None = None
    id_column: str | None = None
    key_column: str | None = None
    values_column: str | None = None
    dtype: DType | None = None
    row_numbers: bool = False
    ids_file: Path | None = None
    snapshot: str | None = None
    prefix: str | None = None
    encoding: str | None = None
    files: int | None = None

    def allow_only(self, format_: str, *options: str) -> None:
        """Refuse any other option, which would be ignored."""
        for name in (each.name for each in fields(self)):
            if name not in ("existing", *options) and getattr(self, name):
                raise InvalidInputError(
                    f"--{name.replace('_', '-')} is not for {format_} files; leave it out"
                )

    def embedding_dtype(self, stored: DType, where: str) -> DType:
        dtype = stored if self.dtype is None else self.dtype
        if dtype not in EMBEDDING_DTYPES:
            raise InvalidInputError(
                f"embedding rows are float32, float16 or bfloat16, not {dtype}; pass --dtype "
                f"float32 to convert {where}"
            )
        return dtype

    def fitted(self, schema: TableSchema) -> TableSchema:
        """Complete an inferred schema with the kind and key of the table that it replaces."""
        known = self.existing.get(schema.name)
        if known is None or known.dim != schema.dim:
            return schema
        if known.dtype != schema.dtype:
            if known.dtype not in EMBEDDING_DTYPES:
                return schema
            raise ConflictError(
                f"table {known.name!r} exists with {known.dtype} rows, not {schema.dtype}; pass "
                f"--dtype {known.dtype} to convert them, or drop it first"
            )
        if None not in (known.num_rows, schema.num_rows) and known.num_rows != schema.num_rows:
            known = replace(known, num_rows=schema.num_rows, shape=None)
        return replace(known, state=(), raw_ids=False)


def converted(values: Array, dtype: DType, where: str) -> Array:
    """Round the values as `--dtype` asks. Raises if a finite value would become infinite."""
    with np.errstate(over="ignore"):
        result = values.astype(dtype, copy=False)
    if values.dtype != dtype and (overflows := np.isinf(result) & np.isfinite(values)).any():
        raise InvalidInputError(
            f"the value {values[overflows][0]} in {where} is too large for {dtype}; mend it"
            + ", or pass --dtype float32" * (dtype != np.float32)
        )
    return result
