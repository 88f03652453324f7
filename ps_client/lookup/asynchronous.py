"""Sending lookups from an event loop, over `grpc.aio`."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import grpc

from ps_client.connection import Endpoint
from ps_client.connection.channels import Channel, Channels, check_not_forked, client_closed
from ps_client.connection.fleet import raise_first
from ps_client.connection.waiting import pauses_before, time_left
from ps_client.lookup.transport import Call, Stream, StreamPool, stream_ended, timed_out
from ps_core.errors import InvalidInputError, UnavailableError

_Result = TypeVar("_Result")

_THREADS = 256
"""A thread starts only when all the others are busy."""
_WIND_DOWN_SECONDS = 5.0


class AsyncTransport:
    """A `Transport` that belongs to the event loop of its first call, until that loop closes."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_THREADS, "ps-aio")
        self._loop: asyncio.AbstractEventLoop | None = None
        self._closed = False
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._pool = StreamPool(_begin)
        self._channels: dict[Endpoint, Channels] = {}
        self._in_flight: set[Any] = set()
        self._winding_down: set[asyncio.Future[Any]] = set()

    async def run(self, work: Callable[[], _Result]) -> _Result:
        self._check_usable()
        return await asyncio.wrap_future(self._threads.submit(work))

    async def exchange(self, calls: Sequence[Call], timeout: float) -> list[bytes]:
        self._check_usable()
        deadline = time.monotonic() + timeout
        if len(calls) == 1:
            return [await self._ask(calls[0], deadline)]
        asking = (self._ask(call, deadline) for call in calls)
        outcomes: list[Any] = await asyncio.gather(*asking, return_exceptions=True)
        raise_first(outcomes)
        return outcomes

    async def close(self) -> None:
        if not self._closed:
            self._check_usable()
            self._closed = True
        self._threads.shutdown(wait=False)
        for call in [*self._in_flight, *(stream.call for stream in self._pool.streams())]:
            call.cancel()
        while self._channels:
            self._channels.popitem()[1].close()
        if self._winding_down:
            await asyncio.wait(self._winding_down)

    def _check_usable(self) -> None:
        check_not_forked()
        if self._closed:
            raise client_closed()
        if (loop := asyncio.get_running_loop()) is not self._loop:
            if self._loop and not self._loop.is_closed():
                raise InvalidInputError(
                    "this client belongs to another event loop; make a client for each loop"
                )
            self._loop = loop
            self._start_afresh()

    async def _ask(self, call: Call, deadline: float) -> bytes:
        pauses, may_stream = pauses_before(deadline), call.suits_a_stream
        while True:
            try:
                if (answer := await self._attempt(call, deadline, may_stream)) is not None:
                    call.shard.bearer.note_accepted()
                    return answer
            except UnavailableError:
                if (pause := next(pauses, None)) is None:
                    raise
                await asyncio.sleep(pause)
            may_stream = False

    async def _attempt(self, call: Call, deadline: float, may_stream: bool) -> bytes | None:
        """None if a stream has broken, and a Lookup call is due at once."""
        shard, channels = call.shard, self._channels_to(call.shard)
        channel, failed = channels.borrow(), False
        try:
            if may_stream and (stream := self._pool.take(shard, channel)):
                return await self._over_stream(stream, call.request, deadline)
            left = time_left(deadline)
            unary = channel.stub.Lookup(call.request, timeout=left, metadata=shard.metadata)
            return await self._outcome(shard, unary, _answer_of(unary), None)
        except UnavailableError:
            failed = True
            raise
        finally:
            channels.give_back(channel, failed)

    async def _over_stream(self, stream: Stream, request: bytes, deadline: float) -> bytes | None:
        left = time_left(deadline)
        try:
            answer = await self._outcome(stream.shard, stream.call, _next(stream, request), left)
        except BaseException as error:
            self._pool.discard(stream)
            if time.monotonic() < deadline and self._pool.is_streams_fault(stream, error):
                return None
            raise
        self._pool.keep(stream)
        return answer

    async def _outcome(
        self, shard: Endpoint, call: Any, answer: Awaitable[bytes], timeout: float | None
    ) -> bytes:
        """Wait for a call's answer, which a task of its own reads.

        A cancellation ends the call, and the read with it. Cancelling the read would leak its
        message, and gRPC may then raise the call's error in place of the cancellation.
        """
        reading = asyncio.ensure_future(answer)
        reading.add_done_callback(lambda task: task.cancelled() or task.exception())
        self._in_flight.add(call)
        try:
            await asyncio.wait([reading], timeout=timeout)
        finally:
            self._in_flight.discard(call)
            if not reading.done():
                call.cancel()
                # A call that is cancelled before it has begun leaves its writer waiting.
                asyncio.get_running_loop().call_later(_WIND_DOWN_SECONDS, reading.cancel)
        if not reading.done() or reading.cancelled():
            raise client_closed() if self._closed else timed_out(shard)
        try:
            return reading.result()
        except grpc.RpcError as failure:
            raise shard.translate(failure) from None

    def _channels_to(self, shard: Endpoint) -> Channels:
        if self._closed:
            raise client_closed()
        if shard not in self._channels:
            for former in [each for each in self._channels if each.channels.closed]:
                self._channels.pop(former).close()
            self._channels[shard] = shard.channels_of(grpc.aio, self._close_channel)
        return self._channels[shard]

    def _close_channel(self, channel: Channel) -> None:
        for stream in self._pool.streams():
            if stream.channel is channel:
                self._pool.discard(stream)
        closing = asyncio.ensure_future(channel.grpc.close())
        self._winding_down.add(closing)
        closing.add_done_callback(self._winding_down.discard)


def _begin(stream: Stream) -> None:
    stream.call = stream.channel.stub.LookupStream(metadata=stream.metadata)
    stream.send = stream.call.write


async def _answer_of(call: Awaitable[bytes]) -> bytes:
    return await call


async def _next(stream: Stream, request: bytes) -> bytes:
    """Send a request, and read its answer."""
    try:
        await stream.send(request)
    except (asyncio.InvalidStateError, grpc.RpcError):
        if not stream.call.done():
            raise
    # If the stream has ended, this raises its error.
    if not isinstance(answer := await stream.call.read(), bytes):
        raise stream_ended(stream.shard)
    return answer
