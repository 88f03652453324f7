"""`SnapshotChoice`: the snapshot that a follower should be at, by a label or by its own name."""

import time
from abc import ABC, abstractmethod

from ps_client import Client, SnapshotInfo
from ps_client.snapshots.failover import watch_label
from ps_client.snapshots.history import LATEST, history_of
from ps_core.errors import CorruptionError, InvalidInputError, NotFoundError, PSError
from ps_core.names import check_name

_ASK_SECONDS = 0.5
_ASK_AGAIN_SECONDS = 5.0
"""Once it is found, in case it is deleted and another takes its name."""


def is_same(one: SnapshotInfo | None, other: SnapshotInfo | None) -> bool:
    """Whether both are one snapshot. A name may be used again, once its snapshot is deleted."""
    if one is None or other is None:
        return False
    if one.id and other.id:
        return one.id == other.id
    return (one.name, one.time) == (other.name, other.time)  # a backup of format 1 has no id


class SnapshotChoice(ABC):
    @property
    @abstractmethod
    def reason(self) -> str | None:
        """Why there is none."""

    @abstractmethod
    def wait(self, timeout: float) -> SnapshotInfo | None:
        """The choice, once it changes or the time is up."""

    @abstractmethod
    def has_passed(self, snapshot: SnapshotInfo) -> bool:
        """True if the choice is this snapshot, or was trained on from it. It makes no call."""

    def allows(self, snapshot: SnapshotInfo) -> bool:
        """Whether an earlier choice may still begin to be served. It makes no call."""
        return self.has_passed(snapshot)

    @abstractmethod
    def close(self) -> None: ...


def choose_snapshot(
    client: Client, label: str | None, snapshot: str | None
) -> SnapshotChoice | None:
    """None, to follow live, if neither is given."""
    if label is not None and snapshot is not None:
        raise InvalidInputError("give a label or a snapshot to follow, not both")
    if label is not None:
        return _Labelled(client, check_name(label, "label"))
    return None if snapshot is None else _Named(client, check_name(snapshot, "snapshot"))


class _Labelled(SnapshotChoice):
    def __init__(self, client: Client, label: str) -> None:
        self._watch, self._label = watch_label(client, label), label

    @property
    def reason(self) -> str | None:
        return self._watch.reason

    def wait(self, timeout: float) -> SnapshotInfo | None:
        return self._watch.wait(timeout)

    def allows(self, snapshot: SnapshotInfo) -> bool:
        """Somebody who moves a label may be withdrawing its snapshot. `latest` moves by itself."""
        if self._label == LATEST:
            return self.has_passed(snapshot)
        return is_same(self.wait(0), snapshot)

    def has_passed(self, snapshot: SnapshotInfo) -> bool:
        return self._watch.has_passed(snapshot)

    def close(self) -> None:
        self._watch.close()


class _Named(SnapshotChoice):
    def __init__(self, client: Client, name: str) -> None:
        self._reason = ""
        self._client, self._name = client, name
        self._found: SnapshotInfo | None = None
        self._due = 0.0

    @property
    def reason(self) -> str | None:
        return self._reason

    def has_passed(self, snapshot: SnapshotInfo) -> bool:
        return is_same(self._found, snapshot)

    def wait(self, timeout: float) -> SnapshotInfo | None:
        time.sleep(timeout)
        if time.monotonic() >= self._due:
            self._ask()
            self._due = time.monotonic() + (_ASK_AGAIN_SECONDS if self._found else _ASK_SECONDS)
        return self._found

    def _ask(self) -> None:
        try:
            self._found = history_of(self._client).complete(self._name)
        except (NotFoundError, CorruptionError) as error:
            self._found, self._reason = None, str(error)
        except PSError as error:
            if not error.transient:
                raise
            self._reason = str(error)

    def close(self) -> None:
        """It holds nothing."""
