"""`Subscription`: the events of all shards as one stream that survives their restarts.

A thread for each shard reads into one small queue. When that is full they stop reading, and the
servers, who keep the log anyway, stop sending.
"""

import base64
import binascii
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Self

import grpc

from ps_client import events
from ps_client.connection import Connection, Endpoint, wait_limit
from ps_client.events import Event
from ps_core import wire
from ps_core.backoff import backoff
from ps_core.errors import InvalidInputError, MovedError, PSError, UnavailableError
from ps_core.logs import Throttle
from ps_core.placement import Placement
from ps_core.schema import Progress
from ps_core.v1 import service_pb2 as rpc

logger = logging.getLogger(__name__)

_QUEUED_MESSAGES = 8
_DISCOVERY_SECONDS = 5.0
_CURSOR_VERSION = "1"


def join_cursor(of_shards: list[bytes]) -> str:
    parts = (base64.urlsafe_b64encode(cursor).decode() for cursor in of_shards)
    return ".".join((_CURSOR_VERSION, *parts))


def split_cursor(cursor: str | None) -> list[bytes]:
    if cursor is None:
        return []
    version, *parts = str(cursor).split(".")
    try:
        if version == _CURSOR_VERSION and parts:
            return [base64.b64decode(part, b"-_", validate=True) for part in parts]
    except (binascii.Error, ValueError):
        pass
    raise InvalidInputError("that is not a subscription's cursor; pass None for a full copy")


class Subscription:
    """Made by `Client.subscribe`. Iterate or `poll` from one thread; `close` from any."""

    def __init__(
        self, connection: Connection, request: rpc.SubscribeRequest, cursor: str | None
    ) -> None:
        self._connection = connection
        self._request = request
        self.snapshot = request.snapshot or None
        """The snapshot that it leads to, or None if it follows the live model."""
        self.follows_moves = True
        """If the model moves, a copy from the new fleet follows. Otherwise `poll` raises."""
        self._cursors = split_cursor(cursor)
        self._address: str | None = None
        self._threads: list[threading.Thread] = []
        self._lock = threading.Condition()  # guards the fields from here to `last_error`
        self._queue: deque[tuple[int, rpc.Event]] = deque()
        self._open: dict[int, Endpoint] = {}
        self._heard: set[int] = set()
        self._closed = False
        self._failure: PSError | None = None
        self._log_throttle = Throttle()
        self.errors = 0
        """How often a shard could not be reached, or its stream broke."""
        self.last_error: str | None = None
        self.placement: Placement | None = None
        """Known from the first event on. After a move, it changes before the next `Resynced`."""
        self._decoded: deque[tuple[Event, bytes | None]] = deque()
        self._decoded_shard = 0
        self._positions: dict[int, rpc.Position] = {}
        self._spawn(self._start, "ps-subscribe")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        event = self.poll(None)
        if event is None:
            raise StopIteration
        return event

    @property
    def cursor(self) -> str | None:
        """Resumes after the last event handed out, or repeats a few. Opaque."""
        return join_cursor(self._cursors) if any(self._cursors) else None

    @property
    def connected(self) -> bool:
        """True while it has a working stream from every shard."""
        return self.placement is not None and len(self._heard) == len(self.placement)

    def poll(self, timeout: float | None = 0) -> Event | None:
        """The next event, or None if none comes in time or the subscription is closed."""
        timeout = wait_limit(timeout)
        while not self._decoded:
            try:
                if (taken := self._take(timeout)) is None:
                    return None
            except MovedError:
                if not self.follows_moves:
                    raise
                self._start_over()
                continue
            self._decoded_shard, message = taken
            *rest, last = self._decode(self._decoded_shard, message)
            self._decoded.extend([*((event, None) for event in rest), (last, message.cursor)])
        event, cursor = self._decoded.popleft()
        if cursor:
            self._cursors[self._decoded_shard] = cursor
        return event

    def close(self) -> None:
        with self._lock:
            self._closed = True
            endpoints = list(self._open.values())
            self._lock.notify_all()
        for endpoint in endpoints:
            endpoint.close()

    def _take(self, timeout: float | None) -> tuple[int, rpc.Event] | None:
        with self._lock:
            self._lock.wait_for(lambda: self._queue or self._closed or self._failure, timeout)
            if self._failure and not self._queue:
                raise self._failure
            if self._closed or not self._queue:
                return None
            self._lock.notify_all()
            return self._queue.popleft()

    def _start_over(self) -> None:
        """Subscribe on the new fleet, once the threads that followed the old fleet have ended."""
        with self._lock:
            endpoints = list(self._open.values())
        for endpoint in endpoints:
            endpoint.close()
        while self._threads:
            self._threads.pop(0).join()
        with self._lock:
            self._failure, self._address = None, None
            self._positions.clear()
        self._spawn(self._start, "ps-subscribe")

    def _decode(self, shard: int, message: rpc.Event) -> Iterator[Event]:
        kind = message.WhichOneof("event")
        if kind in ("resynced", "copy_started"):
            self._positions.pop(shard, None)
        if kind == "changes":
            for entry in message.changes.entries:
                encoding = wire.decode_encoding(entry.encoding)
                yield events.Changes(entry.table, wire.decode_rows(entry.rows), encoding, shard)
        elif kind == "resynced":
            start = message.resynced
            yield events.Resynced(tuple(start.tables), shard, _reason(start), start.complete)
        elif kind == "copy_started":
            table = wire.decode_table(message.copy_started.table)
            yield events.CopyStarted(table, shard, _reason(message.copy_started))
        elif kind == "copy_finished":
            end = message.copy_finished
            yield events.CopyFinished(end.table, shard, end.complete)
        elif kind == "table_changed":
            yield events.TableChanged(wire.decode_table(message.table_changed), shard)
        elif kind == "table_dropped":
            yield events.TableDropped(message.table_dropped.table, shard)
        else:  # a position, or some newer server's event that we may pass over
            if kind == "position":
                self._positions[shard] = message.position
            unheard = rpc.Position(loading=True, time=time.time())
            parts = [self._positions.get(index, unheard) for index in range(len(self._cursors))]
            yield events.Position(
                Progress.of_shards(wire.decode_progress(part.progress) for part in parts),
                any(part.loading for part in parts),
                min(part.time for part in parts),
            )

    # On background threads.

    @property
    def _has_ended(self) -> bool:
        return self._closed or self._failure is not None

    def _start(self) -> None:
        pauses = backoff()
        while True:
            try:
                fleet = self._connection.discover(_DISCOVERY_SECONDS)
                break
            except PSError as error:
                if not self._may_retry(error, next(pauses)):
                    return
        fleet.close()  # each stream makes its own connections
        if len(self._cursors) != len(fleet.shards):
            # Another fleet's cursor, which tells each shard that it lacks the subscriber's history.
            self._cursors = [max(self._cursors, default=b"")] * len(fleet.shards)
        self.placement, self._address = fleet.placement, fleet.address
        for index, shard in enumerate(fleet.shards):
            follow = partial(self._follow, index, shard, self._cursors[index])
            self._spawn(follow, f"ps-subscribe-{index}")

    def _spawn(self, work: Callable[[], None], name: str) -> None:
        """If the thread meets an unforeseen error, the reader gets it instead of waiting on."""

        def run() -> None:
            try:
                work()
            except Exception as cause:
                error = PSError(f"the subscription failed: {cause!r}")
                error.__cause__ = cause
                self._may_retry(error, 0)

        thread = threading.Thread(target=run, name=name, daemon=True)
        thread.start()
        self._threads.append(thread)

    def _follow(self, index: int, shard: Endpoint, cursor: bytes) -> None:
        request = rpc.SubscribeRequest()
        request.CopyFrom(self._request)
        request.cursor = cursor
        pauses = backoff()
        while True:
            error: PSError = UnavailableError(f"{shard.name} ended the subscription")
            try:
                for message in self._call(index, shard, request):
                    with self._lock:
                        self._heard.add(index)
                        self._lock.wait_for(
                            lambda: len(self._queue) < _QUEUED_MESSAGES or self._has_ended
                        )
                        if self._has_ended:
                            break
                        self._queue.append((index, message))
                        self._lock.notify_all()
                    request.cursor, request.copy = message.cursor, False
                    if message.HasField("position") and not message.position.loading:
                        pauses = backoff()
            except grpc.RpcError as failure:
                error = shard.translate(failure)
            except PSError as failure:
                error = failure
            with self._lock:
                self._heard.discard(index)
                endpoint = self._open.pop(index, None)
            if endpoint:
                endpoint.close()
            if not self._may_retry(error, next(pauses)):
                return

    def _call(self, index: int, shard: Endpoint, request: rpc.SubscribeRequest) -> Any:
        with self._lock:  # so that `close` either finds the call or forestalls it
            if self._has_ended:
                return ()
            endpoint = self._open[index] = shard.reconnected()
            return endpoint.stub.Subscribe(request, metadata=endpoint.metadata)

    def _may_retry(self, error: PSError, pause: float) -> bool:
        with self._lock:
            if self._has_ended:
                return False
            if self._address not in (None, address := self._connection.location.address):
                self._failure = MovedError(f"the model is now followed at {address}", address)
                self._lock.notify_all()
                return False
            self.errors += 1
            self.last_error = str(error)
            if not error.transient:
                self._failure = error
                self._lock.notify_all()
            elif self._log_throttle.allows():
                logger.warning("%s (the subscription resumes once that passes)", error)
            return not self._lock.wait_for(lambda: self._has_ended, pause)


def _reason(message: rpc.Resynced | rpc.CopyStarted) -> Any:
    return rpc.CopyReason.Name(message.reason).removeprefix("COPY_REASON_").lower()
