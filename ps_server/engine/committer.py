"""The committer: the one thread that changes a shard.

Whoever wants a change submits a job. The committer runs the jobs in turn, each against the newest
catalog, and answers all that waited together after one sync of the log.
"""

import functools
import queue
import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, Protocol, TypeVar

from ps_server.engine.cold_store import ColdStore
from ps_server.engine.errors import shutdown_error, storage_error
from ps_server.engine.live import LiveRows
from ps_server.engine.log import ChangeLog
from ps_server.engine.write_back import STOP_AT_FILES, WriteBack
from ps_server.state.catalog import Catalog
from ps_server.state.commit import Commit
from ps_server.state.edits import Lookup

_Result = TypeVar("_Result")

SLOW_AT_FILES = 28
_BRAKE_AT_FILES = 52
_FILES_PER_HALVING = 8
"""The writers' rate halves with so many more files, and from `_BRAKE_AT_FILES` on with each file.

A compaction costs about the same however few files it takes in. Stopping the writers would make the
next compaction small, and so have the same rows rewritten more often.
"""
_SLOWED_BYTES_PER_SECOND = 224 << 20
_MAX_PAUSE_SECONDS = 2
_GROUP_SECONDS = 0.01
_MAX_INCARNATIONS = 256


class Transaction(Protocol):
    """What a job is given. It is good only while the job runs."""

    lookup: Lookup

    @property
    def catalog(self) -> Catalog: ...

    def commit(self, commit: Commit) -> None:
        """Log it and show it to readers, unless it is empty. If this raises, nothing changed."""


class Observer(Protocol):
    """Called on the committer, so it must be quick."""

    def logged(self, before: Catalog, after: Catalog, commit: Commit, models: set[str]) -> None:
        """Readers are about to see the commit, by which these models differ."""

    def published(self, models: set[str]) -> None: ...


class Committer:
    """Any thread may `submit`. The bounds on calls and on bytes in flight bound the queue."""

    def __init__(
        self, live: LiveRows, cold: ColdStore, log: ChangeLog, write_back: WriteBack
    ) -> None:
        self.lookup: Lookup = live.lookup
        self.acknowledged = live.catalog
        """The newest catalog that may be reported to a writer: with --sync, it is on the disk."""
        self.stall = ""
        """Why jobs wait just now, other than for their turn."""
        self.observer: Observer | None = None
        self.counters: defaultdict[str, float] = defaultdict(float)
        self._live = live
        self._cold = cold
        self._log = log
        self._write_back = write_back
        self._incarnation: int | None = secrets.randbits(63) + 1
        """The id of this start of the server, or None once a commit has recorded it."""
        self._jobs: queue.SimpleQueue[tuple[Callable[[Transaction], Any], Future[Any]] | None]
        self._jobs = queue.SimpleQueue()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="committer", daemon=True)

    def start(self, logged: Iterable[bytes]) -> None:
        """Take in the records that RocksDB does not have, and then take jobs."""
        for commit in map(Commit.decode, logged):
            cost = commit.cost
            self._make_room(cost)
            self._live.publish(self.catalog.after(commit)[0], commit, cost)
        self.acknowledged = self.catalog
        self._thread.start()

    def submit(self, job: Callable[[Transaction], _Result]) -> Future[_Result]:
        if self._closing.is_set():
            raise shutdown_error()
        future: Future[_Result] = Future()
        self._jobs.put((job, future))
        return future

    def apply(self, plan: Callable[[Catalog], Commit]) -> Future[Catalog]:
        """Commit what `plan` makes of the newest catalog. The result is the catalog after that."""

        def job(transaction: Transaction) -> Catalog:
            transaction.commit(plan(transaction.catalog))
            return transaction.catalog

        return self.submit(job)

    @property
    def written(self) -> Catalog:
        """The newest catalog whose rows are all in RocksDB."""
        return self._write_back.written

    def write_back_all(self, until: int | None = None) -> None:
        """Return once RocksDB holds every commit so far, or `until` some log record.

        Other jobs go on meanwhile.
        """
        position, write_back = until or self.catalog.position, self._write_back

        def begin(_: Transaction) -> None:
            if not write_back.busy and write_back.position < position:
                write_back.begin()

        while write_back.position < position:
            self.submit(begin).result()
            write_back.wait(next_attempt=True)  # the cause of a failure may be gone

    def stop(self) -> None:
        """Take no more jobs, and pause in none."""
        self._closing.set()

    def close(self) -> None:
        """Call once nobody submits any more. The jobs that wait are still run."""
        self.stop()
        self._jobs.put(None)
        if self._thread.is_alive():
            self._thread.join()

    # On the committer's thread.

    @property
    def catalog(self) -> Catalog:
        return self._live.catalog

    def commit(self, commit: Commit) -> None:
        if not commit:
            return
        before = self.catalog
        if self._incarnation:
            # Each start begins a new history, which may part from the one that a cursor has seen.
            commit.stored.epochs.add(id=self._incarnation, start=before.position + 1)
            commit.removed.epochs.extend(before.incarnations[:-_MAX_INCARNATIONS])
        cost = commit.cost
        self._pace(cost)
        self._make_room(cost)
        after, models = before.after(commit)  # first, so that the log never has what cannot apply
        parts = commit.encode()
        try:
            self._log.append(parts)
        except OSError as error:
            raise storage_error(error) from None
        self._incarnation = None
        self.counters["log_written_bytes"] += sum(map(len, parts))
        if self.observer:
            self.observer.logged(before, after, commit, models)
        self._live.publish(after, commit, cost)
        if self.observer:
            self.observer.published(models)

    def _run(self) -> None:
        done: list[tuple[Future[Any], Any]] = []
        began = 0.0
        for job, future in iter(self._jobs.get, None):
            began = began if done else time.monotonic()
            if future.set_running_or_notify_cancel():
                try:
                    done.append((future, job(self)))
                except Exception as error:
                    future.set_exception(error)
            del job, future  # and with them a request's rows, while the queue is empty
            worth_sharing = self._log.durable and time.monotonic() - began < _GROUP_SECONDS
            if self._jobs.empty() or not worth_sharing:
                self._answer(done)
        self._answer(done)

    def _answer(self, done: list[tuple[Future[Any], Any]]) -> None:
        try:
            self._log.sync()
        except OSError as error:
            answers = [functools.partial(f.set_exception, storage_error(error)) for f, _ in done]
        else:
            self.acknowledged = self.catalog
            answers = [functools.partial(future.set_result, result) for future, result in done]
        done.clear()
        for answer in answers:
            answer()

    def _pace(self, cost: int) -> None:
        """Slow writers gently as compaction falls behind, then hard, so that they seldom stop."""
        files = self._cold.uncompacted_files()
        self.stall = f"compaction is {files} files behind" if files >= SLOW_AT_FILES else ""
        if self.stall:
            halvings = (min(files, _BRAKE_AT_FILES) - SLOW_AT_FILES) / _FILES_PER_HALVING
            halvings += max(min(files, STOP_AT_FILES) - _BRAKE_AT_FILES, 0)
            rate = _SLOWED_BYTES_PER_SECOND / 2**halvings
            pause = min(cost / rate, _MAX_PAUSE_SECONDS)
            self.counters["write_stall_seconds"] += pause
            self._closing.wait(pause)

    def _make_room(self, cost: int) -> None:
        if not self._live.has_room(cost):
            started, earlier = time.monotonic(), self.stall
            self.stall = earlier or "the disk has yet to take the last write-back"
            try:
                self._write_back.wait()
            finally:
                self.counters["write_stall_seconds"] += time.monotonic() - started
                self.stall = earlier
            self._write_back.begin()
