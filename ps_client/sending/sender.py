"""A writer's links together: starting them, waiting for them, and saying how they are doing."""

import threading
import time
from dataclasses import dataclass

from ps_client.connection import Connection, backoff
from ps_client.sending.link import Link
from ps_client.sending.state import WriterState
from ps_core.errors import FlushTimeoutError, PSError
from ps_core.schema import Progress
from ps_core.v1 import service_pb2 as rpc

_DISCOVERY_SECONDS = 5.0


@dataclass(frozen=True)
class WriterStats:
    rows_sent: int
    """Acknowledged, like `rows_deleted` and `bytes_sent`."""
    rows_deleted: int
    bytes_sent: int
    rows_refused: int
    """For holding NaN or infinity."""
    backlog_rows: int
    """Changes not yet acknowledged. An id may count more than once, and full sends do not count."""
    backlog_bytes: int
    spilled_bytes: int
    full_sends: int
    errors: int
    last_error: str | None
    connected: bool
    """To every shard."""
    step: int | None
    delivered_step: int | None
    """By this writer, to every shard."""
    run_step: int | None
    """By every rank of the run."""
    lag_seconds: float
    """The age of the oldest change that is not acknowledged."""


class Sender:
    """Its methods need the state's lock."""

    def __init__(self, state: WriterState, connection: Connection, identity: rpc.Hello) -> None:
        self._state = state
        self._connection = connection
        self._identity = identity
        self._links: list[Link] = []
        self.thread = threading.Thread(target=self._run, name="ps-writer", daemon=True)
        self.thread.start()

    def _run(self) -> None:
        state, pauses = self._state, backoff()
        while not state.stopped:
            try:
                fleet = self._connection.discover(_DISCOVERY_SECONDS)
            except PSError as error:
                state.report(error)
                with state.lock:
                    state.lock.wait_for(lambda: state.stopped, next(pauses))
                continue
            fleet.close()  # each link makes its own connections
            with state.lock:
                state.epoch = max(time.time_ns() // 1000, fleet.highest_epoch + 1)
                early = state.spread(fleet.placement)
                self._links = [
                    Link(state, self._identity, index, shard, early)
                    for index, shard in enumerate(fleet.shards)
                ]
                del early
            for link in self._links:
                link.thread.start()
            for link in self._links:
                link.thread.join()
            return

    def flush(self, timeout: float | None) -> None:
        """Return once every shard has acknowledged all there is now, or the writer has stopped."""
        state = self._state
        state.flush_number += 1
        state.wake()
        flush_number = state.flush_number

        def done() -> bool:
            return bool(self._links) and all(
                link.completed_flush >= flush_number for link in self._links
            )

        if not state.lock.wait_for(lambda: state.stopped or done(), timeout):
            loading = {table for link in self._links for table in link.rounds.loading}
            loading.update(table for queue in state.queues for table in queue.to_load)
            stats = self.stats()
            why = "the server is slow; flush again" if stats.connected else stats.last_error
            raise FlushTimeoutError(
                f"after {timeout:g} s, about {stats.backlog_rows} changed rows and {len(loading)} "
                f"whole tables are unsent: {why or 'the server has not answered'}"
            )

    def release(self, timeout: float) -> None:
        """End the lease on the shards that can be reached in time. On others it will run out."""
        state = self._state
        state.closing = True
        state.lock.notify_all()
        state.lock.wait_for(
            lambda: state.stopped or all(link.closed or not link.connected for link in self._links),
            timeout,
        )

    def stats(self) -> WriterStats:
        return collect_stats(self._state, self._links)


def collect_stats(state: WriterState, links: list[Link]) -> WriterStats:
    backlogs = [queue.backlog for queue in state.queues]
    in_flight = [outgoing for link in links for outgoing in link.in_flight]
    times = [
        *(backlog.since for backlog in backlogs),
        *(link.rounds.since for link in links),
        *(outgoing.since for outgoing in in_flight),
    ]
    steps = [link.delivered_step for link in links if link.delivered_step is not None]
    now = time.monotonic()
    return WriterStats(
        rows_sent=sum(link.rows_sent for link in links),
        rows_deleted=sum(link.rows_deleted for link in links),
        bytes_sent=sum(link.bytes_sent for link in links),
        rows_refused=state.rows_refused,
        backlog_rows=sum(backlog.count for backlog in backlogs)
        + sum(link.rounds.backlog for link in links)
        + sum(outgoing.rows + outgoing.deleted for outgoing in in_flight),
        backlog_bytes=sum(backlog.memory + 8 * backlog.dirty_count for backlog in backlogs)
        + sum(outgoing.nbytes for outgoing in in_flight),
        spilled_bytes=sum(backlog.spilled for backlog in backlogs),
        full_sends=state.full_sends,
        errors=state.errors,
        last_error=str(state.last_error) if state.last_error else None,
        connected=bool(links) and all(link.connected for link in links),
        step=state.step,
        delivered_step=min(steps) if links and len(steps) == len(links) else None,
        run_step=Progress.of_shards(link.progress for link in links).step,
        lag_seconds=now - min(filter(None, times), default=now),
    )
