"""The desk: all that a writer's callers and its links share, under one lock.

Callers leave changes here, and links fetch them. Nobody holds the lock while talking to a server or
reading a source.
"""

import logging
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

from ps_client.sending.lanes import HeldTable, Lane
from ps_client.sending.outbox import Outbox
from ps_core.arrays import Ids
from ps_core.batch import RowBatch
from ps_core.errors import BacklogFullError, PSError
from ps_core.placement import Placement
from ps_core.units import format_size

logger = logging.getLogger("ps_client.writer")

_QUIET_SECONDS = 30.0


@dataclass(frozen=True)
class Bounds:
    memory: int
    spill: int
    spill_dir: str | Path | None
    dirty: int


@dataclass
class Tray:
    """One shard's share of the desk."""

    outbox: Outbox = field(default_factory=Outbox)
    to_claim: dict[HeldTable, None] = field(default_factory=dict)
    """Tables that are new, or have a new schema."""
    to_load: dict[HeldTable, None] = field(default_factory=dict)
    """Tables to be sent in full. Until that begins, their dirty ids need not be kept."""
    to_end: dict[HeldTable, None] = field(default_factory=dict)
    """Tables whose replacement has been handed over in full."""


class Desk:
    def __init__(self, bounds: Bounds) -> None:
        self.lock = threading.Condition()
        self.bounds = bounds
        self.tables: dict[str, HeldTable] = {}
        # Until a server has told us of its fleet, all changes wait as if for a lone server.
        self.placement = Placement()
        self.trays = [Tray()]

        self.epoch = 0
        self.step: int | None = None
        """Every change up to this step is on the desk or has left it."""
        self.pulse = 0
        """Raised to have each link begin a round."""
        self.ticket = 0
        """Raised by each flush."""
        self.quiet = False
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
        self.pulse += 1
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
            elif now - self._logged_at.get(type(error), -_QUIET_SECONDS) >= _QUIET_SECONDS:
                self._logged_at[type(error)] = now
                logger.warning("%s (changes are kept, and sent once that passes)", error)
            self.lock.notify_all()

    # The rest needs the lock.

    def claim(self, table: HeldTable) -> None:
        self.tables[table.schema.name] = table
        self.quiet = False
        for tray in self.trays:
            tray.to_claim[table] = None

    def load(self, table: HeldTable, trays: list[Tray] | None = None) -> None:
        for lane in () if trays else table.lanes:
            lane.overflowed = False
        for tray in trays or self.trays:
            tray.outbox.drop_dirty(table)
            tray.to_load[table] = None

    def add_dirty(self, lane: Lane, ids: Ids) -> None:
        for tray, positions in zip(self.trays, self.placement.split(ids), strict=True):
            if lane.table not in tray.to_load and len(mine := ids[positions]):
                tray.outbox.add_dirty(lane, mine.copy())
        if sum(tray.outbox.dirty_count for tray in self.trays) > self.bounds.dirty:
            self._shed_dirty()

    def _shed_dirty(self) -> None:
        for tray in self.trays:
            tray.outbox.compact_dirty()
        # Well under the bound, or every call from here on would have to compact again.
        while sum(tray.outbox.dirty_count for tray in self.trays) > self.bounds.dirty * 3 // 4:
            tray = max(self.trays, key=lambda tray: tray.outbox.dirty_count)
            table = max(tray.outbox.dirty, key=lambda lane: tray.outbox.dirty[lane].count).table
            logger.warning("too many ids wait; table %r will be sent in full", table.schema.name)
            self.load(table, [tray])

    @property
    def memory(self) -> int:
        return sum(tray.outbox.memory for tray in self.trays)

    def make_room(self, incoming: int) -> None:
        """Spill until `incoming` more bytes fit, or raise. Either way, no change is lost."""
        room = self.bounds.memory // 2  # the other half is for rounds under way
        if self.memory + incoming <= room:
            return
        outboxes = [tray.outbox for tray in self.trays]
        for outbox in outboxes:
            outbox.compact_rows()
        excess = self.memory + incoming - room
        if excess > 0 and sum(outbox.spilled for outbox in outboxes) + excess > self.bounds.spill:
            raise BacklogFullError(
                f"the backlog is at its bounds of {format_size(self.bounds.memory)} in memory and "
                f"{format_size(self.bounds.spill)} on disk, so this call was refused whole; try "
                f"it again once the server is back, or raise spill_limit ({self.last_error})"
            )
        while self.memory and self.memory + incoming > room:
            max(outboxes, key=lambda outbox: outbox.memory).spill_some(self.bounds.spill_dir)

    def add_rows(self, lane: Lane, batch: RowBatch, withheld: Ids) -> None:
        """Keeps a copy of the batch."""
        lane.note_refusals(batch, withheld)
        self.rows_refused += len(withheld)
        if len(self.trays) == 1:
            self.trays[0].outbox.add_rows(lane, batch.copy(), withheld)
            return
        splits = map(self.placement.split, (batch.ids, batch.deleted, withheld))
        for tray, rows, deleted, bad in zip(self.trays, *splits, strict=True):
            tray.outbox.add_rows(lane, batch.take(rows, batch.deleted[deleted]), withheld[bad])

    def spread(self, placement: Placement) -> Outbox | None:
        """Make a tray for each shard. Returns what waited so far; each must send its part."""
        if len(placement) == 1:
            return None
        early = self.trays[0]
        self.placement = placement
        self.trays = [
            Tray(Outbox(), dict(early.to_claim), dict(early.to_load), dict(early.to_end))
            for _ in placement.buckets
        ]
        return early.outbox
