"""`WriterState`: all that a writer's callers and its links share, under one lock.

Callers leave changes in the shards' queues, and links fetch them. Nobody holds the lock while
talking to a server or reading a source.
"""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ps_client import exits
from ps_client.writer.repair import Baseline
from ps_client.writer.shard_queue import Round, ShardQueue
from ps_client.writer.tables import HeldTable, Lane
from ps_core.arrays import Ids
from ps_core.batch import RowBatch
from ps_core.errors import BacklogFullError, NotReadyError, PSError
from ps_core.logs import Throttle
from ps_core.placement import Placement
from ps_core.units import format_size
from ps_core.v1 import service_pb2 as rpc

logger = logging.getLogger(__package__)


@dataclass(frozen=True)
class Bounds:
    memory: int
    spill: int
    spill_dir: str | Path | None
    dirty: int
    cut: int
    bytes_per_second: float | None


def unforeseen(error: Exception) -> PSError:
    """Log an error that is a source's, or a bug of ours, and give one that ends streaming."""
    logger.error("streaming failed", exc_info=error)
    return PSError(f"streaming failed: {type(error).__name__}: {error}")


class WriterState:
    def __init__(self, bounds: Bounds) -> None:
        self.lock = threading.Condition()
        self.bounds = bounds

        # Set by callers.
        self.before_claims: Callable[[], None] = lambda: None
        self.origin: rpc.Origin | None = None
        """Where a trainer's rows came from, for its Hellos."""
        self.last_snapshot: rpc.Snapshot | None = None
        """The last snapshot that the run has taken since `origin` was set."""
        self.first_keep: int | None = None
        """If set, retention runs once with this `keep` when the run has joined."""
        self.at_rest: Callable[[int], bool] = lambda step: True
        """Whether the sources are still as they were when this step was flushed."""
        self.tables: dict[str, HeldTable] = {}
        self.step: int | None = None
        """Every change up to this step is in the queues or has left them."""
        self.flushes = 0
        self.settled = False
        """Nothing has changed since the last flush began."""
        self.closing = False

        # Set when the fleet is found. Until then, all changes wait as if for a lone server.
        self.placement = Placement()
        self.queues = [ShardQueue(self.placement, 0)]

        # Set by links.
        self.epoch = 0
        self.joined = False
        """Some shard has accepted a Hello, so `epoch` is the run's and no longer our own guess."""
        self.moved = False
        """The model has gone to another fleet, so the links end, and the sender makes new ones."""
        self.fatal: PSError | None = None
        self.loss: PSError | None = None
        self.errors = 0
        self.last_error: PSError | None = None
        self._warnings = Throttle()

        # Set by either.
        self.revision = 0
        """Rises whenever more rows have to be read, so that a cut can tell that it has them all."""
        self.worked_at = 0.0
        """When a cut or a repair last got further, though it may have had nothing to send."""
        self.rows_refused = 0
        self.snapshots = self.snapshot_failures = 0
        self.stopped = False

    def report(self, error: PSError) -> None:
        """Count and log a failure, and stop the writer if trying again cannot help."""
        with self.lock:
            if self.stopped:
                return
            self.errors += 1
            self.last_error = error
            if not error.transient:
                logger.error("streaming has stopped: %s", error)
                self.fatal, self.stopped = error, True
            elif self._warnings.allows(type(error).__name__):
                logger.warning("%s (changes are kept, and sent once that passes)", error)
            self.lock.notify_all()

    def thread(self, work: Callable[[], None], name: str) -> threading.Thread:
        """A thread, not yet started, whose unforeseen failure stops the writer with an error."""

        def run() -> None:
            try:
                work()
            except Exception as error:
                self.report(unforeseen(error))

        return threading.Thread(target=run, name=name, daemon=True)

    def note_work(self) -> None:
        self.worked_at = time.monotonic()
        exits.note_progress()

    # The rest needs the lock.

    def request_round(self) -> None:
        for queue in self.queues:
            queue.due = True
        self.lock.notify_all()

    def seal(self, queue: ShardQueue, *, resend: bool) -> Round:
        self.lock.notify_all()  # there is room again
        return queue.seal(self.step, self.flushes, self.settled, resend=resend)

    def spread(self, placement: Placement) -> None:
        """Make a queue for each shard. They share one round of what has waited so far."""
        if len(placement) > 1:
            early, self.placement = self.queues[0], placement
            if early.to_claim or early.to_load or early.to_resend:
                early.drop_cut(NotReadyError("a full send was planned before it could be sent"))
            self.seal(early, resend=True)
            self.queues = [early.for_shard(placement, shard) for shard in range(len(placement))]

    def set_step(self, step: int) -> None:
        if step != self.step:
            self.step = step
            for queue in self.queues:
                queue.touch()

    def claim(self, table: HeldTable) -> None:
        self.tables[table.schema.name] = table
        self.settled = False
        for queue in self.queues:
            queue.touch()
            queue.to_claim[table] = None

    def load(self, table: HeldTable, *, at_once: bool) -> None:
        self.settled = False
        self.revision += 1
        for lane in table.lanes:
            lane.overflowed = False
        for queue in self.queues:
            queue.load(table, at_once=at_once)

    def repair(self, lane: Lane, since: Baseline | None) -> None:
        self.revision += 1
        for queue in self.queues:
            queue.repair(lane, since)

    def end_load(self, table: HeldTable) -> None:
        table.replacing = False
        for queue in self.queues:
            queue.touch()
            queue.to_end[table] = None

    def add_dirty(self, lane: Lane, ids: Ids) -> None:
        self.revision += 1
        for queue, positions in zip(self.queues, self.placement.split(ids), strict=True):
            if len(mine := ids[positions]):
                queue.touch()
                queue.backlog.add_dirty(lane, mine.copy())
        if self._dirty_count > self.bounds.dirty:
            self._shed_dirty()

    @property
    def _dirty_count(self) -> int:
        return sum(queue.backlog.dirty_count for queue in self.queues)

    def _shed_dirty(self) -> None:
        for queue in self.queues:
            queue.backlog.compact_dirty()
        # Well under the bound, or every call from here on would have to compact again.
        while self._dirty_count > self.bounds.dirty * 3 // 4:
            queue = max(self.queues, key=lambda queue: queue.backlog.dirty_count)
            lane, _ = max(queue.backlog.dirty.items(), key=lambda item: item[1].count)
            if lane.table not in queue.to_load and lane.table not in queue.to_resend:
                name = lane.table.schema.name
                logger.warning("too many ids wait; table %r will be sent in full", name)
            queue.load(lane.table, at_once=False)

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

    def add_rows(self, lane: Lane, batch: RowBatch, withheld: Ids) -> None:
        """Keeps a copy of the batch."""
        lane.note_refusals(batch, withheld)
        self.rows_refused += len(withheld)
        if len(self.queues) == 1:
            self.queues[0].touch()
            self.queues[0].backlog.add_rows(lane, batch.copy(), withheld)
            return
        splits = map(self.placement.split, (batch.ids, batch.deleted, withheld))
        for queue, rows, deleted, bad in zip(self.queues, *splits, strict=True):
            mine = batch.take(rows, batch.deleted[deleted])
            if len(mine) or len(mine.deleted) or len(withheld[bad]):
                queue.touch()
                queue.backlog.add_rows(lane, mine, withheld[bad])
