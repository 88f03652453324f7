"""Choosing the step from which `resume` goes on."""

import logging
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace

from ps_client import Client, SnapshotInfo
from ps_client.backup.archive import Archive, NoBackupError
from ps_client.backup.combined import with_backup
from ps_client.backup.manifest import Backup
from ps_client.backup.source import BackupSource
from ps_client.backup.standing import Standing, ancestry, compare, identified, is_ahead, lineage_of
from ps_client.snapshots.history import History, history_of
from ps_client.snapshots.models import checked_history, describe_model
from ps_client.sources.edited import with_edits
from ps_client.sources.fleet import FleetSource, open_fleet
from ps_client.sources.source import Source
from ps_core.errors import CorruptionError, InvalidInputError, NotFoundError, NotReadyError, PSError
from trainer_hooks.checkpoint.saved_state import SavedState
from trainer_hooks.stream.step_ends.expectations import was_followed_by_work

_log = logging.getLogger(__name__)

FIRST_RUN = "start-"
"""Begins the id of a run that trains no step before it has a snapshot of step 0."""


@dataclass(frozen=True)
class Start:
    """A finished step to go on from."""

    snapshot: str | None
    """Or else the live model."""
    step: int
    world_size: int | None
    """Of the run, if its ranks saved their state there."""
    backup: str | None = None
    """The URL of the backup that has the snapshot, if the shards do not."""

    def __str__(self) -> str:
        where = "the live model" if self.snapshot is None else f"snapshot {self.snapshot!r}"
        return f"step {self.step} of {where}" + f" in {self.backup!r}" * bool(self.backup)

    def open(self, client: Client, backup: str | None, cleanup: ExitStack) -> Source:
        """Its rows, with whatever has been imported, copied or deleted from outside since."""
        if self.backup:
            return BackupSource.open(self.backup, client.model, self.snapshot)
        source = with_backup(cleanup.enter_context(open_fleet(client, self.snapshot)), backup)
        return with_edits(source) if self.snapshot else source


def find_start(client: Client, backup: str | None, *, must_exist: bool) -> Start | None:
    """The newer of what the shards and the backup at that URL have.

    None if neither has a trace of a trained model. Raises if one has, but no finished step.
    """
    history, live = _history_with_damage(client), FleetSource.of(client)
    start, failure = None, None
    try:
        start = _on_shards(client, history, live)
    except NotReadyError as error:
        failure = error
    if backup and (saved := _in_backup(client, backup, history, live, start, failure)):
        _log.warning("the shards lack %s, and are refilled from there", saved)
        return saved
    if failure:
        raise failure
    if start:
        _warn_of_unusable(history, start)
    elif must_exist:
        raise NotFoundError(f"{live} does not exist; check the address and the model name")
    else:
        _log.warning("no shard has a trained step of %s, so training starts at step 0", live)
    return start


def _history_with_damage(client: Client) -> History:
    """A shard finds most damage only as it opens a snapshot, so the newest are opened first."""
    history = checked_history(client)
    for each in reversed(history.whole()):
        try:
            FleetSource.of(client, each.name)
            break
        except CorruptionError:
            history = history_of(client)
    return history


def _on_shards(client: Client, history: History, live: FleetSource) -> Start | None:
    _check_nothing_newer_is_lost(client, history)
    start = _best_of(_finished_steps(client, history, live))
    if not start and _has_trace(client, history):
        raise _nothing_to_resume(live, history)
    return start


def _in_backup(
    client: Client,
    url: str,
    history: History,
    live: FleetSource,
    start: Start | None,
    failure: NotReadyError | None,
) -> Start | None:
    """None if the shards' own `start`, or their `failure`, stands."""
    try:
        archive = Archive.of_model(url, client.model)
        backup = identified(archive.newest(), history)
    except NoBackupError:
        return None
    except PSError as error:
        if not (start and start.step) or isinstance(error, InvalidInputError):
            raise NotReadyError(
                f"the backup may have model {client.model!r}, and cannot be read: {error}. To do "
                "without it, pass backup=''"
            ) from failure
        _log.warning("%s is taken without a look at the backup: %s", start, error)
        return None
    if backup.retired and (start or failure):
        return None
    continues = compare(client, backup, history) is Standing.CONTINUES
    is_retired = backup.retired or (continues and not failure and not live.tables)
    is_imported = start and not history.head.lineage
    # A run that met wiped shards, and has trained nothing, does not replace a lineage.
    is_blank = not failure and not (start and (start.step or continues or is_imported))
    if not is_blank and (continues or is_imported or is_ahead(history, backup)):
        line, lineage = ancestry(backup, history), lineage_of(history.head)
        found = _best_of(_snapshots_of(archive, backup, line, lineage))
        is_newer = found and not live.edited and _beats(found, start, history)
        return replace(found, backup=url) if found and is_newer else None
    line = {each.id for each in backup.history.whole() if not is_retired}
    if found := _best_of(_snapshots_of(archive, backup, line, lineage_of(backup.head))):
        return replace(found, backup=url)
    why = "was retired" if is_retired else "has no snapshot since its last rollback or restart"
    raise NotReadyError(
        f"the shards lack model {client.model!r}, and in the backup {archive.url!r} it {why}. To "
        "go on, `ps-inspect recover` it and roll back to a snapshot; to start afresh, give another "
        "model_name or pass backup=''"
    )


def _beats(saved: Start, start: Start | None, history: History) -> bool:
    """Sound shards' own step yields only to a later snapshot that is damaged or partial there."""
    if start is None:
        return True
    ours, theirs = (history.snapshots.get(each.snapshot or "") for each in (start, saved))
    return bool(ours and theirs and history.order(theirs) > history.order(ours))


def _snapshots_of(
    archive: Archive, backup: Backup, line: Collection[str], lineage: str
) -> Iterator[Source]:
    """Its whole snapshots of that line and lineage, newest first."""
    for each in reversed(backup.history.snapshots.values()):
        if each.whole and each.id in line and each.lineage == lineage:
            yield BackupSource.of(archive, backup, each.name)


def _best_of(newest_first: Iterable[Source]) -> Start | None:
    newest = None
    for source in newest_first:
        step = source.progress.step or 0
        newest = newest or Start(source.snapshot, step, None)
        if not SavedState.is_kept(source):
            break  # a run that never meant to resume, which no older snapshot stands in for
        # A step that has the ranks' state beats a later one that lacks it.
        if saved := SavedState.find(source, step):
            return Start(source.snapshot, step, saved.world_size)
    return newest


def _finished_steps(client: Client, history: History, live: FleetSource) -> Iterator[FleetSource]:
    """Of the current lineage, newest first."""
    snapshots = [each for each in reversed(history.whole()) if each.lineage == history.lineage]
    complete = not any(table.loading and not table.leftover for table in live.tables.values())
    # A snapshot of the same step is better, since what has changed after it is known.
    is_saved = snapshots and snapshots[0].progress == live.progress and not live.edited
    is_whole = live.progress.settled and complete and not history.lost
    if is_whole and (not is_saved or _was_saved_again(client, snapshots[0], live)):
        yield live
    yield from (FleetSource.of(client, each.name) for each in snapshots)


def _was_saved_again(client: Client, snapshot: SnapshotInfo, live: FleetSource) -> bool:
    """Whether work followed the snapshot in its own step, and a flush then saved that work."""
    if not was_followed_by_work(snapshot) or not SavedState.is_kept(live):
        return False
    later = SavedState.find(live, snapshot.progress.step or 0)
    return later is not None and later.differs_from(FleetSource.of(client, snapshot.name))


def _check_nothing_newer_is_lost(client: Client, history: History) -> None:
    """A shard that lost only the rows after the newest snapshot, as in a power cut, is refilled."""
    newest = history.newest()
    if history.lost:
        others = describe_model(client).progress
        if not newest or newest.lineage != history.lineage:
            raise history.loss()
        if others.settled and others.step != newest.progress.step:
            raise history.loss()


def _has_trace(client: Client, history: History) -> bool:
    """A first run that died before it had a snapshot of step 0 has left nothing trained."""
    parts = [part.progress for of_shards in history.parts.values() for part in of_shards.values()]
    runs = [(part.run, part.step) for part in parts] + [
        (table["run"], table["step"]) for shard in client.stats() for table in shard["tables"]
    ]
    return bool(history.promotions) or any(
        step or not run.startswith(FIRST_RUN) for run, step in runs
    )


def _nothing_to_resume(live: FleetSource, history: History) -> NotReadyError:
    if replaced := history.whole()[-1:]:
        return NotReadyError(
            f"{live} was overwritten by run {history.lineage!r}, which started afresh and left no "
            f"finished step. To go back to the model before that, `ps-inspect rollback "
            f"{replaced[0].name}`; to start afresh, give another model_name"
        )
    return NotReadyError(
        f"{live} has no whole step to resume from: its last run stopped in mid-stream at step "
        f"{live.progress.step}, and left no snapshot that is whole on every shard. To go on from "
        "rows of mixed steps, use restore(accept_unsettled=True) and attach(); to start afresh, "
        "give another model_name or `ps-inspect retire` this one"
    )


def _warn_of_unusable(history: History, start: Start) -> None:
    chosen = history.snapshots.get(start.snapshot or "")
    for each in history.snapshots.values() if chosen else ():
        if (
            chosen
            and history.order(each) > history.order(chosen)
            and not (each.abandoned or each.complete)
        ):
            why = each.damage or "some shards lack it"
            _log.warning(
                "snapshot %r is newer than %s, but cannot be used: %s", each.name, start, why
            )
