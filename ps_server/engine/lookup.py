"""Collecting the rows of many tables for one lookup, from memory and then from RocksDB."""

import operator
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ps_core import limits
from ps_core.arrays import BFLOAT16, NO_IDS, Array, Ids
from ps_core.errors import UnavailableError
from ps_core.id_map import ABSENT, IdMap
from ps_core.quantize import LEVELS, Encoding, encoded_row
from ps_core.schema import NO_RAW_ID
from ps_server.engine import lookup_loops as loops
from ps_server.engine.cold import ColdRows
from ps_server.engine.cold_store import ColdStore
from ps_server.engine.hot import HotRows
from ps_server.state.entries import StoredTable
from ps_server.state.records import Block, Records, Space

_FLOAT32 = np.dtype(np.float32)
TYPES = {_FLOAT32: loops.FLOAT32, np.dtype(np.float16): loops.FLOAT16, BFLOAT16: loops.BFLOAT16}
"""The loops' code for each type that can be pooled."""

_NO_INDEX = IdMap()
_ADDRESS = struct.Struct("=q")
_COLD_BYTES = limits.MIB
"""RocksDB is asked for about this many bytes of records at a time."""


class Bags(NamedTuple):
    """As in a `LookupRequest`."""

    counts: list[int]
    lengths: Array
    weights: Array
    mean: bool


_NO_BAGS = Bags([], np.frombuffer(b"", np.uint32), np.frombuffer(b"", np.float32), False)


class PartialRows(NamedTuple):
    """Copies of one table's hot records that lack some slices, as of a log record."""

    positions: Ids
    space: Space
    ids: Ids
    records: Records
    log_position: int


class Plan:
    """Some tables, described as the loops want them. Any thread may use it."""

    def __init__(self, tables: Sequence[StoredTable]) -> None:
        self.schemas = [table.schema for table in tables]
        self.spaces = [table.rows for table in tables]
        self.keys = [table.id for table in tables]
        self.row_bytes = [schema.dim * schema.dtype.itemsize for schema in self.schemas]
        self.widest = max((schema.dim for schema in self.schemas), default=0)
        self.raw_ids = any(space.layout.raw_ids for space in self.spaces)
        lines, layouts = [], list[tuple[int, int, int]]()
        for space in self.spaces:
            first = len(tables) + len(layouts)
            lines.append((first, first + len(space.layouts), 0))
            layouts += (
                (len(each.boundaries) - 1, each.raw_ids and space.layout.raw_ids, each.row_start)
                for each in space.layouts
            )
        self.layouts = np.array(lines + layouts, np.int64).reshape(-1, 3)
        self._forms: dict[tuple[Encoding, bool], tuple[Ids, list[int]]] = {}

    def forms(self, encoding: Encoding, pooled: bool) -> tuple[Ids, list[int]]:
        """For `write_rows`, and the bytes in each table's written row."""
        if (encoding, pooled) not in self._forms:
            forms = np.empty((len(self.schemas), 5), np.int64)
            for form, schema, size in zip(forms, self.schemas, self.row_bytes, strict=True):
                used = encoding if schema.kind == "embedding" else "exact"
                dtype, width = encoded_row(_FLOAT32 if pooled else schema.dtype, schema.dim, used)
                levels = loops.EXACT if used == "exact" else LEVELS.get(used, loops.HALVES)
                kind = TYPES.get(schema.dtype, loops.OTHER)
                form[:] = kind, schema.dim, size, levels, dtype.itemsize * width
            self._forms[encoding, pooled] = forms, forms[:, -1].tolist()
        return self._forms[encoding, pooled]


class Gathering:
    """The ids run through the tables, `counts` of each.

    Rows are read where they lie. So whoever holds the lock of the hot rows for `take_hot` must,
    before letting go, either `write` the result or `keep` copies.
    """

    def __init__(
        self, plan: Plan, ids: Ids, counts: list[int], encoding: Encoding, bags: Bags | None
    ) -> None:
        self.plan = plan
        self.waiting = len(ids)
        """How many ids the rows in memory have not accounted for."""
        self._ids, self._counts, self._encoding, self._bags = ids, counts, encoding, bags
        self._count_array = np.array(counts, np.int64)
        self._addresses, self.steps = np.empty((2, len(ids)), np.int64)
        """The step of a row that is missing, or lacks some columns, is -1."""
        self._addresses.fill(ABSENT)
        self.steps.fill(-1)
        self.raw_ids = np.full(len(ids), NO_RAW_ID) if plan.raw_ids else NO_IDS
        self._copies: Array | None = None
        self.partial: list[PartialRows] = []
        self.values: Array
        self.overflowed: Array

    def take_hot(self, layers: Sequence[HotRows], keys: Sequence[int]) -> None:
        """Find each id in the first layer that knows it. `keys` name the tables in the indexes."""
        indexes = []
        for layer in layers:
            if index := layer.index:
                indexes.append(_ADDRESS.pack(layer.address))
                indexes += [index.get(key, _NO_INDEX).location for key in keys]
        packed = np.frombuffer(b"".join(indexes), np.int64)
        self.waiting = loops.find_rows(packed, self._ids, self._count_array, self._addresses)
        for aside in self.partial:
            self.waiting += len(aside.ids)

    def set_aside_partial(self, layer: HotRows, log_position: int) -> None:
        """Copy out records with unread slices, which then wait. Call it under `take_hot`'s lock."""
        offsets = self._addresses - layer.address
        if not len(positions := np.flatnonzero(layer.is_partial(offsets))):
            return
        tables = np.cumsum(self._count_array).searchsorted(positions, side="right")
        for table in np.unique(tables):
            space, some = self.plan.spaces[table], positions[tables == table]
            records = space.decode(layer.arena, offsets[some])
            self.partial.append(PartialRows(some, space, self._ids[some], records, log_position))
        self._addresses[positions] = loops.NO_ROW
        self.waiting += len(positions)

    def take_completed(self, aside: PartialRows, records: Records) -> None:
        offsets = np.arange(0, records.nbytes, aside.space.layout.size)
        self._addresses[aside.positions] = records.ctypes.data + offsets
        self.keep()

    def take_cold(self, cold: ColdRows | ColdStore) -> Iterator[list[Block]]:
        """Read the waiting ids from RocksDB in steps. Yields their rows, with misses as deleted."""
        plan, waiting = self.plan, np.flatnonzero(self._addresses == ABSENT)
        tables = np.cumsum(self._count_array).searchsorted(waiting, side="right")
        spaces = np.array(plan.keys, np.uint64)[tables]
        ends = np.cumsum(np.array([space.layout.size for space in plan.spaces], np.int64)[tables])
        first = 0
        while first < len(waiting):
            step = slice(first, first := int(ends.searchsorted(ends[first] + _COLD_BYTES)))
            positions = waiting[step]
            ids = self._ids[positions]
            found, values = cold.values(spaces[step], ids)
            sizes = np.zeros(len(ids), np.int64)
            sizes[found] = np.fromiter(map(len, values), np.int64, len(values))
            stored, offsets = np.frombuffer(b"".join(values), np.uint8), np.cumsum(sizes) - sizes
            self._addresses[positions] = np.where(found, stored.ctypes.data + offsets, loops.NO_ROW)
            self.keep()
            blocks, start = [], 0
            for table, count in zip(*np.unique_counts(tables[step]), strict=True):
                space, part = plan.spaces[table], slice(start, start := start + count)
                some, here = ids[part], found[part]
                records = space.decode(stored, offsets[part][here])
                blocks.append(Block(space.id, some[here], records, some[~here]))
            yield blocks

    def keep(self) -> None:
        """Copy the rows that have been found."""
        self._copies = self._write("exact", _NO_BAGS, self._copies)[0]

    def write(self) -> None:
        """Make `values` and `overflowed`, as a `LookupResponse` has them."""
        is_copy = self._encoding == "exact" and self._bags is None
        self.values, self.overflowed = self._write(
            self._encoding, self._bags or _NO_BAGS, self._copies if is_copy else None
        )

    def _write(self, encoding: Encoding, bags: Bags, values: Array | None) -> tuple[Array, Array]:
        pooled = bags is not _NO_BAGS
        forms, widths = self.plan.forms(encoding, pooled)
        counts = bags.counts if pooled else self._counts
        if values is None:
            values = np.zeros(sum(map(operator.mul, counts, widths)) + 8 * len(counts), np.uint8)
        overflowed = np.empty(len(bags.lengths) if pooled else len(self._ids), np.uint32)
        size, spoilt = loops.write_rows(
            forms,
            self.plan.layouts,
            self._addresses,
            self.steps,
            self.raw_ids,
            np.array(counts, np.int64) if pooled else self._count_array,
            bags.lengths,
            bags.weights,
            bags.mean,
            np.empty(3 * self.plan.widest, np.float32),
            values,
            overflowed,
        )
        if size < 0:
            raise UnavailableError("a table's layout changed during the read; try again")
        return values[:size], overflowed[:spoilt]
