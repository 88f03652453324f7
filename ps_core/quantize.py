"""The smaller forms in which a reader can take embedding rows.

An int8 or int4 row is its quantized values (for int4, two a byte, low nibble first), then a
float16 scale and a float16 bias. These are the bytes of FBGEMM's
`FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf`, so a TorchRec model takes them as they are.

FBGEMM's versions disagree on one bit: the sign of the bias of a row whose minimum is both +0 and
-0. Here it is -0. No value depends on it.
"""

from typing import Literal, get_args

import numpy as np

from ps_core.arrays import Array, DType
from ps_core.errors import InvalidInputError

Encoding = Literal["exact", "float16", "int8", "int4"]
_ENCODINGS = get_args(Encoding)

SCALE_BIAS_BYTES = 4
LEVELS = {"int8": 255, "int4": 15}

_EXPONENT = 0x7C00
"""The bits of a float16 that are all set in infinity and NaN."""


def check_encoding(encoding: str) -> None:
    if encoding not in _ENCODINGS:
        raise InvalidInputError(
            f"unknown encoding {encoding!r}; use one of {', '.join(_ENCODINGS)}"
        )


def fused_width(dim: int, encoding: Encoding) -> int:
    """The bytes in an int8 or int4 row of `dim` values."""
    return (dim if encoding == "int8" else (dim + 1) // 2) + SCALE_BIAS_BYTES


def encoded_row(dtype: DType, dim: int, encoding: Encoding) -> tuple[DType, int]:
    """The type and the width of such a row, once it is encoded."""
    if encoding in LEVELS:
        return np.dtype(np.uint8), fused_width(dim, encoding)
    return dtype if encoding == "exact" else np.dtype(np.float16), dim


def encode_rows(rows: Array, encoding: Encoding) -> Array:
    """Encode a matrix of float32, float16 or bfloat16. See `contain_overflow` for large values."""
    check_encoding(encoding)
    if encoding == "exact":
        return rows
    with np.errstate(all="ignore"):
        if encoding == "float16":
            return rows.astype(np.float16, copy=False)
        return _quantize(np.require(rows, np.float32, ["C", "A"]), encoding)


def contain_overflow(rows: Array, encoding: Encoding) -> tuple[Array, int]:
    """Make encoded rows finite, and return them with the number of rows that overflowed.

    A value, scale or bias beyond float16 becomes infinite, as in FBGEMM, and NaN once it is used.
    A float16 value is then set to the largest there is. An int8 or int4 row has lost all its
    values, and becomes zeros.
    """
    if encoding == "exact":
        return rows, 0
    halves = rows if encoding == "float16" else rows[:, -SCALE_BIAS_BYTES:]
    beyond = (halves.view(np.uint16) & _EXPONENT) == _EXPONENT  # far faster than `isfinite` here
    if not beyond.any():
        return rows, 0
    spoilt = beyond.any(axis=1)
    mended = np.nan_to_num(rows) if encoding == "float16" else rows * ~spoilt[:, None]
    return mended, int(spoilt.sum())


def decode_rows(rows: Array, encoding: Encoding, dim: int) -> Array:
    """The float32 values that encoded rows of a table `dim` wide stand for."""
    check_encoding(encoding)
    width = fused_width(dim, encoding) if encoding in LEVELS else dim
    if rows.ndim != 2 or rows.shape[1] != width or (encoding in LEVELS and rows.dtype != np.uint8):
        raise InvalidInputError(
            f"{rows.dtype} rows of shape {rows.shape} are not {encoding} rows of {dim} values; "
            "check the encoding and the dim"
        )
    if encoding not in LEVELS:
        return rows.astype(np.float32)
    codes = rows[:, :-SCALE_BIAS_BYTES]
    if encoding == "int4":
        codes = np.stack((codes & 15, codes >> 4), axis=2).reshape(len(rows), 2 * codes.shape[1])
    scale_bias = rows[:, -SCALE_BIAS_BYTES:].copy().view(np.float16).astype(np.float32)
    values = codes[:, :dim].astype(np.float32)
    with np.errstate(invalid="ignore"):
        values *= scale_bias[:, :1]  # exact, so the sum rounds as FBGEMM's fused multiply-add does
        values += scale_bias[:, 1:]
    return values


def _quantize(values: Array, encoding: Encoding) -> Array:
    from ps_core.row_loops import quantize_rows  # Numba is slow to import, and most only decode

    fused = np.empty((len(values), fused_width(values.shape[1], encoding)), np.uint8)
    # One array type, so that Numba compiles the loop once.
    quantize_rows(values if values.flags.writeable else values.copy(), LEVELS[encoding], fused)
    return fused
