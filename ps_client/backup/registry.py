"""Which snapshots and labels the next backup holds. These are pure functions of two histories."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace

from ps_client.backup.manifest import Backup, SavedSnapshot, oldest_first
from ps_client.backup.standing import Standing, ancestry, lineage_of, tip_of
from ps_client.snapshots.history import History, add_tags
from ps_core.errors import ConflictError
from ps_core.key_tables import owner_of
from ps_core.releases import recent_targets
from ps_core.v1 import service_pb2 as rpc

_PROMOTIONS = 32
"""How many promotions of each label are kept, as on a shard."""


@dataclass(frozen=True)
class Update:
    """What a writer has found and done since the last backup."""

    number: int
    history: History
    standing: Standing
    keep: int
    awaited: frozenset[str]
    """The labels whose snapshots the writer stores."""
    chosen: bool
    """The writer is limited to one label or snapshot."""
    choice: str | None = None
    """The id of that snapshot."""
    added: SavedSnapshot | None = None


def next_backup(last: Backup | None, update: Update) -> Backup:
    """There must be a last backup or an added snapshot."""
    history = update.history
    held, renamed = _carried_over(last, update)
    line = {each.id for each in history.snapshots.values() if not each.abandoned}
    if last and update.standing is Standing.CONTINUES:
        line = ancestry(last, history)
    snapshots = oldest_first(held.values())
    labels = _labels(last, update, renamed, {each.name for each in snapshots})
    main = _main(last, update, [each for each in snapshots if each.id in line], held)
    spared = {main.name, *_spared(snapshots, line, labels, update)}
    kept = _linked([each for each in snapshots if each.name in spared], line, last, history)
    tip = [each.id for each in kept if each.id in line][-1:]
    head = rpc.Head(
        snapshot="".join(tip), lineage=lineage_of(history.head), order=history.head.order
    )
    main = next(each for each in kept if each.id == main.id)
    return Backup(update.number, history.model, kept, labels, head, main, update.chosen)


def without(backup: Backup, name: str) -> Backup:
    """The next backup, which lacks that snapshot and the labels on it."""
    gone = backup.saved(name)
    if gone.id in (backup.main.id, backup.head.snapshot):
        raise ConflictError(
            f"snapshot {name!r} is the newest in the backup; to be rid of the whole backup, delete "
            "its folder"
        )
    rest = (each for each in backup.snapshots if each.id != gone.id)
    line = {each.id for each in backup.history.snapshots.values() if not each.abandoned}
    kept = _linked(list(rest), line, backup, backup.history)
    labels = tuple(each for each in backup.labels if each.history[-1].snapshot != name)
    main = next(each for each in kept if each.id == backup.main.id)
    return replace(backup, number=backup.number + 1, snapshots=kept, labels=labels, main=main)


def differs(last: Backup, new: Backup) -> bool:
    """Whether the new one is worth a commit. The head's order rises with every snapshot."""

    def traits(backup: Backup) -> object:
        head = backup.head.snapshot, backup.head.lineage
        return backup.snapshots, backup.labels, head, backup.main.id, backup.chosen, backup.retired

    return traits(last) != traits(new)


def withdraws(last: Backup, new: Backup) -> bool:
    """Whether a label has left its snapshot, or `latest` has gone back."""
    before, after = last.history.labels, new.history.labels
    return any(
        name not in after or after[name].snapshot != label.snapshot
        for name, label in before.items()
    )


def _carried_over(
    last: Backup | None, update: Update
) -> tuple[dict[str, SavedSnapshot], dict[str, str]]:
    """The stored snapshots by id, with the fleet's names and tags, and those that were renamed."""
    history, renamed = update.history, {}
    held = {each.id: each for each in (last.snapshots if last else ())}
    if last and update.standing is not Standing.CONTINUES:
        held[tip_of(last).id] = replace(tip_of(last), final=True)
    if added := update.added:
        held[added.id] = replace(added, final=added.id in held and held[added.id].final)
    on_fleet = {each.id: each for each in history.snapshots.values()}
    for saved in list(held.values()):
        record = deepcopy(saved.record)
        if (same := on_fleet.get(saved.id)) is not None:
            record.name = same.name
            add_tags(record, history.record(same))
        elif saved.name in history.snapshots:  # the fleet has used the name again
            record.name = f"{saved.name[:48]}~{saved.id[-8:]}"
        if record.name != saved.name:
            renamed[saved.name] = record.name
        held[saved.id] = replace(saved, record=record)
    return held, renamed


def _labels(
    last: Backup | None, update: Update, renamed: dict[str, str], held: set[str]
) -> tuple[rpc.Label, ...]:
    """The backup's and the fleet's promotions. Removing a label adds one, so none is dropped."""
    known: defaultdict[str, dict[int, rpc.Label.Promotion]] = defaultdict(dict)
    is_successor = last and last.retired and update.standing is Standing.UNRELATED
    for label in last.labels if last and not is_successor else ():
        for promotion in label.history:
            ours = known[label.name][promotion.version] = rpc.Label.Promotion()
            ours.CopyFrom(promotion)
            ours.snapshot = renamed.get(ours.snapshot, ours.snapshot)
    for name, promotions in update.history.promotions.items():
        news = list(promotions)
        # Until its new snapshot is stored a label keeps the old one, unless that was taken back.
        while name in update.awaited and news and not _takes_effect(news[-1], held):
            news.pop()
        known[name] = {each.version: each for each in news} | known[name]
    return tuple(
        rpc.Label(name=name, history=[found[version] for version in sorted(found)[-_PROMOTIONS:]])
        for name, found in sorted(known.items())
        if found
    )


def _takes_effect(promotion: rpc.Label.Promotion, held: set[str]) -> bool:
    return promotion.reverts or not promotion.snapshot or promotion.snapshot in held


def _main(
    last: Backup | None, update: Update, line: list[SavedSnapshot], held: dict[str, SavedSnapshot]
) -> SavedSnapshot:
    if update.choice in held:
        return held[update.choice]
    if not update.chosen and (whole := [each for each in line if each.record.progress.settled]):
        return whole[-1]
    return held[last.main.id] if last else next(iter(held.values()))


def _spared(
    snapshots: Sequence[SavedSnapshot], line: set[str], labels: Iterable[rpc.Label], update: Update
) -> Iterator[str]:
    """The names of the snapshots that stay. docs/backup.md lists the rules."""
    for label in labels:
        yield from recent_targets([each.snapshot for each in label.history])
    yield from (each.name for each in snapshots if each.final)
    lineages = defaultdict(list)
    for each in snapshots:
        lineages[each.record.lineage].append(each)
    ours = lineages.pop(lineage_of(update.history.head), [])
    whole = [each for each in ours if each.id in line and each.record.progress.settled]
    yield from (each.name for each in whole[-update.keep :])
    yield from _last_with_keys(whole)
    # The last abandoned one stays until so many have followed it, so a rollback can be undone.
    oldest = whole[-update.keep].record.order if len(whole) >= update.keep else 0
    abandoned = [each for each in ours if each.id not in line and each.record.order > oldest]
    yield from (each.name for each in abandoned[-1:])
    for theirs in lineages.values():
        best = [each for each in theirs if each.id in line] or [s for s in theirs if s.final]
        whole = [each for each in best if each.record.progress.settled]
        yield (whole or best or theirs)[-1].name


def _last_with_keys(snapshots: Sequence[SavedSnapshot]) -> Iterator[str]:
    """For each table of the newest snapshot, the last snapshot that has the table's text keys.

    A trainer refills a lost shard's rows but not its keys, so an older snapshot may be their only
    copy.
    """
    last = {
        table: each.name
        for each in snapshots
        for table in map(owner_of, each.tables)
        if table in snapshots[-1].tables
    }
    yield from last.values()


def _linked(
    kept: Sequence[SavedSnapshot], line: set[str], last: Backup | None, history: History
) -> tuple[SavedSnapshot, ...]:
    """The kept snapshots, each with its nearest kept ancestor as its parent."""
    histories = [history, *([last.history] if last else [])]
    by_id = [(each, {info.id: info for info in each.snapshots.values()}) for each in histories]

    def descends(child: SavedSnapshot, older: SavedSnapshot) -> bool:
        if child.id in line:
            return older.id in line
        return any(
            child.id in known
            and older.id in known
            and each.descends_from(known[child.id], known[older.id])
            for each, known in by_id
        )

    linked = []
    for index, saved in enumerate(kept):
        record = deepcopy(saved.record)
        parent = next((each for each in reversed(kept[:index]) if descends(saved, each)), None)
        record.parent = parent.id if parent else ""
        is_kin = parent and parent.record.lineage == record.lineage
        record.parent_name = parent.name if parent and is_kin else ""
        linked.append(replace(saved, record=record))
    return tuple(linked)
