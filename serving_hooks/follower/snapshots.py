"""`SnapshotChoice`: the snapshot that a follower should be at, by a label or by its own name."""

import time

from ps_client import Client, SnapshotInfo
from ps_client.snapshots.failover import FailoverWatch, watch_label
from ps_client.snapshots.history import history_of
from ps_client.snapshots.label_watch import LabelWatch
from ps_core.errors import CorruptionError, NotFoundError, PSError
from ps_core.names import check_snapshot_or_label

_ASK_SECONDS = 0.5
_ASK_AGAIN_SECONDS = 5.0
"""The interval once the snapshot is found, since another may come to take its name."""


def is_same(one: SnapshotInfo | None, other: SnapshotInfo | None) -> bool:
    """Whether both are one snapshot. A name may be used again, once its snapshot is deleted."""
    return one is not None and other is not None and one.id == other.id


class NamedSnapshot:
    """Looks for a snapshot by its name, with the methods by which `LabelWatch` follows a label."""

    def __init__(self, client: Client, name: str) -> None:
        self.reason = ""
        """Why no snapshot is found."""
        self._client, self._name = client, name
        self._found: SnapshotInfo | None = None
        self._due = 0.0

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
            self._found, self.reason = None, str(error)
        except PSError as error:
            if not error.transient:
                raise
            self.reason = str(error)

    def close(self) -> None:
        """It holds nothing."""


SnapshotChoice = LabelWatch | FailoverWatch | NamedSnapshot


def choose_snapshot(
    client: Client, label: str | None, snapshot: str | None
) -> SnapshotChoice | None:
    """None, to follow live, if neither is given."""
    check_snapshot_or_label(snapshot, label)
    if label is not None:
        return watch_label(client, label)
    return None if snapshot is None else NamedSnapshot(client, snapshot)
