"""`BackupSource`: a snapshot in a bucket or a folder. It needs no shard."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from ps_client.backup.archive import Archive
from ps_client.backup.manifest import Backup
from ps_client.sources.source import ALL_IDS, Source, stored_table
from ps_core.batch import RowBatch
from ps_core.digest import IdRange
from ps_core.errors import CorruptionError
from ps_core.schema import Columns


@dataclass(frozen=True, kw_only=True)
class BackupSource(Source):
    archive: Archive
    backup: Backup

    @classmethod
    def open(cls, url: str, snapshot: str | None = None, patience: float = 60.0) -> Self:
        """The newest backup at the URL, or the newest of that snapshot."""
        archive = Archive(url, patience)
        return cls.of(archive, archive.find(snapshot))

    @classmethod
    def of(cls, archive: Archive, backup: Backup) -> Self:
        saved = backup.tables.items()
        return cls(
            archive=archive,
            backup=backup,
            model=backup.model,
            tables={
                name: stored_table(t.schema, backup.progress, table_id=t.id, leftover=t.leftover)
                for name, t in saved
            },
            snapshot=backup.snapshot,
            cursor=backup.cursor,
            slice_starts={name: table.slices.starts for name, table in saved},
        )

    def __str__(self) -> str:
        return f"the backup of snapshot {self.snapshot!r} in {self.archive.url}"

    def rows(
        self, table: str, scope: IdRange = ALL_IDS, columns: Columns | None = None
    ) -> Iterator[RowBatch]:
        slices = self.slices(table)
        for batch in self.changes(table):
            if len(batch := batch if scope == ALL_IDS else batch.take(scope.holds(batch.ids))):
                yield slices.take(batch, slices.schema.check_columns(columns))

    def changes(self, table: str, since: str | None = None) -> Iterator[RowBatch]:
        from ps_client.backup.files import read_layers  # PyArrow loads slowly

        if since is not None:
            yield from super().changes(table, since)
        saved = replace(self.backup.tables[table], slices=self.slices(table))
        try:
            for batch in read_layers(self.archive.store, saved, saved.layers):
                if len(batch):
                    yield batch.take(slice(None))
        except CorruptionError as error:
            raise CorruptionError(
                f"{error}; `ps-inspect backups --verify` shows which backups are sound, and "
                "--snapshot chooses one"
            ) from None

    def expected_rows(self, table: str) -> int:
        """A bound, since a row that has changed is in several layers."""
        return sum(file.rows for file in self.backup.tables[table].files if not file.deleted)
