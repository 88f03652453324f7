"""`LabelWatch`: keeping up with where a label points."""

import logging
import threading
import time
from collections.abc import Sequence

from ps_client.connection import FleetEndpoints, HasConnection, wait_limit
from ps_client.snapshots.history import LATEST, History, SnapshotInfo
from ps_core import names
from ps_core.backoff import backoff
from ps_core.errors import (
    CorruptionError,
    MovedError,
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
    """Tells a follower where a label points. It long-polls each shard from a thread."""

    def __init__(self, client: HasConnection, label: str) -> None:
        self._label = names.check_name(label, "label")
        self._connection = client._connection.clone(_RETRY_SECONDS)
        self._lock = threading.Condition()  # guards the rest
        self._answers: list[rpc.ListSnapshotsResponse | None] = []
        self._outages: dict[int, str] = {}
        self._found: SnapshotInfo | None = None
        self._history: History | None = None
        self._handed_out: SnapshotInfo | None = None
        self._absence: str | None = "the server has not answered"
        self._failure: PSError | None = None
        self._log_throttle = Throttle()
        self._fleet: FleetEndpoints | None = None
        self.version = 0
        """Rises whenever the label moves, alike on a fleet and on its mirrors."""
        self.has_tried = False
        """The shards have answered, or have failed to."""
        self.closed = False
        self._spawn(0, None)

    @property
    def reason(self) -> str | None:
        """Why `wait` gives nothing, or what may be out of date. None if all is well."""
        with self._lock:
            return next(iter(self._outages.values()), self._absence)

    def wait(self, timeout: float | None) -> SnapshotInfo | None:
        """The label's snapshot, as soon as it is another than last time, or after `timeout`."""
        with self._lock:
            self._lock.wait_for(
                lambda: self._found != self._handed_out or self._failure or self.closed,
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
            self.closed = True
            self._lock.notify_all()
        self._connection.close()

    def _spawn(self, index: int, fleet: FleetEndpoints | None) -> None:
        arguments = (index, fleet)
        threading.Thread(target=self._watch, args=arguments, name="ps-label", daemon=True).start()

    def _watch(self, index: int, fleet: FleetEndpoints | None) -> None:
        """The thread of shard 0 has no `fleet`, and goes wherever the model does."""
        pauses = backoff()
        while not self.closed and not self._failure and fleet in (None, self._fleet):
            try:
                self._poll(index, fleet or self._present_fleet())
                pauses = backoff()
            except MovedError:
                time.sleep(next(pauses))
            except PSError as error:
                if fleet in (None, self._fleet):
                    self._note(index, error, next(pauses))
            except Exception as cause:  # or `wait` would go on giving the old snapshot
                self._note(index, PSError(f"watching the label failed: {cause!r}"), 0)
        if self.closed:
            self._connection.close()  # again, in case the fleet was found after `close`

    def _present_fleet(self) -> FleetEndpoints:
        if (fleet := self._connection.fleet) is not self._fleet:
            with self._lock:
                self._fleet, self._answers, self._outages = fleet, [None] * len(fleet.shards), {}
            for other in range(1, len(fleet.shards)):
                self._spawn(other, fleet)
        return fleet

    def _poll(self, index: int, fleet: FleetEndpoints) -> None:
        connection, known = self._connection, self._answers
        if fleet is not self._fleet:
            return
        last = None if index in self._outages else known[index]
        request = rpc.ListSnapshotsRequest(
            model=connection.model, unless_version=last.version if last else 0
        )
        answer = fleet.shards[index].attempt("ListSnapshots", request, _POLL_SECONDS)
        with self._lock:
            if fleet is not self._fleet:
                return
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
        self.has_tried = True
        promotions = history.promotions.get(self._label)
        self.version = promotions[-1].version if promotions else 0
        self.version = history.head.order if self._label == LATEST else self.version
        self._lock.notify_all()
        return True

    def _note(self, index: int, error: PSError, pause: float) -> None:
        with self._lock:
            if self.closed:
                return
            self._outages[index], self.has_tried = str(error), True
            if not error.transient:
                self._failure = error
                self._lock.notify_all()
            elif self._log_throttle.allows():
                logger.warning(
                    "%s (label %r is watched again once that passes)", error, self._label
                )
            self._lock.wait_for(lambda: self.closed or self._failure, pause)
