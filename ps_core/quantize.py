"""The smaller forms in which a subscriber can take embedding rows.

An int8 or int4 row is its quantized values (for int4, two a byte, low nibble first), then a
float16 scale and a float16 bias. These are the bytes of FBGEMM's
`FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf`, so a TorchRec model takes them as they are.

FBGEMM's versions disagree on one bit: the sign of the bias of a row whose minimum is both +0 and
-0. Here it is -0. No value depends on it.
"""

from collections.abc import Callable
from functools import cache
from typing import Literal, get_args

import numpy as np

from ps_core.arrays import Array
from ps_core.errors import InvalidInputError

Encoding = Literal["exact", "float16", "int8", "int4"]

SCALE_BIAS_BYTES = 4

_LEVELS = {"int8": 255, "int4": 15}
_EXPONENT = 0x7C00
"""The bits of a float16 that are all set in infinity and NaN."""


def check_encoding(encoding: str) -> None:
    if encoding not in get_args(Encoding):
        raise InvalidInputError(
            f"unknown encoding {encoding!r}; use one of {', '.join(get_args(Encoding))}"
        )


def fused_width(dim: int, encoding: Encoding) -> int:
    """The bytes in an int8 or int4 row of `dim` values."""
    return (dim if encoding == "int8" else (dim + 1) // 2) + SCALE_BIAS_BYTES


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
    """Encoded rows that are fit to serve, and how many of them were not.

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
    width = fused_width(dim, encoding) if encoding in _LEVELS else dim
    if rows.ndim != 2 or rows.shape[1] != width or (encoding in _LEVELS and rows.dtype != np.uint8):
        raise InvalidInputError(
            f"{rows.dtype} rows of shape {rows.shape} are not {encoding} rows of {dim} values; "
            "check the encoding and the dim"
        )
    if encoding not in _LEVELS:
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
    """FBGEMM's arithmetic, rounding for rounding: any other order changes some bytes."""
    find_extremes, write_codes = _loops()
    values = values.view()
    values.flags.writeable = False  # one array type, so Numba compiles each loop once
    count, dim = values.shape
    levels = np.float32(_LEVELS[encoding])

    extremes = np.empty((2, count), np.float32)
    find_extremes(values.view(np.int32), extremes.view(np.int32))
    lowest, highest = extremes

    halves = np.empty((count, 2), np.float16)
    scale, bias = halves.T
    bias[:] = lowest
    scale[:] = (highest - bias) / levels
    scale[scale == 0] = 1

    fused = np.empty((count, fused_width(dim, encoding)), np.uint8)
    write_codes(values, halves.astype(np.float32), levels, fused)
    fused[:, -SCALE_BIAS_BYTES:] = halves.view(np.uint8)
    return fused


@cache
def _loops() -> tuple[Callable[..., None], Callable[..., None]]:
    from ps_core.id_map import compiled  # Numba is slow to import, and most callers only decode

    return compiled(_find_extremes), compiled(_write_codes)


def _find_extremes(bits: Array, extremes: Array) -> None:
    # Floats with their lower bits flipped if negative sort as integers do, and a loop over
    # integers is one that the compiler may vectorise.
    for row in range(len(bits)):
        low, high = np.int32(0x7FFFFFFF), np.int32(-0x80000000)
        for column in range(bits.shape[1]):
            word = bits[row, column]
            key = np.int32(word ^ ((word >> 31) & 0x7FFFFFFF))
            low, high = np.minimum(low, key), np.maximum(high, key)
        extremes[0, row] = low ^ ((low >> 31) & 0x7FFFFFFF)
        extremes[1, row] = high ^ ((high >> 31) & 0x7FFFFFFF)


def _write_codes(values: Array, scale_bias: Array, levels: np.float32, fused: Array) -> None:
    dim = values.shape[1]
    codes = np.zeros(dim + 1, np.uint8)
    for row in range(len(values)):
        inverse, bias = np.float32(1) / scale_bias[row, 0], scale_bias[row, 1]
        target = fused[row] if levels == 255 else codes
        for column in range(dim):
            scaled = np.rint((values[row, column] - bias) * inverse)
            scaled = scaled if scaled > 0 else np.float32(0)  # NaN too
            target[column] = np.int32(scaled if scaled < levels else levels)
        if levels != 255:
            for pair in range((dim + 1) // 2):
                fused[row, pair] = codes[2 * pair] | (codes[2 * pair + 1] << 4)
