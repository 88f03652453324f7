"""Compiled loops that quantize, encode and pool rows. Import it late: Numba is slow to load.

They check no bounds. Numba has no 16-bit floats, so those are handled by their bits, in integer
arithmetic without branches, which the compiler vectorises.
"""

from functools import partial

import numpy as np

from ps_core.arrays import Array, Ids
from ps_core.id_map import compiled

FLOAT32, FLOAT16, BFLOAT16, OTHER = range(4)
"""The types of a matrix."""

_MAGNITUDE = 0x7FFFFFFF
_HALF_INFINITY = 0x7C00


@compiled
def _from_half(bits: int) -> np.float32:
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
def _quantize_row(row: Array, levels: int, codes: Array, fused: Array) -> bool:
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
    bias = _from_half(bias_bits)
    scale_bits = _to_half((highest - bias) / top)
    scale_bits = scale_bits if scale_bits & 0x7FFF else _to_half(np.float32(1))
    inverse = np.float32(1) / _from_half(scale_bits)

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
        _quantize_row(rows[row], levels, codes, fused[row])


@compiled
def _halve_row(row: Array, halves: Array) -> bool:
    """Returns whether all fit. Infinity becomes the largest value there is, and NaN zero."""
    largest = np.int32(0)
    for column in range(len(row)):
        bits = _to_half(row[column])
        magnitude = np.int32(bits & 0x7FFF)
        largest = max(largest, magnitude)
        bits = np.int32(bits - (magnitude == _HALF_INFINITY))
        halves[column] = 0 if magnitude > _HALF_INFINITY else bits
    return bool(largest < _HALF_INFINITY)


@compiled
def _widen_row(halves: Array, kind: int, row: Array) -> None:
    if kind == FLOAT16:
        for column in range(len(row)):
            row[column] = _from_half(np.int32(halves[column]))
    else:
        for column in range(len(row)):
            row[column] = np.int32(halves[column] << 16).view(np.float32)


# The next two walk many matrices in one buffer of bytes. Matrix `t` begins at byte `places[t]`,
# and has rows `starts[t]` up to `starts[t + 1]`, of `dims[t]` values of type `kinds[t]`.


@partial(compiled, nogil=True)
def pool_matrices(
    values: Array,
    places: Ids,
    starts: Ids,
    dims: Ids,
    kinds: Ids,
    lengths: Array,
    weights: Array,
    mean: bool,
    sums: Array,
    sum_places: Ids,
    sum_starts: Ids,
) -> None:
    """Add up each run of `lengths` rows, into float32 matrices that start as zeros."""
    floats, halves, totals = values.view(np.float32), values.view(np.uint16), sums.view(np.float32)
    for table in range(len(dims)):
        dim, kind, index = dims[table], kinds[table], starts[table]
        widened = np.empty(dim, np.float32)
        at, to = places[table] // (4 if kind == FLOAT32 else 2), sum_places[table] // 4
        for bag in range(sum_starts[table], sum_starts[table + 1]):
            total = totals[to : to + dim]
            for _ in range(lengths[bag]):
                if kind != FLOAT32:
                    _widen_row(halves[at : at + dim], kind, widened)
                row = floats[at : at + dim] if kind == FLOAT32 else widened
                weight = weights[index] if len(weights) else np.float32(1)
                for column in range(dim):
                    total[column] += weight * row[column]
                at, index = at + dim, index + 1
            if mean and lengths[bag]:
                for column in range(dim):
                    total[column] /= np.float32(lengths[bag])
            to += dim


@partial(compiled, nogil=True)
def encode_matrices(
    values: Array,
    places: Ids,
    starts: Ids,
    dims: Ids,
    kinds: Ids,
    steps: Ids,
    levels: int,
    encoded: Array,
    encoded_places: Ids,
    overflowed: Array,
) -> int:
    """Quantize to `levels`, or with 0 halve, into zeros. Matrices of type OTHER are copied.

    A row whose step is negative is left out. Returns how many it has listed in `overflowed`.
    """
    floats, halves, count = values.view(np.float32), values.view(np.uint16), 0
    encoded_halves = encoded.view(np.uint16)
    for table in range(len(dims)):
        dim, kind, to = dims[table], kinds[table], encoded_places[table]
        if kind == OTHER:
            source, target = values[places[table] : places[table + 1]], encoded[to:]
            for byte in range(len(source)):
                target[byte] = source[byte]
            continue
        widened, codes = np.empty(dim, np.float32), np.zeros(dim + 1, np.uint8)
        width = (dim if levels == 255 else (dim + 1) // 2) + 4 if levels else 2 * dim
        at = places[table] // (4 if kind == FLOAT32 else 2)
        for index in range(starts[table], starts[table + 1]):
            if steps[index] >= 0:
                if kind != FLOAT32:
                    _widen_row(halves[at : at + dim], kind, widened)
                row = floats[at : at + dim] if kind == FLOAT32 else widened
                if levels:
                    fits = _quantize_row(row, levels, codes, encoded[to : to + width])
                    for byte in range(0 if fits else width):
                        encoded[to + byte] = 0
                else:
                    fits = _halve_row(row, encoded_halves[to // 2 : to // 2 + dim])
                if not fits:
                    overflowed[count] = index
                    count += 1
            at, to = at + dim, to + width
    return count
