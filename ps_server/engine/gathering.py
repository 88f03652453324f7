"""Collecting the rows of many tables for one lookup, in one compiled loop that frees the GIL.

The loop goes by addresses, since Numba takes longer to unpack a list of arrays than to do the work.
Whoever calls it keeps those arrays in place: for hot rows, by holding their lock.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numba
import numpy as np
from numba.core import cgutils, types
from numba.extending import intrinsic

from ps_core import limits
from ps_core.arrays import NO_IDS, Array, Ids
from ps_core.errors import UnavailableError
from ps_core.id_map import ABSENT, IdMap, compiled, find_cell
from ps_core.schema import NO_RAW_ID
from ps_server.engine.cold import ColdRows
from ps_server.engine.hot import HotRows
from ps_server.state.records import MISSING, Block, Space

_DONE = ABSENT - 1
_NO_INDEX = IdMap()
_COLD_BYTES = limits.MIB
"""Of the records that RocksDB is asked for at a time."""


def matrix_places(starts: Ids, row_bytes: Ids) -> Ids:
    """Where each table's matrix begins, at a multiple of 8, and where the last one ends."""
    places = np.zeros(len(starts), np.int64)
    np.add.accumulate((starts[1:] - starts[:-1]) * row_bytes + 7 & -8, out=places[1:])
    return places


class Plan:
    """Where rows lie in the records of some tables, in each layout that those have had."""

    def __init__(self, spaces: Sequence[Space], row_bytes: Ids) -> None:
        self.spaces = spaces
        self.keys = [space.id for space in spaces]
        self.row_bytes = row_bytes
        self.raw_ids = any(space.layout.raw_ids for space in spaces)
        self.first_layouts = np.cumsum([0, *(len(space.layouts) for space in spaces)])
        layouts = [
            (len(layout.cuts) - 1, layout.raw_ids and space.layout.raw_ids, layout.row_start)
            for space in spaces
            for layout in space.layouts
        ]
        self.layouts = np.array(layouts, np.int64).reshape(-1, 3)


class Gathering:
    """Table `t` has the ids from `starts[t]` on, and its rows go to `values` from `places[t]` on.

    A row that is missing, or lacks some columns, stays zeros, with step -1.
    """

    def __init__(self, plan: Plan, ids: Ids, starts: Ids, places: Ids) -> None:
        self.plan, self.ids, self.starts, self.places = plan, ids, starts, places
        self.values = np.zeros(places[-1], np.uint8)
        self._sources, self.steps = np.full((2, len(ids)), ABSENT)
        self.raw_ids = np.full(len(ids), NO_RAW_ID) if plan.raw_ids else NO_IDS
        self.waiting = len(ids)
        """How many ids have yet to be found, or found missing."""

    def take_hot(self, layers: Sequence[HotRows], keys: Sequence[int]) -> None:
        """From the first layer that knows of each id. `keys` are the tables' in their indexes."""
        layers = [layer for layer in layers if layer.index]
        indexes = [layer.index.get(key, _NO_INDEX).location for layer in layers for key in keys]
        self._take(b"".join(indexes), np.array([layer.address for layer in layers], np.int64))

    def take_cold(self, cold: ColdRows) -> Iterator[list[Block]]:
        """All the rest, in steps. Each gives what it read, with the missing ids as deleted."""
        plan, waiting = self.plan, np.flatnonzero(self._sources == ABSENT)
        step = _COLD_BYTES // max((space.layout.size for space in plan.spaces), default=1) + 1
        for first in range(0, len(waiting), step):
            positions = waiting[first : first + step]
            ids, bounds = self.ids[positions], np.searchsorted(positions, self.starts)
            spaces = np.repeat(np.array(plan.keys, np.uint64), np.diff(bounds))
            found, values = cold.values(spaces, ids)
            sizes = np.zeros(len(ids), np.int64)
            sizes[found] = np.fromiter(map(len, values), np.int64, len(values))
            stored, offsets = np.frombuffer(b"".join(values), np.uint8), np.cumsum(sizes) - sizes
            self._sources[positions] = np.where(found, stored.ctypes.data + offsets, _DONE)
            self._take(b"", NO_IDS)
            blocks = []
            for table in np.flatnonzero(np.diff(bounds)).tolist():
                space, part = plan.spaces[table], slice(bounds[table], bounds[table + 1])
                some, here = ids[part], found[part]
                records = space.decode(stored, offsets[part][here])
                blocks.append(Block(space.id, some[here], records, some[~here]))
            yield blocks

    def _take(self, indexes: bytes, arenas: Ids) -> None:
        plan = self.plan
        self.waiting = _take(
            np.frombuffer(indexes, np.int64),
            arenas,
            plan.first_layouts,
            plan.layouts,
            plan.row_bytes,
            self.ids,
            self.starts,
            self._sources,
            self.values,
            self.places,
            self.steps,
            self.raw_ids,
        )
        if self.waiting < 0:
            raise UnavailableError("a table's layout changed during the read; try again")


@intrinsic  # type: ignore[untyped-decorator]
def _pointer(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], cgutils.voidptr_t)

    return types.voidptr(types.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def _word(_: Any, address: Any) -> Any:
    """The int64 at any address, aligned or not."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(builder.inttoptr(arguments[0], arguments[0].type.as_pointer()), align=1)

    return types.int64(types.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def _copy(_: Any, target: Any, source: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointers = (builder.inttoptr(each, cgutils.voidptr_t) for each in arguments[:2])
        cgutils.raw_memcpy(builder, *pointers, arguments[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


@partial(compiled, nogil=True)
def _take(
    indexes: Ids,
    arenas: Ids,
    first_layouts: Ids,
    layouts: Ids,
    row_bytes: Ids,
    ids: Ids,
    starts: Ids,
    sources: Ids,
    values: Array,
    places: Ids,
    steps: Ids,
    raw_ids: Ids,
) -> int:
    """Look for ids whose source is ABSENT, and copy the rows of all whose source is an address.

    Returns how many are still ABSENT, or -1 at a record of a layout that is newer than the plan.
    """
    tables, waiting = len(row_bytes), 0
    # Finding all before copying any lets the processor wait for many cache misses at once.
    for layer in range(len(arenas)):
        for table in range(tables):
            at = 2 * (layer * tables + table)
            cells = numba.carray(_pointer(indexes[at]), (indexes[at + 1], 2), np.int64)
            for index in range(starts[table], starts[table + 1]):
                if sources[index] == ABSENT:
                    offset = cells[find_cell(cells, ids[index]), 1]
                    sources[index] = offset if offset < 0 else arenas[layer] + offset
    for table in range(tables):
        size, first = row_bytes[table], starts[table]
        matrix = np.int64(values.ctypes.data) + places[table]
        for index in range(first, starts[table + 1]):
            record = sources[index]
            if record < 0:
                waiting += record == ABSENT
                continue
            sources[index] = _DONE
            layout = first_layouts[table] + (_word(record) & 0xFFFFFFFF)
            if layout >= first_layouts[table + 1]:
                return -1
            step, row = _word(record + 8), record + layouts[layout, 2]
            for part in range(1, layouts[layout, 0]):
                step = min(step, _word(record + 8 + 8 * part))
            if step != MISSING:
                steps[index] = step
                _copy(matrix + (index - first) * size, row, size)
                if layouts[layout, 1]:
                    raw_ids[index] = _word(row - 8)
    return waiting
