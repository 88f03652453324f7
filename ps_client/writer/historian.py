"""`Historian`: what a writer does for its model's history, apart from sending rows."""

import logging
import threading
from contextlib import suppress

from ps_client.connection import Connection
from ps_client.snapshots import operations
from ps_client.snapshots.watermarks import compare_watermarks
from ps_client.writer.sender import Sender
from ps_client.writer.state import WriterState
from ps_core.errors import PSError

logger = logging.getLogger(__package__)

_INTERVAL_SECONDS = 2.0
_PATIENCE_SECONDS = 5.0


class Historian:
    """Passes the shards' watermarks around, and lets old snapshots expire.

    Rank 0 passes them every few seconds on a thread, so that a loss shows even if the job is
    killed. Every rank passes them as it closes, since any rank may be the last to have written.
    """

    def __init__(
        self, state: WriterState, sender: Sender, connection: Connection, rank: int
    ) -> None:
        self._state = state
        self._sender = sender
        self._connection = connection
        self._rank = rank
        if not rank:
            threading.Thread(target=self._run, name="ps-history", daemon=True).start()

    def after_cut(self, keep: int | None) -> None:
        if not self._rank:
            self._record(keep)

    def at_close(self) -> None:
        if self._has_joined():
            self._record(self._take_first_keep())

    def _run(self) -> None:
        state, recorded = self._state, None
        while True:
            with state.lock:
                if state.lock.wait_for(lambda: state.stopped or state.closing, _INTERVAL_SECONDS):
                    return
            delivered = [link.delivered_at for link in self._sender.links]
            if delivered != recorded and self._has_joined():
                recorded = delivered
                self._record(self._take_first_keep())

    def _has_joined(self) -> bool:
        links = self._sender.links
        return bool(links) and all(link.connected or link.closed for link in links)

    def _take_first_keep(self) -> int | None:
        """A job that takes no snapshot must still let go of those taken before earlier runs."""
        with self._state.lock:
            keep, self._state.first_keep = self._state.first_keep, None
        return None if self._rank else keep

    def _record(self, keep: int | None) -> None:
        if keep is None and len(self._sender.links) < 2:
            return
        patience = min(self._connection.timeout, _PATIENCE_SECONDS)
        with suppress(PSError), self._connection.clone(patience) as brief:
            compare_watermarks(brief)  # the links report a shard's failures
        if keep is not None:
            try:
                with self._connection.clone() as connection:
                    operations.expire(connection, keep)
            except Exception as failure:  # a snapshot's future must end, whatever happens here
                error = failure if isinstance(failure, PSError) else PSError(repr(failure))
                logger.warning("old snapshots could not be deleted: %s", error)
                with self._state.lock:
                    self._state.errors += 1
                    self._state.last_error = error
