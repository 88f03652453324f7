"""Checking that every part of some backups is there and undamaged."""

from collections.abc import Collection

from ps_client.ahead import map_ahead
from ps_client.backup.archive import Archive
from ps_client.backup.files import TRANSFERS, fetch
from ps_client.backup.manifest import Backup, DataFile
from ps_client.sources.source import Meter
from ps_core.errors import CorruptionError


def find_damage(archive: Archive, backups: Collection[Backup], meter: Meter) -> dict[DataFile, str]:
    """Read each part of these backups once, and return what is wrong with each damaged part."""
    tables = (table for b in backups for each in b.snapshots for table in each.tables.values())
    owners = {part: table for table in tables for part in table.files}

    def check(part: DataFile) -> str | None:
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
