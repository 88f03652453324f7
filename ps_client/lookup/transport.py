"""What the blocking client and asyncio's have in common about sending lookups.

A small lookup goes over a LookupStream that stays open, and has that stream to itself until its
answer comes. So a refusal, a timeout or a cancellation ends one stream, and no other lookup. Any
other lookup is a Lookup call, and so is the retry of a lookup whose stream broke.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Any, NamedTuple, Protocol, TypeVar

from ps_client.connection import Endpoint
from ps_client.connection.channels import Channel
from ps_core import limits
from ps_core.errors import ExhaustedError, UnavailableError

_Result = TypeVar("_Result")

STREAMS_PER_SHARD = 64
STREAMS = 256
"""The most streams of one client. In the blocking client, gRPC runs a thread for each."""
_PAUSE_SECONDS = 5.0


class Call(NamedTuple):
    """One shard's part of a lookup."""

    shard: Endpoint
    request: bytes
    answer_bytes: int
    """An upper bound on the size of the answer."""

    @property
    def suits_a_stream(self) -> bool:
        """gRPC takes in an answer of this size before it is read. A larger one would hold the
        shard's memory while the caller waits for some other shard."""
        fits = len(self.request) <= limits.UNANNOUNCED_BYTES
        return fits and self.answer_bytes <= limits.BATCH_BYTES


class Transport(Protocol):
    """How the coroutines of a lookup wait: by blocking their thread, or on an event loop."""

    async def exchange(self, calls: Sequence[Call], timeout: float) -> list[bytes]:
        """The answer to each call. They go side by side, and again while their shard is away."""

    async def run(self, work: Callable[[], _Result]) -> _Result:
        """Do work that blocks."""


@dataclass(eq=False)
class Stream:
    """One open LookupStream call."""

    shard: Endpoint
    channel: Channel
    metadata: tuple[tuple[str, str], ...]
    call: Any = None
    send: Any = None
    deadline: float = inf
    """When to give up, while a thread waits for its answer."""
    has_answered: bool = False


@dataclass
class _ShardStreams:
    open: set[Stream] = field(default_factory=set)
    idle: list[Stream] = field(default_factory=list)


class StreamPool:
    """A client's streams. Thread-safe.

    It hands out the stream that was used last, so that those beyond the client's need stay idle.
    The shard ends them, and that also frees the streams of a client that was never closed.
    """

    def __init__(self, begin: Callable[[Stream], None]) -> None:
        """`begin` starts the call of a new stream, and sets its `call` and `send`."""
        self._begin = begin
        self._lock = threading.Lock()  # guards the rest, and is never held in a call to gRPC
        self._shards: defaultdict[Endpoint, _ShardStreams] = defaultdict(_ShardStreams)
        self._count = 0
        self._paused_until: dict[str, float] = {}

    def streams(self) -> list[Stream]:
        with self._lock:
            return [each for shard in self._shards.values() for each in shard.open if each.call]

    def take(self, shard: Endpoint, channel: Channel) -> Stream | None:
        """A stream for one lookup, or None if there is no room. `keep` or `discard` it after."""
        metadata = shard.metadata
        while True:
            with self._lock:
                known = self._shards.get(shard)
                if not (known and known.idle):
                    break
                stream = known.idle.pop()
            if stream.channel is channel and stream.metadata == metadata:
                return stream
            self.discard(stream)  # its connection has been replaced, or its token
        return self._open(Stream(shard, channel, metadata))

    def keep(self, stream: Stream) -> None:
        """Take back a stream whose lookup has been answered, for the next lookup to use."""
        stream.deadline, stream.has_answered = inf, True
        with self._lock:
            if (known := self._shards.get(stream.shard)) and stream in known.open:
                known.idle.append(stream)

    def discard(self, stream: Stream) -> None:
        stream.call.cancel()
        self._forget(stream)

    def is_streams_fault(self, stream: Stream, error: BaseException) -> bool:
        """True if a Lookup call may succeed where this stream has failed."""
        if not isinstance(error, UnavailableError | ExhaustedError):
            return False
        if not stream.has_answered:  # the shard may have no seat, or a proxy no route
            self.pause(stream.shard)
        return True

    def pause(self, shard: Endpoint) -> None:
        """Open no new stream to this shard for a while."""
        with self._lock:
            now = time.monotonic()
            self._paused_until = {a: t for a, t in self._paused_until.items() if t > now}
            self._paused_until[shard.address] = now + _PAUSE_SECONDS

    def _open(self, stream: Stream) -> Stream | None:
        with self._lock:
            is_paused = time.monotonic() < self._paused_until.get(stream.shard.address, -inf)
            if is_paused or self._count >= STREAMS:
                return None
            if len((known := self._shards[stream.shard]).open) >= STREAMS_PER_SHARD:
                return None
            known.open.add(stream)
            self._count += 1
        try:
            self._begin(stream)
            stream.call.add_done_callback(lambda _: self._forget(stream))
        except BaseException:
            self._forget(stream)
            raise
        return stream

    def _forget(self, stream: Stream) -> None:
        with self._lock:
            if (known := self._shards.get(stream.shard)) and stream in known.open:
                known.open.remove(stream)
                self._count -= 1
                if stream in known.idle:
                    known.idle.remove(stream)
                if not known.open:
                    del self._shards[stream.shard]


def timed_out(shard: Endpoint) -> UnavailableError:
    """Worded as gRPC's own deadline is."""
    return shard.unreachable("Deadline Exceeded")


def stream_ended(shard: Endpoint) -> UnavailableError:
    return shard.unreachable("it ended the stream")
