"""`Cutter`: takes this rank's cuts, and sees each through to a snapshot or a failure.

The caller's thread copies the rows. A thread for each cut then waits for the shards, lets old
snapshots expire, and ends the future, so that a callback may use the writer.
"""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Future
from copy import copy

import numpy as np

from ps_client.connection import Connection
from ps_client.exits import uninterrupted
from ps_client.snapshots import operations
from ps_client.snapshots.operations import SnapshotInfo
from ps_client.writer.cut import Cut
from ps_client.writer.reads import Read, read_all, split
from ps_client.writer.sender import Sender
from ps_client.writer.shard_queue import Copy
from ps_client.writer.state import WriterState
from ps_client.writer.tables import Lane
from ps_core import limits
from ps_core.arrays import MAX_ID, Ids, distinct
from ps_core.errors import NotReadyError, PSError, UnavailableError
from ps_core.logs import Throttle
from ps_core.units import format_size

logger = logging.getLogger(__package__)

_READ_BYTES = 8 * limits.MIB
_FULL_SEND_BYTES = 64 * limits.MIB
"""The most that a cut copies of full sends. Finding that there is more must not take long."""
_OUTAGE_SECONDS = 60.0


class Cutter:
    def __init__(self, state: WriterState, sender: Sender, connection: Connection) -> None:
        self._state = state
        self._sender = sender
        self._connection = connection
        self._current: Cut | None = None  # the writer's lock guards it
        self._warnings = Throttle()
        self._thread: threading.Thread | None = None

    def take(
        self, step: int, name: str | None, keep: int | None, refusal: PSError | None = None
    ) -> "Future[SnapshotInfo]":
        cut, future = Cut(step, name), Future[SnapshotInfo]()
        future.set_running_or_notify_cancel()  # other ranks count on it, so it cannot be cancelled
        try:
            if refusal:
                raise refusal
            edits, rows = self._copy()
            with uninterrupted(), self._state.lock:  # half a seal would lose rows
                self._seal(cut, edits, rows)
                self._thread = threading.Thread(
                    target=self._finish, args=(future, cut, keep), name="ps-cut", daemon=True
                )
                self._thread.start()
        except Exception as error:  # a source's, unless it is ours
            with self._state.lock:
                cut.fail(
                    error if isinstance(error, PSError) else PSError(f"reading rows: {error!r}")
                )
                for queue in self._state.queues:  # so that the other ranks need not wait
                    queue.declined = cut
                self._state.lock.notify_all()
            self._fail(future, cut)
        return future

    def join(self, timeout: float) -> None:
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join(timeout)

    # On the caller's thread

    def _copy(self) -> tuple[int, Copy]:
        """This changes nothing, and the links go on meanwhile."""
        state = self._state
        with state.lock:
            self._check_free()
            edits, unread, unsent_from = state.edits, self._unread(), self._unsent_from()
        for lane, ids in _rest_of_full_sends(unsent_from, min(_FULL_SEND_BYTES, state.bounds.cut)):
            unread[lane].append(ids)
        return edits, self._read(unread)

    def _seal(self, cut: Cut, edits: int, rows: Copy) -> None:
        state = self._state
        self._check_free()
        if state.edits != edits:
            raise NotReadyError("rows were marked, or lost by a shard, while it was being taken")
        self._current, state.settled = cut, True
        for queue in state.queues:
            queue.seal_cut(cut, state.flushes, rows)
        state.lock.notify_all()

    def _check_free(self) -> None:
        if error := self._state.fatal or self._state.loss:
            raise error
        if earlier := self._current or next((q.cut for q in self._state.queues if q.cut), None):
            raise NotReadyError(
                f"the snapshot of step {earlier.step} is still in flight; take snapshots less often"
            )

    def _unread(self) -> defaultdict[Lane, list[Ids]]:
        queues = self._state.queues
        dirty = (item for queue in queues for item in queue.backlog.dirty.items())
        self._check_size(sum(ids.at_least * lane.table.schema.row_bytes for lane, ids in dirty))
        unread = defaultdict(list)
        for queue in queues:
            for lane, ids in queue.unread():
                unread[lane].append(ids)
        return unread

    def _unsent_from(self) -> dict[Lane, int]:
        lowest: dict[Lane, int] = {}
        for queue in self._state.queues:
            for lane, first in queue.unsent_from().items():
                if lane.table in queue.repaired:
                    raise NotReadyError(
                        f"table {lane.table.schema.name!r} is still being compared with the "
                        "server's; flush first, or try again later"
                    )
                lowest[lane] = min(first, lowest.get(lane, first))
        return lowest

    def _read(self, unread: dict[Lane, list[Ids]]) -> Copy:
        ids = {p: distinct(np.concatenate(c)) if len(c) > 1 else c[0] for p, c in unread.items()}
        self._check_size(sum(len(ids[lane]) * lane.table.schema.row_bytes for lane in ids))

        def reads() -> Iterator[Read]:
            for lane in ids:
                yield from split(lane, ids[lane], _READ_BYTES // lane.table.schema.row_bytes)

        return [(read.lane, batch) for read, batch in read_all(reads())]

    def _check_size(self, size: int) -> None:
        if size > self._state.bounds.cut:
            raise NotReadyError(
                f"at least {format_size(size)} of changed rows are unsent, and cut_limit is "
                f"{format_size(self._state.bounds.cut)}; raise it, or try again once they have gone"
            )

    # On the cut's thread

    def _finish(self, future: "Future[SnapshotInfo]", cut: Cut, keep: int | None) -> None:
        state = self._state
        self._await_shards(cut)
        if keep is not None and not state.stopped:
            self._expire(keep)
        with state.lock:
            self._current = None
            state.snapshots += not cut.error
        if cut.error:
            self._fail(future, cut)
        else:
            future.set_result(
                operations.merge(
                    [cut.snapshots[i] for i in sorted(cut.snapshots)], len(cut.snapshots)
                )
            )

    def _await_shards(self, cut: Cut) -> None:
        state, reached_at = self._state, time.monotonic()

        def answered() -> bool:
            return all(queue.cut is not cut for queue in state.queues)

        with state.lock:
            while not state.lock.wait_for(lambda: answered() or state.stopped, 1):
                links = [link for link in self._sender.links if link.queue.cut is cut]
                if links and all(link.connected for link in links):
                    reached_at = time.monotonic()
                elif time.monotonic() - reached_at >= _OUTAGE_SECONDS:
                    cut.fail(UnavailableError(f"the server is away ({state.last_error})"))
                    return
            if not answered():
                cut.fail(state.fatal or PSError("the writer closed before the shards had taken it"))

    def _expire(self, keep: int) -> None:
        try:
            with self._connection.another() as connection:
                operations.expire(connection, keep)
        except PSError as error:
            logger.warning("old snapshots could not be deleted: %s", error)
            with self._state.lock:
                self._state.errors += 1
                self._state.last_error = error

    def _fail(self, future: "Future[SnapshotInfo]", cut: Cut) -> None:
        assert cut.error
        error = copy(cut.error)  # which may be the writer's own, and keeps its class and its ids
        error.args = (f"the snapshot of step {cut.step} failed: {cut.error}",)
        with self._state.lock:
            self._state.snapshot_failures += 1
        if self._warnings.allows():
            logger.warning("%s", error)
        future.set_exception(error)


def _rest_of_full_sends(starts: dict[Lane, int], room: int) -> Iterator[tuple[Lane, Ids]]:
    for lane, first in starts.items():
        assert lane.source
        row_bytes = lane.table.schema.row_bytes
        ids = lane.source.ids_from(min(first, MAX_ID), room // row_bytes + 1)
        if (room := room - len(ids) * row_bytes) < 0:
            raise NotReadyError(
                f"table {lane.table.schema.name!r} is still being sent in full; flush first, or "
                "try again later"
            )
        yield lane, ids
