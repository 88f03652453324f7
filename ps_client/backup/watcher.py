"""`watch`: backs models up whenever their history changes, outlasts outages, and says how it fares.

Each model has a thread, so that one long upload does not keep another's rollback waiting.
"""

import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace

from ps_client.backup.archive import Archive, NoBackupError, models_at
from ps_client.backup.manifest import Backup
from ps_client.backup.writer import FleetBehindError, Job, NothingToBackUpError, Outcome, back_up
from ps_client.client import Client
from ps_client.snapshots.history import LATEST, History, history_of
from ps_client.sources.residence import for_model
from ps_client.sources.source import Meter
from ps_core.backoff import backoff
from ps_core.errors import AccessDeniedError, PSError
from ps_core.logs import Throttle
from ps_core.metrics import StatsCollector

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_DISCOVERY_SECONDS = 5.0
"""The time between two listings of the fleet's models."""
_RECHECK_SECONDS = 600.0
"""A backup is looked at this often even if nothing changes, in case it was deleted or damaged."""
_RETRY_SECONDS = 1.0, 300.0
"""The first pause and the longest. Each attempt may read the whole model."""
_UPLOADS = 4
"""Models whose rows are on their way at once, which bounds the memory."""

_metrics = StatsCollector(
    "ps_backup",
    ("model", "label"),
    counters={
        "backups": "Backups that this process has written.",
        "failures": "Attempts that failed.",
        "rows_written": "Rows and deletes in the parts that it has written.",
        "bytes_written": "Bytes in the parts that it has written.",
        "recoveries": "Times that it has refilled the shards from the backup.",
    },
    gauges={
        "current_timestamp_seconds": "When the backup was last known to be current; 0 if never.",
        "age_seconds": "Age of the main snapshot in the newest backup.",
        "step": "The step of the main snapshot in the newest backup.",
        "snapshots": "Snapshots in the newest backup.",
        "fleet_behind": "1 while the shards lack history that the backup has.",
        "duration_seconds": "How long the last backup took.",
    },
)


@dataclass(frozen=True)
class Watch:
    job: Job
    """Each model gets a copy of it, with a client and an archive of its own."""
    url: str
    meter: Meter
    interval: float = 0.0
    """The least time between two uploads of a model. Rollbacks, labels and tags do not wait."""
    all_models: bool = False
    recover: Callable[[Client], object] | None = None
    """Refills whatever the shards lack of the client's model. The result is true if they did."""


@dataclass
class _Stats:
    model: str
    label: str
    current_timestamp_seconds: float = 0.0
    newest: Backup | None = None
    backups: int = 0
    failures: int = 0
    rows_written: int = 0
    bytes_written: int = 0
    recoveries: int = 0
    fleet_behind: int = 0
    duration_seconds: float | None = None

    @property
    def age_seconds(self) -> float | None:
        return time.time() - self.newest.main.record.time if self.newest else None

    @property
    def step(self) -> int | None:
        return self.newest.info(self.newest.main).progress.step if self.newest else None

    @property
    def snapshots(self) -> int | None:
        return len(self.newest.snapshots) if self.newest else None


def watch(settings: Watch) -> Iterator[Outcome]:
    """Back up whenever a model's history changes, and yield the outcome of each new backup."""
    events: queue.Queue[Outcome | Exception] = queue.Queue(_UPLOADS)
    stopping, uploads = threading.Event(), threading.Semaphore(_UPLOADS)

    def in_background(work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
            except Exception as error:
                events.put(error)

        threading.Thread(target=run, name="ps-backup-watch", daemon=True).start()

    def start(model: str) -> None:
        in_background(_ModelWatch(settings, model, events.put, stopping, uploads).run)

    if settings.all_models:
        in_background(lambda: _discover(settings, start, stopping))
    else:
        start(settings.job.client.model)
    try:
        while isinstance(event := events.get(), Outcome):
            yield event
        raise event
    finally:
        stopping.set()


def _discover(settings: Watch, start: Callable[[str], None], stopping: threading.Event) -> None:
    """Models that only the backup has count too: the shards may have lost them."""
    client, known, throttle = settings.job.client, set[str](), Throttle()
    stored: list[str] | None = None
    while not stopping.is_set():
        found = set(stored or ())
        try:
            found.update(model.name for model in client.models())
            if stored is None:
                found.update(stored := models_at(settings.url, client._connection.timeout))
        except AccessDeniedError:
            if not known:
                raise
        except PSError as error:
            if throttle.allows():
                logger.warning("cannot list the models, and will try again: %s", error)
        for model in sorted(found - known):
            start(model)
        known |= found
        stopping.wait(_DISCOVERY_SECONDS)


class _ModelWatch:
    def __init__(
        self,
        settings: Watch,
        model: str,
        report: Callable[[Outcome], None],
        stopping: threading.Event,
        uploads: threading.Semaphore,
    ) -> None:
        self._settings, self._report = settings, report
        self._stopping, self._uploads = stopping, uploads
        self._client = for_model(settings.job.client, model)
        self._stats = _Stats(model, settings.job.label or LATEST)
        self._full, self._lease = settings.job.full, ExitStack()
        self._noted: object = None
        """The history whose rollbacks, labels and tags are stored."""
        self._stored: object = None
        """The history whose rows are stored too."""
        self._upload_due = self._recheck_due = 0.0
        self._has_snapshot, self._said = True, ""

    def run(self) -> None:
        unpublish, pauses = _metrics.publish(lambda: self._stats), backoff(*_RETRY_SECONDS)
        with self._client, self._lease:
            try:
                while not self._stopping.is_set():
                    history = self._await_history()
                    if history is None or self._attempt(history):
                        pauses = backoff(*_RETRY_SECONDS)
                        self._stopping.wait(_POLL_SECONDS)
                    else:
                        self._pause(next(pauses), history)
            finally:
                unpublish()

    def _await_history(self) -> History | None:
        try:
            return history_of(self._client)
        except PSError as error:
            # One model that the token may not read must not end the backups of the others.
            if not error.transient and not self._settings.all_models:
                raise
            self._say(f"waiting, as {error}")
            return None

    def _pause(self, seconds: float, history: History) -> None:
        """Shards that were behind are looked at again as soon as they change."""
        ends = time.monotonic() + seconds
        while not self._stopping.wait(min(_RETRY_SECONDS[0], seconds)) and time.monotonic() < ends:
            now = self._await_history() if self._stats.fleet_behind else None
            if now and _state_of(now) != _state_of(history):
                return

    def _attempt(self, history: History) -> bool:
        """Bring the backup up to date. Returns False, after logging the cause, if that failed."""
        try:
            self._catch_up(history)
        except (PSError, OSError) as error:
            self._stats.failures += 1
            model = self._client.model
            logger.warning("the backup of model %r failed, and is tried again: %s", model, error)
            return False
        return True

    def _catch_up(self, history: History) -> None:
        state, began, stats = _state_of(history), time.monotonic(), self._stats
        if began >= self._recheck_due:
            self._noted = self._stored = None
            self._recheck_due = began + _RECHECK_SECONDS
        if state == self._stored:
            stats.current_timestamp_seconds = time.time()
            return
        with_rows = began >= self._upload_due
        if state == self._noted and not (with_rows and self._has_snapshot):
            return
        self._noted = self._stored = None
        try:
            outcome = self._back_up_or_recover(with_rows)
        except NothingToBackUpError as error:
            self._say(f"waiting, as {error}")
            self._recover_snapshots()
            self._noted, self._has_snapshot, stats.fleet_behind = state, False, 0
            return
        self._count(outcome, began, is_current=with_rows)
        self._full &= not with_rows
        if outcome.files:
            self._upload_due = began + self._settings.interval
        self._recover_snapshots(outcome.backup)
        self._noted, self._stored, self._has_snapshot = state, state if with_rows else None, True

    def _back_up_or_recover(self, with_rows: bool) -> Outcome:
        job, meter = self._job(), self._settings.meter
        try:
            return back_up(job, meter, rows=with_rows)
        except FleetBehindError:
            self._stats.fleet_behind = 1
            if not self._settings.recover:
                raise
        self._recover(self._settings.recover)
        return back_up(job, meter, rows=with_rows)

    def _job(self) -> Job:
        settings, client = self._settings, self._client
        archive = Archive.of_model(
            settings.url, client.model, client._connection.timeout, shared=settings.all_models
        )
        job = replace(settings.job, client=client, archive=archive, full=self._full)
        return replace(job, lease=self._lease, turn=self._uploads)

    def _recover_snapshots(self, backup: Backup | None = None) -> None:
        """A job that refills lost shards brings back their live rows, but not their snapshots."""
        if self._settings.recover:
            with suppress(NoBackupError):
                backup = backup or self._job().archive.newest()
            if backup and _lacks_snapshots(history_of(self._client), backup):
                self._recover(self._settings.recover)

    def _recover(self, recover: Callable[[Client], object]) -> None:
        with self._uploads:
            has_refilled = recover(self._client)
        if has_refilled:
            self._stats.recoveries += 1
            logger.warning("model %r has been refilled from its backup", self._client.model)

    def _count(self, outcome: Outcome, began: float, *, is_current: bool) -> None:
        stats, seconds = self._stats, time.monotonic() - began
        is_news = not stats.newest or stats.newest.number != outcome.backup.number
        stats.newest, stats.fleet_behind = outcome.backup, 0
        if is_current:
            stats.current_timestamp_seconds = time.time() - seconds
        if outcome.commits:
            stats.rows_written += sum(part.rows for part in outcome.files)
            stats.bytes_written += sum(part.bytes for part in outcome.files)
            stats.duration_seconds = seconds
            stats.backups += len(outcome.commits)
        if is_news:
            self._report(outcome)

    def _say(self, text: str) -> None:
        if text != self._said:
            logger.warning("%s", text)
        self._said = text


def _state_of(history: History) -> object:
    """Equal for two histories that give the same backup."""
    return history.parts, history.promotions, history.head, history.lost


def _lacks_snapshots(history: History, backup: Backup) -> bool:
    """True if the backup has a snapshot that only some shards have, or a label that they lack."""
    held = backup.history.snapshots
    complete = {each.id for each in history.snapshots.values() if each.complete}
    incomplete = {each.id for each in history.snapshots.values()} - complete
    lacks_label = any(
        name not in history.promotions or held[label.snapshot].id not in complete
        for name, label in backup.history.labels.items()
        if name != LATEST and label.snapshot in held
        if held[label.snapshot].lineage == backup.head.lineage
    )
    return not backup.retired and (lacks_label or any(s.id in incomplete for s in held.values()))
