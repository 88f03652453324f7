"""`Cutter`: takes this rank's cuts, and sees each through to a snapshot or a failure.

The caller's thread copies the rows. A thread for each cut then waits for the shards, lets old
snapshots expire, and ends the future, so that a callback may use the writer.
"""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from copy import copy

import numpy as np

from ps_client.exits import uninterrupted
from ps_client.snapshots.history import SnapshotInfo, merge_parts
from ps_client.writer.cut import Cut
from ps_client.writer.cut_rows import CutRows
from ps_client.writer.historian import Historian
from ps_client.writer.reads import LaneRead, read_all, split
from ps_client.writer.sender import Sender
from ps_client.writer.state import WriterState, unforeseen
from ps_client.writer.tables import Lane
from ps_core import limits
from ps_core.arrays import MAX_ID, NO_IDS, Ids, distinct, is_among
from ps_core.errors import NotReadyError, PSError, UnavailableError
from ps_core.logs import Throttle

logger = logging.getLogger(__package__)

_READ_BYTES = 8 * limits.MIB
_READ_SECONDS = 5.0
"""For how long a read is repeated. Its caller stands still, so little is likely to change."""
_OUTAGE_SECONDS = 60.0


class Cutter:
    def __init__(self, state: WriterState, sender: Sender, historian: Historian) -> None:
        self._state = state
        self._sender = sender
        self._historian = historian
        self._last = Cut(-1, None)
        self._current: Cut | None = None  # the writer's lock guards it
        self._warnings = Throttle()
        self._thread: threading.Thread | None = None

    def take(
        self, cut: Cut, keep: int | None, refusal: PSError | None = None
    ) -> "Future[SnapshotInfo]":
        future = Future[SnapshotInfo]()
        cut.repeats, self._last = self._last.repeats + (cut.step <= self._last.step), cut
        future.set_running_or_notify_cancel()  # other ranks count on it, so it cannot be cancelled
        try:
            if refusal:
                raise refusal
            revision, rows = self._copy()
            with uninterrupted(), self._state.lock:  # half a seal would lose rows
                self._seal(cut, revision, rows)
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

    def _copy(self) -> tuple[int, CutRows]:
        """This changes nothing, and the links go on meanwhile."""
        state = self._state
        with state.lock:
            self._check_free()
            self._sender.await_repairs()
            revision, unread, unsent_from = state.revision, self._unread(), self._unsent_from()
        rows, read_at = CutRows(state.bounds.cut, state.bounds.spill_dir), time.monotonic()

        def pause(error: PSError, seconds: float) -> None:
            if time.monotonic() > read_at + _READ_SECONDS:
                raise error
            time.sleep(seconds)

        for read, batch in read_all(_reads(unread, unsent_from), pause):
            rows.add(read.lane, batch)
            read_at = time.monotonic()
            state.note_work()
        return revision, rows

    def _seal(self, cut: Cut, revision: int, rows: CutRows) -> None:
        state = self._state
        self._check_free()
        if state.revision != revision:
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
                f"the snapshot of step {earlier.step} is still in progress; take them less often"
            )

    def _unread(self) -> defaultdict[Lane, list[Ids]]:
        unread = defaultdict(list)
        for queue in self._state.queues:
            for lane, ids in queue.unread():
                unread[lane].append(ids)
        return unread

    def _unsent_from(self) -> dict[Lane, int]:
        lowest: dict[Lane, int] = {}
        for queue in self._state.queues:
            for lane, first in queue.unsent_from().items():
                lowest[lane] = min(first, lowest.get(lane, first))
        return lowest

    # On the cut's thread

    def _finish(self, future: "Future[SnapshotInfo]", cut: Cut, keep: int | None) -> None:
        state = self._state
        try:
            self._await_shards(cut)
            if not cut.error:
                shards = sorted(cut.snapshots)
                snapshot = merge_parts([cut.snapshots[i] for i in shards], len(shards))
                state.last_snapshot = max(cut.snapshots.values(), key=lambda part: part.order)
        except Exception as error:  # the future must end, whatever happens here
            cut.fail(unforeseen(error))
        if not state.stopped:
            self._historian.after_cut(keep)
        with state.lock:
            self._current = None
            state.snapshots += not cut.error
        if cut.error:
            self._fail(future, cut)
        else:
            future.set_result(snapshot)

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

    def _fail(self, future: "Future[SnapshotInfo]", cut: Cut) -> None:
        assert cut.error
        error = copy(cut.error)  # which may be the writer's own, and keeps its class and its ids
        error.args = (f"the snapshot of step {cut.step} failed: {cut.error}",)
        with self._state.lock:
            self._state.snapshot_failures += 1
        if self._warnings.allows():
            logger.warning("%s", error)
        future.set_exception(error)


def _reads(unread: Mapping[Lane, list[Ids]], unsent_from: Mapping[Lane, int]) -> Iterator[LaneRead]:
    """The dirty ids of each lane, and then the other ids that its full send has yet to reach."""
    for lane in dict.fromkeys([*unread, *unsent_from]):
        assert lane.source
        count = min(max(_READ_BYTES // lane.table.schema.row_bytes, 1), limits.IDS_PER_CALL)
        chunks = unread.get(lane, [NO_IDS])
        dirty = distinct(np.concatenate(chunks)) if len(chunks) > 1 else chunks[0]
        yield from split(lane, dirty, count)
        first = unsent_from.get(lane)
        while first is not None and first <= MAX_ID:
            ids = lane.source.ids_from(first, count)
            first = int(ids[-1]) + 1 if len(ids) == count else None
            yield LaneRead(lane, ids[~is_among(ids, dirty)], first)
