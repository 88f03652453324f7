"""How a fleet's history of a model relates to that in a backup.

A fleet that lacks a snapshot of the backup may have let it expire, rolled it back, or lost it. The
writer and `resume` both tell these apart here, by ids, cursors and orders, and never by a clock.
"""

from dataclasses import replace
from enum import Enum, auto

from ps_client.backup.manifest import UNKNOWN_ID, Backup, SavedSnapshot
from ps_client.client import Client
from ps_client.snapshots.history import FIRST_LINEAGE, History, SnapshotInfo
from ps_client.sources.fleet import knows_cursor
from ps_core.v1 import service_pb2 as rpc


class Standing(Enum):
    CONTINUES = auto()
    """The fleet has come through the backup's history, so it knows better what is abandoned."""
    BEHIND = auto()
    """The fleet is empty, or was put back to an earlier state. The backup knows better."""
    UNRELATED = auto()
    """The fleet has lost the backup's history, and has snapshots of another."""


def compare(client: Client, backup: Backup, history: History) -> Standing:
    tip = tip_of(backup := identified(backup, history))
    complete = [each for each in history.snapshots.values() if each.complete]
    if tip.id in _mentioned_ids(history) or (
        not backup.retired and knows_cursor(client, tip.cursor)
    ):
        # A copy of a disk from before a rollback has the same snapshots, but an older head.
        is_stale = history.head.order < backup.head.order and bool(complete)
        at_tip = history.head.snapshot == backup.head.snapshot
        return Standing.BEHIND if is_stale and not at_tip else Standing.CONTINUES
    # Orders compare only within a lineage: on new disks, they begin anew from the clock.
    held = {each.id for each in backup.snapshots}
    lineages = {each.record.lineage for each in backup.snapshots}
    has_news = any(
        each.id not in held
        and (each.lineage not in lineages or history.order(each) > backup.head.order)
        for each in [each for each in complete if not each.abandoned][-1:]
    )
    return Standing.UNRELATED if has_news else Standing.BEHIND


def is_ahead(history: History, backup: Backup) -> bool:
    """True if some shard recalls a later turn of the history than the backup does.

    That holds of a new lineage, a rollback or a newer snapshot, even if a lost shard lacks it.
    """
    known = {backup.head.lineage, *(each.record.lineage for each in backup.snapshots)}
    head = history.head
    return bool(head.lineage) and (head.lineage not in known or head.order > backup.head.order)


def tip_of(backup: Backup) -> SavedSnapshot:
    """The last snapshot that the model came from, as far as the backup knows."""
    newest = backup.history.newest()
    return backup.saved(newest.name) if newest else backup.main


def lineage_of(head: rpc.Head) -> str:
    return head.lineage or FIRST_LINEAGE


def identified(backup: Backup, history: History) -> Backup:
    """A backup of format 1, with its snapshot's true id and place if the fleet still has it."""
    main = backup.main
    same = history.snapshots.get(main.name)
    if not main.id.startswith(UNKNOWN_ID) or not same or same.time != main.record.time:
        return backup
    main = replace(main, record=history.record(same))
    main.record.parent = ""
    head = rpc.Head(snapshot=main.id, lineage=same.lineage, order=main.record.order)
    return replace(backup, snapshots=(main,), main=main, head=head)


def ancestry(backup: Backup, history: History) -> set[str]:
    """For a fleet that continues the backup, the ids in either that its live model comes from."""
    line = [each for each in history.snapshots.values() if not each.abandoned]
    on_fleet = {each.id for each in history.snapshots.values()}
    held = {each.id: each for each in backup.history.snapshots.values()}
    # A job that resumed from the backup has a parent that the shards have never had.
    links = {
        history.head.snapshot,
        *(p.parent for s in line for p in history.parts[s.name].values()),
    }

    def still_leads_here(gone: SnapshotInfo) -> bool:
        """The shards forget a deleted snapshot's place, so what came after it has to tell."""
        order = backup.history.order(gone)
        later = next((each for each in line if history.order(each) > order), None)
        if gone.id.startswith(UNKNOWN_ID) and line:  # which has no true order
            later = line[-1]
        if later is None and history.head.snapshot not in on_fleet:
            later = held.get(history.head.snapshot)
        if later is None:  # it was deleted, unless the head has been moved since
            return not line or history.head.order <= backup.head.order
        if later.id in held:
            return backup.history.descends_from(held[later.id], gone)
        steps = gone.progress.step or 0, later.progress.step or 0
        return later.lineage != gone.lineage or steps[0] <= steps[1]

    return {each.id for each in line} | {
        each.id
        for each in held.values()
        if each.id not in on_fleet
        and (each.id in links or (not each.abandoned and still_leads_here(each)))
    }


def _mentioned_ids(history: History) -> set[str]:
    parts = [part for of_shards in history.parts.values() for part in of_shards.values()]
    return {history.head.snapshot, *(p.token for p in parts), *(p.parent for p in parts)}
