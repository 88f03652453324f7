"""A writer's stream to one shard: connect, say Hello, keep batches in flight, and mend what breaks.

The link's own thread sends. Each connection has a second thread that takes acknowledgements. Both
change the link's fields only under the state's lock.
"""

import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable

import grpc

from ps_client.connection import Endpoint, backoff
from ps_client.sending.backlog import Backlog
from ps_client.sending.rounds import Outgoing, Rounds
from ps_client.sending.state import WriterState
from ps_client.sending.tables import HeldTable
from ps_core import limits, wire
from ps_core.errors import DataLostError, PSError, UnavailableError
from ps_core.schema import Progress
from ps_core.v1 import service_pb2 as rpc

logger = logging.getLogger("ps_client.writer")

_WINDOW_BYTES = 8 * limits.MIB
_WINDOW_BATCHES = 64
_HEARTBEAT_SECONDS = 1.0
_SWEEP_POLL_SECONDS = 0.02
_SILENCE_SECONDS = 10.0


class _Call:
    """One connection's Write call."""

    def __init__(self, shard: Endpoint) -> None:
        self.endpoint = shard.reconnected()
        self.requests: queue.SimpleQueue[rpc.WriteRequest | bytes | None] = queue.SimpleQueue()
        self.acks = self.endpoint.write(iter(self.requests.get, None))
        self.unanswered: deque[list[HeldTable]] = deque()
        """For each request without an Ack, the tables that it claims. The window bounds it."""
        self.heard_at = self.sent_at = time.monotonic()
        self.last_ack = rpc.Ack()
        self.error: PSError | None = None

    def close(self) -> None:
        self.requests.put(None)
        self.endpoint.close()


class Link:
    def __init__(
        self,
        state: WriterState,
        identity: rpc.Hello,
        index: int,
        shard: Endpoint,
        early: Backlog | None,
    ) -> None:
        self._state = state
        self._identity = identity
        self._shard = shard
        self.rounds = Rounds(state, index, early)
        self.in_flight: deque[Outgoing] = deque()
        self._sequence = 0
        self._acknowledged = 0
        self._delivered_flush = 0
        self._said_goodbye = False
        self.connected = False
        self.closed = False
        self.completed_flush = 0
        self.delivered_step: int | None = None
        self.progress = Progress()
        self.rows_sent = self.rows_deleted = self.bytes_sent = 0
        self.thread = threading.Thread(target=self._run, name=f"ps-writer-{index}", daemon=True)

    def _run(self) -> None:
        state, pauses = self._state, backoff()
        while not state.stopped and not self.closed:
            before = self._acknowledged
            try:
                self._converse()
            except PSError as error:
                state.report(error)
            except Exception as error:  # a source's, most likely
                logger.exception("streaming failed")
                state.report(PSError(f"streaming failed: {type(error).__name__}: {error}"))
            if self._acknowledged != before:
                pauses = backoff()
            with state.lock:
                self.connected = False
                state.lock.wait_for(lambda: state.stopped or self.closed, next(pauses))
        self.rounds.abandon()

    def _converse(self) -> None:
        call = _Call(self._shard)
        listener = threading.Thread(target=self._listen, args=(call,), name="ps-acks", daemon=True)
        listener.start()
        try:
            self._greet(call)
            for outgoing in list(self.in_flight):
                self._send(call, outgoing.request())
            while self._wait(call, self._has_work, heartbeats=True):
                self._send_next(call)
        finally:
            call.close()
            listener.join()

    def _greet(self, call: _Call) -> None:
        while True:
            self.rounds.take_claims()
            self._send_hello(call, self.rounds.loads)
            if not self._wait(call, lambda: not call.unanswered) or not call.last_ack.lost:
                break
            self._heal()
        self.connected = True

    def _heal(self) -> None:
        state = self._state
        logger.warning("%s has lost acknowledged batches", self._shard.name)
        with state.lock:
            state.errors += 1
            if lost := sorted(self.rounds.handed_over):
                tables = ", ".join(map(repr, lost[:5]))
                state.last_error = state.loss = DataLostError(
                    f"{self._shard.name} has lost acknowledged rows of {tables}, "
                    "and this writer kept no copy; write them again with a new writer"
                )
                logger.error("%s", state.loss)
            self._acknowledged = self._delivered_flush = self.completed_flush = 0
            self.delivered_step, self._said_goodbye = None, False
            # The batches in flight still go, but what they claimed about progress is untrue now.
            for outgoing in self.in_flight:
                outgoing.flush_number = 0
                for claim in ("step", "flushed", "close"):
                    outgoing.head.ClearField(claim)
        self.rounds.start_over()

    def _has_work(self) -> bool:
        in_flight = self.in_flight
        if self._said_goodbye or len(in_flight) >= _WINDOW_BATCHES:
            return False
        if sum(outgoing.nbytes for outgoing in in_flight) >= _WINDOW_BYTES:
            return False
        if in_flight and self.rounds.is_worth_waiting():
            return False  # until the acknowledgement, so that a batch's fixed cost is shared
        return self.rounds.is_due() or self._state.closing

    def _send_next(self, call: _Call) -> None:
        if self.rounds.is_due():
            if tables := self.rounds.begin():
                self._send_hello(call, tables)
            outgoing = self.rounds.next_batch()
        else:
            outgoing = Outgoing(rpc.Batch(close=True), time.monotonic())
            self._said_goodbye = True
        if outgoing:
            self._sequence += 1
            outgoing.head.sequence = self._sequence
            with self._state.lock:
                self.in_flight.append(outgoing)
            self._send(call, outgoing.request())

    def _send_hello(self, call: _Call, tables: Iterable[HeldTable]) -> None:
        request = rpc.WriteRequest(hello=self._identity)
        request.hello.epoch, request.hello.acknowledged = self._state.epoch, self._acknowledged
        for table in tables:
            request.hello.claims.add(
                schema=wire.encode_schema(table.schema),
                declare=table.declared,
                load=self.rounds.loads[table],
                held=table.granted,
            )
        self._send(call, request, list(tables))

    def _send(
        self, call: _Call, request: rpc.WriteRequest | bytes, claims: list[HeldTable] | None = None
    ) -> None:
        with self._state.lock:
            call.sent_at = time.monotonic()
            if not call.unanswered:
                call.heard_at = call.sent_at
            call.unanswered.append(claims or [])
        call.requests.put(request)

    def _wait(self, call: _Call, ready: Callable[[], bool], *, heartbeats: bool = False) -> bool:
        """Wait until `ready`. Returns False if the link is done, and raises if the call is."""
        state = self._state
        with state.lock:
            while not state.stopped and not self.closed:
                if call.error:
                    raise call.error
                if ready():
                    return True
                now = time.monotonic()
                if call.unanswered:
                    left = call.heard_at + _SILENCE_SECONDS - now
                    if left <= 0:
                        raise UnavailableError(f"{self._shard.name} has stopped answering")
                else:
                    sweeping = self.completed_flush < self._delivered_flush
                    left = (
                        call.sent_at
                        + (_SWEEP_POLL_SECONDS if sweeping else _HEARTBEAT_SECONDS)
                        - now
                    )
                    if left <= 0 and heartbeats:
                        self._send(call, rpc.WriteRequest(batch=rpc.Batch()))
                state.lock.wait(max(left, _SWEEP_POLL_SECONDS))
        return False

    def _listen(self, call: _Call) -> None:
        error: PSError = UnavailableError(f"{self._shard.name} ended the stream")
        try:
            for ack in call.acks:
                with self._state.lock:
                    self._accept(call, ack)
                    self._state.lock.notify_all()
        except grpc.RpcError as failure:
            error = call.endpoint.translate(failure)
        finally:
            with self._state.lock:
                call.error = error
                self._state.lock.notify_all()

    def _accept(self, call: _Call, ack: rpc.Ack) -> None:
        call.heard_at, call.last_ack = time.monotonic(), ack
        claimed = call.unanswered.popleft()
        if ack.lost:
            return
        for table in claimed:
            table.granted = True
        self._acknowledged = max(self._acknowledged, ack.sequence)
        self.progress = wire.decode_progress(ack.progress)
        self._state.epoch = max(self._state.epoch, ack.progress.epoch)
        while self.in_flight and self.in_flight[0].head.sequence <= ack.sequence:
            done = self.in_flight.popleft()
            self.rows_sent += done.rows
            self.rows_deleted += done.deleted
            self.bytes_sent += done.nbytes
            self._delivered_flush = max(self._delivered_flush, done.flush_number)
            self.closed |= done.head.close
            if done.head.HasField("step"):
                self.delivered_step = done.head.step
        if not ack.sweeping:
            self.completed_flush = self._delivered_flush
