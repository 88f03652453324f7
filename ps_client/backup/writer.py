"""`back_up`: brings a model's backup up to date, with a commit for each snapshot it lacks."""

import logging
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from dataclasses import dataclass, field, replace

from ps_client.backup import registry
from ps_client.backup.archive import Archive, NoBackupError, Retention
from ps_client.backup.files import FileWriter, key_prefix
from ps_client.backup.layers import LayerWriter
from ps_client.backup.manifest import Backup, DataFile, SavedSnapshot
from ps_client.backup.standing import Standing, compare, identified, tip_of
from ps_client.backup.stores import Entry
from ps_client.client import Client
from ps_client.snapshots.history import LATEST, History, SnapshotInfo, history_of
from ps_client.sources.fleet import FleetSource, knows_cursor, open_fleet
from ps_client.sources.source import Meter
from ps_core.errors import ConflictError, CorruptionError, NotFoundError, NotReadyError, PSError

logger = logging.getLogger(__name__)

_ATTEMPTS = 5


class FleetBehindError(NotReadyError):
    """The shards lack what the backup has, so the backup must stay as it is."""


class NothingToBackUpError(NotFoundError):
    """The model lacks the snapshot or the label that is to be backed up."""


@dataclass(frozen=True)
class Job:
    """What to back up, and where. By default that is `latest` and every labelled snapshot."""

    client: Client
    archive: Archive
    label: str | None = None
    snapshot: str | None = None
    retention: Retention = Retention()  # noqa: RUF009 - it is frozen
    full: bool = False
    """Build on no earlier backup."""
    lease: ExitStack = field(default_factory=ExitStack)
    """After a failure it holds the snapshot that is half stored. The caller closes it."""
    turn: AbstractContextManager[object] = field(default_factory=nullcontext)
    """Held while rows are on their way, so that jobs which share it can take turns."""


@dataclass(frozen=True)
class Outcome:
    url: str
    backup: Backup
    """The newest backup."""
    commits: tuple[Backup, ...]
    """The backups that this call has written."""

    @property
    def files(self) -> list[DataFile]:
        return [part for each in self.commits for part in each.own_files]


def back_up(job: Job, meter: Meter, *, rows: bool = True) -> Outcome:
    """Without `rows`, it stores only what has become of the snapshots that the backup has."""
    writer, setbacks = _Writer(job, meter, rows), 0
    while setbacks < _ATTEMPTS:
        # Before the history is read, or we might put an older one on top of a newer one.
        newest = job.archive.newest_number()
        try:
            if backup := writer.advance(newest):
                _prune(job)
                return Outcome(job.archive.url, backup, tuple(writer.commits))
        except PSError:
            is_overtaken = False
            with suppress(PSError):  # the first failure says more
                is_overtaken = job.archive.newest_number() != newest
            if not is_overtaken:  # if it is, the other may have deleted what we were using
                raise
        setbacks += not writer.commits or writer.commits[-1].number <= newest
    raise NotReadyError(
        f"other backups to {job.archive.url!r} came first {_ATTEMPTS} times; run only one"
    )


def _prune(job: Job) -> None:
    try:
        job.archive.prune(job.retention)
    except PSError as error:
        logger.warning("the backup is whole, but older ones were not deleted: %s", error)


class _Writer:
    def __init__(self, job: Job, meter: Meter, rows: bool) -> None:
        self._job, self._meter, self._rows = job, meter, rows
        self._chosen = job.label is not None or job.snapshot is not None
        self._keep = 1 if job.full else job.retention.count
        self._written: set[str] = set()
        self.commits: list[Backup] = []

    def advance(self, newest: int) -> Backup | None:
        """Commit at most one backup after the newest. Returns the newest once nothing is left."""
        stored = self._read_last()
        last, update = self._survey(stored, newest + 1)
        if last and last.retired and update.standing is Standing.BEHIND:
            return last
        if last and update.standing is Standing.CONTINUES and self._is_retired(update.history):
            retired = replace(last, number=update.number, retired=True)
            return last if last.retired else self._commit(retired)
        parts = self._job.archive.store.entries("parts")
        missing: list[SnapshotInfo] = []
        absence = None
        try:
            wanted = self._wanted(update.history)
            update = replace(update, choice=wanted[-1].id if self._chosen else None)
            missing = self._missing(last, wanted, parts)
        except (NotFoundError, CorruptionError) as error:
            absence = NothingToBackUpError(str(error))
        is_last_step = not missing or not self._rows
        if stored and last and (update.standing is Standing.CONTINUES or not (absence or missing)):
            # A rollback must not wait for an upload, lest the shards be lost meanwhile.
            draft = registry.next_backup(last, update)
            is_due = stored.number < newest or registry.differs(stored, draft)
            if is_due and (is_last_step or registry.withdraws(last, draft)):
                done = self._commit(draft)
                return done if is_last_step and not absence else None
        if absence:
            raise absence
        if is_last_step:
            return stored or self._job.archive.newest()
        snapshot = _half_stored(update, parts) or missing[0]
        added = self._store(snapshot, last, update, parts)
        last, now = self._survey(stored, update.number)  # much may have happened since
        if now.history.snapshots.get(snapshot.name) != snapshot:
            raise NotReadyError(f"snapshot {snapshot.name!r} was deleted while it was read")
        done = self._commit(
            registry.next_backup(last, replace(now, choice=update.choice, added=added))
        )
        self._job.lease.close()
        if done:
            self._written.add(snapshot.id)
        return done if missing == [snapshot] else None

    def _read_last(self) -> Backup | None:
        """The newest that can be read, so that a damaged manifest costs no label and no lineage."""
        archive, model = self._job.archive, self._job.client.model
        with suppress(NoBackupError):
            for _, found in archive.newest_first():
                if isinstance(found, CorruptionError):
                    logger.warning("%s, so the backup does not build on it", found)
                elif found.model != model:
                    raise ConflictError(
                        f"{archive.url!r} has just been taken for model {found.model!r}; back up "
                        f"{model!r} again, and it gets a folder there"
                    )
                else:
                    return found
        return None

    def _survey(self, last: Backup | None, number: int) -> tuple[Backup | None, registry.Update]:
        """The fleet's history, and the last backup as these shards know its snapshots."""
        job, history, standing = self._job, history_of(self._job.client), Standing.CONTINUES
        if history.lost:
            raise FleetBehindError(str(history.loss()))
        if last:
            standing = compare(job.client, last := identified(last, history), history)
            if standing is Standing.BEHIND and not (job.full or last.retired):
                raise FleetBehindError(
                    f"the shards lack snapshot {tip_of(last).name!r} of model {last.model!r} or "
                    f"what came of it, so the backup stays as it is; `ps-inspect recover` refills "
                    "them, and `ps-inspect backup --full` takes them as they are"
                )
            last = _with_cursors_of(job.client, last, history)
        awaited = [job.label or ""] if self._chosen else history.promotions
        about = number, history, standing, self._keep, frozenset(awaited), self._chosen
        return last, registry.Update(*about)

    def _is_retired(self, history: History) -> bool:
        return not (history.snapshots or history.promotions or self._job.client.tables())

    def _wanted(self, history: History) -> list[SnapshotInfo]:
        """Oldest first, so that each builds on the one before. But `latest` comes last."""
        if self._job.snapshot is not None:
            return [history.complete(self._job.snapshot)]
        if self._job.label is not None:
            return [history.labelled(self._job.label)]
        latest = history.newest()
        labelled = [
            each
            for each in history.snapshots.values()
            if each.complete and each != latest and history.labels_on(each.name)
        ]
        return [*labelled, *filter(None, [latest])] or [history.labelled(LATEST)]

    def _missing(
        self, last: Backup | None, wanted: list[SnapshotInfo], parts: Mapping[str, Entry]
    ) -> list[SnapshotInfo]:
        held = self._reusable(last)
        sound = {each.id for each in held if not _lost(each.files, parts)}
        return [each for each in wanted if each.id not in sound]

    def _reusable(self, last: Backup | None) -> list[SavedSnapshot]:
        held = last.snapshots if last else ()
        return [each for each in held if not self._job.full or each.id in self._written]

    def _store(
        self,
        snapshot: SnapshotInfo,
        last: Backup | None,
        update: registry.Update,
        parts: Mapping[str, Entry],
    ) -> SavedSnapshot:
        job, record = self._job, update.history.record(snapshot)
        store = job.archive.store
        if last and update.standing is not Standing.CONTINUES:
            logger.warning(
                "the shards have lost the history of model %r that the backup has, and begun "
                "another; snapshot %r stays in the backup until `ps-inspect backups --forget`",
                *(last.model, tip_of(last).name),
            )
        # The nearest earlier snapshot differs least. Failing that, the nearest later one does.
        bases = [each for each in self._reusable(last) if knows_cursor(job.client, each.cursor)]
        bases.sort(
            key=lambda s: (s.record.order > record.order, abs(s.record.order - record.order))
        )
        if lost := _lost((part for each in bases for part in each.files), parts):
            where = store.where(lost[0].path)
            logger.warning("%s is missing or cut short, so the backup does not build on it", where)
            bases = [_without_tables_of(each, set(lost)) for each in bases]
            self._keep = 1  # the recent snapshots may need that part too
        with ExitStack() as lease:
            source = lease.enter_context(open_fleet(job.client, snapshot.name)).with_key_tables()
            job.lease.close()
            job.lease.push(lease.pop_all())
        prefix = key_prefix(update.number, snapshot.id)
        with job.turn, closing(FileWriter(store, prefix, parts)) as files:
            advance = self._meter("Backing up rows", 0)
            tables = LayerWriter(store, source, files, bases, advance).write()
        return SavedSnapshot(record, source.cursor, tables)

    def _commit(self, backup: Backup) -> Backup | None:
        """Returns the backup, or None if another writer has taken its number."""
        if not self._job.archive.commit(backup):
            return None
        self.commits.append(backup)
        return backup


def _half_stored(update: registry.Update, parts: Mapping[str, Entry]) -> SnapshotInfo | None:
    """The snapshot of a failed attempt. Finishing it beats starting over on a newer one."""
    begun = {key.rpartition("-")[0] + "-" for key in parts}
    candidates = () if update.chosen else reversed(update.history.whole())
    return next((each for each in candidates if key_prefix(update.number, each.id) in begun), None)


def _lost(files: Iterable[DataFile], parts: Mapping[str, Entry]) -> list[DataFile]:
    """The parts that are missing or have the wrong size. Other damage shows only on reading."""
    return [each for each in files if each.path not in parts or parts[each.path].size != each.bytes]


def _without_tables_of(saved: SavedSnapshot, lost: set[DataFile]) -> SavedSnapshot:
    tables = {name: table for name, table in saved.tables.items() if lost.isdisjoint(table.files)}
    return replace(saved, tables=tables)


def _with_cursors_of(client: Client, backup: Backup, history: History) -> Backup:
    """Refilled shards know no stored cursor, but can tell what changed since their own copy."""
    complete = {each.id: each.name for each in history.snapshots.values() if each.complete}

    def renewed(saved: SavedSnapshot) -> SavedSnapshot:
        if saved.id not in complete or knows_cursor(client, saved.cursor):
            return saved
        source = FleetSource.of(client, complete[saved.id]).with_key_tables()
        ids = {name: table.id for name, table in source.tables.items()}
        tables = {name: replace(t, id=ids.get(name, t.id)) for name, t in saved.tables.items()}
        return replace(saved, cursor=source.cursor, tables=tables)

    snapshots = {each.id: renewed(each) for each in backup.snapshots}
    return replace(backup, snapshots=tuple(snapshots.values()), main=snapshots[backup.main.id])
