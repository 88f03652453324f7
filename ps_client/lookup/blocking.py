"""Sending lookups from a thread that waits for their answers."""

import queue
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import grpc

from ps_client.connection.channels import Channel
from ps_client.connection.fleet import raise_first
from ps_client.connection.waiting import in_place, time_left
from ps_client.lookup.transport import Call, Stream, StreamPool, stream_ended, timed_out
from ps_core.errors import PSError, UnavailableError

_WATCH_SECONDS = 0.05
"""A lookup on a stream may outlast its timeout by so much."""
_GRACE_SECONDS = 0.1


class BlockingTransport:
    """A `Transport` whose coroutines never suspend. Thread-safe.

    The calling thread sends to every shard and then reads each answer, so no lookup waits for a
    thread that another holds. gRPC has no deadline for one message of a stream, so a thread of ours
    cancels the streams that are overdue. It runs only while some stream is open.
    """

    run = staticmethod(in_place)

    def __init__(self) -> None:
        self._pool = StreamPool(self._begin)
        self._lock = threading.Lock()  # guards `_is_watching`
        self._is_watching = False

    async def exchange(self, calls: Sequence[Call], timeout: float) -> list[bytes]:
        deadline = time.monotonic() + timeout
        flights = [_Flight(call, self._pool, deadline) for call in calls]
        try:
            if not sys.is_finalizing():  # when threads have stopped, and only `call` works
                for flight in flights:
                    flight.start(is_alone=len(flights) == 1)
            outcomes: list[Any] = []
            until = deadline
            for flight in flights:
                if until == deadline and (now := time.monotonic()) >= deadline:
                    # One shard has used up the time. Reading the others' answers saves their
                    # streams, which cost a thread each to open again.
                    until = now + _GRACE_SECONDS
                outcomes.append(flight.outcome(until))
        except BaseException:
            for flight in flights:
                flight.abandon()
            raise
        raise_first(outcomes)
        return outcomes

    def _begin(self, stream: Stream) -> None:
        outbox = queue.SimpleQueue[bytes | None]()
        stream.send = outbox.put
        call = stream.channel.stub.LookupStream(_requests(outbox, stream), metadata=stream.metadata)
        call.add_done_callback(lambda _: outbox.put(None))
        stream.call = call
        with self._lock:
            if not self._is_watching:
                threading.Thread(target=self._watch, name="ps-deadlines", daemon=True).start()
                self._is_watching = True

    def _watch(self) -> None:
        while True:
            time.sleep(_WATCH_SECONDS)
            with self._lock:
                if not (streams := self._pool.streams()):
                    self._is_watching = False
                    return
            now = time.monotonic()
            for stream in streams:
                if stream.deadline <= now:
                    stream.call.cancel()


def _requests(outbox: "queue.SimpleQueue[bytes | None]", _held: Stream) -> Iterator[bytes]:
    """gRPC's thread holds the stream through this. A forked process therefore never finalizes the
    call, which would cancel it on the connection that the parent still uses."""
    yield from iter(outbox.get, None)


class _Flight:
    """One call, from its sending to its answer."""

    def __init__(self, call: Call, pool: StreamPool, deadline: float) -> None:
        self._call, self._pool, self._deadline = call, pool, deadline
        self._shard = call.shard
        self._channel: Channel | None = None
        """Borrowed, while the first attempt is under way."""
        self._stream: Stream | None = None
        self._future: Any = None

    def start(self, *, is_alone: bool) -> None:
        """Begin the first attempt. Whatever cannot begin here is left to `outcome`."""
        shard, request = self._shard, self._call.request
        try:
            self._channel = channel = shard.channels.borrow()
            if self._call.suits_a_stream and (stream := self._pool.take(shard, channel)):
                self._stream = stream
                stream.send(request)
            elif not is_alone:
                left = time_left(self._deadline)
                self._future = channel.stub.Lookup.future(request, left, shard.metadata)
        except (UnavailableError, ValueError, RuntimeError):
            pass  # Certificates are in rotation, the channel is closed, or no thread can start.
        if not (self._stream or self._future):
            self.abandon()

    def outcome(self, until: float) -> bytes | PSError:
        """`until` is when to stop waiting for a stream."""
        if self._stream:
            self._stream.deadline = until
        try:
            if self._channel and (answer := self._first_answer()) is not None:
                return answer
            left = self._deadline - time.monotonic()
            retried: bytes = self._shard.call("Lookup", self._call.request, left)
        except PSError as error:
            return error
        return retried

    def abandon(self, failed: bool = False) -> None:
        """End the first attempt, if it is still under way."""
        if self._stream:
            self._pool.discard(self._stream)
        if self._future:
            self._future.cancel()
        channel, self._channel, self._stream, self._future = self._channel, None, None, None
        if channel:
            self._shard.channels.give_back(channel, failed)

    def _first_answer(self) -> bytes | None:
        """None if another attempt is due."""
        shard, stream = self._shard, self._stream
        try:
            answer: bytes | None = next(stream.call, None) if stream else self._future.result()
            error: PSError | None = stream_ended(shard) if answer is None else None
        except grpc.RpcError as failure:
            error = shard.translate(failure)
        if error is None:
            self._stream = self._future = None
            if stream:
                self._pool.keep(stream)
            shard.bearer.note_accepted()
            self.abandon()
            return answer
        is_away, is_late = isinstance(error, UnavailableError), time.monotonic() >= self._deadline
        self.abandon(failed=is_away and (is_late or not stream))
        if is_late and is_away:
            self._pool.pause(shard)  # a Lookup call can hang without a thread
            raise timed_out(shard) if stream else error
        if is_away if stream is None else self._pool.is_streams_fault(stream, error):
            return None
        raise error
