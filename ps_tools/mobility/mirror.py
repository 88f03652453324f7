"""`Mirror`: makes another fleet's snapshots and labels of a model equal to its source's."""

from contextlib import suppress
from dataclasses import dataclass, field

from ps_client import Client, SnapshotInfo
from ps_client.snapshots import operations
from ps_client.snapshots.history import FIRST_LINEAGE, History, history_of
from ps_client.snapshots.models import checked_history
from ps_client.sources import residence
from ps_client.sources.fleet import FleetSource, knows_cursor, live_cursor, open_fleet
from ps_client.sources.replication import Replicator
from ps_client.sources.source import Meter
from ps_core.errors import ConflictError, NotFoundError, NotReadyError
from ps_core.v1 import service_pb2 as rpc
from ps_tools.mobility.releases import servable

_Role = rpc.Residence.Role


@dataclass
class Update:
    """What one pass has done to the copy."""

    model: str
    copied: list[str] = field(default_factory=list)
    deleted: list[str] = field(default_factory=list)
    labels: dict[str, str] = field(default_factory=dict)
    """The labels that the pass moved, including `latest`, each with its snapshot."""
    rows: int = 0

    def __bool__(self) -> bool:
        return bool(self.copied or self.deleted or self.labels or self.rows)


class Mirror:
    """Every step leaves the copy readable, and may be cut short and repeated."""

    def __init__(
        self, source: Client, target: Client, meter: Meter, role: _Role = _Role.ROLE_MIRROR
    ) -> None:
        """`target` must not follow moves: see `residence.staying`."""
        self._source, self._target, self._role = source, target, role
        self.replicator = Replicator(target, meter)

    def update(self) -> Update:
        """Copy all snapshots and labels. A mirror's live rows become those of the newest."""
        ours, sent = checked_history(self._source), self.replicator.rows_sent
        if ours.lost:
            raise ours.loss()
        update = Update(self._source.model)
        if not ours.snapshots and not self._source.tables():
            return update  # it was retired or wiped, and neither is passed on
        before = checked_history(self._target)
        orphans = self.claim(ours, before)
        for snapshot in ours.snapshots.values():
            if snapshot.complete and self._copy_if_lacking(ours, snapshot, before, orphans):
                update.copied.append(snapshot.name)
        tip = self.publish(ours)
        if tip and self._role == _Role.ROLE_MIRROR:
            self._serve(tip)
        after = checked_history(self._target)
        keep = orphans | {part.token for parts in ours.parts.values() for part in parts.values()}
        gone = [each for each in after.snapshots.values() if each.id not in keep]
        update.deleted = [each.name for each in gone if self._delete(each)]
        was = {name: label.snapshot for name, label in before.labels.items()}
        now = {name: label.snapshot for name, label in after.labels.items()}
        update.labels = {name: now[name] for name in now if was.get(name) != now[name]}
        update.rows = self.replicator.rows_sent - sent
        return update

    def send_live(self, request: rpc.EndCopyRequest) -> None:
        """Copy the live rows as they are. Whatever changes meanwhile goes with the next call."""
        request.cursors.append(live_cursor(self._source))
        delivery = self.replicator.send(FleetSource.of(self._source), self._shards)
        request.cursors.append(live_cursor(self._source))
        delivery.end(request)

    def claim(self, ours: History, theirs: History) -> set[str]:
        """Record that the target is a copy of this source, or raise if it is not one.

        Returns the orphans: the ids of snapshots that the copy has and the source has lost.
        """
        described = residence.describe(self._target)
        records = [each.residence for each in described]
        for each in described:
            self._check_role(each)
        orphans = {token for record in records for token in record.orphans}
        cursors = {record.source_cursor for record in records} - {""}
        if not any(knows_cursor(self._source, cursor) for cursor in cursors):
            if any(record.role == record.ROLE_LEAVING for record in records):
                self._check_came_from(ours, theirs, records)
            elif theirs.snapshots:
                self._check_continues(ours, theirs)
                orphans |= {each.id for each in theirs.snapshots.values()}
        orphans &= {each.id for each in theirs.snapshots.values()}
        orphans -= {each.id for each in ours.snapshots.values()}
        claimed = rpc.Residence(
            role=self._role, source_cursor=live_cursor(self._source), orphans=sorted(orphans)
        )
        # A fleet that the model has left goes on sending clients away until the model is back.
        for record in (record for record in records if record.moved):
            claimed.moved, claimed.destination = True, record.destination
        residence.change(self._target, records, [claimed] * len(records))
        return orphans

    def copy(self, ours: History, snapshot: SnapshotInfo, shards: list[int]) -> bool:
        """Put one snapshot on these shards. Returns False if the source has just deleted it."""
        try:
            with open_fleet(self._source, snapshot.name) as source:
                if not source.info or source.info.id != snapshot.id:
                    return False
                request = rpc.EndCopyRequest(
                    snapshot=ours.record(snapshot), trained=snapshot.lineage != FIRST_LINEAGE
                )
                self.replicator.send(source, shards).end(request)
        except NotFoundError:
            now = history_of(self._source).snapshots.get(snapshot.name)
            if now and now.complete and now.id == snapshot.id:
                raise
            return False
        return True

    def publish(self, ours: History) -> SnapshotInfo | None:
        """Give the copied snapshots their parents and labels. Returns the one at the head."""
        theirs = history_of(self._target).snapshots
        held = [
            each
            for each in ours.snapshots.values()
            if (copy := theirs.get(each.name)) and copy.complete and copy.id == each.id
        ]
        request = rpc.CopyHistoryRequest(
            head=ours.head, labels=servable(ours.promotions, {each.name for each in held})
        )
        for at, snapshot in enumerate(held):
            ancestors = (each for each in reversed(held[:at]) if ours.descends_from(snapshot, each))
            record = request.snapshots.add()
            record.CopyFrom(ours.record(snapshot))
            record.parent = next((each.id for each in ancestors), "")
        tip = next((each for each in reversed(held) if not each.abandoned), None)
        request.head.snapshot = tip.id if tip else ""
        self.replicator.set_history(dict.fromkeys(self._shards, request))
        return tip

    @property
    def _shards(self) -> range:
        return range(len(self._target.placement()))

    def _copy_if_lacking(
        self, ours: History, snapshot: SnapshotInfo, theirs: History, orphans: set[str]
    ) -> bool:
        parts = theirs.parts.get(snapshot.name, {})
        if any(part.token in orphans for part in parts.values()):
            raise ConflictError(
                f"the source has lost snapshot {snapshot.name!r} and has given its name to "
                f"another; delete one of them, the older at {self._target.address}"
            )
        sound = {at for at, part in parts.items() if part.token == snapshot.id and not part.damage}
        lacking = [at for at in self._shards if at not in sound]
        return bool(lacking) and self.copy(ours, snapshot, lacking)

    def _serve(self, tip: SnapshotInfo) -> None:
        described = residence.describe(self._target)
        if shards := [at for at, each in enumerate(described) if each.holds != tip.id]:
            with open_fleet(self._source, tip.name) as source:
                request = rpc.EndCopyRequest(serve=True, trained=tip.lineage != FIRST_LINEAGE)
                self.replicator.send(source, shards).end(request)

    def _delete(self, snapshot: SnapshotInfo) -> bool:
        """Returns False if the snapshot stays, because it is leased or labelled on the copy."""
        with suppress(ConflictError):
            if snapshot.expires:
                return operations.expire_one(self._target, snapshot.name)
            self._target.delete_snapshot(snapshot.name)
            return True
        return False

    def _check_role(self, shard: rpc.DescribeResidenceResponse) -> None:
        record, is_move = shard.residence, self._role == _Role.ROLE_ARRIVING
        if record.role == record.ROLE_HOME and not shard.empty:
            raise self._refusal("is not a copy", "retire it there, or choose another fleet")
        if record.role == record.ROLE_LEAVING and not (record.moved and is_move):
            raise self._refusal(
                f"has left for {record.destination}", "finish that move, and retire it there"
            )
        if record.role == record.ROLE_ARRIVING and not is_move:
            raise self._refusal("is arriving", "finish that move, or retire it there")

    def _check_came_from(
        self, ours: History, theirs: History, records: list[rpc.Residence]
    ) -> None:
        """What a move has left behind may be overwritten when the same model comes back."""
        went_there = residence.addresses(self._source) in {each.destination for each in records}
        if not (_are_related(ours, theirs) if theirs.snapshots else went_there):
            raise self._refusal("is left from a move, and has another history", "retire it there")

    def _check_continues(self, ours: History, theirs: History) -> None:
        """The source is another fleet than last time, or has lost some of its past."""
        if not _are_related(ours, theirs):
            raise self._refusal(
                "is a copy of another history than the source has now",
                "recover the source, or retire the copy to mirror the new history",
            )
        if theirs.head.order > ours.head.order:
            raise NotReadyError(
                f"model {ours.model!r} is further on at {self._target.address} than at its "
                "source, which has lost history, so the copy is left as it is until the source "
                "is trained again"
            )

    def _refusal(self, state: str, cure: str) -> ConflictError:
        where = f"model {self._target.model!r} at {self._target.address}"
        return ConflictError(f"{where} {state}, so it is left as it is; {cure}")


def _are_related(one: History, other: History) -> bool:
    def marks(history: History) -> set[str]:
        found = {mark for each in history.snapshots.values() for mark in (each.id, each.lineage)}
        return (found | {history.lineage}) - {"", FIRST_LINEAGE}

    return not marks(one).isdisjoint(marks(other))
