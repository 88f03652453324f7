"""`Status`: how far a follower has come and how it fares, for other threads to ask and await."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection

from ps_client import Client, SnapshotInfo, Subscription
from ps_client.connection import wait_limit
from ps_client.events import CopyFinished, CopyStarted, Resynced, TableDropped
from ps_core.batch import RowBatch
from ps_core.errors import PSError, UnavailableError
from ps_core.logs import Throttle
from ps_core.quantize import Encoding
from ps_core.schema import Progress
from serving_hooks.follower.event_groups import EventGroup
from serving_hooks.follower.sink import Request
from serving_hooks.follower.stats import COUNTERS, FollowerStats

_log = logging.getLogger(__name__)

_REPEAT_SECONDS = 60.0


class Status:
    """The follower's thread reports to it. Any thread may read it, count errors, or stop it."""

    def __init__(self, client: Client, name: str) -> None:
        self.name = name
        self.ready = False
        self.progress = Progress()
        self.snapshot: str | None = None
        self.switching_to: str | None = None
        self.waiting_for = "it is starting"
        """Why it has no subscription to what it should follow, if so."""
        self.error: PSError | None = None
        self.stopping = threading.Event()
        self._client = client
        self._changed = threading.Condition()
        self._subscriptions: list[Subscription] = []
        self._tables: Collection[str] | None = None
        self._copying: set[tuple[str, int]] = set()
        self._copied: set[tuple[str, int]] = set()
        self._required: Collection[str] = ()
        self._resumed = False
        """The sink has had a full copy, and needs another only from the shards in `_resynced`."""
        self._resynced: set[int] = set()
        self._latest = Progress()
        self._time: float | None = None
        self._counts: Counter[str] = Counter()
        self._last_error = ""
        self._throttle = Throttle(_REPEAT_SECONDS)
        self._ended = False

    def opened(
        self,
        subscription: Subscription,
        request: Request,
        required: bool,
        snapshot: SnapshotInfo | None,
    ) -> None:
        """To be ready, the follower needs a copy of each table if `required`, or else any run."""
        with self._changed:
            self._subscriptions.append(subscription)
            self._tables, self.waiting_for = request.tables, ""
            self._required = request.tables if required and request.tables else ()
            self._resumed, self._resynced = request.cursor is not None, set()
            self.switching_to = snapshot.name if snapshot else None

    def closed(self, subscription: Subscription) -> None:
        with self._changed:
            self._subscriptions.remove(subscription)
            self._counts["errors"] += subscription.errors
            self._copying.clear()

    def count_rows(self, batch: RowBatch) -> None:
        with self._changed:
            self._counts["rows_applied"] += len(batch)
            self._counts["rows_deleted"] += len(batch.deleted)
            self._counts["bytes_received"] += batch.nbytes

    def applied(self, group: EventGroup) -> None:
        with self._changed:
            for changes in group.changes:
                self.count_rows(changes.batch)
            if group.position and self.switching_to is None:
                self._time = group.position.time
                if group.caught_up:
                    self.ready = self.ready or self._has_full_copy(group.position.progress)
                    if self.ready:
                        self.progress = group.position.progress
                    self._changed.notify_all()
            match group.boundary:
                case Resynced(shard=shard):
                    self._resynced.add(shard)
                    self._copying = {copy for copy in self._copying if copy[1] != shard}
                case CopyStarted(table=table, shard=shard):
                    self._counts["table_copies"] += 1
                    self._copying.add((table.name, shard))
                case CopyFinished(table=name, shard=shard, complete=complete):
                    self._copying.discard((name, shard))
                    if complete and self._required:
                        self._copied.add((name, shard))
                case TableDropped(table=name, shard=shard):
                    self._copying.discard((name, shard))

    def _has_full_copy(self, progress: Progress) -> bool:
        if not self._required:
            return progress.epoch > 0
        placement = self._subscriptions[-1].placement or ()
        shards = self._resynced if self._resumed else range(len(placement))
        return all((name, shard) in self._copied for name in self._required for shard in shards)

    def serve(self, snapshot: SnapshotInfo) -> None:
        """Called at the moment from which the sink's readers see this snapshot."""
        with self._changed:
            self._counts["switches"] += snapshot.name != self.snapshot
            self.snapshot, self.progress = snapshot.name, snapshot.progress
            self._changed.notify_all()

    def arrived(self, at: float, progress: Progress) -> None:
        """The sink has all of a snapshot, which was the one to have at the time `at`."""
        with self._changed:
            self.ready, self._time, self.progress = True, at, progress
            self._changed.notify_all()

    def reset(self) -> None:
        """The sink has lost what it held."""
        with self._changed:
            self.ready, self.progress, self.snapshot, self._time = False, Progress(), None, None
            self._copied.clear()

    def end_switch(self) -> None:
        with self._changed:
            self.switching_to = None
            self._changed.notify_all()

    def confirm(self, heard_at: float | None) -> None:
        """It serves the snapshot that it should."""
        with self._changed:
            self.waiting_for, self._time = "", heard_at or self._time

    def ask_server(self, patience: float = 0) -> Progress:
        """The server's progress or, if it is down, the last that is known of it."""
        deadline = time.monotonic() + patience
        while True:
            try:
                self._latest = latest = self._client.progress(self._tables)
                return latest  # the lag's thread may already have stored an older answer
            except PSError as error:  # the subscription counts and reports the same outage
                _log.debug("%s could not ask for the server's step: %s", self.name, error)
                slow = isinstance(error, UnavailableError) and self.stats().connected
                if not slow or time.monotonic() >= deadline:
                    return self._latest

    def count_error(self, error: BaseException | str, **more: int) -> None:
        """Count a failure that following survives, and add `more` to the stats of those names."""
        message = str(error)
        with self._changed:
            self._counts.update(more, errors=1)
            self._last_error = message
            self._changed.notify_all()
        if self._throttle.allows(message):
            _log.warning("%s: %s", self.name, message)

    def count_overflow(self, table: str, encoding: Encoding, rows: int) -> None:
        if rows:
            served = "clamped" if encoding == "float16" else "served as zeros"
            self.count_error(
                f"table {table!r} has rows whose values are too large for {encoding}, and they "
                f"are {served}; check whether training has diverged",
                rows_overflowed=rows,
            )

    def end(self, error: PSError | None = None) -> None:
        with self._changed:
            if error:
                self.error, self._last_error = error, str(error)
                self._counts["errors"] += 1
            self._ended = True
            self._changed.notify_all()

    def after_fork(self, error: PSError) -> None:
        """In the child, which has none of the threads that follow or may be holding a lock."""
        self._changed, self.stopping = threading.Condition(), threading.Event()
        self._subscriptions, self.ready = [], False
        self.stopping.set()
        self.end(error)

    def wait(self, reached: Callable[[], bool], timeout: float) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._ended or reached(), wait_limit(timeout))
            if self.error:
                raise self.error
            return reached()

    def explain(self) -> str:
        """What the follower is doing, as a clause for a timeout's message or for the stats."""
        with self._changed:
            if self.stopping.is_set():
                return str(self.error or "it is closed")
            if self.waiting_for:
                return self.waiting_for
            if outage := self._outage():
                return outage
            if not self._connected():
                return f"it cannot reach {self._client.address}"
            if self.switching_to is not None:
                return f"it is fetching snapshot {self.switching_to!r}"
            if self._copying or not self.ready:
                return "it is taking a full copy, which ends once the trainer has sent all rows"
            if self.snapshot is not None:
                return f"it serves snapshot {self.snapshot!r}, of step {self.progress.step}"
            return f"it is at step {self.progress.step} of run {self.progress.run!r}"

    def _connected(self) -> bool:
        return any(subscription.connected for subscription in self._subscriptions)

    def _outage(self) -> str:
        """Why a shard gives a subscription nothing: it is down, say, or has lost history."""
        errors = (each.last_error for each in self._subscriptions if not each.connected)
        return next(filter(None, errors), "")

    def stats(self, **more: float) -> FollowerStats:
        with self._changed:
            ours, latest = self.progress, self._latest
            is_waiting = self.waiting_for or self._outage() or not self.ready
            lag_steps = None
            if ours.step is not None and self.snapshot is None and ours.epoch >= latest.epoch:
                behind = (latest.step or 0) - ours.step if ours.epoch == latest.epoch else 0
                lag_steps = max(0, behind)
            counts = self._counts + Counter(errors=sum(s.errors for s in self._subscriptions))
            return FollowerStats(
                model=self._client.model,
                name=self.name,
                ready=self.ready,
                connected=self._connected(),
                copying=bool(self._copying),
                run=ours.run,
                step=ours.step,
                lag_steps=lag_steps,
                lag_seconds=None if self._time is None else max(0.0, time.time() - self._time),
                last_error=self._outage() or self._last_error,
                failed=self.error is not None,
                snapshot=self.snapshot,
                switching=self.switching_to is not None,
                waiting_for=self.explain() if is_waiting else "",
                **{name: counts[name] for name in {*COUNTERS, *counts}},
                **more,  # type: ignore[arg-type]
            )
