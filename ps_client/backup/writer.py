"""`back_up`: decides what to write of each table, writes it, and commits."""

import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice

from ps_client.ahead import map_ahead
from ps_client.backup.archive import Archive, Retention
from ps_client.backup.files import FileWriter, read_layers
from ps_client.backup.manifest import Backup, DataFile, SavedTable
from ps_client.client import Client
from ps_client.merge import merge
from ps_client.snapshots import labels
from ps_client.snapshots.history import LATEST, History, SnapshotInfo
from ps_client.sources.fleet import FleetSource, open_fleet
from ps_client.sources.source import Meter, UnknownChangesError, metered
from ps_core.batch import RowBatch
from ps_core.errors import ConflictError, CorruptionError, NotReadyError, PSError

logger = logging.getLogger(__name__)

MAX_LAYERS = 10
"""A reader holds a part or two of each."""
_ATTEMPTS = 5
_TABLES_AHEAD = 3
"""For most tables, the changes are one round trip or two. So many tables' are under way."""


@dataclass(frozen=True)
class Job:
    client: Client
    archive: Archive
    label: str = LATEST
    snapshot: str | None = None
    """In place of the label's."""
    retention: Retention = Retention()  # noqa: RUF009 - it is frozen
    full: bool = False
    """Build on no earlier backup."""


def back_up(job: Job, meter: Meter) -> tuple[Backup, bool]:
    """The newest backup, which is of the wanted snapshot, and whether this call has written it."""
    for _ in range(_ATTEMPTS):
        # Before the label is looked up, or we might put an older snapshot on top of a newer one.
        newest = job.archive.newest_number()
        try:
            backup = _attempt(job, newest, meter)
        except PSError:
            with suppress(PSError):  # the first failure says more
                if job.archive.newest_number() != newest:
                    continue  # another has come first, and may have deleted what we were using
            raise
        if backup is not None:
            try:
                job.archive.prune(job.retention)
            except PSError as error:
                logger.warning("the backup is whole, but older ones were not deleted: %s", error)
            return backup, backup.number > newest
    raise NotReadyError(
        f"other backups to {job.archive.url!r} came first {_ATTEMPTS} times; run only one"
    )


def _attempt(job: Job, newest: int, meter: Meter) -> Backup | None:
    """None if another has come first."""
    last, connection = _read_last(job, newest), job.client._connection
    if job.snapshot is None:
        snapshot = labels.resolve(connection, job.label)
    else:
        snapshot = History.of(connection).complete(job.snapshot)
    with open_fleet(job.client, snapshot.name) as source:
        return _write(job, _describe(source, snapshot, newest + 1), source, last, meter)


def _describe(source: FleetSource, snapshot: SnapshotInfo, number: int) -> Backup:
    """A backup of the snapshot, as yet without any part."""
    tables = {
        name: SavedTable(source.slices(name), table.id, table.leftover)
        for name, table in source.tables.items()
    }
    about = source.model, snapshot.name, snapshot.time, snapshot.progress
    return Backup(number, *about, source.cursor, tables)


def _write(
    job: Job, wanted: Backup, source: FleetSource, last: Backup | None, meter: Meter
) -> Backup | None:
    sound = {}
    if last and not job.full:
        sound = _sound_tables(job.archive, last)
        same = (last.snapshot, last.snapshot_time) == (wanted.snapshot, wanted.snapshot_time)
        if same and sound == last.tables:
            return last
        if not _shares_history(job, source, last, wanted):
            sound = {}
    writer, cursor = FileWriter(job.archive.store, wanted.number), last.cursor if last else None
    try:
        tables = _Tables(job.archive, source, writer, cursor, meter("Backing up rows", 0))
        backup = replace(wanted, tables=tables.write(wanted.tables, sound))
        if FleetSource.of(job.client, source.snapshot).cursor != source.cursor:
            raise NotReadyError(f"{source} was replaced while it was read; back up again")
    except BaseException:
        writer.discard()
        raise
    writer.close()
    # From here on the parts must stay: a commit that seems to fail may have been stored.
    return backup if job.archive.commit(backup) else None


def _read_last(job: Job, number: int) -> Backup | None:
    try:
        last = job.archive.read(number) if number else None
    except CorruptionError as error:
        logger.warning("%s, so all rows are written", error)
        return None
    if last and last.model != job.client.model:
        raise ConflictError(
            f"{job.archive.url!r} holds backups of model {last.model!r}, not of "
            f"{job.client.model!r}; give each model a URL of its own"
        )
    return last


def _sound_tables(archive: Archive, last: Backup) -> dict[str, SavedTable]:
    """Those whose parts are all there. Only reading them would show other damage."""
    sizes = {key: entry.size for key, entry in archive.store.entries("parts").items()}
    sound = {}
    for name, table in last.tables.items():
        if lost := [part.path for part in table.files if sizes.get(part.path) != part.bytes]:
            where = archive.store.where(lost[0])
            logger.warning("%s is missing or cut short, so all of %r is written", where, name)
        else:
            sound[name] = table
    return sound


def _shares_history(job: Job, source: FleetSource, last: Backup, wanted: Backup) -> bool:
    try:
        source.check_shares_history(last.cursor)
    except ConflictError as error:
        # As when a job starts afresh on wiped shards. Retention would soon leave nothing else.
        if (wanted.progress.step or 0) < (last.progress.step or 0):
            raise ConflictError(
                f"the backup in {job.archive.url!r} is of step {last.progress.step} and snapshot "
                f"{wanted.snapshot!r} only of step {wanted.progress.step}, and {error}; to go on "
                "from the backup, import it, and to let it expire, back up once with --full"
            ) from None
        logger.warning("all rows are written, since the last backup is of no use: %s", error)
        return False
    return True


@dataclass(frozen=True)
class _Tables:
    """Writes the tables of one attempt."""

    archive: Archive
    source: FleetSource
    writer: FileWriter
    cursor: str | None
    """Of the last backup."""
    advance: Callable[[int], None]

    def write(
        self, tables: dict[str, SavedTable], older: dict[str, SavedTable]
    ) -> dict[str, SavedTable]:
        begun = map_ahead(lambda n: self._begin(tables[n], older.get(n)), tables, _TABLES_AHEAD)
        started = {
            name: self._start(tables[name], older.get(name), changes)
            for name, changes in zip(tables, begun, strict=True)
        }
        return {
            name: replace(tables[name], files=(*kept, *(part.result() for part in new)))
            for name, (kept, new) in started.items()
        }

    def _begin(self, table: SavedTable, older: SavedTable | None) -> Iterator[RowBatch] | None:
        """Its changes, with the first fetched. None if the older parts are of no use."""
        if not (older and self.cursor and table.continues(older)):
            return None
        changes = self.source.changes(table.schema.name, self.cursor)
        try:
            return chain(list(islice(changes, 1)), changes)
        except UnknownChangesError:
            _warn_of_unknown_changes(table)
            return None

    def _start(
        self, table: SavedTable, older: SavedTable | None, changes: Iterator[RowBatch] | None
    ) -> tuple[Sequence[DataFile], list[Future[DataFile]]]:
        """The older parts that still hold, and the new ones."""
        if older and changes:
            try:
                if (first := next(changes, None)) is None:
                    return older.files, []
                layers = older.layers
                if kept := layers_to_keep([sum(part.rows for part in each) for each in layers]):
                    folded = read_layers(self.archive.store, table, layers[kept:])
                    new = self._write(table, merge([folded, chain([first], changes)]))
                    return list(chain(*layers[:kept])), new
            except UnknownChangesError:
                _warn_of_unknown_changes(table)
            except CorruptionError as error:
                logger.warning("%s, so all of that table is written", error)
        return (), self._write(table, self.source.changes(table.schema.name))

    def _write(self, table: SavedTable, batches: Iterator[RowBatch]) -> list[Future[DataFile]]:
        return self.writer.write(table, metered(batches, self.advance))


def _warn_of_unknown_changes(table: SavedTable) -> None:
    logger.warning(
        "the shards no longer know what has changed in %r since the last backup, so all of it is "
        "written; back up more often, or raise their --changes-size",
        table.schema.name,
    )


def layers_to_keep(sizes: Sequence[int]) -> int:
    """How many layers stay under new changes. The rest are folded into those; 0 is a new base.

    A base is written only after as many rows of changes, so it at most doubles their cost. Past
    the bound, a layer is folded once the newer ones outweigh it, so that large ones seldom are.
    """
    if not sizes or sum(sizes[1:]) >= sizes[0]:
        return 0
    if len(sizes) < MAX_LAYERS:
        return len(sizes)
    outweighed = (at for at in range(1, len(sizes)) if sizes[at] <= sum(sizes[at + 1 :]))
    return next(outweighed, len(sizes) - 1)
