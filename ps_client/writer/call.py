"""`WriteCall`: one connection to a shard, and the Write call on it.

The link's thread sends, and the call's own thread takes the acknowledgements. The writer's lock
guards the fields.
"""

import math
import queue
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import grpc

from ps_client.connection import Endpoint
from ps_client.writer.state import unforeseen
from ps_core import limits
from ps_core.errors import PSError, UnavailableError
from ps_core.v1 import service_pb2 as rpc

_CONNECT_SECONDS = 10.0
_FAR_SECONDS = 0.004
"""A call carries about 1 MiB a round trip. Beyond this delay for each rank of the run, their
streams together carry less than a shard stores."""
_TIMING_SECONDS = 0.03
_TICKET_BYTES = 16
_WINDOW_BYTES = 12 * limits.MIB
_FIRST_FAR_WINDOW_BYTES = 4 * limits.MIB
_FAR_WINDOW_BYTES = 24 * limits.MIB
_ROUND_TRIPS_A_BATCH = 4
"""The most round trips that a batch takes on a side call, which is why its window is larger."""
_SLOW_SECONDS = 2.0
"""Side calls share the link, so too many on a slow one would all run out of time."""

OnAck = Callable[[rpc.Ack], None]


class _Sent(NamedTuple):
    at: float
    on_ack: OnAck
    side_bytes: int
    """Its size, if it went by a side call."""


class WriteCall:
    def __init__(
        self, shard: Endpoint, lock: threading.Condition, ranks: int, *, side_calls: bool
    ) -> None:
        """With `side_calls`, large batches for a distant shard go over calls of their own."""
        self.endpoint = shard.reconnected()
        self._lock = lock
        self._requests: queue.SimpleQueue[rpc.WriteRequest | bytes | None] = queue.SimpleQueue()
        self._unanswered: deque[_Sent] = deque()  # the link's window bounds it
        self.heard_at = self.sent_at = time.monotonic()
        self.waiting = ""
        """Why the shard holds our requests back, if it does."""
        self.error: PSError | None = None
        self._quickest = _CONNECT_SECONDS
        """The least time that any answer has taken."""
        self._far_seconds = _FAR_SECONDS * ranks if side_calls else math.inf
        self._side_calls: set[Any] = set()
        self._far_window = _FIRST_FAR_WINDOW_BYTES
        self._listener = threading.Thread(target=self._listen, name="ps-acks", daemon=True)
        self._listener.start()

    @property
    def expects_answer(self) -> bool:
        return bool(self._unanswered)

    @property
    def window(self) -> int:
        """A batch may be sent while fewer bytes than this are unacknowledged."""
        return self._far_window if self._is_far else _WINDOW_BYTES

    @property
    def _is_far(self) -> bool:
        return self._quickest > self._far_seconds

    def send(self, request: rpc.WriteRequest | bytes, on_ack: OnAck, *, bulk: bool = False) -> None:
        """`on_ack` runs with the lock held. A `bulk` request is a batch that is no marker."""
        size = len(request) if isinstance(request, bytes) else request.ByteSize()
        with self._lock:
            self.sent_at = time.monotonic()
            if not self._unanswered:
                self.heard_at = self.sent_at
            aside = bulk and size > limits.UNANNOUNCED_BYTES and self._is_far
            aside = aside and sum(sent.side_bytes for sent in self._unanswered) < self._far_window
            self._unanswered.append(_Sent(self.sent_at, on_ack, size if aside else 0))
        if aside:
            ticket = secrets.token_bytes(_TICKET_BYTES)
            self._requests.put(rpc.WriteRequest(next_bytes=size, ticket=ticket))
            call: Any = self.endpoint.write(iter((rpc.WriteRequest(ticket=ticket), request)))
            self._side_calls.add(call)  # gRPC cancels a call that nobody holds
            call.add_done_callback(self._on_side_call_end)
        else:
            if size > limits.UNANNOUNCED_BYTES:
                self._requests.put(rpc.WriteRequest(next_bytes=size))
            self._requests.put(request)

    def _on_side_call_end(self, call: Any) -> None:
        self._side_calls.discard(call)
        if call.code() is not grpc.StatusCode.OK:
            self._fail(self.endpoint.translate(call))

    def _fail(self, error: PSError) -> None:
        with self._lock:
            self.error = self.error or error
            self._lock.notify_all()

    def close(self) -> None:
        self._requests.put(None)
        self.endpoint.close()
        self._listener.join()

    def _listen(self) -> None:
        endpoint = self.endpoint
        error: PSError = UnavailableError(f"{endpoint.name} ended the stream")
        try:
            # In a fleet that is half upgraded, an older shard would ignore much of the Hello.
            endpoint.describe_fleet(_CONNECT_SECONDS)
            self._time_round_trip()
            for ack in endpoint.write(iter(self._requests.get, None)):
                with self._lock:
                    self.heard_at, self.waiting = time.monotonic(), ack.waiting
                    if not ack.waiting:
                        sent = self._unanswered.popleft()
                        self._note_delay(self.heard_at - sent.at, sent.side_bytes)
                        sent.on_ack(ack)
                        self._lock.notify_all()
        except grpc.RpcError as failure:
            error = endpoint.translate(failure)
        except PSError as failure:
            error = failure
        except Exception as failure:
            error = unforeseen(failure)
        finally:
            self._fail(error)

    def _note_delay(self, seconds: float, side_bytes: int) -> None:
        self._quickest = min(self._quickest, seconds)
        if seconds < _SLOW_SECONDS + _ROUND_TRIPS_A_BATCH * self._quickest:
            self._far_window = min(self._far_window + side_bytes, _FAR_WINDOW_BYTES)
        elif side_bytes:
            self._far_window = max(self._far_window // 2, 1)

    def _time_round_trip(self) -> None:
        """The first call had to connect, and a Hello or a batch takes the shard some work.

        A busy shard can look distant, and side calls would make it busier. So this may ask again.
        """
        until = time.monotonic() + _TIMING_SECONDS
        while self._is_far and (started := time.monotonic()) < until:
            self.endpoint.describe_fleet(_CONNECT_SECONDS)
            self._quickest = min(self._quickest, time.monotonic() - started)
