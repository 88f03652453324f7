"""`CombinedSource`: a version on the shards, most of whose rows are read from a backup's files."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace

from ps_client.ahead import map_ahead, primed
from ps_client.backup.archive import NoBackupError
from ps_client.backup.source import BackupSource
from ps_client.backup.stand_in import same_on_shards
from ps_client.merge import merge, without_deletes
from ps_client.sources.fleet import FleetSource, knows_cursor
from ps_client.sources.source import Read, UnknownChangesError
from ps_core import limits
from ps_core.batch import RowBatch
from ps_core.errors import PSError

logger = logging.getLogger(__name__)

SMALL_TABLE_BYTES = 4 * limits.MIB
"""Smaller tables come sooner in the shards' stream than by round trips of their own."""
_MOST_CHANGED = 0.2
"""A shard reads rows by id several times slower than it scans them."""
_PATIENCE_SECONDS = 10.0


def with_backup(fleet: FleetSource, url: str | None) -> FleetSource:
    """A source of the same rows, which reads most from the backup at `url` if that is usable."""
    if url is None:
        return fleet
    try:
        backup = BackupSource.open(url, fleet.model, patience=_PATIENCE_SECONDS)
        if fleet.snapshot and fleet.snapshot in backup.backup.history.snapshots:
            backup = backup.at(fleet.snapshot)
        twin = same_on_shards(fleet.client, backup.info)
        since = (twin or backup).cursor
        if since is None or not (twin or knows_cursor(fleet.client, since)):
            return fleet
    except NoBackupError:
        return fleet
    except PSError as error:
        logger.warning("%s is read without the help of the backup: %s", fleet, error)
        return fleet
    same = {each.name: getattr(fleet, each.name) for each in fields(FleetSource)}
    return CombinedSource(**same, backup=backup, since=since)


@dataclass(frozen=True, kw_only=True)
class CombinedSource(FleetSource):
    """The shards send only the rows that differ from the backup's, which may be older or newer."""

    backup: BackupSource
    since: str

    def _scan(self, reads: Sequence[Read]) -> Iterator[tuple[int, RowBatch]]:
        left = {}
        for position, batches in enumerate(map_ahead(self._begin, reads, 1)):
            if batches is None:
                left[position] = reads[position]
            else:
                yield from ((position, batch) for batch in batches)
        positions = list(left)
        for index, batch in super()._scan(list(left.values())):
            yield positions[index], batch

    def _begin(self, read: Read) -> Iterator[RowBatch] | None:
        """Fetch a read's first rows ahead of its turn. None if it is to come from the shards."""
        return primed(self._combine(read)) if self._is_worth_combining(read) else None

    def _is_worth_combining(self, read: Read) -> bool:
        ours, saved = self.tables[read.table], self.backup.tables.get(read.table)
        if not saved or ours.schema != replace(saved.schema, state=ours.state and saved.state):
            return False
        rows = self.backup.expected_rows(read.table)
        if rows * ours.row_bytes < SMALL_TABLE_BYTES:
            return False
        try:
            return self.count_changes(read.table, self.since, rows * _MOST_CHANGED) is not None
        except UnknownChangesError:
            return False

    def _combine(self, read: Read) -> Iterator[RowBatch]:
        """If the backup fails midway, the shards send the rest."""
        with_state = read.with_state and bool(self.tables[read.table].state)
        backup = self.backup if with_state else self.backup.without_state()
        fleet = self if with_state else self.without_state()
        rest = read.scope
        try:
            base = backup.rows(read.table, read.scope, read.columns)
            changes = fleet.changed_rows(read.table, self.since, read.scope, read.columns)
            for batch in without_deletes(merge([base, changes])):
                rest = replace(rest, first=int(batch.ids[-1]) + 1)
                yield batch
        except PSError as error:
            logger.warning("the rest of table %r is read from the shards: %s", read.table, error)
            unread = [replace(read, scope=rest)] if rest.first <= rest.last else []
            yield from (batch for _, batch in super()._scan(unread))
