"""All that a writer's callers and its links share, under one lock.

Callers leave changes here, and links fetch them. Nobody holds the lock while talking to a server or
reading a source.
"""

import logging
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

from ps_client.sending.backlog import Backlog
from ps_client.sending.tables import HeldTable, TablePart
from ps_core.arrays import Ids
from ps_core.batch import RowBatch
from ps_core.errors import BacklogFullError, PSError
from ps_core.placement import Placement
from ps_core.units import format_size

logger = logging.getLogger("ps_client.writer")

_LOG_SECONDS = 30.0


@dataclass(frozen=True)
class Bounds:
    memory: int
    spill: int
    spill_dir: str | Path | None
    dirty: int


@dataclass
class ShardQueue:
    """One shard's share of the work."""

    backlog: Backlog = field(default_factory=Backlog)
    to_claim: dict[HeldTable, None] = field(default_factory=dict)
    """Tables that are new, or have a new schema."""
    to_load: dict[HeldTable, None] = field(default_factory=dict)
    """Tables to be sent in full. Until that begins, their dirty ids need not be kept."""
    to_end: dict[HeldTable, None] = field(default_factory=dict)
    """Tables whose replacement has been handed over in full."""


class WriterState:
    def __init__(self, bounds: Bounds) -> None:
        self.lock = threading.Condition()
        self.bounds = bounds
        self.tables: dict[str, HeldTable] = {}
        # Until a server has told us of its fleet, all changes wait as if for a lone server.
        self.placement = Placement()
        self.queues = [ShardQueue()]

        self.epoch = 0
        self.step: int | None = None
        """Every change up to this step waits here or has been sent."""
        self.sends_requested = 0
        """Raised to have each link begin a round."""
        self.flush_number = 0
        """Raised by each flush."""
        self.settled = False
        """Nothing has changed since the last flush began."""
        self.closing = False
        self.stopped = False

        self.fatal: PSError | None = None
        self.loss: PSError | None = None
        self.errors = 0
        self.last_error: PSError | None = None
        self.rows_refused = 0
        self.full_sends = 0
        self._logged_at: dict[type[PSError], float] = {}

    def wake(self) -> None:
        self.sends_requested += 1
        self.lock.notify_all()

    def report(self, error: PSError) -> None:
        """Count and log a failure, and stop the writer if trying again cannot help."""
        with self.lock:
            if self.stopped:
                return
            self.errors += 1
            self.last_error = error
            now = time.monotonic()
            if not error.transient:
                logger.error("streaming has stopped: %s", error)
                self.fatal, self.stopped = error, True
            elif now - self._logged_at.get(type(error), -_LOG_SECONDS) >= _LOG_SECONDS:
                self._logged_at[type(error)] = now
                logger.warning("%s (changes are kept, and sent once that passes)", error)
            self.lock.notify_all()

    # The rest needs the lock.

    def claim(self, table: HeldTable) -> None:
        self.tables[table.schema.name] = table
        self.settled = False
        for queue in self.queues:
            queue.to_claim[table] = None

    def load(self, table: HeldTable, queues: list[ShardQueue] | None = None) -> None:
        for part in () if queues else table.parts:
            part.overflowed = False
        for queue in queues or self.queues:
            queue.backlog.drop_dirty(table)
            queue.to_load[table] = None

    def add_dirty(self, part: TablePart, ids: Ids) -> None:
        for queue, positions in zip(self.queues, self.placement.split(ids), strict=True):
            if part.table not in queue.to_load and len(mine := ids[positions]):
                queue.backlog.add_dirty(part, mine.copy())
        if sum(queue.backlog.dirty_count for queue in self.queues) > self.bounds.dirty:
            self._shed_dirty()

    def _shed_dirty(self) -> None:
        for queue in self.queues:
            queue.backlog.compact_dirty()
        # Well under the bound, or every call from here on would have to compact again.
        while sum(queue.backlog.dirty_count for queue in self.queues) > self.bounds.dirty * 3 // 4:
            queue = max(self.queues, key=lambda queue: queue.backlog.dirty_count)
            table = max(queue.backlog.dirty, key=lambda part: queue.backlog.dirty[part].count).table
            logger.warning("too many ids wait; table %r will be sent in full", table.schema.name)
            self.load(table, [queue])

    @property
    def memory(self) -> int:
        return sum(queue.backlog.memory for queue in self.queues)

    def make_room(self, incoming: int) -> None:
        """Spill until `incoming` more bytes fit, or raise. Either way, no change is lost."""
        room = self.bounds.memory // 2  # the other half is for rounds under way
        if self.memory + incoming <= room:
            return
        backlogs = [queue.backlog for queue in self.queues]
        for backlog in backlogs:
            backlog.compact_rows()
        excess = self.memory + incoming - room
        if excess > 0 and sum(backlog.spilled for backlog in backlogs) + excess > self.bounds.spill:
            raise BacklogFullError(
                f"the backlog is at its bounds of {format_size(self.bounds.memory)} in memory and "
                f"{format_size(self.bounds.spill)} on disk, so this call was refused whole; try "
                f"it again once the server is back, or raise spill_limit ({self.last_error})"
            )
        while self.memory and self.memory + incoming > room:
            max(backlogs, key=lambda backlog: backlog.memory).spill_some(self.bounds.spill_dir)

    def add_rows(self, part: TablePart, batch: RowBatch, withheld: Ids) -> None:
        """Keeps a copy of the batch."""
        part.note_refusals(batch, withheld)
        self.rows_refused += len(withheld)
        if len(self.queues) == 1:
            self.queues[0].backlog.add_rows(part, batch.copy(), withheld)
            return
        splits = map(self.placement.split, (batch.ids, batch.deleted, withheld))
        for queue, rows, deleted, bad in zip(self.queues, *splits, strict=True):
            queue.backlog.add_rows(part, batch.take(rows, batch.deleted[deleted]), withheld[bad])

    def spread(self, placement: Placement) -> Backlog | None:
        """Make a queue for each shard. Returns what waited so far; each must send its part."""
        if len(placement) == 1:
            return None
        early = self.queues[0]
        self.placement = placement
        self.queues = [
            ShardQueue(Backlog(), dict(early.to_claim), dict(early.to_load), dict(early.to_end))
            for _ in placement.buckets
        ]
        return early.backlog
