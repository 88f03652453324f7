"""Snapshots and rollbacks across a fleet, whose shards each keep their own part."""

import contextlib
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass

from ps_client.connection import Connection
from ps_core import wire
from ps_core.errors import ConflictError, NotFoundError, NotReadyError, PSError
from ps_core.schema import Progress
from ps_core.v1 import service_pb2 as rpc


@dataclass(frozen=True)
class SnapshotInfo:
    name: str
    time: float
    """Seconds since 1970."""
    progress: Progress
    """`progress.settled` says whether it is at one step of all ranks."""
    tables: int
    complete: bool
    """Every shard has its part."""
    expires: bool = False
    """It is a cut that was given no name, so `keep` may delete it."""

    @property
    def whole(self) -> bool:
        """It is complete, and at one step."""
        return self.complete and self.progress.settled


def merge(parts: list[rpc.Snapshot], shards: int) -> SnapshotInfo:
    complete = len(parts) == shards and len({part.token for part in parts}) == 1
    progress = Progress.of_shards(wire.decode_progress(part.progress) for part in parts)
    first = parts[0]
    return SnapshotInfo(first.name, first.time, progress, first.tables, complete, first.expires)


def ask_for_lists(connection: Connection) -> list[rpc.ListSnapshotsResponse]:
    return connection.ask_all("ListSnapshots", rpc.ListSnapshotsRequest(model=connection.model))


def list_snapshots(connection: Connection) -> list[SnapshotInfo]:
    return merge_all(ask_for_lists(connection))


def find_complete(model: str, snapshots: Sequence[SnapshotInfo], name: str) -> SnapshotInfo:
    found = find(model, snapshots, name)
    if not found.complete:
        raise NotFoundError(f"snapshot {name!r} is missing on some shards; use another")
    return found


def find(model: str, snapshots: Sequence[SnapshotInfo], name: str) -> SnapshotInfo:
    for snapshot in snapshots:
        if snapshot.name == name:
            return snapshot
    known = ", ".join(repr(snapshot.name) for snapshot in snapshots[-5:]) or "none"
    raise NotFoundError(f"model {model!r} has no snapshot {name!r}; it has {known}")


def merge_all(answers: Sequence[rpc.ListSnapshotsResponse]) -> list[SnapshotInfo]:
    """Oldest first."""
    by_name: dict[str, list[rpc.Snapshot]] = {}
    for answer in answers:
        for part in answer.snapshots:
            by_name.setdefault(part.name, []).append(part)
    merged = (merge(parts, len(answers)) for parts in by_name.values())
    return sorted(merged, key=lambda snapshot: snapshot.time)


def create_snapshot(connection: Connection, name: str, patience: float) -> SnapshotInfo:
    if any(snapshot.name == name for snapshot in list_snapshots(connection)):
        raise ConflictError(f"snapshot {name!r} exists; delete it or use a new name")
    request = rpc.CreateSnapshotRequest(model=connection.model, name=name, token=uuid.uuid4().hex)
    try:
        parts = connection.ask_all("CreateSnapshot", request, patience)
    except NotReadyError:
        # Leave no part behind. If that fails too, the listing shows the snapshot as incomplete.
        with contextlib.suppress(PSError):
            delete_snapshot(connection, name)
        raise
    return merge(parts, len(parts))


def delete_snapshot(connection: Connection, name: str) -> None:
    request = rpc.DeleteSnapshotRequest(model=connection.model, name=name)
    connection.remove_from_all("DeleteSnapshot", request)


def expire(connection: Connection, keep: int) -> None:
    """Delete snapshots that have no name, but the newest `keep` whole ones and those in use."""
    # The newest of all stays even if it is not whole, as its other parts may be on their way.
    expiring = [each for each in list_snapshots(connection) if each.expires]
    kept = [each for each in expiring if each.whole][-keep:]
    for snapshot in expiring[:-1]:
        if snapshot not in kept:
            request = rpc.DeleteSnapshotRequest(model=connection.model, name=snapshot.name)
            for shard in connection.fleet.shards:
                if shard.call("ExpireSnapshot", request, connection.timeout).kept:
                    break


def roll_back(connection: Connection, name: str, patience: float) -> SnapshotInfo:
    snapshot = find_complete(connection.model, list_snapshots(connection), name)
    shards = connection.ask_all("DescribeFleet", rpc.DescribeFleetRequest())
    epoch = max(time.time_ns() // 1000, *(shard.highest_epoch + 1 for shard in shards))
    phases = (
        ["PHASE_WHOLE"] if len(shards) == 1 else ["PHASE_PREPARE", "PHASE_APPLY", "PHASE_FINISH"]
    )
    for phase in phases:
        request = rpc.RollbackRequest(
            model=connection.model, snapshot=name, phase=phase, epoch=epoch
        )
        connection.ask_all("Rollback", request, patience)
    return snapshot
