"""How a writer is doing, and what holds it back. All of it needs the writer's lock."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from ps_client.writer.link import Link
from ps_client.writer.state import WriterState
from ps_core.schema import Progress
from ps_core.units import format_size


@dataclass(frozen=True)
class WriterStats:
    """What `Writer.stats` returns."""

    rows_sent: int
    """This counts what was acknowledged, as do `rows_deleted` and `bytes_sent`."""
    rows_deleted: int
    bytes_sent: int
    rows_refused: int
    """Rows that were left out for holding NaN or infinity."""
    backlog_rows: int
    """Changes not yet acknowledged. An id may count more than once, and full sends do not count."""
    backlog_bytes: int
    spilled_bytes: int
    full_sends: int
    errors: int
    last_error: str | None
    connected: bool
    """True while every shard has accepted the writer."""
    step: int | None
    delivered_step: int | None
    """The last step that this writer has delivered to every shard."""
    run_step: int | None
    """The last step that every rank of the run has delivered."""
    lag_seconds: float
    """The age of the oldest change, or step, that is not delivered."""
    waiting_for: str | None = None
    """What holds that back, in words."""
    snapshots: int = 0
    """Cuts that became snapshots."""
    snapshot_failures: int = 0


def oldest_change(link: Link) -> float | None:
    reports = (outgoing.report for outgoing in link.in_flight)
    times = (*link.queue.times(), *(report.since for report in reports if report))
    return min(times, default=None)


def cause(state: WriterState, link: Link) -> str:
    """Why this link has not delivered all that it has."""
    shard = link.shard.name
    if error := link.error or link.read_error:
        return str(error)
    if not link.may_claim:
        return f"an earlier shard has yet to grant the tables that are to be claimed on {shard}"
    if link.call and link.call.waiting:
        return f"{shard} is slowing this writer: {link.call.waiting}"
    if not link.connected:
        return f"{shard} has not answered"
    if link.in_flight and link.in_flight[-1].cut:
        return f"{shard} is waiting for all ranks to join a snapshot"
    if link.rate.delay and state.bounds.bytes_per_second:
        return f"max_bytes_per_second allows {format_size(state.bounds.bytes_per_second)} a second"
    if link.reading:
        repairing = any(send.repair for send in link.queue.full_sends.values())
        return "rows are being compared" if repairing else "rows are being read from their source"
    if link.in_flight or link.claiming:
        return f"{shard} is slow to acknowledge"
    if link.sweeping:
        return f"{shard} is removing the rows that a full send left out"
    if link.queue.due or link.queue.rounds or link.queue.full_sends:
        return "rows are being sent"
    return "changes wait for advance() or flush()"


def main_cause(state: WriterState, links: Sequence[Link]) -> str:
    """The `cause` of a link that has failed, or else of the link that is furthest behind."""
    if not links:
        return str(state.last_error or "the server has not answered")
    now = time.monotonic()
    return cause(state, min(links, key=lambda link: (not link.error, oldest_change(link) or now)))


def collect_stats(state: WriterState, links: Sequence[Link]) -> WriterStats:
    backlogs = [queue.backlog for queue in state.queues]
    in_flight = [outgoing for link in links for outgoing in link.in_flight]
    copies = {each.copy for queue in state.queues for each in queue.rounds}
    times = map(oldest_change, links) if links else state.queues[0].times()
    oldest = min(filter(None, times), default=None)
    steps = [link.delivered_step for link in links if link.delivered_step is not None]
    return WriterStats(
        rows_sent=sum(link.rows_sent for link in links),
        rows_deleted=sum(link.rows_deleted for link in links),
        bytes_sent=sum(link.bytes_sent for link in links),
        rows_refused=state.rows_refused,
        backlog_rows=sum(queue.rows_waiting for queue in state.queues)
        + sum(outgoing.rows + outgoing.deleted for outgoing in in_flight),
        backlog_bytes=sum(backlog.memory + 8 * backlog.dirty_count for backlog in backlogs)
        + sum(outgoing.nbytes for outgoing in in_flight),
        spilled_bytes=sum(backlog.spilled for backlog in backlogs) + sum(c.spilled for c in copies),
        full_sends=sum(queue.loads_begun for queue in state.queues),
        errors=state.errors,
        last_error=str(state.last_error) if state.last_error else None,
        connected=bool(links) and all(link.connected for link in links),
        step=state.step,
        delivered_step=min(steps) if links and len(steps) == len(links) else None,
        run_step=Progress.of_shards(link.progress for link in links).step,
        lag_seconds=0.0 if oldest is None else time.monotonic() - oldest,
        waiting_for=None if oldest is None else main_cause(state, links),
        snapshots=state.snapshots,
        snapshot_failures=state.snapshot_failures,
    )
