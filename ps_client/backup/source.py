"""`BackupSource`: a snapshot in a bucket or a folder. It needs no shard."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ps_client.backup.archive import Archive
from ps_client.backup.manifest import Backup, DataFile, SavedSnapshot, SavedTable
from ps_client.merge import without_deletes
from ps_client.snapshots.history import SnapshotInfo
from ps_client.sources.source import ALL_IDS, Source, UnknownChangesError, stored_table, within
from ps_core.arrays import NO_IDS, is_among
from ps_core.batch import RowBatch
from ps_core.digest import IdRange
from ps_core.errors import CorruptionError
from ps_core.schema import Columns


@dataclass(frozen=True, kw_only=True)
class BackupSource(Source):
    archive: Archive
    backup: Backup
    saved: SavedSnapshot
    info: SnapshotInfo

    @classmethod
    def open(
        cls,
        url: str,
        model: str | None = None,
        snapshot: str | None = None,
        label: str | None = None,
        patience: float = 60.0,
    ) -> Self:
        """A snapshot of the model's newest backup, by default its main one.

        A URL's only model need not be named. Raises `NoBackupError` if the model has no backup.
        """
        if model is None:
            archive = Archive.of_sole_model(url, patience)
        else:
            archive = Archive.of_model(url, model, patience)
        backup, saved = archive.find(snapshot, label)
        return cls.of(archive, backup, saved.name)

    @classmethod
    def of(cls, archive: Archive, backup: Backup, snapshot: str) -> Self:
        saved = backup.saved(snapshot)
        info, tables = backup.info(saved), saved.tables.items()
        return cls(
            archive=archive,
            backup=backup,
            saved=saved,
            model=backup.model,
            tables={
                name: stored_table(t.schema, info.progress, table_id=t.id, leftover=t.leftover)
                for name, t in tables
            },
            snapshot=snapshot,
            info=info,
            cursor=saved.cursor,
            slice_starts={name: table.slices.starts for name, table in tables},
        )

    def at(self, snapshot: str) -> Self:
        """Another snapshot of the same backup."""
        return self.of(self.archive, self.backup, snapshot)

    def __str__(self) -> str:
        return f"the backup of snapshot {self.snapshot!r} in {self.archive.url}"

    def rows(
        self, table: str, scope: IdRange = ALL_IDS, columns: Columns | None = None
    ) -> Iterator[RowBatch]:
        """It fetches only the parts that may have ids in the scope."""
        slices = self.slices(table)
        layers = [
            [part for part in layer if part.first <= scope.last and part.last >= scope.first]
            for layer in self.saved.tables[table].layers
        ]
        for batch in self._read(table, layers):
            if len(batch := within(batch, scope)):
                yield slices.take(batch, slices.schema.check_columns(columns))

    def changes(self, table: str, since: str | None = None) -> Iterator[RowBatch]:
        """`since` may be the cursor of any snapshot in the same backup, older or newer."""
        ours = self.saved.tables[table]
        if since is None:
            yield from without_deletes(self._read(table, ours.layers))
            return
        others = (each for each in self.backup.snapshots if each.cursor == since)
        theirs = next((each.tables.get(table) for each in others), None)
        if not theirs or not ours.continues(theirs) or ours.layers[:1] != theirs.layers[:1]:
            raise UnknownChangesError(f"{self} does not record what has changed in {table!r}")
        if set(theirs.files) <= set(ours.files):
            yield from self._read(table, ours.layers[len(theirs.layers) :])
        else:
            yield from self._rows_touched_by(table, set(ours.files) ^ set(theirs.files))

    def count(self, table: str, scope: IdRange = ALL_IDS) -> int:
        """It fetches nothing if the manifest shows that the table has every row of the scope."""
        saved = self.saved.tables[table]
        first, last = max(scope.first, 0), min(scope.last, (saved.schema.num_rows or 0) - 1)
        known = sum(
            max(min(part.last, last) - max(part.first, first) + 1, 0)
            for layer in saved.layers[:1]
            for part in layer
            if part.rows == part.last - part.first + 1
        )
        is_plain = scope.modulus == 1 and not any(part.deleted for part in saved.files)
        return known if is_plain and known == last - first + 1 > 0 else super().count(table, scope)

    def expected_rows(self, table: str) -> int:
        """A bound, since a row that has changed is in several layers."""
        return sum(file.rows for file in self.saved.tables[table].files if not file.deleted)

    def _read(self, table: str, layers: Sequence[Sequence[DataFile]]) -> Iterator[RowBatch]:
        from ps_client.backup.files import read_layers  # PyArrow loads slowly

        with _advising_on_damage():
            yield from read_layers(self.archive.store, self._as_selected(table), layers)

    def _rows_touched_by(self, table: str, parts: set[DataFile]) -> Iterator[RowBatch]:
        """Our row, or a delete, for each id in these parts. All those ids are held in memory."""
        from ps_client.backup.files import read_ids

        saved = self._as_selected(table)
        with _advising_on_damage():
            found = [read_ids(self.archive.store, saved, part) for part in parts]
        ids = np.unique(np.concatenate([NO_IDS, *found]))
        # Deletes are among the batches too, so that there is a batch even if no row is left.
        blank = None
        for batch in self._read(table, saved.layers):
            blank = batch.take(slice(0))
            if len(batch):
                reached, ids = np.split(ids, [np.searchsorted(ids, batch.ids[-1], "right")])
                if len(reached):
                    gone = np.setdiff1d(reached, batch.ids, assume_unique=True)
                    yield batch.take(is_among(batch.ids, reached), gone)
        if blank is not None and len(ids):
            yield replace(blank, deleted=ids)

    def _as_selected(self, table: str) -> SavedTable:
        """The stored table, without its optimizer state if this source leaves that out."""
        return replace(self.saved.tables[table], slices=self.slices(table))


@contextmanager
def _advising_on_damage() -> Iterator[None]:
    try:
        yield
    except CorruptionError as error:
        raise CorruptionError(
            f"{error}; `ps-inspect backups --verify` shows which snapshots are sound, and "
            "--snapshot chooses one"
        ) from None
