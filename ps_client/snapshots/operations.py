"""Taking, tagging, deleting and rolling back to snapshots, of which each shard keeps a part."""

import contextlib
import time
import uuid
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from ps_client.connection import Connection, Endpoint, HasConnection
from ps_client.snapshots import retention
from ps_client.snapshots.history import SnapshotInfo, history_of, merge_parts
from ps_client.snapshots.watermarks import compare_watermarks
from ps_core import tags
from ps_core.errors import ConflictError, NotFoundError, NotReadyError, PSError, UnavailableError
from ps_core.v1 import service_pb2 as rpc

_Phase = rpc.DeleteSnapshotRequest.Phase
_PROBE_SECONDS = 5.0


def create(connection: Connection, name: str, patience: float) -> SnapshotInfo:
    if name in history_of(connection).snapshots:
        raise ConflictError(f"snapshot {name!r} exists; delete it or use a new name")
    request = rpc.CreateSnapshotRequest(model=connection.model, name=name, token=uuid.uuid4().hex)
    try:
        parts = connection.ask_all("CreateSnapshot", request, patience)
    except (NotReadyError, NotFoundError):
        # Leave no part behind. If that fails too, the listing shows the snapshot as incomplete.
        with contextlib.suppress(PSError):
            delete(connection, name)
        raise
    compare_watermarks(connection)
    return merge_parts(parts, len(parts))


def tag(connection: Connection, name: str, values: Mapping[str, Any]) -> SnapshotInfo:
    encoded, history = tags.encode(values), history_of(connection)
    snapshot = history.named(name)
    known = [
        tag.version for part in history.parts[snapshot.name].values() for tag in part.tags.values()
    ]
    version = max(known, default=0) + 1
    request = rpc.TagSnapshotRequest(
        model=connection.model,
        name=snapshot.name,
        tags={key: rpc.Tag(json=text, version=version) for key, text in encoded.items()},
    )
    parts = connection.ask_all("TagSnapshot", request)
    return replace(snapshot, tags=merge_parts(parts, len(parts)).tags)


def delete(connection: Connection, name: str) -> None:
    def ask(shard: Endpoint, request: rpc.DeleteSnapshotRequest) -> str:
        try:
            shard.call("DeleteSnapshot", request, connection.timeout)
        except NotFoundError as error:  # as on a shard that missed it
            missing.append(error)
        return ""

    missing: list[PSError] = []
    _remove(connection, name, ask)
    if len(missing) == 2 * len(connection.fleet.shards):
        raise missing[0]


def expire(connection: Connection, keep: int) -> None:
    """Delete the snapshots that retention does not spare, unless they are being read."""
    for snapshot in retention.expired(history_of(connection), keep):
        connection.following(partial(expire_one, connection, snapshot.name))


def expire_one(client: HasConnection, name: str) -> bool:
    """Delete a snapshot unless some shard wants to keep it. Returns whether it is gone."""
    connection = client._connection

    def ask(shard: Endpoint, request: rpc.DeleteSnapshotRequest) -> str:
        return str(shard.call("ExpireSnapshot", request, connection.timeout).kept)

    return _remove(connection, name, ask)


def roll_back(connection: Connection, name: str, patience: float) -> SnapshotInfo:
    compare_watermarks(connection)  # or a loss that the rollback mends could be noticed after it
    snapshot = history_of(connection).complete(name)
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
    compare_watermarks(connection)
    return replace(snapshot, abandoned=False)


def check_preservable(client: HasConnection) -> None:
    """Raise `UnavailableError` if a shard is away, while another has a finished step of the model.

    A run that began now would leave its snapshot `before-RUN` on only some shards. If it ended
    before the others were back, that step would be whole neither there nor in the live model.
    """
    connection = client._connection
    fleet, timeout = connection.fleet, min(connection.timeout, _PROBE_SECONDS)

    def outage(shard: Endpoint) -> UnavailableError | None:
        try:
            shard.describe_fleet(timeout)
        except UnavailableError as error:
            return error
        return None

    outages = fleet.each(outage, fleet.shards) if len(fleet.shards) > 1 else []
    if error := next(filter(None, outages), None):
        request = rpc.ListTablesRequest(model=connection.model)
        if connection.ask_any("ListTables", request, timeout).progress.settled:
            raise UnavailableError(
                f"{error}; this run waits for it, so that all shards keep a snapshot of model "
                f"{connection.model!r} before it is overwritten"
            )


def _remove(
    connection: Connection, name: str, ask: Callable[[Endpoint, rpc.DeleteSnapshotRequest], str]
) -> bool:
    """Delete on every shard or on none. `ask` raises, or says why a shard keeps the snapshot."""

    def in_phase(phase: _Phase) -> list[str]:
        request = rpc.DeleteSnapshotRequest(model=connection.model, name=name, phase=phase)
        return connection.fleet.each(lambda shard: ask(shard, request), connection.fleet.shards)

    agreed = False
    try:
        agreed = not any(in_phase(_Phase.PHASE_ASK))
    finally:
        if not agreed:
            with contextlib.suppress(PSError):  # a shard that does not hear of it gives up waiting
                in_phase(_Phase.PHASE_CANCEL)
    if agreed:
        in_phase(_Phase.PHASE_DELETE)
    return agreed
