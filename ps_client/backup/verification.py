"""A backup's tables as a `Listing` to import, and the check of all its parts."""

import logging
from collections.abc import Collection, Iterator
from functools import partial

from ps_client.backup.ahead import map_ahead
from ps_client.backup.archive import Archive
from ps_client.backup.arrow import ID, VALUES
from ps_client.backup.manifest import Backup, Part, SavedTable
from ps_client.backup.parts import TRANSFERS, fetch, read_layers
from ps_client.sources.contents import Listing, Meter, Origin, TableRows
from ps_core.batch import RowBatch
from ps_core.errors import CorruptionError

logger = logging.getLogger(__name__)


def list_backup(archive: Archive, snapshot: str | None, *, leftovers: bool) -> Listing:
    """Imported, a leftover would pass for a table of the backup's step."""
    backup = archive.find(snapshot)
    tables = {name: each for name, each in backup.tables.items() if leftovers or not each.leftover}
    if left := sorted(backup.tables.keys() - tables):
        logger.warning(
            "left out %d leftover tables of an earlier run, such as %r; to import one, name it",
            *(len(left), left[0]),
        )
    readers = [(name, partial(_table, archive, table)) for name, table in tables.items()]
    return Listing([], list(readers), backup.progress, backup.snapshot)


def _table(archive: Archive, table: SavedTable) -> TableRows:
    def batches() -> Iterator[RowBatch]:
        try:
            for batch in read_layers(archive.store, table, table.layers):
                if len(batch):
                    yield from table.in_slices(batch.take(slice(None)))
        except CorruptionError as error:
            raise CorruptionError(
                f"{error}; `ps-inspect backups --verify` shows which backups are sound, and "
                "--snapshot chooses one"
            ) from None

    most = sum(part.rows for part in table.parts if not part.deleted)
    return TableRows(table.schema, most, batches, Origin(ID, (VALUES,)))


def find_damage(archive: Archive, backups: Collection[Backup], meter: Meter) -> dict[Part, str]:
    """Read each of their parts once."""
    owners = {part: table for b in backups for table in b.tables.values() for part in table.parts}

    def check(part: Part) -> str | None:
        try:
            fetch(archive.store, owners[part], part)
        except CorruptionError as error:
            return str(error)
        return None

    damage, advance = {}, meter("Checking parts", len(owners))
    for part, flaw in zip(owners, map_ahead(check, owners, TRANSFERS), strict=True):
        advance(1)
        if flaw:
            damage[part] = flaw
    return damage
