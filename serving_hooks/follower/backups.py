"""`Backups`: where a follower gets its first full copy, so that the shards send only the rest."""

from collections.abc import Collection
from dataclasses import replace

from ps_client import Client, SnapshotInfo
from ps_client.backup.archive import Archive
from ps_client.backup.source import BackupSource
from ps_client.backup.stand_in import is_withdrawn, same_on_shards, shards_can_serve
from ps_client.snapshots.history import history_of
from ps_client.sources.fleet import FleetSource, knows_cursor
from ps_core.errors import PSError
from serving_hooks.follower.sink import LoadingSink

_PATIENCE_SECONDS = 20.0
"""For how long a request to a bucket is tried again."""


class UnusableBackupError(Exception):
    """The backup cannot be read, or does not fit. The shards may still give a full copy."""


class Backups:
    def __init__(
        self, url: str, sink: LoadingSink, client: Client, label: str | None, snapshot: str | None
    ) -> None:
        """For the sink of a follower of this label or snapshot, or else of the live model.

        Raises `InvalidInputError` for a URL that can never work.
        """
        Archive(url)
        self.url, self.sink = url, sink
        self._client, self._label, self._snapshot = client, label, snapshot

    def stand_in(self) -> BackupSource | None:
        """The backup to serve until the shards are back, or None if no backup may stand in."""
        try:
            history = history_of(self._client)
            if shards_can_serve(self._client, history, self._snapshot, self._label):
                return None
        except PSError as error:
            if not error.transient:
                raise
            history = None
        backup = self._open(self._snapshot, self._label)
        return None if is_withdrawn(backup, history, self._snapshot, self._label) else backup

    def head_start(
        self, tables: Collection[str], snapshot: SnapshotInfo | None
    ) -> BackupSource | None:
        """These tables of the newest backup, if the shards know what has changed since.

        They are of `snapshot` or else of an older or newer one, and are not served. None means to
        ask again shortly. A shard's failure is raised as it is.
        """
        backup = self._open()
        if snapshot and snapshot.name in backup.backup.history.snapshots:
            backup = backup.at(snapshot.name)
        saved = same_on_shards(self._client, backup.info) or backup
        fleet = FleetSource.of(self._client, snapshot.name if snapshot else None)
        if not knows_cursor(self._client, saved.cursor):
            if is_being_filled(fleet):
                return None
            raise UnusableBackupError("it was taken of other shards, or they have lost data")
        for name in tables:
            then, now = saved.tables.get(name), fleet.tables.get(name)
            same = then and now and (then.id, then.raw_ids) == (now.id, now.raw_ids)
            if not same or name not in backup.tables:
                raise UnusableBackupError(f"it lacks table {name!r} as the shards have it")
        return replace(backup.select(tables, leftovers=True), cursor=saved.cursor)

    def _open(self, snapshot: str | None = None, label: str | None = None) -> BackupSource:
        try:
            backup = BackupSource.open(
                self.url, self._client.model, snapshot, label, _PATIENCE_SECONDS
            )
        except PSError as error:
            raise UnusableBackupError(error) from None
        return backup.without_state()


def is_being_filled(fleet: FleetSource) -> bool:
    """True while a table is loading, after which the shards may get a backup's snapshots."""
    return any(table.loading and not table.leftover for table in fleet.tables.values())
