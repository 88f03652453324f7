"""When a reader takes a backup in place of the shards. Replicas and `restore` decide that alike."""

import os
from contextlib import suppress

from ps_client.backup.source import BackupSource
from ps_client.backup.standing import ancestry
from ps_client.client import Client
from ps_client.snapshots.history import LATEST, History, SnapshotInfo
from ps_client.sources.fleet import FleetSource
from ps_core.errors import NotFoundError


def backup_url(given: "str | os.PathLike[str] | None") -> str | None:
    """By default `PS_BACKUP`. An empty text means no backup."""
    return (os.environ.get("PS_BACKUP") if given is None else os.fspath(given)) or None


def shards_can_serve(
    client: Client, history: History, snapshot: str | None, label: str | None
) -> bool:
    """False if they have lost that snapshot, that label or else the live model, or never had it."""
    if label not in (None, LATEST):
        promotions = history.promotions.get(label)
        found = history.snapshots.get(promotions[-1].snapshot) if promotions else None
        return bool(found and found.complete)
    if snapshot in history.snapshots:
        return history.snapshots[snapshot].complete
    if history.lost:
        return label in history.labels
    return bool(history.snapshots) or any(not table.loading for table in client.tables())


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
