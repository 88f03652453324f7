"""A hash map from int64 ids to int64 values that takes a whole array in each call."""

import struct
from functools import partial

import numpy as np

from ps_core.arrays import Ids
from ps_core.jit import compiled

ABSENT = -1
"""What `get` gives for an id that is not there. It cannot be stored."""


class IdMap:
    """Open addressing with linear probing, at most half full. Not thread-safe."""

    def __init__(self, capacity: int = 0) -> None:
        self._use(_empty_cells(capacity))
        self._count = 0

    def _use(self, cells: Ids) -> None:
        self._cells = cells
        self.location = struct.pack("=2q", cells.ctypes.data, len(cells))
        """The address and number of its cells until the next `put`, for a loop over many maps."""

    def __len__(self) -> int:
        return self._count

    @property
    def nbytes(self) -> int:
        return self._cells.nbytes

    def get(self, ids: Ids) -> Ids:
        return _get(self._cells, _plain(ids))

    def put(self, ids: Ids, values: Ids) -> None:
        """Of repeated ids, the last wins."""
        if 2 * (self._count + len(ids)) > len(self._cells):
            cells = _empty_cells(self._count + len(ids))
            _rehash(self._cells, cells)
            self._use(cells)
        self._count += _put(self._cells, _plain(ids), _plain(values))

    def remove(self, ids: Ids) -> None:
        self._count -= _remove(self._cells, _plain(ids))

    def items(self) -> tuple[Ids, Ids]:
        """All ids and their values, in no order."""
        return _items(self._cells, self._count)


def _plain(array: Ids) -> Ids:
    # Numba compiles afresh for read-only, strided and unaligned arrays; a copy is cheaper.
    return array if array.flags.carray else array.copy()


def _empty_cells(capacity: int) -> Ids:
    """Each cell is an id and its value, side by side so that a probe touches one cache line."""
    return np.full((1 << max(4, (2 * capacity - 1).bit_length()), 2), ABSENT, np.int64)


@compiled
def home_cell(key: int, mask: int) -> int:
    # Not the mixer that places ids on shards, whose top bits are alike within one shard.
    word = np.uint64(key) * np.uint64(0x9E3779B97F4A7C15)
    word = (word ^ (word >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
    return int(np.int64(word ^ (word >> np.uint64(32))) & mask)


@compiled
def find_cell(cells: Ids, key: int) -> int:
    """The cell that holds `key`, or the empty one where it would go."""
    mask = len(cells) - 1
    cell = home_cell(key, mask)
    while cells[cell, 1] != ABSENT and cells[cell, 0] != key:
        cell = (cell + 1) & mask
    return cell


@compiled
def _get(cells: Ids, ids: Ids) -> Ids:
    values = np.empty(len(ids), np.int64)
    for i in range(len(ids)):
        values[i] = cells[find_cell(cells, ids[i]), 1]
    return values


@compiled
def _put(cells: Ids, ids: Ids, values: Ids) -> int:
    added = 0
    for i in range(len(ids)):
        cell = find_cell(cells, ids[i])
        added += cells[cell, 1] == ABSENT
        cells[cell, 0] = ids[i]
        cells[cell, 1] = values[i]
    return added


@compiled
def _remove(cells: Ids, ids: Ids) -> int:
    mask = len(cells) - 1
    removed = 0
    for key in ids:
        hole = find_cell(cells, key)
        if cells[hole, 1] == ABSENT:
            continue
        removed += 1
        # Pull later cells of the cluster back into the hole, so that no tombstones build up.
        cell = (hole + 1) & mask
        while cells[cell, 1] != ABSENT:
            if (cell - home_cell(cells[cell, 0], mask)) & mask >= (cell - hole) & mask:
                cells[hole, 0] = cells[cell, 0]
                cells[hole, 1] = cells[cell, 1]
                hole = cell
            cell = (cell + 1) & mask
        cells[hole, 1] = ABSENT
    return removed


# These walk the whole map, which would keep the GIL for a tenth of a second at millions of ids.


@partial(compiled, nogil=True)
def _rehash(old: Ids, new: Ids) -> None:
    for cell in range(len(old)):
        if old[cell, 1] != ABSENT:
            target = find_cell(new, old[cell, 0])
            new[target, 0], new[target, 1] = old[cell, 0], old[cell, 1]


@partial(compiled, nogil=True)
def _items(cells: Ids, count: int) -> tuple[Ids, Ids]:
    ids, values = np.empty(count, np.int64), np.empty(count, np.int64)
    filled = 0
    for cell in range(len(cells)):
        if cells[cell, 1] != ABSENT:
            ids[filled], values[filled] = cells[cell, 0], cells[cell, 1]
            filled += 1
    return ids, values
