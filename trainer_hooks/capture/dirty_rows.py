"""`DirtyRows`: which rows of some tables have changed, in one byte a row on their own device."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

from ps_client.dirty import DirtyIds
from ps_core import limits
from ps_core.arrays import NO_IDS, Ids, distinct
from trainer_hooks.base.clock import StepClock

_DEFERRED_IDS = 1 << 22
"""The most ids, 32 MiB of them, that a TBE on the CPU leaves for the streaming thread to mark."""
_SEARCH_BYTES = limits.MIB


class DirtyRows(ABC):
    """The tables lie end to end, so its size never changes.

    Training marks rows while it holds the clock, before it changes them, so an interrupt leaves at
    worst a mark too many. One thread at a time takes them.
    """

    def __init__(self, sizes: Sequence[int], device: torch.device, clock: StepClock) -> None:
        self.starts = np.cumsum([0, *sizes])
        self._clock, self._device = clock, clock.device(device)
        self._mask = torch.zeros(int(self.starts[-1]), dtype=torch.bool, device=device)

    @staticmethod
    def on(device: torch.device, sizes: Sequence[int], clock: StepClock) -> "DirtyRows":
        return (HostRows if device.type == "cpu" else DeviceRows)(sizes, device, clock)

    def mark(self, linear: torch.Tensor) -> None:
        """Takes int64 indices, which must be in range."""
        self._mask.index_fill_(0, linear, True)

    def mark_where(self, table: int, rows: slice | torch.Tensor, changed: torch.Tensor) -> None:
        self._of(table)[rows] |= changed

    def mark_features(
        self, indices: torch.Tensor, bounds: torch.Tensor, starts: torch.Tensor
    ) -> None:
        """Mark `indices[bounds[f]:bounds[f + 1]] + starts[f]` for each feature `f`."""
        if len(indices) and len(self._mask):
            self.mark(self._linearize(indices, bounds, starts))

    def watch(self, table: int) -> None:  # noqa: B027 - only some kinds need to know
        """Say that this table's rows will be taken."""

    @abstractmethod
    def start_take(self, table: int) -> Callable[[], Ids]:
        """What it returns gives the table's marked rows, ascending, which are then clear."""

    def _of(self, table: int) -> torch.Tensor:
        return self._mask[self.starts[table] : self.starts[table + 1]]

    def _linearize(
        self, indices: torch.Tensor, bounds: torch.Tensor, starts: torch.Tensor
    ) -> torch.Tensor:
        # Indices outside the bounds count to the nearest feature, since finding out whether there
        # are any would make the host wait. At worst an unchanged row is sent.
        inner = bounds[1:-1].long()
        counts = inner.diff(prepend=inner.new_zeros(1), append=inner.new_full((1,), len(indices)))
        linear = starts.repeat_interleave(counts, output_size=len(indices))
        return linear.add_(indices).clamp_(0, len(self._mask) - 1)


class DeviceRows(DirtyRows):
    """Copies and clears the mask between updates, and searches the copy at leisure."""

    def start_take(self, table: int) -> Callable[[], Ids]:
        mask = self._of(table)
        with self._clock.reading(), self._device.in_order():
            search = self._device.start_search(mask.clone())
            mask.zero_()
        return search


class HostRows(DirtyRows):
    """Searches beside training, which would otherwise wait for a pass over the whole mask.

    Only rows that were found are cleared. A mark that lands on one in between is lost, and does no
    harm: that row is read later still.
    """

    def __init__(self, sizes: Sequence[int], device: torch.device, clock: StepClock) -> None:
        super().__init__(sizes, device, clock)
        self._marked = False
        self._deferred: deque[tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = deque()
        self._ids_deferred = 0  # ever; training's
        self._ids_drained = 0  # ever; the taker's
        self._searched = False
        self._found: dict[int, DirtyIds] = {}

    def mark(self, linear: torch.Tensor) -> None:
        super().mark(linear)
        self._marked = True

    def mark_where(self, table: int, rows: slice | torch.Tensor, changed: torch.Tensor) -> None:
        if changed.any():
            super().mark_where(table, rows, changed)
            self._marked = True

    def mark_features(
        self, indices: torch.Tensor, bounds: torch.Tensor, starts: torch.Tensor
    ) -> None:
        if self._ids_deferred - self._ids_drained + _weight(indices) > _DEFERRED_IDS:
            super().mark_features(indices, bounds, starts)
        elif len(indices) and len(self._mask):
            # A copy takes much less time than marking, which misses the cache for each id.
            self._deferred.append((indices.clone(), bounds.clone(), starts))
            self._ids_deferred += _weight(indices)

    def watch(self, table: int) -> None:
        self._found[table] = DirtyIds()

    def start_take(self, table: int) -> Callable[[], Ids]:
        self._searched = False
        return partial(self._take, table)

    def _take(self, table: int) -> Ids:
        if not self._searched:  # one search serves all the takes that were started together
            found = self._search()
            ends = np.searchsorted(found, self.starts)
            for number, ids in self._found.items():
                ids.add(found[ends[number] : ends[number + 1]] - self.starts[number])
            self._searched = True
        return self._found[table].take()

    def _search(self) -> Ids:
        steps = [self._deferred.popleft() for _ in range(len(self._deferred))]
        self._ids_drained += sum(_weight(indices) for indices, _, _ in steps)
        if len(steps) == 1 and not self._marked:  # sorting one step beats searching all rows
            return distinct(self._linearize(*steps[0]).numpy())
        for step in steps:
            self.mark(self._linearize(*step))
        if not self._marked:
            return NO_IDS
        self._marked = False
        # A search counts first and fills then, so it needs a copy that gains no mark in between.
        # NumPy's skips runs of zeros many times faster than torch's.
        mask = self._mask.numpy()
        pieces = range(0, len(mask), _SEARCH_BYTES)
        hits = [at + np.flatnonzero(mask[at : at + _SEARCH_BYTES].copy()) for at in pieces]
        found = np.concatenate([NO_IDS, *hits])
        mask[found] = False
        return found


def _weight(indices: torch.Tensor) -> int:
    """Even a tiny batch takes some memory to hold."""
    return max(len(indices), 1024)
