"""`LabelWatch`: keeping up with where a label points."""

import logging
import threading
from collections.abc import Sequence

from ps_client.connection import HasConnection, wait_limit
from ps_client.snapshots.history import LATEST, History, SnapshotInfo
from ps_core import names
from ps_core.backoff import backoff
from ps_core.errors import (
    CorruptionError,
    NotFoundError,
    NotReadyError,
    PSError,
)
from ps_core.logs import Throttle
from ps_core.v1 import service_pb2 as rpc

logger = logging.getLogger(__name__)

_POLL_SECONDS = 15.0
"""A shard answers within 5 s, even if nothing changes."""
_RETRY_SECONDS = 3.0
"""Short, so that `reason` soon tells of an outage."""


class LabelWatch:
    """It has a thread for each shard. Followers and the backup watcher use it."""

    def __init__(self, client: HasConnection, label: str) -> None:
        self._label = names.check_name(label, "label")
        self._connection = client._connection.another(_RETRY_SECONDS)
        self._lock = threading.Condition()  # guards the rest
        self._answers: list[rpc.ListSnapshotsResponse | None] = []
        self._outages: dict[int, str] = {}
        self._found: SnapshotInfo | None = None
        self._history: History | None = None
        self._handed_out: SnapshotInfo | None = None
        self._absence: str | None = "the server has not answered"
        self._failure: PSError | None = None
        self._log_throttle = Throttle()
        self._closed = False
        self._spawn(0)

    @property
    def reason(self) -> str | None:
        """Why `wait` gives nothing, or what may be out of date. None if all is well."""
        with self._lock:
            return next(iter(self._outages.values()), self._absence)

    def wait(self, timeout: float | None) -> SnapshotInfo | None:
        """The label's snapshot, as soon as it is another than last time, or after `timeout`."""
        with self._lock:
            self._lock.wait_for(
                lambda: self._found != self._handed_out or self._failure or self._closed,
                wait_limit(timeout),
            )
            if self._failure:
                raise self._failure.with_traceback(None)
            self._handed_out = self._found
            return self._found

    def has_passed(self, snapshot: SnapshotInfo) -> bool:
        """True if the label points at this snapshot, or at one that was trained on from it."""
        with self._lock:
            history, found = self._history, self._found
            return bool(history and found and history.descends_from(found, snapshot))

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._lock.notify_all()
        self._connection.close()

    def _spawn(self, index: int) -> None:
        threading.Thread(target=self._watch, args=(index,), name="ps-label", daemon=True).start()

    def _watch(self, index: int) -> None:
        pauses = backoff()
        while not self._closed and not self._failure:
            try:
                self._poll(index)
                pauses = backoff()
            except PSError as error:
                self._note(index, error, next(pauses))
            except Exception as cause:  # or `wait` would go on giving the old snapshot
                self._note(index, PSError(f"watching the label failed: {cause!r}"), 0)
        if self._closed:
            self._connection.close()  # again, in case the fleet was found after `close`

    def _poll(self, index: int) -> None:
        connection = self._connection
        if not self._answers:
            self._answers = [None] * len(connection.fleet.shards)
            for other in range(1, len(self._answers)):
                self._spawn(other)
        last = None if index in self._outages else self._answers[index]
        request = rpc.ListSnapshotsRequest(
            model=connection.model, unless_version=last.version if last else 0
        )
        answer = connection.fleet.shards[index].attempt("ListSnapshots", request, _POLL_SECONDS)
        with self._lock:
            self._answers[index] = answer
            self._outages.pop(index, None)
            answers = [each for each in self._answers if each is not None]
            if len(answers) < len(self._answers) or self._take(answers, fresh=len(answers) == 1):
                return
        fresh = connection.ask_all(
            "ListSnapshots", rpc.ListSnapshotsRequest(model=connection.model)
        )
        with self._lock:
            if self._answers == answers:  # or the thread that has a newer one will judge
                self._take(fresh, fresh=True)

    def _take(self, answers: Sequence[rpc.ListSnapshotsResponse], *, fresh: bool) -> bool:
        """Answers of different ages may each lack a snapshot that the others have, so a loss or a
        step back is believed only of `fresh` ones. Returns whether these were believed."""
        history, old = History(self._connection.model, answers), self._found
        try:
            new, absence = history.labelled(self._label), None
        except (NotFoundError, NotReadyError, CorruptionError) as error:
            new, absence = None, str(error)
        is_back = old and new and self._label == LATEST and not history.descends_from(new, old)
        if old and not fresh and (not new or is_back):
            return False
        self._found, self._absence, self._history = new, absence, history
        self._lock.notify_all()
        return True

    def _note(self, index: int, error: PSError, pause: float) -> None:
        with self._lock:
            if self._closed:
                return
            self._outages[index] = str(error)
            if not error.transient:
                self._failure = error
                self._lock.notify_all()
            elif self._log_throttle.allows():
                logger.warning(
                    "%s (label %r is watched again once that passes)", error, self._label
                )
            self._lock.wait_for(lambda: self._closed or self._failure, pause)
