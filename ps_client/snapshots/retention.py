"""Which snapshots retention deletes. It is a pure function of the whole fleet's history."""

from collections import defaultdict
from collections.abc import Iterator

from ps_client.snapshots.history import History, SnapshotInfo
from ps_core.releases import recent_targets

REPLACED_LINEAGES = 3


def expired(history: History, keep: int) -> list[SnapshotInfo]:
    """The snapshots that no rule spares, oldest first. A shard spares those that are leased, too.

    Nothing expires while a shard has lost history: the other shards' parts may be all that is left.
    """
    if history.lost:
        return []
    spared = {
        *_recent(history, keep),
        *_releases(history),
        *(snapshot.name for snapshot in _finals_of_replaced_lineages(history)),
    }
    return [each for each in history.snapshots.values() if each.expires and each.name not in spared]


def _recent(history: History, keep: int) -> list[str]:
    """The newest `keep` whole snapshots of the current lineage, and others that may yet be wanted.

    The last snapshot that is not whole may be so only because its parts are still on their way. The
    last abandoned one stays until `keep` whole ones have followed it, so a rollback can be undone.
    """
    ours = [each for each in history.snapshots.values() if each.lineage == history.lineage]
    whole = [each for each in history.whole() if each.lineage == history.lineage and each.expires]
    oldest = history.order(whole[-keep]) if len(whole) >= keep else 0
    abandoned = [each for each in ours if each.abandoned and each.complete]
    kinds = (
        history.snapshots.values(),
        history.whole(),
        abandoned,
        [s for s in abandoned if s.whole],
    )
    tips = [last for kind in kinds for last in list(kind)[-1:]]
    return [each.name for each in (*whole[-keep:], *tips) if history.order(each) >= oldest]


def _releases(history: History) -> Iterator[str]:
    for promotions in history.promotions.values():
        yield from recent_targets([each.snapshot for each in promotions])


def _finals_of_replaced_lineages(history: History) -> Iterator[SnapshotInfo]:
    """The final snapshots of the last three replaced lineages, and of the longest trained."""
    lineages = defaultdict(list)
    for snapshot in history.snapshots.values():
        if snapshot.lineage != history.lineage:
            lineages[snapshot.lineage].append(snapshot)
    finals = [_finals(history, snapshots) for snapshots in lineages.values()]
    finals.sort(key=lambda final: max(map(history.order, final)))
    longest = sorted(finals, key=lambda final: max(each.progress.step or 0 for each in final))
    for final in finals[-REPLACED_LINEAGES:] + longest[-1:]:
        yield from final


def _finals(history: History, lineage: list[SnapshotInfo]) -> list[SnapshotInfo]:
    """A lineage's last snapshot, with its last complete and its last whole ancestor."""
    last = lineage[-1]
    if kept := [each for each in lineage if not each.abandoned]:
        last = kept[-1]
    line = [each for each in lineage if history.descends_from(last, each)]
    complete, whole = [s for s in line if s.complete], [s for s in line if s.whole]
    return [last, *complete[-1:], *whole[-1:]]
