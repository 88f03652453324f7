"""Parts whose rows lie in tensors. They differ in how they learn which rows changed."""

import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import torch

from ps_core import limits
from ps_core.arrays import Ids
from ps_core.batch import RowBatch
from ps_core.digest import IdRange
from ps_core.errors import InvalidInputError
from ps_core.schema import TableSchema
from trainer_hooks.base.clock import StepClock
from trainer_hooks.base.device import Device, DirtyRows, as_tensor
from trainer_hooks.base.part import Binding

_CHUNK_BYTES = limits.MIB
"""The most that one turn at the clock copies, and so the longest that training waits."""


@dataclass(frozen=True)
class Tensors:
    """A part's rows where they live. Each tensor has one entry for each row."""

    rows: torch.Tensor
    state: dict[str, torch.Tensor] = field(default_factory=dict)
    raw_ids: torch.Tensor | None = None

    def __iter__(self) -> Iterator[torch.Tensor]:
        yield self.rows
        yield from self.state.values()
        if self.raw_ids is not None:
            yield self.raw_ids

    def select(self, rows: slice | torch.Tensor) -> list[torch.Tensor]:
        """These rows of each tensor. An index gives copies; a slice may give views."""
        if isinstance(rows, slice):
            return [tensor[rows] for tensor in self]
        return [tensor.index_select(0, rows.to(tensor.device)) for tensor in self]

    def assign(self, index: torch.Tensor, batch: RowBatch) -> None:
        pairs = [(self.state[name], values) for name, values in batch.state.items()]
        for tensor, values in [(self.rows, batch.rows), *pairs]:
            tensor.index_copy_(0, index.to(tensor.device), as_tensor(values).to(tensor.device))


class TensorPart:
    """Someone else marks its rows, as table number `table` of `dirty`.

    `fetch` is called for each access, since a module may replace its tensors. It is told whether
    optimizer state is about to be written, and so must exist.
    """

    def __init__(
        self,
        schema: TableSchema,
        binding: Binding,
        fetch: Callable[[bool], Tensors],
        *,
        first: int = 0,
        column: int = 0,
        device: Device | None = None,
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
        self._clock: StepClock = binding.clock
        self._fetch = fetch
        self._device = device or Device(rows.device)
        self._dirty = dirty or DirtyRows([len(rows) * binding.watch], self._device)
        self._table = table
        self._chunk = max(_CHUNK_BYTES // schema.row_bytes, 1)

    @property
    def nbytes(self) -> int:
        """What it takes to know which rows changed: a byte for each."""
        return self.id_range.last + 1 - self.id_range.first

    def mark(self, rows: torch.Tensor) -> None:
        """Takes local row numbers."""
        self._dirty.mark(rows.long() + int(self._dirty.starts[self._table]))

    def take_dirty(self) -> Ids:
        return self._dirty.take(self._table) + self.id_range.first

    def ids_from(self, first: int, limit: int) -> Ids:
        stop = self.id_range.last + 1
        first = min(max(first, self.id_range.first), stop)
        return np.arange(first, min(first + limit, stop), dtype=np.int64)

    def read(self, ids: Ids) -> RowBatch:
        held = self.id_range.holds(ids)
        mine = ids[held]
        chunks = [mine[at : at + self._chunk] for at in range(0, len(mine), self._chunk)]
        batches = [self._read_chunk(chunk) for chunk in chunks]
        batch = RowBatch.concat(batches or [RowBatch.empty(self.schema, self.columns)])
        return batch.take(slice(None), deleted=ids[~held])

    def _read_chunk(self, ids: Ids) -> RowBatch:
        with self._device.in_order():
            index = self._device.upload(ids - self.id_range.first)
            with self._clock.reading() as step:
                tensors = self._fetch(False)
                gathered = self._gather(tensors, index)
        rows, *rest = self._device.download(gathered)
        raw_ids = None if tensors.raw_ids is None else rest.pop()
        state = dict(zip(tensors.state, rest, strict=True))
        steps = np.full(len(ids), step, np.int64)
        return RowBatch(ids, rows, steps, state, raw_ids, column=self.columns[0])

    def _gather(self, tensors: Tensors, index: torch.Tensor) -> list[torch.Tensor]:
        return tensors.select(index)

    def write(self, batch: RowBatch) -> None:
        index = torch.from_numpy(batch.ids - self.id_range.first)
        self._fetch(bool(batch.state)).assign(index, batch)


class ScannedPart(TensorPart):
    """Finds its changed rows by their hashes, for tensors that any code may change.

    A dense optimizer moves rows by other ranks' ids, by momentum and by weight decay, and it visits
    every row in every step. Beside that, one more pass for each send is cheap, and always right.
    """

    def __init__(
        self,
        schema: TableSchema,
        binding: Binding,
        fetch: Callable[[bool], Tensors],
        *,
        first: int = 0,
        column: int = 0,
    ) -> None:
        super().__init__(schema, binding, fetch, first=first, column=column)
        self._scanned: object = None
        self._observing = threading.Lock()  # taken after the clock
        if binding.watch:
            count = self.id_range.last + 1 - first
            self._hashes = torch.zeros(count, dtype=torch.int64, device=self._device.device)
            self._changed = torch.zeros_like(self._hashes, dtype=torch.bool)
            self._scan()
            self._changed.zero_()

    @property
    def nbytes(self) -> int:
        return super().nbytes + self._hashes.nbytes + self._changed.nbytes

    def take_dirty(self) -> Ids:
        self._look()
        with self._observing, self._device.in_order():
            self._dirty.mark(self._changed.nonzero().flatten())
            self._changed.zero_()
        return super().take_dirty()

    def _look(self) -> None:
        """Scan, unless nothing has happened that could change a row."""
        rows = self._fetch(False).rows
        moment = (self._clock.activity, None if rows.is_inference() else rows._version)
        if moment != self._scanned:
            self._scanned = moment
            self._scan()

    def _scan(self) -> None:
        for at in range(0, len(self._hashes), self._chunk):
            rows = slice(at, at + self._chunk)
            with self._device.in_order(), self._clock.reading():
                self._observe(rows, self._fetch(False).select(rows))

    def _gather(self, tensors: Tensors, index: torch.Tensor) -> list[torch.Tensor]:
        # What is sent is observed too. Otherwise a row that is sent with a new value, and has its
        # old one again at the next scan, would stay wrong on the server.
        gathered = super()._gather(tensors, index)
        self._observe(index, gathered)
        return gathered

    def _observe(self, rows: slice | torch.Tensor, values: list[torch.Tensor]) -> None:
        hashes = _row_hashes(values).to(self._hashes.device)
        with self._observing:
            self._changed[rows] |= hashes != self._hashes[rows]
            self._hashes[rows] = hashes


def _row_hashes(values: list[torch.Tensor]) -> torch.Tensor:
    """Each row's words, times odd random numbers, summed modulo 2^64, on the rows' own device.

    Any change to one word shows. Changes to several cancel out at most once in 2^32.
    """
    hashes = torch.zeros(len(values[0]), dtype=torch.int64, device=values[0].device)
    for position, tensor in enumerate(values):
        words = tensor.reshape(-1).contiguous().view(torch.uint8).view(len(tensor), -1)
        if tensor.element_size() > 1:
            words = words.view(torch.int16 if tensor.element_size() == 2 else torch.int32)
        salts = _salts(words.shape[1], position, words.device)
        hashes += words.long().mul_(salts).sum(1).to(hashes.device)
    return hashes


@functools.lru_cache(maxsize=1024)
def _salts(width: int, seed: int, device: torch.device) -> torch.Tensor:
    words = np.random.default_rng(seed).integers(0, 1 << 64, width, np.uint64) | np.uint64(1)
    return torch.from_numpy(words.view(np.int64)).to(device)
