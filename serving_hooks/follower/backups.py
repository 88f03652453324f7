"""`BackupCopy`: a follower's first full copy, read from a backup and not from the shards."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from ps_client import Client, SnapshotInfo
from ps_client.backup.archive import Archive
from ps_client.backup.manifest import Backup
from ps_client.backup.source import BackupSource
from ps_client.events import Changes, CopyFinished, CopyStarted
from ps_client.sources.fleet import FleetSource
from ps_core.errors import ConflictError, NotFoundError, PSError
from ps_core.placement import Placement
from ps_core.schema import TableInfo
from serving_hooks.follower.event_groups import EventGroup
from serving_hooks.follower.sink import Request


class UnusableBackupError(Exception):
    """The shards must give the full copy after all."""


@dataclass(frozen=True)
class BackupCopy:
    """A subscription from `backup.cursor` brings the rest, be that older or newer."""

    archive: Archive
    backup: Backup
    placement: Placement
    tables: list[TableInfo]
    changes_only: frozenset[str]

    @classmethod
    def find(
        cls, archive: Archive, client: Client, request: Request, snapshot: SnapshotInfo | None
    ) -> Self:
        """Of the newest backup. A shard's failure is raised as it is: it may pass."""
        try:
            backup = archive.find()
        except PSError as error:
            raise UnusableBackupError(error) from None
        if backup.model != client.model:
            raise UnusableBackupError(f"it is of model {backup.model!r}")
        listed = client.tables(snapshot=snapshot.name if snapshot else None)
        known = {table.name: table for table in listed}
        tables = [known[name] for name in request.tables or known if name in known]
        try:
            FleetSource.of(client).check_shares_history(backup.cursor)
        except (ConflictError, NotFoundError) as error:
            raise UnusableBackupError(error) from None
        for table in tables:
            saved = backup.tables.get(table.name)
            if saved is None or (saved.id, saved.schema.raw_ids) != (table.id, table.raw_ids):
                raise UnusableBackupError(f"it lacks table {table.name!r} as the shards have it")
        return cls(archive, backup, client.placement(), tables, frozenset(request.changes_only))

    def groups(self) -> Iterator[EventGroup]:
        """The events of a copy from every shard, with all the rows as from the first."""
        shards = range(len(self.placement))
        for table in self.tables:
            for shard in shards:
                yield EventGroup(boundary=CopyStarted(table, shard, "requested"))
        yield from (EventGroup([changes]) for changes in self._rows())
        for table in self.tables:
            for shard in shards:
                yield EventGroup(boundary=CopyFinished(table.name, shard, complete=True))

    def _rows(self) -> Iterator[Changes]:
        source = BackupSource.of(self.archive, self.backup).without_state()
        names = (table.name for table in self.tables if table.name not in self.changes_only)
        try:
            for name in names:
                yield from (Changes(name, batch, "exact", 0) for batch in source.rows(name))
        except PSError as error:
            raise UnusableBackupError(error) from None
