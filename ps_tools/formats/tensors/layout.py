"""Which tensors hold a table, and what the formats call their types."""

import math
import struct
from dataclasses import dataclass

import numpy as np

from ps_core.arrays import BFLOAT16, DType
from ps_core.schema import TableSchema

DTYPES: dict[str, DType] = {
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    "BF16": BFLOAT16,
    "U8": np.dtype("uint8"),
    "BOOL": np.dtype("bool"),
}
CODES = {dtype: code for code, dtype in DTYPES.items()}
READABLE = DTYPES | {f"U{bits}": np.dtype(f"uint{bits}") for bits in (16, 32, 64)}
"""No table has the wider unsigned types, but a tensor of ids may."""
TORCH_DTYPES = {dtype.name: dtype for dtype in READABLE.values()}
INT64 = DTYPES["I64"]
METADATA = "__metadata__"
LENGTH = struct.Struct("<Q")

# What follows a table's key in the keys of its tensors.
VALUES, IDS, STEPS, RAW_IDS, STATE = "", ":ids", ":steps", ":raw_ids", ":state:"
KEYS = ":keys"


@dataclass(frozen=True)
class Tensor:
    dtype: DType
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def key_of(schema: TableSchema) -> str:
    return schema.state_key or schema.name + ".weight" * (schema.kind == "embedding")


def tensors_of(schema: TableSchema, count: int, *, ids: bool, steps: bool) -> dict[str, Tensor]:
    shape = (count, schema.dim) if ids or schema.shape is None else schema.shape
    numbers = [IDS] * ids + [STEPS] * steps + [RAW_IDS] * schema.raw_ids
    return {
        VALUES: Tensor(schema.dtype, shape),
        **dict.fromkeys(numbers, Tensor(INT64, (count,))),
        **{STATE + f.name: Tensor(f.dtype, f.shape(count, schema.dim)) for f in schema.state},
    }
