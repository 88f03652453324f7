"""Reading rows on whichever device holds them. Needs torch alone.

On CUDA, training is only enqueued when a step returns. So gathers join the streams that train,
which orders them with the updates, and only the copy to the host takes a stream of its own. The
training thread never waits for the device here. Other threads wait as late as they can: they start
all their copies first, since each wait lasts until the steps enqueued so far have run.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from ps_core.arrays import BFLOAT16, Array, Ids, as_array
from ps_core.errors import ExhaustedError, InvalidInputError


class DeviceMemoryError(ExhaustedError, torch.OutOfMemoryError):
    """The GPU had no memory for reading rows. Nothing is lost, and the work can be repeated."""


class Device:
    """A device, with the CUDA streams on which training has changed its rows."""

    def __init__(self, device: torch.device) -> None:
        """`device` must be a tensor's, since a module's may lack the index of its GPU."""
        self.device = device
        self._training: tuple[torch.cuda.Stream, ...] = ()
        if self.is_gpu:
            self._training = (torch.cuda.default_stream(device),)
        self.follow()

    @property
    def is_gpu(self) -> bool:
        return self.device.type == "cuda"

    def follow(self) -> None:
        """Note the calling thread's CUDA stream as one that trains. Pipelines have several."""
        if self.is_gpu and (stream := torch.cuda.current_stream(self.device)) not in self._training:
            stream.wait_stream(self._training[0])  # for the gathers enqueued so far
            self._training += (stream,)

    @contextmanager
    def in_order(self) -> Iterator[None]:
        """Work done inside comes after all updates so far, and before all later ones.

        Keep training out meanwhile, with `clock.reading()`.
        """
        if not self.is_gpu:
            with self._naming_lack_of_memory():
                yield
            return
        main, *others = self._training
        with self._on(main):
            for other in others:
                main.wait_stream(other)
            try:
                yield
            finally:
                for other in others:
                    other.wait_stream(main)

    def upload(self, ids: Ids) -> torch.Tensor:
        """Call it inside `in_order`. It does not wait for the device."""
        index = torch.from_numpy(ids)
        if not self.is_gpu:
            return index.to(self.device)
        return index.pin_memory().to(self.device, non_blocking=True)

    def scatter(self, tensor: torch.Tensor, ids: Ids, rows: Array) -> None:
        """Set `tensor[ids]`, on the caller's stream."""
        if self.is_gpu:
            tensor.index_copy_(0, self.upload(ids), as_tensor(rows).to(self.device))
        else:
            as_array(tensor)[ids] = rows

    def download(self, tensors: Sequence[torch.Tensor]) -> list[Array]:
        """Bring tensors made inside `in_order` to the host, without holding training up."""
        return self.start_download(tensors)()

    def start_download(self, tensors: Sequence[torch.Tensor]) -> Callable[[], list[Array]]:
        """Like `download`, but only the function that it returns waits."""
        if not self.is_gpu:
            return lambda: [as_array(tensor.cpu()) for tensor in tensors]
        with self._aside(tensors):
            copies = [
                torch.empty(t.shape, dtype=t.dtype, device="cpu", pin_memory=True) for t in tensors
            ]
            for copy, tensor in zip(copies, tensors, strict=True):
                copy.copy_(tensor, non_blocking=True)
            copied = _event_here()

        def finish() -> list[Array]:
            self._wait(copied)
            return [as_array(copy) for copy in copies]

        return finish

    def start_search(self, mask: torch.Tensor) -> Callable[[], Ids]:
        """Find the true entries of a mask that was made inside `in_order`, and never changes."""
        if not self.is_gpu:
            return lambda: np.flatnonzero(mask.numpy())
        with self._aside([mask]):
            ready = _event_here()

        def finish() -> Ids:
            self._wait(ready)
            # Not on the stream of the copies, where it would queue behind later steps.
            with self._on(_own_stream(self.device, "searches")):
                found: Ids = mask.nonzero().flatten().cpu().numpy()
            return found

        return finish

    def _wait(self, event: torch.cuda.Event) -> None:
        with torch.cuda.device(self.device):
            event.synchronize()

    @contextmanager
    def _aside(self, tensors: Sequence[torch.Tensor]) -> Iterator[None]:
        copies = _own_stream(self.device, "copies")
        with self._on(copies):
            copies.wait_stream(self._training[0])
            for tensor in tensors:
                if tensor.is_cuda:
                    tensor.record_stream(copies)
            yield

    @contextmanager
    def _on(self, stream: torch.cuda.Stream) -> Iterator[None]:
        # A new thread's device is GPU 0, and leaving a stream there would make a context on it.
        with (
            torch.cuda.device(self.device),
            torch.cuda.stream(stream),
            self._naming_lack_of_memory(),
        ):
            yield

    @contextmanager
    def _naming_lack_of_memory(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError as error:
            raise DeviceMemoryError(
                f"{self.device} is out of memory for finding and reading changed rows; leave about "
                "200 MiB of it free, and 10 bytes for each row, or 2 with check_rows=False"
            ) from error


@functools.cache
def _own_stream(device: torch.device, purpose: str) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)  # from another pool than those that train


def _event_here() -> torch.cuda.Event:
    event = torch.cuda.Event(blocking=True)  # or else waiting for it spins on a core
    event.record()
    return event


def refuse_graph_capture() -> None:
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise InvalidInputError(
            "a CUDA graph that changes rows, as a backward pass or an optimizer step does, cannot "
            "be streamed, since replaying it runs no hook; capture only the dense layers, with "
            "torch.cuda.make_graphed_callables or torch.compile(mode='reduce-overhead')"
        )


def has_graphs() -> bool:
    """Whether this process has captured a CUDA graph, which keeps a pool of memory."""
    segments = torch.cuda.memory_snapshot() if torch.cuda.is_initialized() else ()
    return any(any(segment["segment_pool_id"]) for segment in segments)


def as_tensor(array: Array) -> torch.Tensor:
    """A copy on the CPU, since arrays from a server are read-only."""
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16).copy()).view(torch.bfloat16)
    return torch.from_numpy(array.copy())
