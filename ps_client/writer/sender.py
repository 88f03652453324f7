"""A writer's links together: starting them, watching them, and waiting for them."""

import logging
import threading
import time

from ps_client.connection import Connection
from ps_client.writer.link import Link
from ps_client.writer.state import WriterState
from ps_client.writer.status import cause, collect_stats, main_cause, oldest_change
from ps_core.backoff import backoff
from ps_core.errors import FlushTimeoutError, PSError
from ps_core.logs import Throttle
from ps_core.v1 import service_pb2 as rpc

logger = logging.getLogger(__package__)

_DISCOVERY_SECONDS = 5.0
_STALL_SECONDS = 10.0
_PARTING_SECONDS = 3.0
"""How long `close` waits for a shard that is away and lacks no change."""


class Sender:
    """Its thread finds the fleet, and then logs stalls. Its public methods need the lock."""

    def __init__(self, state: WriterState, connection: Connection, identity: rpc.Hello) -> None:
        self._state = state
        self._connection = connection
        self._identity = identity
        self._warnings = Throttle()
        self.links: list[Link] = []
        self.thread = threading.Thread(target=self._run, name="ps-writer", daemon=True)
        self.thread.start()

    def flush(self, timeout: float | None, *, last: bool = False) -> None:
        """Return once every shard has acknowledged all there is now, or the writer has stopped.

        The `last` flush gives up on a shard that is away, if all it lacks is the flush itself.
        """
        state, began = self._state, time.monotonic()
        state.flushes += 1
        state.request_round()
        number = state.flushes

        def behind() -> list[Link]:
            return [link for link in self.links if link.completed_flush < number]

        def done() -> bool:
            return state.stopped or bool(self.links and not behind())

        def deserted() -> bool:
            if not self.links:
                return last and bool(state.last_error) and not state.queues[0].has_changes
            away = (link.error or not link.may_claim for link in behind())
            return last and all(away) and not any(link.has_changes for link in behind())

        patience = _PARTING_SECONDS if timeout is None else min(_PARTING_SECONDS, timeout)
        if not state.lock.wait_for(done, patience):
            left = None if timeout is None else began + timeout - time.monotonic()
            state.lock.wait_for(lambda: done() or deserted(), left)
        if done():
            return
        why = main_cause(state, behind())
        if deserted():
            logger.warning(
                "all changes were delivered, but the writer's last step was not: %s", why
            )
            return
        loading = {table for queue in state.queues for table in queue.loading}
        rows = collect_stats(state, self.links).backlog_rows
        raise FlushTimeoutError(
            f"after {timeout:g} s, about {rows} changed rows and {len(loading)} whole tables are "
            f"unsent: {why}"
        )

    def release(self, timeout: float) -> None:
        """End the lease on the shards that can be reached in time. On others it will run out."""
        state = self._state
        state.closing = True
        state.lock.notify_all()
        state.lock.wait_for(
            lambda: state.stopped or all(link.closed or not link.connected for link in self.links),
            timeout,
        )

    def _run(self) -> None:
        self._start_links()
        for link in self.links:
            while link.thread.is_alive():
                link.thread.join(_STALL_SECONDS / 10)
                with self._state.lock:
                    self._log_stall()

    def _start_links(self) -> None:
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
            state.before_claims()
            with state.lock:
                state.epoch = max(time.time_ns() // 1000, fleet.highest_epoch + 1)
                state.spread(fleet.placement)
                for shard in fleet.shards:
                    self.links.append(Link(state, self._identity, shard, tuple(self.links)))
            for link in self.links:
                link.thread.start()
            return

    def _log_stall(self) -> None:
        now = time.monotonic()
        for link in self.links:
            queue, lag = link.queue, now - (oldest_change(link) or now)
            # A failure has a warning of its own. A full send is far behind by its nature.
            asked = queue.due or queue.rounds or queue.full_sends or link.in_flight
            moving = queue.full_sends and now - link.delivered_at < _STALL_SECONDS
            stalled = lag >= _STALL_SECONDS and asked and not moving and not link.error
            if stalled and self._warnings.allows():
                logger.warning("streaming is %.0f s behind: %s", lag, cause(self._state, link))
