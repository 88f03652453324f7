"""When a reader takes a backup in place of the shards. Replicas and `restore` decide that alike."""

import logging
import os
from contextlib import suppress

from ps_client.backup.source import BackupSource
from ps_client.backup.standing import ancestry
from ps_client.client import Client
from ps_client.snapshots.history import LATEST, History, SnapshotInfo
from ps_client.sources.fleet import FleetSource
from ps_core.errors import NotFoundError, UnavailableError

logger = logging.getLogger(__name__)


def backup_url(given: "str | os.PathLike[str] | None") -> str | None:
    """The given URL, or else `PS_BACKUP`. An empty string means no backup."""
    return (os.environ.get("PS_BACKUP") if given is None else os.fspath(given)) or None


def shards_can_serve(
    client: Client, history: History, snapshot: str | None, label: str | None
) -> bool:
    """True if the shards have the snapshot or the label or, if neither is given, the model."""
    if label not in (None, LATEST):
        promotions = history.promotions.get(label)
        found = history.snapshots.get(promotions[-1].snapshot) if promotions else None
        return bool(found and found.complete)
    if snapshot in history.snapshots:
        return history.snapshots[snapshot].complete
    if history.lost:
        return label in history.labels
    return bool(history.snapshots) or any(not table.loading for table in client.tables())


def without_waiting(
    client: Client, url: str, snapshot: str | None, label: str | None
) -> BackupSource | None:
    """The backup, if no shard can be reached and there is no reason to wait for one.

    A shard that is only restarting may have a newer model than the backup, or a later promotion or
    rollback. That does not matter if a snapshot is asked for by name, or if no server was named.
    """
    connection = client._connection
    try:
        connection.discover(connection.timeout).close()
    except UnavailableError:
        if snapshot is not None or client._has_default_address:
            with suppress(NotFoundError):
                return BackupSource.open(url, client.model, snapshot, label)
        logger.warning(
            "waiting up to %g s for the shards at %s, which may be ahead of the backup",
            *(connection.timeout, client.address),
        )
    return None


def same_on_shards(client: Client, snapshot: SnapshotInfo) -> FleetSource | None:
    """The shards' copy of a snapshot, whose cursor they know even if they were refilled since."""
    if any(each.complete and each.id == snapshot.id for each in client.snapshots()):
        with suppress(NotFoundError):  # it has just expired
            return FleetSource.of(client, snapshot.name)
    return None


def is_withdrawn(
    backup: BackupSource, history: History | None, snapshot: str | None, label: str | None
) -> bool:
    """True if the backup's snapshot must not stand in. `history` is what is left on the shards."""
    if backup.backup.retired:
        return True
    if history is None or snapshot is not None:
        return False
    if label in (None, LATEST):
        return bool(history.snapshots) and backup.info.id not in ancestry(backup.backup, history)
    ours = backup.backup.history.promotions[label][-1]
    theirs = history.promotions.get(label, [ours])[-1]
    return theirs.version > ours.version and theirs.snapshot != ours.snapshot
