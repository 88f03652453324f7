"""Parts whose rows lie in tensors. They differ in how they learn which rows changed."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch

from ps_client import exits
from ps_client.ahead import map_ahead
from ps_core import limits
from ps_core.arrays import NO_IDS, Ids, as_array
from ps_core.batch import RowBatch
from ps_core.digest import IdRange
from ps_core.errors import InvalidInputError
from ps_core.schema import TableSchema
from trainer_hooks.base.device import as_tensor
from trainer_hooks.base.part import Binding
from trainer_hooks.capture.dirty_rows import DirtyRows
from trainer_hooks.capture.row_hashes import RowHashes, Rows

_HOST_CHUNK_BYTES = limits.MIB
"""The most that one turn at the clock copies, and so the longest that training waits."""
_GPU_CHUNK_BYTES = 16 * limits.MIB
"""On a GPU a turn only enqueues work, so this bounds the memory that it borrows."""
_RESTING_CHUNK_BYTES = 16 * limits.MIB
"""A turn on the CPU while training waits for a flush or a snapshot."""
_RESTING_THREADS = min(os.cpu_count() or 1, 8)
"""Hashing is bound by the memory's speed, which a few cores reach."""


@dataclass(frozen=True)
class Tensors:
    """A part's rows where they live. Each tensor has one entry for each row."""

    rows: torch.Tensor
    state: dict[str, torch.Tensor] = field(default_factory=dict)
    raw_ids: torch.Tensor | None = None
    managed: bool = False
    """The rows are a GPU's, but lie in the host's memory."""

    def __iter__(self) -> Iterator[torch.Tensor]:
        yield self.rows
        yield from self.state.values()
        if self.raw_ids is not None:
            yield self.raw_ids

    def versions(self) -> list[tuple[int, int]]:
        """These differ after any write that torch can see, through any view."""
        tensors = self.rows, *self.state.values()
        return [(t.data_ptr(), 0 if t.is_inference() else t._version) for t in tensors]

    def select(self, rows: Rows) -> list[torch.Tensor]:
        """These rows of each tensor. An index gives copies; a slice may give views."""
        if isinstance(rows, slice):
            return [tensor[rows] for tensor in self]
        return [tensor.index_select(0, rows.to(tensor.device)) for tensor in self]

    def assign(self, rows: Rows, batch: RowBatch) -> None:
        pairs = [(self.state[name], values) for name, values in batch.state.items()]
        for tensor, values in [(self.rows, batch.rows), *pairs]:
            if tensor.is_cpu:  # NumPy copies straight from the server's read-only message
                as_array(tensor)[rows if isinstance(rows, slice) else rows.numpy()] = values
                torch.autograd.graph.increment_version(tensor)
            elif isinstance(rows, slice):
                tensor[rows].copy_(as_tensor(values))
            else:
                tensor.index_copy_(0, rows.to(tensor.device), as_tensor(values).to(tensor.device))


class TensorPart:
    """Its changed rows are marked as table number `table` of `dirty`.

    `fetch` is called for each access, since a module may replace its tensors. It is told whether
    optimizer state is about to be written, and so must exist.
    """

    has_every_row = True

    def __init__(
        self,
        schema: TableSchema,
        binding: Binding,
        fetch: Callable[[bool], Tensors],
        *,
        first: int = 0,
        column: int = 0,
        dirty: DirtyRows | None = None,
        table: int = 0,
    ) -> None:
        rows = fetch(False).rows
        if rows.is_meta:
            raise InvalidInputError(
                f"{schema.name!r} is on the meta device; shard or materialize the model first"
            )
        self.schema = schema
        self.columns = (column, column + rows.shape[1])
        self.id_range = IdRange(first, first + len(rows) - 1)
        self.device = binding.clock.device(rows.device)
        self._count, self._table = len(rows), table
        self._binding, self._clock = binding, binding.clock
        self._fetch = fetch
        self._dirty = dirty or DirtyRows.on(rows.device, [len(rows) * binding.watch], self._clock)
        chunk_bytes = _GPU_CHUNK_BYTES if self.device.is_gpu else _HOST_CHUNK_BYTES
        self._chunk = max(chunk_bytes // schema.row_bytes, 1)
        self._hashes: RowHashes | None = None
        self._observing = threading.RLock()  # guards the hashes, and is taken after the clock
        self._flushes = self._clock.flushes  # as of the last take
        if binding.watch:
            binding.cleanup.callback(self._free_hashes)
            self._begin_watching()

    @property
    def nbytes(self) -> int:
        """What it takes to know which rows changed: a mark for each, and any hashes."""
        return self._count * self._dirty.bits_per_row // 8 + (
            self._hashes.nbytes if self._hashes else 0
        )

    def mark(self, rows: torch.Tensor) -> None:
        """Takes local row numbers. Hold the clock."""
        rows = rows.long()
        self._dirty.mark(rows + int(self._dirty.starts[self._table]))
        if self._hashes:
            self._hashes.forget(rows)

    def mark_where(self, changed: torch.Tensor) -> None:
        """Takes a flag for each row. Hold the clock."""
        self._dirty.mark_where(self._table, slice(None), changed)

    def before_full_send(self) -> None:
        if self._hashes:
            with self.device.in_order(), self._observing:
                self._hashes.forget()

    def take_dirty(self) -> Ids:
        return self.start_take()()

    def start_take(self) -> Callable[[], Ids]:
        take = self._dirty.start_take(self._table)
        return lambda: take() + self.id_range.first

    def ids_from(self, first: int, limit: int) -> Ids:
        stop = self.id_range.last + 1
        first = min(max(first, self.id_range.first), stop)
        return np.arange(first, min(first + limit, stop), dtype=np.int64)

    def read(self, ids: Ids) -> RowBatch:
        return self._start_read(ids)()

    def start_read(self, ids: Ids) -> Callable[[], RowBatch]:
        # On the CPU nothing is gained by starting early, and the rows would be older.
        return self._start_read(ids) if self.device.is_gpu else lambda: self.read(ids)

    def write(self, batch: RowBatch) -> None:
        self._fetch(bool(batch.state)).assign(self._rows_of(batch), batch)

    def _rows_of(self, batch: RowBatch) -> Rows:
        """A slice, if the ids follow each other."""
        local = batch.ids - self.id_range.first
        if len(local) and (np.diff(local) == 1).all():
            return slice(int(local[0]), int(local[-1]) + 1)
        return torch.from_numpy(local)

    def _begin_watching(self) -> None:
        """Note what the rows are like, to tell later which have changed."""

    def _start_read(self, ids: Ids) -> Callable[[], RowBatch]:
        mine, others = ids, NO_IDS
        if len(ids) and not self.id_range.first <= ids.min() <= ids.max() <= self.id_range.last:
            held = self.id_range.holds(ids)
            mine, others = ids[held], ids[~held]
        starts = range(0, len(mine), self._chunk)
        chunks = [self._start_chunk(mine[at : at + self._chunk]) for at in starts]

        def finish() -> RowBatch:
            batches = [chunk() for chunk in chunks] or [RowBatch.empty(self.schema, self.columns)]
            return RowBatch.concat(batches).take(slice(None), deleted=others)

        return finish

    def _start_chunk(self, ids: Ids) -> Callable[[], RowBatch]:
        local = ids - self.id_range.first
        with self._clock.reading() as step, self.device.in_order(), self._observing:
            index, tensors = self.device.upload(local), self._tensors()
            gathered = tensors.select(index)
            # What is sent is observed too, in one turn with its gather. Otherwise a row that is
            # sent with one value, and has another at the next scan, could stay wrong on the server.
            self._observe(index, gathered)
            download = self.device.start_download(gathered)

        def finish() -> RowBatch:
            rows, *rest = download()
            raw_ids = None if tensors.raw_ids is None else rest.pop()
            state = dict(zip(tensors.state, rest, strict=True))
            steps = np.full(len(ids), step, np.int64)
            return RowBatch(ids, rows, steps, state, raw_ids, column=self.columns[0])

        return finish

    def _tensors(self) -> Tensors:
        tensors, shape = self._fetch(False), (self._count, self.columns[1] - self.columns[0])
        if (found := tuple(tensors.rows.shape)) != shape:
            raise InvalidInputError(
                f"{self.schema.name!r} changed its shape from {shape} to {found}; "
                "close the stream before resizing a table, and attach again afterwards"
            )
        if any(tensor.numel() and not tensor.untyped_storage().size() for tensor in tensors):
            raise InvalidInputError(
                f"{self.schema.name!r} cannot be streamed: the memory of its rows or their "
                "optimizer state has been freed, as by stashing; leave them on their device"
            )
        return tensors

    def _keep_hashes(self) -> None:
        if self._hashes is None:
            with self._clock.reading(), self.device.in_order():
                managed = self._tensors().managed
                self._hashes = RowHashes(self._count, self.device.device, managed=managed)
            self._scan(resting=True)

    def _free_hashes(self) -> None:
        """A closed stream may stay in memory for long, and never reads its hashes again."""
        with self._observing:
            self._hashes = None

    def _scan(self, *, resting: bool = False) -> None:
        """Mark the rows whose hashes have changed. If training waits for that, use its cores."""
        resting = (resting or self._flushes != self._clock.flushes) and not self.device.is_gpu
        count = max(_RESTING_CHUNK_BYTES // self.schema.row_bytes, 1) if resting else self._chunk

        def scan(first: int) -> None:
            rows = slice(first, first + count)
            with self._clock.reading(), self.device.in_order():
                self._observe(rows, self._tensors().select(rows))
            exits.note_progress()

        starts = range(0, self._count, count)
        side_by_side = resting and len(starts) > 1
        deque(map_ahead(scan, starts, _RESTING_THREADS) if side_by_side else map(scan, starts), 0)

    def _observe(self, rows: Rows, values: list[torch.Tensor]) -> None:
        if self._hashes:
            found = self._hashes.of(values)
            with self._observing:
                self._hashes.update(rows, found, partial(self._dirty.mark_where, self._table))


class ScannedPart(TensorPart):
    """Finds its changed rows by their hashes, for tensors that any code may change.

    A dense optimizer moves rows by other ranks' ids, by momentum and by weight decay, and it visits
    every row in every step. Beside that, one more pass for each send is cheap, and always right.
    """

    _scanned: object = None

    def start_take(self) -> Callable[[], Ids]:
        flushes, trigger = self._clock.flushes, self._scan_trigger()
        if trigger != self._scanned:
            self._scan()
            self._scanned = trigger
        self._flushes = flushes
        return super().start_take()

    def _begin_watching(self) -> None:
        self._keep_hashes()

    def _scan_trigger(self) -> object:
        """A value that changes whenever the rows need another scan."""
        rows = self._fetch(False).rows
        return self._clock.activity, None if rows.is_inference() else rows._version
