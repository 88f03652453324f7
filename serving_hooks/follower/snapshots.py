"""`SnapshotChoice`: the snapshot that a follower should be at, by a label or by its own name."""

import time
from typing import Protocol

from ps_client import Client, SnapshotInfo
from ps_client.snapshots.labels import LabelWatch
from ps_core.errors import InvalidInputError, PSError
from ps_core.names import check_name

_ASK_SECONDS = 0.5
_ASK_AGAIN_SECONDS = 5.0
"""Once it is found, in case it is deleted and another takes its name."""


class SnapshotChoice(Protocol):
    @property
    def reason(self) -> str | None:
        """Why there is none."""

    def wait(self, timeout: float) -> SnapshotInfo | None:
        """The choice, once it changes or the time is up."""

    def close(self) -> None: ...


def choose_snapshot(
    client: Client, label: str | None, snapshot: str | None
) -> SnapshotChoice | None:
    """None, to follow live, if neither is given."""
    if label is not None and snapshot is not None:
        raise InvalidInputError("give a label or a snapshot to follow, not both")
    if label is not None:
        return LabelWatch(client, check_name(label, "label"))
    return None if snapshot is None else _Named(client, check_name(snapshot, "snapshot"))


class _Named:
    def __init__(self, client: Client, name: str) -> None:
        self.reason = ""
        self._client, self._name = client, name
        self._found: SnapshotInfo | None = None
        self._due = 0.0

    def wait(self, timeout: float) -> SnapshotInfo | None:
        time.sleep(timeout)
        if time.monotonic() >= self._due:
            self._ask()
            self._due = time.monotonic() + (_ASK_AGAIN_SECONDS if self._found else _ASK_SECONDS)
        return self._found

    def _ask(self) -> None:
        try:
            snapshots = self._client.snapshots()
        except PSError as error:
            if not error.transient:
                raise
            self.reason = str(error)
            return
        self._found = next((s for s in snapshots if s.name == self._name and s.complete), None)
        self.reason = f"model {self._client.model!r} has no snapshot {self._name!r} on every shard"

    def close(self) -> None:
        """It holds nothing."""
