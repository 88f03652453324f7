"""`Status`: how far a follower has come and how it fares, for other threads to ask and await."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ps_client import Client, Subscription
from ps_client.connection import wait_limit
from ps_client.events import CopyFinished, CopyStarted, Resynced, TableDropped
from ps_core.errors import PSError, UnavailableError
from ps_core.schema import Progress
from serving_hooks.follower.event_groups import EventGroup

_log = logging.getLogger(__name__)

CALL_SECONDS = 2.0
"""The timeout of a follower's client. Its calls are small, and closing waits for one."""
_ASK_SECONDS = 2.0


@dataclass(frozen=True)
class FollowerStats:
    model: str
    name: str
    ready: bool
    """It has had a full copy of every table. An outage or a later copy does not undo this."""
    connected: bool
    copying: bool
    run: str
    step: int | None
    """Every change of `run` up to this step is applied. Some rows may be newer."""
    lag_steps: int | None
    """Steps behind the server, as of the last few seconds. None if they are on different runs."""
    lag_seconds: float | None
    """Since the last moment for which it has all that the server had. Up to 1 when idle."""
    rows_applied: int
    rows_deleted: int
    bytes_received: int
    table_copies: int
    """Full copies begun, one for each table and shard."""
    errors: int
    """Failures, those that a retry mended too."""
    last_error: str
    failed: bool
    """A lasting error has ended following."""
    cache_hits: int = 0
    cache_misses: int = 0
    cache_unanswered: int = 0
    """Misses that the server did not answer."""
    cache_rows: int = 0
    recoveries: int = 0
    """Times that Valkey was found to have lost writes."""


class Status:
    """The follower's thread reports to it. Any thread may read it."""

    def __init__(self, client: Client, name: str) -> None:
        self.name = name
        self.ready = False
        self.progress = Progress()
        self.error: PSError | None = None
        self._client = client
        self._changed = threading.Condition()
        self._subscription: Subscription | None = None
        self._tables: Collection[str] | None = None
        self._copying: set[tuple[str, int]] = set()
        self._copied: set[tuple[str, int]] = set()
        self._required: Collection[str] = ()
        self._latest = Progress()
        self._time: float | None = None
        self._counts: Counter[str] = Counter()
        self._last_error = ""
        self._ended = False

    @contextmanager
    def following(
        self, subscription: Subscription, tables: Collection[str] | None, *, required: bool = False
    ) -> Iterator[None]:
        """If `required`, it is not ready without a copy of each table; if not, without a run.

        A follower that is behind cannot tell from its events by how much, so a thread asks.
        """
        done = threading.Event()

        def ask() -> None:
            while not done.wait(_ASK_SECONDS):
                self.ask_server()

        with self._changed:
            self._subscription, self._tables = subscription, tables
            self._required = tables if required and tables else ()
            self._copying.clear()
        asking = threading.Thread(target=ask, name="ps-follower-lag", daemon=True)
        asking.start()
        try:
            yield
        finally:
            done.set()
            with self._changed:
                self._counts["errors"] += subscription.errors
                self._subscription = None
            asking.join()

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

    def applied(self, done: EventGroup) -> None:
        with self._changed:
            for changes in done.changes:
                self._counts["rows_applied"] += len(changes.batch)
                self._counts["rows_deleted"] += len(changes.batch.deleted)
                self._counts["bytes_received"] += changes.batch.nbytes
            if done.position:
                self._time = done.position.time
                if not done.position.loading:
                    self.ready = self.ready or self._is_whole(done.position.progress)
                    if self.ready:
                        self.progress = done.position.progress
                    self._changed.notify_all()
            match done.boundary:
                case Resynced(shard=shard):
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

    def _is_whole(self, progress: Progress) -> bool:
        if not self._required:
            return progress.epoch > 0
        assert self._subscription is not None and self._subscription.placement is not None
        shards = range(len(self._subscription.placement))
        return all((name, shard) in self._copied for name in self._required for shard in shards)

    def count_error(self, error: BaseException | str) -> None:
        """Of a failure that will be tried again."""
        with self._changed:
            self._counts["errors"] += 1
            repeated, self._last_error = self._last_error == str(error), str(error)
        _log.log(logging.DEBUG if repeated else logging.WARNING, "%s: %s", self.name, error)

    def end(self, error: PSError | None = None) -> None:
        with self._changed:
            if error:
                self.error, self._last_error = error, str(error)
                self._counts["errors"] += 1
            self._ended = True
            self._changed.notify_all()

    def wait(self, reached: Callable[[], bool], timeout: float) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._ended or reached(), wait_limit(timeout))
            if self.error:
                raise self.error
            return reached()

    def stats(self, **more: int) -> FollowerStats:
        with self._changed:
            ours, latest, subscription = self.progress, self._latest, self._subscription
            outage = subscription and not subscription.connected and subscription.last_error
            lag_steps = None
            if ours.step is not None and ours.epoch > latest.epoch:
                lag_steps = 0
            elif ours.step is not None and ours.epoch == latest.epoch:
                lag_steps = max(0, (latest.step or 0) - ours.step)
            return FollowerStats(
                model=self._client.model,
                name=self.name,
                ready=self.ready,
                connected=subscription is not None and subscription.connected,
                copying=bool(self._copying),
                run=ours.run,
                step=ours.step,
                lag_steps=lag_steps,
                lag_seconds=None if self._time is None else max(0.0, time.time() - self._time),
                rows_applied=self._counts["rows_applied"],
                rows_deleted=self._counts["rows_deleted"],
                bytes_received=self._counts["bytes_received"],
                table_copies=self._counts["table_copies"],
                errors=self._counts["errors"] + (subscription.errors if subscription else 0),
                last_error=outage or self._last_error,
                failed=self.error is not None,
                **more,
            )
