"""`DirtyRows`: which rows of some tables have changed, noted on their own device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np
import torch

from ps_core.arrays import NO_IDS, Ids
from trainer_hooks.base.clock import StepClock
from trainer_hooks.capture import host_loops
from trainer_hooks.capture.host_loops import BLOCK


class DirtyRows(ABC):
    """A mask of fixed size, in which the tables follow each other and each starts a new block.

    Training marks rows while it holds the clock, before it changes them, so an interrupt leaves at
    worst a mark too many. One thread at a time takes them.
    """

    bits_per_row: int

    def __init__(self, sizes: Sequence[int]) -> None:
        self.starts = np.cumsum([0, *(size + -size % BLOCK for size in sizes)])
        self._sizes = sizes

    @staticmethod
    def on(device: torch.device, sizes: Sequence[int], clock: StepClock) -> "DirtyRows":
        return HostRows(sizes) if device.type == "cpu" else DeviceRows(sizes, device, clock)

    @abstractmethod
    def mark(self, linear: torch.Tensor) -> None:
        """Takes int64 indices, which must be in range."""

    @abstractmethod
    def mark_where(self, table: int, rows: slice | torch.Tensor, changed: torch.Tensor) -> None: ...

    @abstractmethod
    def mark_features(
        self, indices: torch.Tensor, bounds: torch.Tensor, starts: torch.Tensor
    ) -> None:
        """Mark `indices[bounds[f]:bounds[f + 1]] + starts[f]` for each feature `f`."""

    @abstractmethod
    def start_take(self, table: int) -> Callable[[], Ids]:
        """Returns a function that gives the table's marked rows, ascending, and clears them."""


class DeviceRows(DirtyRows):
    """Copies and clears the mask between updates, and searches the copy at leisure."""

    bits_per_row = 8

    def __init__(self, sizes: Sequence[int], device: torch.device, clock: StepClock) -> None:
        super().__init__(sizes)
        self._clock, self._device = clock, clock.device(device)
        self._mask = torch.zeros(int(self.starts[-1]), dtype=torch.bool, device=device)
        self._unfinished: dict[int, torch.Tensor] = {}
        """By table, the marks of a take that has not ended, as for lack of memory."""

    def mark(self, linear: torch.Tensor) -> None:
        self._mask.index_fill_(0, linear, True)

    def mark_where(self, table: int, rows: slice | torch.Tensor, changed: torch.Tensor) -> None:
        self._of(table)[rows] |= changed

    def mark_features(
        self, indices: torch.Tensor, bounds: torch.Tensor, starts: torch.Tensor
    ) -> None:
        if not (len(indices) and len(self._mask)):
            return
        # Indices outside the bounds count to the nearest feature, since finding out whether there
        # are any would make the host wait. At worst an unchanged row is sent.
        inner = bounds[1:-1].long()
        counts = inner.diff(prepend=inner.new_zeros(1), append=inner.new_full((1,), len(indices)))
        linear = starts.repeat_interleave(counts, output_size=len(indices))
        self.mark(linear.add_(indices).clamp_(0, len(self._mask) - 1))

    def start_take(self, table: int) -> Callable[[], Ids]:
        mask = self._of(table)
        with self._clock.reading(), self._device.in_order():
            taken = mask | self._unfinished[table] if table in self._unfinished else mask.clone()
            search = self._device.start_search(taken)
            self._unfinished[table] = taken
            mask.zero_()

        def finish() -> Ids:
            rows = search()
            if self._unfinished.get(table) is taken:
                del self._unfinished[table]
            return rows

        return finish

    def _of(self, table: int) -> torch.Tensor:
        return self._mask[self.starts[table] : self.starts[table] + self._sizes[table]]


class HostRows(DirtyRows):
    """Bits, so that marking stays in the processor's cache. A take visits only marked blocks."""

    bits_per_row = 1

    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__(sizes)
        self._bits = np.zeros(self.starts[-1] // 8, np.uint8)
        self._summary = np.zeros(self.starts[-1] // BLOCK, bool)
        if len(self._bits):  # load the loops now, and not beside training, which may fork
            self._mark(NO_IDS, NO_IDS, NO_IDS)
            self.start_take(0)()

    def mark(self, linear: torch.Tensor) -> None:
        self._mark(linear.numpy(), NO_IDS, self.starts[:1])

    def mark_where(self, table: int, rows: slice | torch.Tensor, changed: torch.Tensor) -> None:
        found = np.flatnonzero(changed.numpy())
        found = found + (rows.start or 0) if isinstance(rows, slice) else rows.numpy()[found]
        self._mark(found, NO_IDS, self.starts[table : table + 1])

    def mark_features(
        self, indices: torch.Tensor, bounds: torch.Tensor, starts: torch.Tensor
    ) -> None:
        self._mark(indices.numpy(), bounds.numpy(), starts.numpy())

    def start_take(self, table: int) -> Callable[[], Ids]:
        first, stop = self.starts[table : table + 2].tolist()
        bits = self._bits[first // 8 : stop // 8]
        summary = self._summary[first // BLOCK : stop // BLOCK]

        def take() -> Ids:
            rows = host_loops.rows_of(*host_loops.take_blocks(bits, summary))
            return rows[: rows.searchsorted(self._sizes[table])]  # a stray may mark the padding

        return take

    def _mark(self, *arrays: Ids) -> None:
        if len(self._bits):
            plain = (np.require(each, np.int64, ["C", "W"]) for each in arrays)  # to compile once
            host_loops.mark(self._bits, self._summary, *plain)
