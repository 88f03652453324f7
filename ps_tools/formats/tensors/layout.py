"""Which tensors hold a table, and how their bytes are reached."""

import math
import struct
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
import xxhash

from ps_core.arrays import BFLOAT16, Array, DType
from ps_core.errors import CorruptionError
from ps_core.schema import TableSchema

DTYPES: dict[str, DType] = {
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    "BF16": BFLOAT16,
    "U8": np.dtype("uint8"),
    "BOOL": np.dtype("bool"),
}
CODES = {dtype: code for code, dtype in DTYPES.items()}
INT64 = DTYPES["I64"]
METADATA = "__metadata__"
LENGTH = struct.Struct("<Q")

# What follows a table's key in the keys of its tensors.
VALUES, IDS, STEPS, RAW_IDS, STATE = "", ":ids", ":steps", ":raw_ids", ":state:"


@dataclass(frozen=True)
class Tensor:
    dtype: DType
    shape: tuple[int, ...]
    offset: int = 0
    """From the end of the header."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class TensorCursor:
    """Writes or reads one tensor from its start to its end, and hashes what passes."""

    def __init__(self, file: BinaryIO, data_start: int, tensor: Tensor) -> None:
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
