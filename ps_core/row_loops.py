"""Compiled loops that encode rows. Import this late, since Numba is slow to load.

They check no bounds. Numba has no 16-bit floats, so those are handled by their bits, in integer
arithmetic without branches, which the compiler vectorises.
"""

from functools import partial

import numpy as np

from ps_core.arrays import Array
from ps_core.jit import compiled

_MAGNITUDE = 0x7FFFFFFF
_HALF_INFINITY = 0x7C00


@compiled
def from_half(bits: np.int32) -> np.float32:
    magnitude = np.int32((bits & 0x7FFF) << 13)
    word = np.float32(np.int32(magnitude).view(np.float32) * np.float32(2.0**112)).view(np.int32)
    word |= 0x7F800000 if magnitude >= _HALF_INFINITY << 13 else 0
    return np.int32(word | (bits & 0x8000) << 16).view(np.float32)


@compiled
def _to_half(value: np.float32) -> np.int32:
    """The bits of the nearest float16, the even one on a tie."""
    word = np.float32(value).view(np.int32)
    magnitude = np.int32(word & _MAGNITUDE)
    # Beside 0.5, the last bit of a float32 is worth that of a subnormal float16.
    subnormal = np.int32(np.float32(abs(value) + np.float32(0.5)).view(np.int32) - 0x3F000000)
    normal = np.int32(np.int32(magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13)
    bits = subnormal if magnitude < 113 << 23 else normal
    bits = np.int32(_HALF_INFINITY) if magnitude >= 143 << 23 else bits
    bits = np.int32(0x7E00) if magnitude > 0x7F800000 else bits
    return np.int32(bits | (word >> 16 & 0x8000))


@compiled
def quantize_row(row: Array, levels: int, codes: Array, fused: Array) -> bool:
    """FBGEMM's arithmetic, rounding for rounding: any other order changes some bytes.

    `codes` is scratch, with a zero after the row's. Returns whether scale and bias are finite.
    """
    # Floats with their lower bits flipped if negative sort as integers do.
    low, high = np.int32(_MAGNITUDE), np.int32(-_MAGNITUDE - 1)
    for column in range(len(row)):
        word = np.float32(row[column]).view(np.int32)
        key = np.int32(word ^ (word >> 31 & _MAGNITUDE))
        low, high = min(low, key), max(high, key)
    lowest = np.int32(low ^ (low >> 31 & _MAGNITUDE)).view(np.float32)
    highest = np.int32(high ^ (high >> 31 & _MAGNITUDE)).view(np.float32)

    top, bias_bits = np.float32(levels), _to_half(lowest)
    bias = from_half(bias_bits)
    scale_bits = _to_half((highest - bias) / top)
    scale_bits = scale_bits if scale_bits & 0x7FFF else _to_half(np.float32(1))
    inverse = np.float32(1) / from_half(scale_bits)

    target = fused if levels == 255 else codes
    for column in range(len(row)):
        scaled = np.rint((row[column] - bias) * inverse)
        scaled = scaled if scaled > 0 else np.float32(0)  # NaN too
        target[column] = np.int32(scaled if scaled < top else top)
    end = len(fused) - 4
    if levels != 255:
        for pair in range(end):
            fused[pair] = codes[2 * pair] | codes[2 * pair + 1] << 4
    fused[end], fused[end + 1] = scale_bits & 0xFF, scale_bits >> 8
    fused[end + 2], fused[end + 3] = bias_bits & 0xFF, bias_bits >> 8
    return bool(max(scale_bits & 0x7FFF, bias_bits & 0x7FFF) < _HALF_INFINITY)


@partial(compiled, nogil=True)
def quantize_rows(rows: Array, levels: int, fused: Array) -> None:
    codes = np.zeros(rows.shape[1] + 1, np.uint8)
    for row in range(len(rows)):
        quantize_row(rows[row], levels, codes, fused[row])


@compiled
def halve_row(row: Array, halves: Array) -> bool:
    """Returns whether all fit. Infinity becomes the largest value there is, and NaN zero."""
    largest = np.int32(0)
    for column in range(len(row)):
        bits = _to_half(row[column])
        magnitude = np.int32(bits & 0x7FFF)
        largest = max(largest, magnitude)
        bits = np.int32(bits - (magnitude == _HALF_INFINITY))
        halves[column] = 0 if magnitude > _HALF_INFINITY else bits
    return bool(largest < _HALF_INFINITY)
