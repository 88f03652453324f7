"""Hashes of rows, by which two copies of a table are compared without moving either.

They catch accidents, not attacks. A range's digest is the sum of its rows' hashes modulo 2^64, so
shards and pages can be added up in any order.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ps_core.arrays import MAX_ID, MIN_ID, Array, Ids, Mask, mix
from ps_core.batch import RowBatch

Hashes = NDArray[np.uint64]

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_CACHED_BYTES = 1 << 17
"""Mixing takes many passes, so it is done in pieces that stay in the processor's cache."""


@dataclass(frozen=True)
class IdRange:
    """The ids from `first` to `last`, inclusive, with `uint64(id) % modulus == remainder`."""

    first: int = MIN_ID
    last: int = MAX_ID
    modulus: int = 1
    remainder: int = 0

    def holds(self, ids: Ids) -> Mask:
        inside = (ids >= self.first) & (ids <= self.last)
        if self.modulus > 1:
            inside &= ids.view(np.uint64) % np.uint64(self.modulus) == self.remainder
        return inside


def row_hashes(batch: RowBatch) -> Hashes:
    """Hash each row's id, values, state (in order of name) and raw id, but not its step."""
    hashes = mix(batch.ids.view(np.uint64) + _GOLDEN)
    parts = [batch.rows, *(batch.state[name] for name in sorted(batch.state))]
    if batch.raw_ids is not None:
        parts.append(batch.raw_ids)
    for part in parts if len(batch) else ():
        step = max(_CACHED_BYTES // max(part[0].nbytes, 1), 1)
        for start in range(0, len(part), step):
            words = _words(part[start : start + step])
            salts = np.arange(1, words.shape[1] + 1, dtype=np.uint64) * _GOLDEN
            hashes[start : start + step] += mix(words + salts).sum(axis=1, dtype=np.uint64)
        hashes = mix(hashes)
    return hashes


def hashes_with_steps(batch: RowBatch) -> Hashes:
    """As `row_hashes`, for a copy that must keep the steps of its rows too."""
    return row_hashes(batch) + mix(np.ascontiguousarray(batch.steps).view(np.uint64))


def range_digests(ids: Ids, hashes: Hashes, starts: Ids) -> tuple[Hashes, Ids]:
    """The digest and row count of each range, for ascending ids, none below `starts[0]`."""
    edges = np.append(np.searchsorted(ids, starts), len(ids))
    totals = np.concatenate((np.zeros(1, np.uint64), np.cumsum(hashes, dtype=np.uint64)))
    return np.diff(totals[edges]), np.diff(edges)


def _words(values: Array) -> Hashes:
    """Each row's bytes as 64-bit words, padded with zeros."""
    octets = np.ascontiguousarray(values).reshape(len(values), -1).view(np.uint8)
    if padding := -octets.shape[1] % 8:
        octets = np.pad(octets, ((0, 0), (0, padding)))
    return octets.view(np.uint64)
