"""`watch`: backs a label up whenever it moves, outlasts outages, and says how it fares."""

import logging
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace

from ps_client.backup.manifest import Backup
from ps_client.backup.writer import Job, back_up
from ps_client.snapshots.label_watch import LabelWatch
from ps_client.sources.source import Meter
from ps_core.backoff import backoff
from ps_core.errors import PSError
from ps_core.metrics import StatsCollector

logger = logging.getLogger(__name__)

_POLL_SECONDS = 1.0
_RETRY_SECONDS = 1.0, 300.0
"""The first pause and the longest. Each attempt may read the whole model."""

_metrics = StatsCollector(
    "ps_backup",
    ("model", "label"),
    counters={
        "backups": "Backups that this process has written.",
        "failures": "Attempts that failed.",
        "rows_written": "Rows and deletes in the parts that it has written.",
        "bytes_written": "Bytes of those parts.",
    },
    gauges={
        "current_timestamp_seconds": "When the backup was last known to be current; 0 if never.",
        "age_seconds": "Age of the snapshot in the newest backup.",
        "step": "The step of that snapshot.",
        "duration_seconds": "How long the last backup took.",
    },
)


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
    duration_seconds: float | None = None

    @property
    def age_seconds(self) -> float | None:
        return time.time() - self.newest.snapshot_time if self.newest else None

    @property
    def step(self) -> int | None:
        return self.newest.progress.step if self.newest else None


def watch(job: Job, interval: float, meter: Meter) -> Iterator[tuple[Backup, bool]]:
    """Yields as `back_up` returns, without end, and begins one at most every `interval` seconds."""
    stats = _Stats(job.client.model, job.label)
    unpublish, pauses, said = _metrics.publish(lambda: stats), backoff(*_RETRY_SECONDS), None
    try:
        with closing(LabelWatch(job.client, job.label)) as label:
            while True:
                wanted, newest, began = label.wait(_POLL_SECONDS), stats.newest, time.monotonic()
                if reason := label.reason:
                    if reason != said and not wanted:
                        logger.warning("waiting, as %s", said := reason)
                elif wanted and newest and newest.is_of(wanted):
                    stats.current_timestamp_seconds = time.time()
                elif wanted:
                    try:
                        backup, written = back_up(job, meter)
                    except (PSError, OSError) as error:
                        stats.failures += 1
                        logger.warning("the backup failed, and is tried again: %s", error)
                        time.sleep(next(pauses))
                        continue
                    job, pauses = replace(job, full=False), backoff(*_RETRY_SECONDS)
                    _count(stats, backup, written, began)
                    yield backup, written
                    time.sleep(max(began + interval - time.monotonic(), 0))
    finally:
        unpublish()


def _count(stats: _Stats, backup: Backup, written: bool, began: float) -> None:
    seconds = time.monotonic() - began
    stats.newest, stats.current_timestamp_seconds = backup, time.time() - seconds
    if written:
        stats.rows_written += sum(part.rows for part in backup.own_files)
        stats.bytes_written += sum(part.bytes for part in backup.own_files)
        stats.duration_seconds = seconds
        stats.backups += 1
