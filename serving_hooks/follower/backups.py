"""`Backups`: where a follower gets its first full copy, so that the shards send only the rest."""

from collections.abc import Collection

from ps_client import Client, SnapshotInfo
from ps_client.backup.archive import Archive
from ps_client.backup.source import BackupSource
from ps_client.sources.fleet import FleetSource
from ps_core.errors import ConflictError, PSError

_PATIENCE_SECONDS = 20.0
"""For how long a request to a bucket is tried again."""


class UnusableBackupError(Exception):
    """The shards must give the full copy after all."""


class Backups:
    def __init__(self, url: str, client: Client) -> None:
        """Raises `InvalidInputError` for a URL that can never work."""
        Archive(url)
        self.url, self._client = url, client

    def head_start(self, tables: Collection[str], snapshot: SnapshotInfo | None) -> BackupSource:
        """These tables of the newest backup, if the shards know what has changed since.

        The backup may be older or newer than `snapshot`. A shard's failure is raised as it is.
        """
        backup = self._open()
        fleet = FleetSource.of(self._client, snapshot.name if snapshot else None)
        try:
            fleet.check_shares_history(backup.cursor)
        except ConflictError as error:
            raise UnusableBackupError(error) from None
        for name in tables:
            saved, stored = backup.tables.get(name), fleet.tables.get(name)
            if not (saved and stored and (saved.id, saved.raw_ids) == (stored.id, stored.raw_ids)):
                raise UnusableBackupError(f"it lacks table {name!r} as the shards have it")
        return backup.select(tables, leftovers=True)

    def _open(self) -> BackupSource:
        try:
            backup = BackupSource.open(self.url, patience=_PATIENCE_SECONDS)
        except PSError as error:
            raise UnusableBackupError(error) from None
        if backup.model != self._client.model:
            raise UnusableBackupError(f"it is of model {backup.model!r}")
        return backup.without_state()
