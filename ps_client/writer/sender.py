"""A writer's links together: starting them, watching them, and waiting for them."""

import logging
import math
import time
from collections.abc import Callable

from ps_client import exits
from ps_client.connection import Connection, FleetEndpoints
from ps_client.writer.link import Link
from ps_client.writer.relocation import relocate
from ps_client.writer.state import WriterState
from ps_client.writer.status import cause, collect_stats, main_cause, oldest_change
from ps_core.backoff import backoff
from ps_core.errors import FlushTimeoutError, NotReadyError, PSError
from ps_core.logs import Throttle
from ps_core.v1 import service_pb2 as rpc

logger = logging.getLogger(__package__)

_DISCOVERY_SECONDS = 5.0
_STALL_SECONDS = 10.0
_REPAIR_SECONDS = 60.0
_RECHECK_SECONDS = 0.25
_PARTING_SECONDS = 3.0
"""How long `close` waits for a shard that is away and lacks no change."""


class Sender:
    """Its thread finds the fleet, follows moves and logs stalls. Public methods need the lock."""

    def __init__(self, state: WriterState, connection: Connection, identity: rpc.Hello) -> None:
        self._state = state
        self._connection = connection
        self._identity = identity
        self._warnings = Throttle()
        self.links: list[Link] = []
        self.thread = state.thread(self._run, "ps-writer")
        self.thread.start()

    def flush(self, timeout: float | None, *, last: bool = False) -> None:
        """Return once every shard has acknowledged all there is now, or the writer has stopped.

        It raises after `timeout` seconds in which none of the shards that lack rows got further.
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
        self._wait(
            lambda: done() or (deserted() and time.monotonic() >= began + patience), behind, timeout
        )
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
            f"after {timeout:g} s without progress, about {rows} changed rows and {len(loading)} "
            f"whole tables are unsent: {why}"
        )

    def await_repairs(self) -> None:
        """Only the shard knows which rows a repair must delete, so no cut can copy its rest."""
        state = self._state

        def repairing() -> bool:
            return any(queue.is_repairing for queue in state.queues)

        def behind() -> list[Link]:
            return [link for link in self.links if link.queue.is_repairing]

        def ended() -> bool:
            state.note_work()  # other ranks' markers may be waiting for ours
            away = any(link.error for link in behind()) if self.links else state.last_error
            return bool(state.stopped or away or not repairing())

        if repairing():
            state.request_round()
            self._wait(ended, behind, _REPAIR_SECONDS)
        if repairing():
            raise NotReadyError(
                "its tables are still being compared with the server's, and that has stalled: "
                f"{main_cause(state, behind())}"
            )

    def _wait(
        self, done: Callable[[], bool], behind: Callable[[], list[Link]], timeout: float | None
    ) -> None:
        """Wait until `done()`, or until the links that are behind have stalled for `timeout`."""
        advanced_at, timeout = time.monotonic(), math.inf if timeout is None else timeout
        while not done():
            now = time.monotonic()
            if (latest := max((link.advanced_at for link in behind()), default=0)) > advanced_at:
                advanced_at = latest
                exits.note_progress()
            if (left := advanced_at + timeout - now) <= 0:
                return
            self._state.lock.wait(min(max(left, 0.001), _RECHECK_SECONDS))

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
        while not self._state.stopped and (self._state.moved or not self.links):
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
            if not self.links:
                state.before_claims()
            try:
                with state.lock:
                    self._link_to(fleet)
            except PSError as error:  # half a relocation cannot be tried again
                state.report(PSError(str(error)) if error.transient else error)
                return
            for link in self.links:
                link.thread.start()
            return

    def _link_to(self, fleet: FleetEndpoints) -> None:
        state, former = self._state, self.links
        if not state.joined:
            state.epoch = max(time.time_ns() // 1000, fleet.highest_epoch + 1)
        if former:
            relocate(state, former, fleet.placement)
        else:
            state.spread(fleet.placement)
        links: list[Link] = []
        for shard in fleet.shards:
            links.append(Link(state, self._identity, shard, tuple(links)))
        for link in former:
            links[0].rows_sent += link.rows_sent
            links[0].rows_deleted += link.rows_deleted
            links[0].bytes_sent += link.bytes_sent
        self.links, state.moved = links, False
        state.lock.notify_all()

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
