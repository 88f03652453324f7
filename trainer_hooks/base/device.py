"""Marking and reading rows on whichever device holds them. Needs torch alone.

On CUDA, training is only enqueued when a step returns. So marks and gathers join the stream that
trains, which orders them with the updates, and only the copy to the host takes a side stream.
The training thread never waits for the device here.
"""

import functools
from collections import deque
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch

from ps_core.arrays import BFLOAT16, NO_IDS, Array, Ids, as_array, distinct

_DEFERRED_IDS = 1 << 22
"""The most ids, 32 MiB of them, that a TBE on the CPU leaves for the streaming thread to mark."""


class Device:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._training: torch.cuda.Stream | None = None
        self.follow()

    def follow(self) -> None:
        """Note the calling thread's CUDA stream as the one that trains."""
        if self.device.type == "cuda":
            self._training = torch.cuda.current_stream(self.device)

    def in_order(self) -> AbstractContextManager[object]:
        """Work done inside comes after all updates so far, and before all later ones."""
        return nullcontext() if self._training is None else torch.cuda.stream(self._training)

    def upload(self, ids: Ids) -> torch.Tensor:
        """Call it inside `in_order`. It does not wait for the device."""
        index = torch.from_numpy(ids)
        if self._training is None:
            return index.to(self.device)
        return index.pin_memory().to(self.device, non_blocking=True)

    def download(self, tensors: Sequence[torch.Tensor]) -> list[Array]:
        """Bring tensors made inside `in_order` to the host, without holding training up."""
        if self._training is None:
            return [as_array(tensor.cpu()) for tensor in tensors]
        side = _side_stream(self.device)
        side.wait_stream(self._training)
        with torch.cuda.stream(side):
            copies = [
                torch.empty(t.shape, dtype=t.dtype, pin_memory=True).copy_(t, non_blocking=True)
                for t in tensors
            ]
        side.synchronize()  # `tensors` outlive this, so their memory is not reused too early
        return [as_array(copy) for copy in copies]


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def as_tensor(array: Array) -> torch.Tensor:
    """A copy on the CPU, since arrays from a server are read-only."""
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16).copy()).view(torch.bfloat16)
    return torch.from_numpy(array.copy())


class DirtyRows:
    """One byte for each row of some tables laid end to end, so its size never changes.

    Training marks and the streaming thread takes, with no lock. A mark that lands between finding
    a row and clearing it is lost, and does no harm: the row is read later still.
    """

    def __init__(self, sizes: Sequence[int], device: Device) -> None:
        self.starts = np.cumsum([0, *sizes])
        self._device = device
        self._mask = torch.zeros(int(self.starts[-1]), dtype=torch.bool, device=device.device)
        self._marked = False
        self._deferred: deque[tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = deque()
        self._ids_deferred = 0  # ever; training's
        self._ids_drained = 0  # ever; the streaming thread's
        self._taken: dict[int, Ids] = {}  # the streaming thread's: found, but not yet asked for

    def mark(self, linear: torch.Tensor) -> None:
        """Takes int64 indices, which must be in range."""
        self._mask.index_fill_(0, linear, True)
        self._marked = True

    def mark_features(
        self, indices: torch.Tensor, bounds: torch.Tensor, starts: torch.Tensor
    ) -> None:
        """Mark `indices[bounds[f]:bounds[f + 1]] + starts[f]` for each feature `f`."""
        if not len(indices) or not len(self._mask):
            return
        waiting = self._ids_deferred - self._ids_drained
        if self._mask.is_cpu and waiting + _weight(indices) <= _DEFERRED_IDS:
            # A copy takes much less time than marking, which misses the cache for each id.
            self._ids_deferred += _weight(indices)
            self._deferred.append((indices.clone(), bounds.clone(), starts))
        else:
            self.mark(self._linearize(indices, bounds, starts))

    def _linearize(
        self, indices: torch.Tensor, bounds: torch.Tensor, starts: torch.Tensor
    ) -> torch.Tensor:
        # Indices outside the bounds count to the nearest feature, since finding out whether there
        # are any would make the host wait. At worst an unchanged row is sent.
        inner = bounds[1:-1].long()
        counts = inner.diff(prepend=inner.new_zeros(1), append=inner.new_full((1,), len(indices)))
        linear = starts.repeat_interleave(counts, output_size=len(indices))
        return linear.add_(indices).clamp_(0, len(self._mask) - 1)

    def take(self, table: int = 0) -> Ids:
        """Clear and return a table's marked rows. One search serves each table once."""
        if table not in self._taken:
            found = self._take_all()
            ends = np.searchsorted(found, self.starts)
            self._taken = {
                t: found[ends[t] : ends[t + 1]] - start for t, start in enumerate(self.starts[:-1])
            }
        return self._taken.pop(table)

    def _take_all(self) -> Ids:
        steps = [self._deferred.popleft() for _ in range(len(self._deferred))]
        self._ids_drained += sum(_weight(indices) for indices, _, _ in steps)
        if len(steps) == 1 and not self._marked:  # sorting one step beats searching all rows
            return distinct(self._linearize(*steps[0]).numpy())
        for step in steps:
            self.mark(self._linearize(*step))
        if not self._marked:
            return NO_IDS
        self._marked = False
        if self._mask.is_cpu:  # NumPy skips runs of zeros many times faster than torch does
            mask = self._mask.numpy()
            found = np.flatnonzero(mask)
            mask[found] = False
            return found
        with self._device.in_order():
            index = self._mask.nonzero().flatten()
            self._mask.index_fill_(0, index, False)
        return self._device.download([index])[0]


def _weight(indices: torch.Tensor) -> int:
    """Even a tiny batch takes some memory to hold."""
    return max(len(indices), 1024)
