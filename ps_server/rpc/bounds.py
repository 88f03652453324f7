"""What keeps callers from using up the server: bounds on calls and on bytes in flight.

All of it belongs to the event loop.
"""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import grpc

from ps_core import limits
from ps_core.errors import ExhaustedError, UnavailableError

Context = grpc.aio.ServicerContext[Any, Any]

REQUEST_SECONDS = 10.0
"""How long a call may take to send its request, and a second more for each MiB that it names."""


class Seats:
    """A bound on calls of one kind, past which they are refused."""

    def __init__(self, count: int, cure: str) -> None:
        self._free = count
        self._refusal = f"the server is at its limit of {count} such calls; {cure}"

    @contextmanager
    def taken(self) -> Iterator[None]:
        if not self._free:
            raise ExhaustedError(self._refusal)
        self._free -= 1
        try:
            yield
        finally:
            self._free += 1


class Budget:
    """A bound on bytes, for which calls wait in order of arrival. Small sizes are not counted."""

    def __init__(self, size: int) -> None:
        self.used = 0
        self._size = size
        self._waiting: deque[tuple[int, asyncio.Future[None]]] = deque()

    async def take(self, size: int) -> int:
        """Wait until so many bytes are free. Returns the number that the caller must give back."""
        if size <= limits.UNANNOUNCED_BYTES:
            return 0
        size = min(size, self._size)
        granted = asyncio.get_running_loop().create_future()
        self._waiting.append((size, granted))
        self.give(0)
        try:
            await granted
        except asyncio.CancelledError:
            self.give(0 if granted.cancelled() else size)
            raise
        return size

    async def hold(self, size: int, context: Context) -> None:
        """Take so many bytes until the call's answer has left."""
        if taken := await self.take(size):
            context.add_done_callback(lambda _: self.give(taken))  # type: ignore[arg-type]

    def give(self, size: int) -> None:
        self.used -= size
        while self._waiting:
            size, granted = self._waiting[0]
            if not granted.cancelled():
                if self.used + size > self._size:
                    return
                self.used += size
                granted.set_result(None)
            self._waiting.popleft()


async def read_message(context: Context) -> bytes | None:
    """The call's next message, or None at its end. Never cancel it: gRPC would leak the message."""
    try:
        message = await context.read()
    except grpc.aio.BaseError:  # the call has been ended meanwhile
        return None
    return message if isinstance(message, bytes) else None


def start_read(context: Context) -> asyncio.Future[bytes | None]:
    """`read_message` in a task of its own, so that the caller can give up without cancelling it."""
    return asyncio.ensure_future(read_message(context))


def ignore_failure(task: asyncio.Task[Any]) -> None:
    """A done callback for a helper task of a call, which meets the same failure or has ended."""
    if not task.cancelled():
        task.exception()


def too_slow() -> UnavailableError:
    return UnavailableError("the request did not arrive in time; check the network, and try again")


class Intake:
    """Receives the first message of some kind of call, only so many at a time.

    gRPC takes in a message only once it is asked to, and then all of it, whatever its size. A
    caller who is slow to send loses its turn after `patience` seconds if others wait for one.
    """

    def __init__(self, at_a_time: int, patience: float, budget: Budget) -> None:
        self._turns = asyncio.Semaphore(at_a_time)
        self._patience = patience
        self._budget = budget
        self._waiting = 0

    @asynccontextmanager
    async def request(self, context: Context) -> AsyncIterator[bytes | None]:
        """The call's next message, which counts against the budget until the block ends."""
        self._waiting += 1
        try:
            await self._turns.acquire()
        finally:
            self._waiting -= 1
        try:
            data = await self._read(context)
            taken = await self._budget.take(len(data or b""))
        finally:
            self._turns.release()
        try:
            yield data
        finally:
            self._budget.give(taken)

    async def _read(self, context: Context) -> bytes | None:
        read = start_read(context)
        deadline = time.monotonic() + REQUEST_SECONDS + self._patience * 10
        while not (await asyncio.wait([read], timeout=self._patience))[0]:
            if self._waiting or time.monotonic() > deadline:
                raise too_slow()
        return read.result()
