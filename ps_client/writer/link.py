"""A writer's stream to one shard: connect, say Hello, keep batches in flight, and mend what breaks.

The link's thread does all of it but the `_on_*` methods, which take acknowledgements on the call's
thread. Both change the link's fields only under the writer's lock.
"""

import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

from ps_client.connection import Endpoint
from ps_client.writer.batcher import Batcher, Outgoing
from ps_client.writer.call import WriteCall
from ps_client.writer.rate import RateLimit
from ps_client.writer.state import WriterState, unforeseen
from ps_client.writer.tables import PIECE_BYTES, HeldTable
from ps_core import wire
from ps_core.backoff import backoff
from ps_core.errors import (
    ConflictError,
    DataLostError,
    ExhaustedError,
    FencedError,
    MovedError,
    NotReadyError,
    PSError,
    UnavailableError,
)
from ps_core.placement import BUCKETS
from ps_core.schema import Progress
from ps_core.v1 import service_pb2 as rpc

logger = logging.getLogger(__package__)

_WINDOW_BATCHES = 64
_MAX_RANKS_WITH_SIDE_CALLS = 8
"""More ranks than this fill a long link with their streams alone."""
_HEARTBEAT_SECONDS = 1.0
_SWEEP_POLL_SECONDS = 0.02
_SILENCE_SECONDS = 10.0


class _Done(Exception):
    """The writer has stopped, its model has moved, or the shard has acknowledged its last batch."""


class Link:
    def __init__(
        self, state: WriterState, identity: rpc.Hello, shard: Endpoint, lower: Sequence["Link"]
    ) -> None:
        """`lower` are the links to the shards before this one."""
        self._state = state
        self._identity = identity
        self._lower = lower
        self.shard = shard
        self.queue = state.queues[len(lower)]
        rate, share = state.bounds.bytes_per_second, state.placement.buckets[len(lower)] / BUCKETS
        self.rate = RateLimit(rate and rate * share)
        self._batcher = Batcher(state, self.queue, self.rate.batch_bytes)
        self.thread = state.thread(self._run, f"ps-writer-{len(lower)}")

        # The connection.
        self.call: WriteCall | None = None
        self.connected = False
        self.error: PSError | None = None
        """What ended the last call, unless the shard has accepted a Hello since."""
        self.claiming = False
        """The shard has yet to accept a Hello with new tables or loads."""
        self.reading = False
        self._searched_at = 0.0

        # What has been sent.
        self.in_flight: deque[Outgoing] = deque()
        self._sequence = 0
        self._numbered_at = time.monotonic()
        self._said_goodbye = False
        self._origin_taken = 0

        # What the shard has said.
        self._acknowledged = self._written = 0
        self._lost: rpc.Ack | None = None
        self._keyed_tables: Sequence[str] = ()
        """The tables that have text keys. A shard that has been wiped learns of them from us."""
        self._delivered_flush = 0
        self.completed_flush = 0
        """Delivered, and with nothing left to sweep."""
        self.sweeping = False
        self.closed = False
        self.delivered_step: int | None = None
        self.progress = Progress()
        self.delivered_at = 0.0
        self.rows_sent = self.rows_deleted = self.bytes_sent = 0

    @property
    def has_changes(self) -> bool:
        in_flight = any(outgoing.changes for outgoing in self.in_flight)
        return self.claiming or self.reading or in_flight or self.queue.has_changes

    @property
    def advanced_at(self) -> float:
        """When this link last got further. Time-outs count from then."""
        # The shard itself fails a sweep or a write-back that is stuck, or a cut whose ranks are.
        shard_works = self.sweeping or (self.in_flight and self.in_flight[0].holds_stream)
        if self.connected and shard_works:
            return time.monotonic()
        return max(self.delivered_at, self._searched_at)

    @property
    def read_error(self) -> PSError | None:
        return self._batcher.read_error

    @property
    def may_claim(self) -> bool:
        """Runs that race must meet on one shard, or each could win some and fence the other."""
        if all(isinstance(link.error, UnavailableError) for link in self._lower):
            return True
        return self._state.joined and all(table.granted for table in self.queue.loads)

    @property
    def _is_over(self) -> bool:
        return self._state.stopped or self._state.moved or self.closed

    def _run(self) -> None:
        state, pauses = self._state, backoff()
        while not self._is_over:
            before, error = self._acknowledged, None
            try:
                self._stream()
            except _Done:
                pass
            except PSError as failure:
                error = failure
            except Exception as failure:
                error = unforeseen(failure)
            if self._acknowledged != before:
                pauses = backoff()
            with state.lock:
                self.call, self.connected, self.error = None, False, error
                if isinstance(error, FencedError | MovedError) and state.closing:
                    self.closed = True  # the next run, or the mover, has taken what we had
                elif isinstance(error, MovedError):
                    state.moved, self.error = True, None
                elif error:
                    state.report(error)
                state.lock.notify_all()
                state.lock.wait_for(lambda: self._is_over, next(pauses))
        self._batcher.abandon()

    def _stream(self) -> None:
        with self._state.lock:
            self._take_claims()
            self._prompt_lower_links()
            self._state.lock.wait_for(lambda: self._is_over or self.may_claim)
            if self._is_over:
                raise _Done
        # Side calls count towards --max-writers, so they are left out after that has refused one.
        has_room = not isinstance(self.error, ExhaustedError)
        ranks = self._identity.world_size
        side_calls = has_room and ranks <= _MAX_RANKS_WITH_SIDE_CALLS
        call = self.call = WriteCall(self.shard, self._state.lock, ranks, side_calls=side_calls)
        try:
            self._greet(call)
            with self._state.lock:
                unacknowledged = list(self.in_flight)
            for outgoing in unacknowledged:
                self._send_batch(call, outgoing)
            while True:
                self._wait(call, partial(self._has_work, call))
                self._send_next(call)
        finally:
            call.close()

    # Claims

    def _take_claims(self) -> None:
        if not self.queue.cut:
            self.queue.begin_claims()

    def _prompt_lower_links(self) -> None:
        if not self.may_claim:
            for link in self._lower:  # those of a paced writer might not ask before its next step
                link.queue.due |= bool(link.queue.to_claim)
            self._state.lock.notify_all()

    def _greet(self, call: WriteCall) -> None:
        while True:
            with self._state.lock:
                self._batcher.reset()
                self._take_claims()
                self._say_hello(call, every_table=True)
                if not self._lost:
                    return
                self._heal(self._lost)

    def _say_hello(self, call: WriteCall, *, every_table: bool) -> None:
        """Needs the lock, and lets go of it while it waits for the answer."""
        state, queue = self._state, self.queue
        request = rpc.WriteRequest(hello=self._identity)
        self._prompt_lower_links()
        self._wait(call, lambda: self.may_claim)
        tables = list(queue.loads if every_table else queue.unannounced)
        self.claiming, queue.unannounced = self.claiming or bool(queue.unannounced), {}
        hello = request.hello
        hello.protocol = wire.PROTOCOL
        if state.origin:
            hello.origin.CopyFrom(state.origin)
            if state.origin.number == self._origin_taken:
                hello.origin.repeated, hello.origin.preserve = True, False
                if last := state.last_snapshot:
                    place = rpc.Snapshot(token=last.token, lineage=last.lineage, order=last.order)
                    hello.origin.snapshot.CopyFrom(place)
        hello.epoch, hello.acknowledged = state.epoch, self._acknowledged
        keyed = set(self._keyed_tables)
        for table in tables:
            hello.claims.add(
                schema=wire.encode_schema(table.schema),
                declare=table.declared,
                load=queue.loads[table],
                held=table.granted,
                repair=table in queue.repaired,
                has_every_row=table.has_every_row,
                has_keys=table.schema.name in keyed,
            )
        call.send(request, partial(self._on_hello_ack, tables, hello.origin.number))
        self._wait(call, lambda: not call.expects_answer)

    def _heal(self, lost: rpc.Ack) -> None:
        """Send again all that can be read again, or of that only what differs."""
        state, queue, name = self._state, self.queue, self.shard.name
        logger.warning("%s has lost acknowledged batches", name)
        state.errors += 1
        if gone := sorted(self._batcher.handed_over):
            state.last_error = state.loss = DataLostError(
                f"{name} has lost acknowledged rows of {', '.join(map(repr, gone[:5]))}, "
                "and this writer kept no copy; write those tables again with a new writer and "
                "declare(replace=True)"
            )
            logger.error("%s", state.loss)
        self._acknowledged = self._delivered_flush = self.completed_flush = 0
        self._lost, self.delivered_step, self._said_goodbye = None, None, False
        queue.drop_cut(NotReadyError(f"{name} has lost data, which is being sent again"))
        # The batches in flight still go, but what they said about progress is untrue now.
        for outgoing in self.in_flight:
            outgoing.report = outgoing.cut = None
            for field in ("step", "flushed", "close", "cut"):
                outgoing.head.ClearField(field)
        queue.repaired = {table for table in queue.loads if table.schema.name in lost.repairable}
        for table in queue.loads:
            if table.sources:
                queue.load(table, at_once=True)
            else:
                queue.repaired.discard(table)
        queue.due = True
        state.revision += 1

    # Batches

    def _has_work(self, call: WriteCall) -> bool:
        queue, in_flight = self.queue, self.in_flight
        if self._said_goodbye or (in_flight and in_flight[-1].holds_stream) or self.rate.delay:
            return False
        if len(in_flight) >= _WINDOW_BATCHES or sum(o.nbytes for o in in_flight) >= call.window:
            return False
        if queue.rounds or queue.full_sends or queue.declined or self._owes_sign_of_work():
            return True
        if in_flight and queue.backlog.memory < PIECE_BYTES and not queue.backlog.dirty_count:
            return False  # until the acknowledgement, so that a batch's fixed cost is shared
        return self._round_is_due() or self._state.closing

    def _owes_sign_of_work(self) -> bool:
        """An empty batch tells a shard that waits for this rank's marker that it is not stuck."""
        return not self.in_flight and self._state.worked_at > self._numbered_at + _HEARTBEAT_SECONDS

    def _round_is_due(self) -> bool:
        return self.queue.due or (self.queue.report_skipped and self._may_resend())

    def _may_resend(self) -> bool:
        """Not until the last full send is whole on the shard: the next would restart its sweep."""
        ending = any(outgoing.ends_load for outgoing in self.in_flight)
        return not (self.queue.full_sends or self.queue.report or ending or self.sweeping)

    def _send_next(self, call: WriteCall) -> None:
        state, queue, outgoing = self._state, self.queue, None
        with state.lock:
            if queue.declined and not queue.cut:
                outgoing, queue.declined = Outgoing(rpc.Batch(cut=queue.declined.marker())), None
            elif not queue.rounds and not self._batcher.owes_full_send and self._round_is_due():
                state.seal(queue, resend=self._may_resend())
            elif not queue.rounds and not queue.full_sends and state.closing:
                outgoing, self._said_goodbye = Outgoing(rpc.Batch(close=True)), True
            while queue.unannounced:
                self._say_hello(call, every_table=False)
            self._batcher.begin()
            if repairs := [] if outgoing else self._batcher.idle_repairs():
                # A batch in flight could yet change a row that we find to be equal.
                self._wait(call, lambda: not self.in_flight)
            self.reading = outgoing is None
        try:
            if repairs:
                self._batcher.search(repairs, call.endpoint, self._identity.model)
                self._searched_at = time.monotonic()
            outgoing = outgoing or self._batcher.next_batch(self._sequence + 1)
        finally:
            with state.lock:
                self.reading = False
                if not outgoing and self._owes_sign_of_work():
                    outgoing = Outgoing()
                if outgoing:
                    self._sequence, self._numbered_at = self._sequence + 1, time.monotonic()
                    outgoing.head.sequence = self._sequence
                    self.in_flight.append(outgoing)
        if outgoing:
            size = self._send_batch(call, outgoing)
            self.rate.spend(size if outgoing.changes else 0)

    def _send_batch(self, call: WriteCall, outgoing: Outgoing) -> int:
        """Returns the size of the request."""
        request, is_marker = outgoing.request(), outgoing.head.HasField("cut")
        call.send(request, partial(self._on_batch_ack, outgoing), bulk=not is_marker)
        return len(request)

    def _wait(self, call: WriteCall, ready: Callable[[], object]) -> None:
        """Keep the lease alive until `ready`. Raises if the call has ended, or the link has."""
        state = self._state
        with state.lock:
            while not self._is_over:
                if call.error:
                    raise call.error
                delay, done, now = self.rate.delay, ready(), time.monotonic()
                if call.expects_answer:
                    if (left := call.heard_at + _SILENCE_SECONDS - now) <= 0:
                        raise UnavailableError(f"{self.shard.name} has stopped answering")
                else:
                    # Even a link that has work may need one: a repair can find nothing for long.
                    polling = self.completed_flush < self._delivered_flush and not done
                    pause = _SWEEP_POLL_SECONDS if polling else _HEARTBEAT_SECONDS
                    if (left := call.sent_at + pause - now) <= 0 and self.connected:
                        call.send(rpc.WriteRequest(batch=rpc.Batch()), self._on_ack)
                if done:
                    return
                state.lock.wait(min(max(left, _SWEEP_POLL_SECONDS), delay or _SILENCE_SECONDS))
        raise _Done

    # Acknowledgements

    def _on_hello_ack(self, tables: list[HeldTable], origin: int, ack: rpc.Ack) -> None:
        if ack.lost:
            self._lost = ack
            return
        for table in tables:
            table.granted, self._origin_taken = True, origin
        # Under a limit on the rate, the shard has time to compact, and fresh rows would wait long.
        filling = set(() if self._state.bounds.bytes_per_second else ack.filling)
        self.queue.filling -= set(tables)
        self.queue.filling |= {table for table in tables if table.schema.name in filling}
        if not self._state.joined:  # the other shards must get the epoch that has won here
            self._state.epoch, self._state.joined = ack.progress.epoch or self._state.epoch, True
        self.connected, self.error, self.claiming = True, None, False
        self._on_ack(ack)

    def _on_batch_ack(self, outgoing: Outgoing, ack: rpc.Ack) -> None:
        if cut := outgoing.cut:
            if ack.HasField("snapshot"):
                cut.snapshots[self.queue.shard] = ack.snapshot
            elif ack.rank_absent:
                cut.fail(ConflictError(f"{ack.cut_failure}; every rank must ask for each snapshot"))
            else:
                cut.fail(NotReadyError(ack.cut_failure))
            outgoing.cut = None
            if self.queue.cut is cut:
                self.queue.cut = None
        self._on_ack(ack)

    def _on_ack(self, ack: rpc.Ack) -> None:
        self._acknowledged = max(self._acknowledged, ack.sequence)
        self.progress, self.sweeping = wire.decode_progress(ack.progress), ack.sweeping
        self._state.epoch = max(self._state.epoch, ack.progress.epoch)
        self._keyed_tables = ack.keyed_tables
        if ack.written != self._written:
            self._written = ack.written
            for send in self.queue.full_sends.values():
                send.note_written(ack.written)
        # Only a marker's own acknowledgement says what became of its cut.
        in_flight = self.in_flight
        while in_flight and in_flight[0].head.sequence <= ack.sequence and not in_flight[0].cut:
            done = in_flight.popleft()
            if done.changes or done.report:
                self.delivered_at = time.monotonic()
            self.rows_sent += done.rows
            self.rows_deleted += done.deleted
            self.bytes_sent += done.nbytes
            self.closed |= done.head.close
            if done.report:
                self._delivered_flush = max(self._delivered_flush, done.report.flush)
            if done.head.HasField("step"):
                self.delivered_step = done.head.step
        if not ack.sweeping:
            self.completed_flush = self._delivered_flush
