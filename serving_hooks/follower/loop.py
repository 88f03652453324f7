"""`Follower`: the one loop that takes a subscription's events to a `Sink`.

Live, it is one subscription without end. On a label, each move of the label is a subscription from
where the sink is to the new snapshot. That call then stays open, and so keeps its snapshot from
expiring, until the sink has arrived at the next. If the label moves on during a switch, a second
subscription brings the rest, and the sink shows only where that one ends.
"""

import logging
import threading
import time
from dataclasses import replace
from functools import partial

from ps_client import Client, SnapshotInfo, Subscription
from ps_client.backup.source import BackupSource
from ps_client.backup.stand_in import same_on_shards
from ps_client.events import Changes, CopyFinished, Resynced
from ps_client.snapshots.history import LATEST
from ps_client.sources.fleet import FleetSource
from ps_core.backoff import backoff
from ps_core.errors import ConflictError, MovedError, NotFoundError, NotReadyError, PSError
from ps_core.quantize import contain_overflow
from serving_hooks.follower.backups import Backups, UnusableBackupError, is_being_filled
from serving_hooks.follower.event_groups import EventGroup, next_group
from serving_hooks.follower.sink import LoadingSink, Request, ResetError, Sink, StoppedError
from serving_hooks.follower.snapshots import SnapshotChoice, is_same
from serving_hooks.follower.status import Status

_log = logging.getLogger(__name__)

CALL_SECONDS = 2.0
"""The timeout of a follower's client. Its calls are small, and closing waits for one."""
_POLL_SECONDS = 0.2
_LAG_SECONDS = 2.0
_RETRY_SECONDS = 0.5
_MOST_PASSED = 10
"""How many snapshots a switch may pass without showing one. Each adds to what the sink stages."""
_fresh_pauses = partial(backoff, _RETRY_SECONDS, longest=30.0)


class Follower:
    """Runs on a thread of its own. Any thread may call its methods."""

    def __init__(
        self,
        client: Client,
        status: Status,
        sink: Sink,
        choice: SnapshotChoice | None,
        backups: Backups | None = None,
        label: str | None = None,
    ) -> None:
        """Without a `choice` of snapshot, it follows live. `backups` may give its first copy."""
        self._client, self._status, self._sink, self._choice = client, status, sink, choice
        self._backups, self._label = backups, label
        self.live = choice is None
        self._held: Subscription | None = None
        """The subscription that keeps the served snapshot from expiring."""
        self._reached: SnapshotInfo | None = None
        self._refused: SnapshotInfo | None = None
        self._passed = 0
        """How many snapshots the current switch has fetched without serving them."""
        self._exactly_at: tuple[SnapshotInfo, str | None] | None = None
        """The last snapshot that the sink had exactly, and the cursor that it was given there."""
        self._pauses, self._backup_pauses = _fresh_pauses(), _fresh_pauses()
        self._backup_due = 0.0
        self._lag_thread = threading.Thread(target=self._measure_lag, name="ps-lag", daemon=True)
        self._thread = threading.Thread(target=self._run, name="ps-follower", daemon=True)
        self._lag_thread.start()
        self._thread.start()

    def join(self, timeout: float | None = None) -> None:
        """Wait for the thread to end, which it does once `status.stopping` is set."""
        if threading.current_thread() is not self._thread:  # as when `on_update` closes a replica
            self._thread.join(timeout)

    def _measure_lag(self) -> None:
        """Ask for the server's step, since events do not tell how far behind a follower is."""
        while self.live and not self._status.stopping.wait(_LAG_SECONDS):
            self._status.ask_server()

    def _run(self) -> None:
        error = bug = None
        try:
            while not self._status.stopping.is_set():
                self._follow_once()
        except StoppedError:
            pass
        except PSError as cause:
            error = cause
        except Exception as cause:
            error, bug = PSError(f"following failed: {cause!r}"), cause
        self._status.stopping.set()
        self._hold(None)
        self._abandon()
        if error:
            _log.error("%s has stopped following: %s", self._status.name, error, exc_info=bug)
        self._status.end(error)
        self._lag_thread.join()

    def _follow_once(self) -> None:
        try:
            if self._backups and not self._status.ready and not self._backups.sink.needs_shards:
                self._serve_backup(self._backups)
            if self._choice is None:
                self._subscribe(None)
            else:
                self._follow_choice(self._choice)
        except MovedError:
            self._abandon()
            self._reached = None
        except PSError as error:
            gone = self._choice is not None and isinstance(error, NotFoundError)
            if not error.transient and not gone:
                raise
            self._start_over(error)

    def _start_over(self, cause: PSError) -> None:
        self._abandon()
        self._status.count_error(cause)
        self._status.waiting_for = str(cause)
        self._reached = None
        # Each attempt may cost the servers a full copy, as when our disk is full.
        self._status.stopping.wait(next(self._pauses))

    def _abandon(self) -> None:
        self._sink.abandon()
        self._passed = 0

    # Starting from a backup.

    def _serve_backup(self, backups: Backups) -> None:
        """Become ready without the shards, if they do not have the model."""
        if time.monotonic() < self._backup_due:
            return
        try:
            if (backup := backups.stand_in()) is None:
                return
            self._load(backups.sink, backup, to_serve=True)
        except UnusableBackupError as error:
            self._abandon()
            self._status.count_error(f"cannot start from {backups.url!r} so far: {error}")
            self._backup_due = time.monotonic() + next(self._backup_pauses)
            return
        snapshot = backup.info
        self._sink.arrive(None if self.live else snapshot, backup.cursor, lambda: True)
        self._status.waiting_for = f"it serves {backup}, and waits for the shards"
        self._status.arrived(snapshot.time, snapshot.progress)
        _log.warning("%s: %s", self._status.name, self._status.waiting_for)

    def _take_head_start(
        self, backups: Backups, request: Request, snapshot: SnapshotInfo | None
    ) -> None:
        try:
            if backup := backups.head_start(request.tables or (), snapshot):
                self._load(backups.sink, backup, to_serve=False)
            else:
                self._await_filling()
        except UnusableBackupError as error:
            self._abandon()
            self._status.count_error(
                f"cannot start from {backups.url!r}, so the shards send all rows: {error}"
            )
            self._backups = None

    def _load(self, sink: LoadingSink, backup: BackupSource, *, to_serve: bool) -> None:
        self._status.waiting_for = what = f"it is reading {backup}"
        _log.info("%s: %s", self._status.name, what)
        try:
            sink.load(backup, to_serve=to_serve)
        except ResetError:
            raise
        except PSError as error:
            raise UnusableBackupError(error) from None
        self._exactly_at = backup.info, backup.cursor

    def _translate_cursor(self, request: Request) -> Request | None:
        """Swap a snapshot's cursor for the one that the shards now have for that snapshot.

        Shards that were refilled or replaced know no old cursor. Returns None to ask again later.
        """
        if self._exactly_at is None or request.copy or request.cursor is None:
            return request
        snapshot, cursor = self._exactly_at
        if request.cursor != cursor:
            return request
        # Asked first, so that a refill cannot end unseen between the two questions.
        being_filled = self.live and is_being_filled(FleetSource.of(self._client))
        if same := same_on_shards(self._client, snapshot):
            return replace(request, cursor=same.cursor)
        if being_filled:
            self._await_filling()
            return None
        return request

    def _await_filling(self) -> None:
        self._status.waiting_for = "the shards are still loading the model"
        self._status.stopping.wait(_RETRY_SECONDS)

    # Following the shards.

    def _follow_choice(self, choice: SnapshotChoice) -> None:
        wanted = choice.wait(0)
        self._sink.checkpoint(None)
        heard_at = self._drain_held()
        if wanted is None:
            reason = choice.reason or "its label is moving"
            if reason != self._status.waiting_for:
                _log.info("%s is waiting: %s", self._status.name, reason)
            self._status.waiting_for = reason
        elif is_same(wanted, self._reached):
            self._refused = None
            self._status.confirm(heard_at)
        elif not is_same(wanted, self._refused):
            self._go_to(wanted)
            return
        if self._passed:
            self._abandon()
        choice.wait(_POLL_SECONDS)

    def _go_to(self, snapshot: SnapshotInfo) -> None:
        self._refused = None
        try:
            self._subscribe(snapshot)
        except ConflictError as error:
            if not self._sink.atomic:
                raise
            self._refused = snapshot
            self._abandon()
            self._status.waiting_for = f"snapshot {snapshot.name!r} is refused, as {error}"
            self._status.count_error(self._status.waiting_for)

    def _subscribe(self, snapshot: SnapshotInfo | None) -> None:
        """Apply events until it is stopped, or has arrived at the snapshot."""
        if (request := self._sink.begin(snapshot)) is None:
            self._status.stopping.wait(_RETRY_SECONDS)
            return
        if self._backups and request.cursor is None and not self._status.ready:
            self._take_head_start(self._backups, request, snapshot)
            return  # to see where the label is by now
        if (request := self._translate_cursor(request)) is None:
            return
        subscription = self._client.subscribe(
            **vars(request),
            name=self._status.name,
            snapshot=snapshot.name if snapshot else None,
            table_changes=True,
        )
        subscription.follows_moves = False  # the new fleet may know our snapshot
        self._status.opened(subscription, request, self._sink.needs_every_table, snapshot)
        try:
            if snapshot is None:
                self._follow_live(subscription)
            else:
                self._switch(subscription, snapshot)
        finally:
            self._status.end_switch()
            if subscription is not self._held:
                self._close(subscription)

    def _follow_live(self, subscription: Subscription) -> None:
        arrived = stopping = False
        while not stopping:
            group = self._apply_next(subscription)
            if group.caught_up and not arrived:
                arrived = self._sink.arrive(None, subscription.cursor, lambda: True)
                self._note_arrival()
            stopping = self._status.stopping.is_set()
            self._sink.checkpoint(subscription.cursor)

    def _switch(self, subscription: Subscription, snapshot: SnapshotInfo) -> None:
        while not self._status.stopping.is_set():
            group = self._apply_next(subscription)
            self._drain_held()
            if self._is_taken_back(snapshot):
                self._sink.turn_back(subscription.cursor)
                self._reached, self._passed = self._reached if self._sink.atomic else None, 0
                return
            if group.caught_up:
                self._finish_switch(subscription, snapshot)
                return
            self._sink.checkpoint(None)

    def _finish_switch(self, subscription: Subscription, snapshot: SnapshotInfo) -> None:
        if self._sink.arrive(snapshot, subscription.cursor, partial(self._may_serve, snapshot)):
            self._hold(subscription)
            self._reached, self._exactly_at = snapshot, (snapshot, subscription.cursor)
            self._note_arrival()
            self._status.arrived(time.time(), snapshot.progress)
            _log.info("%s serves snapshot %r", self._status.name, snapshot.name)
            return
        self._passed += 1
        if self._passed == _MOST_PASSED:
            raise NotReadyError(
                f"its label has moved {_MOST_PASSED} times running before a switch could end; "
                "promote less often, or follow 'latest'"
            )

    def _may_serve(self, snapshot: SnapshotInfo) -> bool:
        """Somebody who moves a label may be withdrawing its snapshot. `latest` moves by itself."""
        assert self._choice is not None
        if self._label in (None, LATEST):
            return self._choice.has_passed(snapshot)
        return is_same(self._choice.wait(0), snapshot)

    def _note_arrival(self) -> None:
        """From here on, a backup would take the sink's rows back in time."""
        self._backups, self._passed, self._pauses = None, 0, _fresh_pauses()

    def _is_taken_back(self, snapshot: SnapshotInfo) -> bool:
        """True if the label was removed or moved back. A move forwards needs these rows too."""
        assert self._choice is not None
        if (wanted := self._choice.wait(0)) is None:
            return self._sink.atomic
        if is_same(wanted, snapshot):
            return False
        return is_same(wanted, self._reached) or not self._choice.has_passed(snapshot)

    def _apply_next(self, subscription: Subscription) -> EventGroup:
        group = next_group(subscription, _POLL_SECONDS)
        self._sink.write([self._without_overflow(changes) for changes in group.changes])
        if event := group.boundary:
            if self._choice and isinstance(event, Resynced | CopyFinished):
                event = replace(event, complete=True)  # as a snapshot is, whatever its history
            assert subscription.placement is not None
            self._sink.handle(event, subscription.placement)
        self._status.applied(group)
        return group

    def _without_overflow(self, changes: Changes) -> Changes:
        rows, overflowed = contain_overflow(changes.batch.rows, changes.encoding)
        self._status.count_overflow(changes.table, changes.encoding, overflowed)
        return replace(changes, batch=replace(changes.batch, rows=rows)) if overflowed else changes

    def _drain_held(self) -> float | None:
        """Read the held subscription. Returns when the shards last confirmed its snapshot."""
        if self._held is None:
            return None
        try:
            group = next_group(self._held, 0)
            if not group.changes and not group.boundary:
                return group.position.time if group.position and group.caught_up else None
        except NotFoundError as error:
            self._status.count_error(f"the snapshot that it serves is gone: {error}")
        except MovedError:
            pass  # it is held again on the new fleet
        # Or else another has taken its name, and the sink gets that by a switch of its own.
        self._hold(None)
        self._reached = None
        return None

    def _hold(self, subscription: Subscription | None) -> None:
        if self._held is not None:
            self._close(self._held)
        self._held = subscription

    def _close(self, subscription: Subscription) -> None:
        subscription.close()
        self._status.closed(subscription)
