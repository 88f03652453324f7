"""Refilling from a backup what shards have lost: snapshots, labels and live rows."""

from contextlib import ExitStack
from dataclasses import dataclass, field, replace

from ps_client import Client, SnapshotInfo
from ps_client.backup import standing
from ps_client.backup.archive import Archive
from ps_client.backup.source import BackupSource
from ps_client.snapshots.history import FIRST_LINEAGE, History, history_of, merge_labels
from ps_client.snapshots.models import checked_history
from ps_client.sources import residence
from ps_client.sources.fleet import FleetSource, knows_cursor, open_fleet, tables_by_shard
from ps_client.sources.loader import load_keys
from ps_client.sources.replication import Replicator
from ps_client.sources.source import Meter, Source
from ps_core import wire
from ps_core.errors import ConflictError, NotReadyError, TableBusyError
from ps_core.key_tables import owner_of
from ps_core.releases import recent_targets
from ps_core.v1 import service_pb2 as rpc
from ps_tools.mobility.releases import servable


@dataclass
class Recovery:
    """What was done. It is false if nothing was."""

    model: str
    shards: list[int] = field(default_factory=list)
    """The shards whose live rows were refilled."""
    live: str | None = None
    """The snapshot that those rows now equal."""
    snapshots: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)
    """The tables whose text keys were loaded apart from their rows."""
    rows: int = 0
    warnings: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.shards or self.snapshots or self.labels or self.keys)


def recover(client: Client, url: str, meter: Meter, *, unattended: bool = False) -> Recovery:
    """Put back what the shards lack and the backup has. It may be repeated, or run beside a job.

    If `unattended`, a model is left alone that was retired, or whose tables were all dropped.
    Text keys that a shard lacks after a trainer has refilled its rows then stay lost too.
    Raises `NotReadyError` if only a rollback can give a lost shard live rows that fit the others'.
    """
    archive = Archive.of_model(url, client.model)
    replicator, done = Replicator(client, meter, recovering=True), Recovery(client.model)
    try:
        _Attempt(archive, replicator, done, unattended).run(beside_trainer=False)
    except TableBusyError:
        _Attempt(archive, replicator, done, unattended).run(beside_trainer=True)
    done.rows = replicator.rows_sent
    return done


class _Attempt:
    """A comparison of the fleet with the backup, and the repairs that follow from it."""

    def __init__(
        self, archive: Archive, replicator: Replicator, done: Recovery, unattended: bool
    ) -> None:
        self._archive, self._replicator, self._done = archive, replicator, done
        self._client, self._unattended = replicator.client, unattended
        self._fleet = fleet = checked_history(self._client)
        self._shards = residence.describe(self._client)
        self._backup = backup = standing.identified(archive.newest(), fleet)
        self._saved = saved = backup.history
        self._lost = {at for at, each in enumerate(self._shards) if each.empty} | fleet.lost.keys()
        self._is_behind = fleet.head.order < saved.head.order
        self._is_blank = self._is_behind and len(self._lost) == len(self._shards)
        """No shard has live rows, or knows anything that is later than the backup."""
        leading = saved if self._is_blank else fleet
        self._head = leading.head
        self._ancestry = (
            {each.id for each in leading.snapshots.values() if not each.abandoned}
            if self._is_behind
            else standing.ancestry(backup, fleet)
        )
        """The ids of the snapshots that the live model comes from."""
        self._promotions = merge_labels([_labels(saved), _labels(fleet)])

    def run(self, *, beside_trainer: bool) -> None:
        if not self._may_begin():
            return
        base = self._base() if self._lost and not beside_trainer else None
        needed = base or (self._saved.newest() if self._lost else None)
        direct = set() if beside_trainer else self._lost
        touched = {at for at, each in enumerate(self._shards) if each.has_aside} | self._lost
        for snapshot in self._saved.snapshots.values():
            if shards := self._lacking(snapshot, is_base=snapshot == needed):
                self._put(snapshot, shards & direct, aside=False)
                self._put(snapshot, shards - direct, aside=True)
                if snapshot.name not in self._done.snapshots:
                    self._done.snapshots.append(snapshot.name)
                touched |= shards
        self._set_history(touched)
        if direct:
            self._refill(base)
        elif self._lost:
            self._done.warnings.append("a writer holds the live rows, and they are left to it")
        if not self._unattended:  # Refilling loses the keys that were set after the backup.
            self._refill_keys()
        if self._is_behind and not self._is_blank and (newest := self._saved.newest()):
            self._done.warnings.append(
                f"the live model does not come from {newest.name!r}, the backup's newest "
                f"snapshot; `ps-inspect rollback {newest.name}` goes there"
            )
        if self._done:
            self._warn_of_labels(checked_history(self._client))

    def _may_begin(self) -> bool:
        if any(shard.residence.role != shard.residence.ROLE_HOME for shard in self._shards):
            if self._unattended:
                return False
            raise ConflictError(
                f"model {self._client.model!r} is a mirror here, or is being moved; `mirror` "
                "refills a mirror, and a move must first be finished or cancelled"
            )
        removed = self._backup.retired or any(shard.emptied for shard in self._shards)
        return not (self._unattended and removed and all(shard.empty for shard in self._shards))

    def _base(self) -> SnapshotInfo | None:
        """The newest snapshot that the live model comes from, and that has all its parts."""
        found = [
            (history.order(each), each)
            for history in (self._fleet, self._saved)
            for each in history.snapshots.values()
            if each.complete and each.id in self._ancestry
        ]
        return max(found, key=lambda pair: (pair[1].whole, pair[0]), default=(0, None))[1]

    def _lacking(self, snapshot: SnapshotInfo, *, is_base: bool) -> set[int]:
        """The shards that should get a snapshot. None does if it was deleted on purpose."""
        parts = self._fleet.parts.get(snapshot.name, {})
        if any(part.token != snapshot.id for part in parts.values()):
            return set()  # another snapshot has taken its name
        lacking = {at for at in range(len(self._shards)) if at not in parts or parts[at].damage}
        if any(part.damage for part in parts.values()) or is_base or self._is_blank:
            return lacking
        is_later = self._saved.order(snapshot) > self._fleet.head.order
        if not (lacking and (parts or is_later or self._is_released(snapshot.name))):
            return set()
        cursor = self._backup.saved(snapshot.name).cursor
        is_unchanged = not self._lost and knows_cursor(self._client, cursor)
        return set() if is_unchanged else lacking

    def _is_released(self, name: str) -> bool:
        """True if a label points at it, or lately did and the fleet has lost that label."""
        return any(
            known[-1].snapshot == name
            if label in self._fleet.promotions
            else name in recent_targets([each.snapshot for each in known])
            for label, known in self._promotions.items()
        )

    def _put(self, snapshot: SnapshotInfo, shards: set[int], *, aside: bool) -> None:
        if not shards:
            return
        known = self._fleet if snapshot.name in self._fleet.snapshots else self._saved
        record = known.record(known.snapshots[snapshot.name])
        record.time = snapshot.time
        record.progress.CopyFrom(wire.encode_progress(snapshot.progress))
        source = BackupSource.of(self._archive, self._backup, snapshot.name)
        request = rpc.EndCopyRequest(snapshot=record, trained=snapshot.lineage != FIRST_LINEAGE)
        self._replicator.send(source, shards, aside=aside).end(request)

    def _set_history(self, touched: set[int]) -> None:
        """Link what each shard has of the model's line, and bring back the labels."""
        now = history_of(self._client)
        ids = {each.id for each in self._saved.snapshots.values()}
        same = [each for each in now.snapshots.values() if each.complete]
        usable = {e.name for e in same if e.id in ids or e.name not in self._saved.snapshots}
        labels = servable(self._promotions, usable)
        requests = {}
        for at, answer in enumerate(now.answers):
            last = {label.name: label.history[-1].version for label in answer.labels}
            stale = [
                each.name for each in labels if last.get(each.name, 0) < each.history[-1].version
            ]
            if stale or at in touched:
                requests[at] = rpc.CopyHistoryRequest(head=self._head, labels=labels)
                self._link(requests[at], answer)
                self._done.labels = sorted({*self._done.labels, *stale})
        self._replicator.set_history(requests)

    def _link(self, request: rpc.CopyHistoryRequest, shard: rpc.ListSnapshotsResponse) -> None:
        parent = ""
        for part in (part for part in shard.snapshots if part.token in self._ancestry):
            request.snapshots.add(name=part.name, token=part.token, parent=parent)
            parent = part.token
        request.head.snapshot = parent or request.head.snapshot

    def _refill(self, base: SnapshotInfo | None) -> None:
        if base is None:
            raise self._needs_rollback(None, "no snapshot that it comes from is in the backup")
        whole = history_of(self._client).snapshots[base.name].complete
        healthy = {
            at: answer
            for at, answer in enumerate(tables_by_shard(self._client, base.name if whole else None))
            if at not in self._lost
        }
        with ExitStack() as cleanup:
            source: Source = (
                BackupSource.of(self._archive, self._backup, base.name)
                if base in self._saved.snapshots.values()
                else cleanup.enter_context(open_fleet(self._client, base.name))
            )
            for answer in healthy.values():
                source = self._fitted(source, base, answer)
            states = residence.describe(self._client, with_state=True)
            request = rpc.EndCopyRequest(
                serve=True,
                trained=base.lineage != FIRST_LINEAGE,
                states=(states[at].state for at in healthy),
                handover=rpc.EndCopyRequest.HANDOVER_FENCES,
            )
            self._replicator.send(source, self._lost).end(request)
        self._done.shards, self._done.live = sorted(self._lost), base.name
        later = {wire.decode_progress(answer.progress) for answer in healthy.values()}
        if later - {source.progress}:
            self._done.warnings.append(
                f"the refilled rows are those of snapshot {base.name!r}, and the other shards have "
                f"later ones. `resume` goes on from that snapshot, and `ps-inspect rollback "
                f"{base.name}` puts all live rows there"
            )

    def _refill_keys(self) -> None:
        """A trainer refills a lost shard's rows, but has no text keys to send."""
        live = FleetSource.of(self._client)
        partly_lost = {owner_of(name) for name, each in live.key_tables.items() if each.loading}
        tables = {
            name for name in live.tables.keys() & partly_lost if not live.tables[name].loading
        }
        for snapshot in reversed(self._backup.snapshots):
            # After all shards were wiped, only the backup recalls the snapshots from before that.
            before_wipe = snapshot.final and snapshot.record.lineage == self._head.lineage
            if tables and (snapshot.id in self._ancestry or before_wipe):
                source = BackupSource.of(self._archive, self._backup, snapshot.name)
                found = sorted(filter(source.has_keys, tables))
                load_keys(source, self._client, found, takeover=False)
                tables.difference_update(found)
                self._done.keys += found
                self._done.warnings += (
                    f"the text keys of table {name!r} are those of snapshot {snapshot.name!r}; "
                    "set any later ones again"
                    for name in found
                )

    def _fitted(
        self, source: Source, base: SnapshotInfo, healthy: rpc.ListTablesResponse
    ) -> Source:
        """The source as it fits a healthy shard's live model. Raises if that is another history."""
        if base.lineage != (self._head.lineage or FIRST_LINEAGE):
            raise self._needs_rollback(base, "another job has overwritten it since the backup")
        live = {table.schema.name for table in healthy.tables if not table.leftover}
        if live != {name for name, table in source.tables.items() if not table.leftover}:
            raise self._needs_rollback(base, "its tables have changed since the backup")
        if healthy.edits:
            raise self._needs_rollback(base, "it was edited from outside since the backup")
        progress = wire.decode_progress(healthy.progress)
        if progress.run != f"snapshot:{base.name}":
            return source
        tables = {name: replace(each, progress=progress) for name, each in source.tables.items()}
        return replace(source, tables=tables)  # as the rollback has left the other shards

    def _needs_rollback(self, base: SnapshotInfo | None, why: str) -> NotReadyError:
        whole = [each for each in history_of(self._client).snapshots.values() if each.complete]
        target = base or (whole[-1] if whole else None)
        cure = f"`ps-inspect rollback {target.name}` goes back to" if target else "there is"
        return NotReadyError(
            f"the live rows of model {self._client.model!r} stay lost on shard "
            f"{' and shard '.join(map(str, sorted(self._lost)))}, since {why}; {cure} "
            f"{'a' if target else 'no'} snapshot that every shard has"
        )

    def _warn_of_labels(self, now: History) -> None:
        for label, known in self._promotions.items():
            name = known[-1].snapshot
            if name and not (name in now.snapshots and now.snapshots[name].complete):
                self._done.warnings.append(
                    f"label {label!r} points at {name!r}, which the backup lacks; promote another"
                )


def _labels(history: History) -> list[rpc.Label]:
    return [rpc.Label(name=name, history=known) for name, known in history.promotions.items()]
