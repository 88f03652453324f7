"""Labels: names that point at one snapshot of a model, and can be moved to another."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from ps_client.connection import Connection, HasConnection, wait_limit
from ps_client.snapshots import operations
from ps_client.snapshots.operations import SnapshotInfo
from ps_core import names
from ps_core.backoff import backoff
from ps_core.errors import InvalidInputError, NotFoundError, PSError, UnavailableError
from ps_core.logs import Throttle
from ps_core.v1 import service_pb2 as rpc

logger = logging.getLogger(__name__)

_Result = TypeVar("_Result")

LATEST = "latest"
"""The built-in label: the newest snapshot that is at one step and complete on every shard."""

_POLL_SECONDS = 15.0
"""A shard answers within 5 s, even if nothing changes."""
_RETRY_SECONDS = 3.0
"""Short, so that `reason` soon tells of an outage."""


@dataclass(frozen=True)
class Promotion:
    snapshot: str | None
    """None if the label was removed."""
    time: float
    """Seconds since 1970."""


@dataclass(frozen=True)
class LabelInfo:
    name: str
    snapshot: str
    history: tuple[Promotion, ...]
    """The last promotions, oldest first. That of `latest` is the whole snapshots that exist."""


class SnapshotListing:
    """The snapshots and labels of a fleet, from one answer of each shard."""

    def __init__(self, model: str, answers: Sequence[rpc.ListSnapshotsResponse]) -> None:
        self._model = model
        self.snapshots = {each.name: each for each in operations.merge_all(answers)}
        self._promotions: dict[str, dict[tuple[int, str], rpc.Label.Promotion]] = {}
        for answer in reversed(answers):  # so that the times are those of the first shard
            for label in answer.labels:
                known = self._promotions.setdefault(label.name, {})
                known.update({(each.version, each.snapshot): each for each in label.history})

    @staticmethod
    def of(connection: Connection) -> "SnapshotListing":
        return SnapshotListing(connection.model, operations.ask_for_lists(connection))

    @cached_property
    def labels(self) -> dict[str, LabelInfo]:
        histories = {
            name: tuple(Promotion(p.snapshot or None, p.time) for _, p in sorted(known.items()))
            for name, known in self._promotions.items()
        }
        histories[LATEST] = tuple(
            Promotion(each.name, each.time) for each in self.snapshots.values() if each.whole
        )
        return {
            name: LabelInfo(name, history[-1].snapshot, history)
            for name, history in sorted(histories.items())
            if history and history[-1].snapshot
        }

    def next_version(self, label: str) -> int:
        versions = (version + 1 for version, _ in self._promotions.get(label, ()))
        return max([time.time_ns() // 1000, *versions])

    def label(self, name: str) -> LabelInfo:
        labels = self.labels
        if name in labels:
            return labels[name]
        if name == LATEST:
            raise NotFoundError(
                f"model {self._model!r} has no snapshot that is at one step and on every shard, so "
                f"no label {LATEST!r}; take one"
            )
        known = ", ".join(map(repr, list(labels)[:8])) or "none"
        raise NotFoundError(
            f"model {self._model!r} has no label {name!r} (it has {known}); promote a snapshot"
        )

    def complete(self, name: str) -> SnapshotInfo:
        if name not in self.snapshots and name in self.labels:
            raise NotFoundError(
                f"model {self._model!r} has no snapshot {name!r}, but a label of that name; ask "
                f"for the label, or for its snapshot {self.labels[name].snapshot!r}"
            )
        return operations.find_complete(self._model, list(self.snapshots.values()), name)

    def named(self, name: str) -> SnapshotInfo:
        """The snapshot of that name or, if there is none, the one that has that label."""
        if name not in self.snapshots and (name in self.labels or name == LATEST):
            name = self.label(name).snapshot
        return self.complete(name)


def resolve(connection: Connection, label: str) -> SnapshotInfo:
    """The snapshot that a label points at."""
    names.check_name(label, "label")
    listing = SnapshotListing.of(connection)
    return listing.complete(listing.label(label).snapshot)


def read_at(connection: Connection, label: str, read: Callable[[str], _Result]) -> _Result:
    """Read its snapshot, and again if the label has moved on meanwhile and that has expired."""
    name = resolve(connection, label).name
    try:
        return read(name)
    except NotFoundError:
        if (newer := resolve(connection, label).name) == name:
            raise
    return read(newer)


def list_labels(connection: Connection) -> dict[str, LabelInfo]:
    return SnapshotListing.of(connection).labels


def promote(connection: Connection, snapshot: str, label: str) -> LabelInfo:
    listing = _listing_to_change(connection, label)
    snapshot = listing.named(snapshot).name
    answer = _move(connection, label, snapshot, listing.next_version(label))
    history = tuple(Promotion(each.snapshot or None, each.time) for each in answer.history)
    return LabelInfo(label, snapshot, history)


def remove(connection: Connection, label: str) -> None:
    listing = _listing_to_change(connection, label)
    _move(connection, listing.label(label).name, "", listing.next_version(label))


def _listing_to_change(connection: Connection, label: str) -> SnapshotListing:
    if names.check_name(label, "label") == LATEST:
        raise InvalidInputError(
            f"the label {LATEST!r} follows the newest whole snapshot by itself; use another"
        )
    return SnapshotListing.of(connection)


def _move(connection: Connection, label: str, snapshot: str, version: int) -> rpc.Label:
    request = rpc.PromoteRequest(
        model=connection.model, label=label, snapshot=snapshot, version=version
    )
    first, *others = connection.fleet.shards
    answer: rpc.Label = first.call("Promote", request, connection.timeout)
    try:
        connection.fleet.each(lambda s: s.call("Promote", request, connection.timeout), others)
    except UnavailableError as error:
        raise UnavailableError(
            f"label {label!r} has moved, but not every shard has noted it; repeat this once all "
            f"are back ({error})"
        ) from None
    return answer


def listing_of(client: HasConnection) -> SnapshotListing:
    return SnapshotListing.of(client._connection)


class LabelWatch:
    """Keeps up with where a label points, on a thread for each shard. For followers; not public."""

    def __init__(self, client: HasConnection, label: str) -> None:
        self._label = names.check_name(label, "label")
        self._connection = client._connection.another(_RETRY_SECONDS)
        self._lock = threading.Condition()  # guards the rest
        self._answers: list[rpc.ListSnapshotsResponse | None] = []
        self._outages: dict[int, str] = {}
        self._found: SnapshotInfo | None = None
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
        fresh = operations.ask_for_lists(connection)
        with self._lock:
            if self._answers == answers:  # or the thread that has a newer one will judge
                self._take(fresh, fresh=True)

    def _take(self, answers: Sequence[rpc.ListSnapshotsResponse], *, fresh: bool) -> bool:
        """Answers of different ages may each lack a snapshot that the others have, so a loss or a
        step back is believed only of `fresh` ones. Returns whether these were believed."""
        listing, old = SnapshotListing(self._connection.model, answers), self._found
        try:
            new, absence = listing.complete(listing.label(self._label).snapshot), None
        except NotFoundError as error:
            new, absence = None, str(error)
        if old and not fresh and (not new or (self._label == LATEST and new.time < old.time)):
            return False
        self._found, self._absence = new, absence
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
