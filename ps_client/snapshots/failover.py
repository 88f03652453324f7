"""Reading snapshots from a fallback fleet, usually a mirror, while the model's own cannot serve."""

import logging
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Generic, TypeVar

from ps_client.connection import Connection, HasConnection, wait_limit
from ps_client.connection.waiting import complete, in_place
from ps_client.snapshots.history import SnapshotInfo, history_of
from ps_client.snapshots.label_watch import LabelWatch
from ps_core.errors import CorruptionError, NotFoundError, NotReadyError, PSError, UnavailableError
from ps_core.logs import Throttle

logger = logging.getLogger(__name__)

_Reader = TypeVar("_Reader", bound=HasConnection)
_Result = TypeVar("_Result")

PATIENCE_SECONDS = 1.0
"""For how long a read waits for the model's own fleet before it asks the fallback."""
_PROBE_SECONDS = 2.0
_POLL_SECONDS = 0.05
_OUTAGES = (UnavailableError, NotReadyError, CorruptionError)


class Failover(Generic[_Reader]):
    """Chooses the fleet for each read of a snapshot or a label. Thread-safe."""

    def __init__(self, home: _Reader, hasty: _Reader, fallback: _Reader) -> None:
        """`hasty` reads the same fleet as `home`, but it and `fallback` have short timeouts."""
        self._home, self._hasty, self._fallback = home, hasty, fallback
        self._away = False
        self._probe_due = 0.0
        self._probing = threading.Lock()
        self._warnings = Throttle()

    async def read(
        self,
        work: Callable[[_Reader], Awaitable[_Result]],
        run: Callable[[Callable[[], bool]], Awaitable[bool]],
        snapshot: str | None,
        label: str | None,
    ) -> _Result:
        """If neither fleet answers in time, the model's own gets the client's whole timeout.

        `run` calls a function that blocks.
        """
        cause: PSError | None = None
        if self._away:
            self._probe_soon(snapshot, label)
        else:
            try:
                return await work(self._hasty)
            except _OUTAGES as error:
                cause = error
            except NotFoundError as error:
                if not await run(lambda: self._is_lost(snapshot, label)):
                    raise
                cause = error
        try:
            result = await work(self._fallback)
        except (*_OUTAGES, NotFoundError):
            result = await work(self._home)
            self._away = False
            return result
        if cause:
            self._away, self._probe_due = True, time.monotonic() + _PROBE_SECONDS
            if self._warnings.allows():
                logger.warning("%s (reads go to the fallback meanwhile)", cause)
        return result

    def read_blocking(
        self, work: Callable[[_Reader], _Result], snapshot: str | None, label: str | None
    ) -> _Result:
        return complete(self.read(lambda r: in_place(partial(work, r)), in_place, snapshot, label))

    def locate(self, snapshot: str | None, label: str | None) -> tuple[Connection, str]:
        """For a long read: the connection to a fleet that has the snapshot, and its name."""

        def find(reader: _Reader) -> tuple[Connection, str]:
            history = history_of(reader)
            found = history.labelled(label) if label else history.complete(str(snapshot))
            return (self._home if reader is self._hasty else reader)._connection, found.name

        return self.read_blocking(find, snapshot, label)

    def close(self) -> None:
        self._hasty._connection.close()
        self._fallback._connection.close()

    def _is_lost(self, snapshot: str | None, label: str | None) -> bool:
        """False if the fleet can read that version, or if somebody has removed it on purpose."""
        try:
            history = history_of(self._hasty)
        except _OUTAGES:
            return True
        if label is None and snapshot not in history.snapshots:
            return not history.snapshots or bool(history.lost)
        if label in history.promotions and label not in history.labels:
            return False
        try:
            history.complete(history.label(label).snapshot if label else str(snapshot))
        except (*_OUTAGES, NotFoundError):
            return True
        return False

    def _probe_soon(self, snapshot: str | None, label: str | None) -> None:
        """A thread finds out whether the fleet is back, so that no read has to wait for that."""

        def probe() -> None:
            try:
                with suppress(PSError):
                    self._away = self._is_lost(snapshot, label)
                self._probe_due = time.monotonic() + _PROBE_SECONDS
            finally:
                self._probing.release()

        if time.monotonic() >= self._probe_due and self._probing.acquire(blocking=False):
            threading.Thread(target=probe, name="ps-failover", daemon=True).start()


class FailoverWatch:
    """A `LabelWatch` of two fleets, which sends its client to the one that serves the label.

    A fallback that lags is not followed back in time: its label may be one that was withdrawn.
    """

    def __init__(self, connection: Connection, fallback: Connection, label: str) -> None:
        self._location, self._address = connection.location, fallback.address
        self._home = LabelWatch(connection.at_address(self._location.home), label)
        self._fallback = LabelWatch(fallback, label)
        self._lock = threading.Lock()  # guards the rest
        self._highest = 0
        self._handed_out: SnapshotInfo | None = None

    @property
    def reason(self) -> str | None:
        return self._choose().reason

    def wait(self, timeout: float | None) -> SnapshotInfo | None:
        """As `LabelWatch.wait`."""
        limit = wait_limit(timeout)
        deadline = None if limit is None else time.monotonic() + limit
        while True:
            found = self._choose().wait(0)
            late = deadline is not None and time.monotonic() >= deadline
            if found != self._handed_out or late or self._home.closed:
                self._handed_out = found
                return found
            time.sleep(_POLL_SECONDS)

    def has_passed(self, snapshot: SnapshotInfo) -> bool:
        return self._choose().has_passed(snapshot)

    def close(self) -> None:
        self._home.close()
        self._fallback.close()

    def _choose(self) -> LabelWatch:
        home, fallback = self._home, self._fallback
        with self._lock:
            self._highest = max(self._highest, home.version)
            is_sound = home.reason is None and home.version >= self._highest
            is_fit = fallback.reason is None and fallback.version >= self._highest
            detour = self._address if home.has_tried and not is_sound and is_fit else None
            if bool(detour) != bool(self._location.detour):
                why = home.reason or "the label is newest there"
                logger.warning("following the label at %s: %s", detour or "its own fleet", why)
                self._location.detour = detour
            if detour:
                self._highest = fallback.version
            # Without an answer from either, what was last chosen stays.
            stays = home.reason is not None and home.version < self._highest
            return fallback if detour or (stays and fallback.version >= self._highest) else home


def watch_label(client: HasConnection, label: str) -> LabelWatch | FailoverWatch:
    """For a follower, whose client then goes wherever the watch finds the label."""
    connection = client._connection
    if connection.fallback is None:
        return LabelWatch(client, label)
    return FailoverWatch(connection, connection.at_address(connection.fallback), label)
