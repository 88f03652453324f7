"""Compiled loops for rows on the CPU.

Each torch call lets go of the GIL and must win it back from the training or streaming thread. One
loop does the work of about ten calls. The loops that keep the GIL need no lock against each other.
"""

import math
from functools import partial

import numpy as np

from ps_core.arrays import Array, Ids, Mask
from ps_core.jit import compiled

BLOCK = 512
"""Rows whose bits fill a cache line, and share one flag of the summary."""
_WORDS = BLOCK // 64
_STRETCHES = 4
UNKNOWN = -(1 << 63)
"""In place of a row's hash."""

_without_gil = partial(compiled, nogil=True)


@compiled
def mark(bits: Array, summary: Mask, indices: Ids, bounds: Ids, starts: Ids) -> None:
    """Indices outside the bounds count to the nearest feature, and strays to the nearest row."""
    first, last_row = 0, len(summary) * BLOCK - 1
    for feature in range(len(starts)):
        stop = len(indices) if feature == len(starts) - 1 else bounds[feature + 1]
        for index in indices[first:stop]:
            row = np.uint64(min(max(starts[feature] + index, 0), last_row))
            bits[row >> np.uint64(3)] |= 1 << (row & np.uint64(7))
            summary[row // np.uint64(BLOCK)] = True
        first = stop


@compiled
def take_blocks(bits: Array, summary: Mask) -> tuple[Ids, Array]:
    """Clear the blocks that have marks. Gives their numbers, and their bits in 64-bit words."""
    blocks, words = np.flatnonzero(summary), bits.view(np.uint64)
    taken = np.empty((len(blocks), _WORDS), np.uint64)
    for at, block in enumerate(blocks):
        summary[block] = False
        for word in range(_WORDS):
            taken[at, word], words[block * _WORDS + word] = words[block * _WORDS + word], 0
    return blocks, taken


@_without_gil
def rows_of(blocks: Ids, taken: Array) -> Ids:
    one, count = np.uint64(1), 0
    for word in taken.flat:
        while word:
            word, count = word & (word - one), count + 1
    rows, count = np.empty(count, np.int64), 0
    for at, word in enumerate(taken.flat):
        while word:
            rest = word & (word - one)
            bit = math.frexp(np.float64(word ^ rest))[1] - 1
            rows[count] = blocks[at // _WORDS] * BLOCK + at % _WORDS * 64 + bit
            word, count = rest, count + 1
    return rows


@_without_gil
def add_hashes(hashes: Array, words: Array, salts: Array) -> None:
    """Each salted word counts with itself and the product of its halves, which vectorizes well.

    Rows are taken from several stretches in turn. That keeps more of the processor's prefetchers
    busy, and the loop is bound by the memory.
    """
    half, lower = np.uint64(32), np.uint64(0xFFFFFFFF)
    stretch = -(-len(words) // _STRETCHES)
    for first in range(stretch):
        for row in range(first, len(words), stretch):
            total = np.uint64(0)
            for column in range(words.shape[1]):
                word = np.uint64(words[row, column]) ^ salts[column]
                total += (word & lower) * (word >> half) + word
            hashes[row] += total


@compiled
def swap_hashes(known: Ids, rows: Ids, hashes: Ids) -> Mask:
    """Store the rows' new hashes, and return which rows had a different, known hash."""
    changed = np.empty(len(rows), np.bool_)
    for at, row in enumerate(rows):
        changed[at] = known[row] != hashes[at] and known[row] != UNKNOWN
        known[row] = hashes[at]
    return changed
