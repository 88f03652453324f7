"""`History`: a model's snapshots and labels across the fleet, and the one rule for which is newest.

All of it is worked out from one answer of each shard, with no clock. Order comes from the numbers
that the shards gave, and ancestry from the parents that they recorded.
"""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from ps_client.connection import HasConnection, older_release
from ps_core import wire
from ps_core.errors import CorruptionError, NotFoundError, NotReadyError, lost_history
from ps_core.schema import Progress
from ps_core.tags import REMOVED, TagValue
from ps_core.v1 import service_pb2 as rpc

LATEST = "latest"
"""The built-in label, which points at `History.newest`."""
FIRST_LINEAGE = "first"
"""The lineage of the snapshots of a model that no trainer has written."""
_SHOWN = 5


@dataclass(frozen=True)
class SnapshotInfo:
    """One snapshot. Two are equal if they describe the same snapshot, even with other tags."""

    name: str
    time: float
    """Seconds since 1970. It is for people, and never decides which snapshot is newer."""
    progress: Progress
    """`progress.settled` says whether it is at one step of all ranks."""
    tables: int
    complete: bool
    """Every shard has its part, and none is known to be damaged."""
    expires: bool = False
    """It was given no name, so retention may delete it."""
    id: str = ""
    """Unlike the name, it is never used again."""
    parent: str | None = field(default=None, compare=False)
    """The name of the nearest earlier snapshot of its lineage from which the model came to this."""
    lineage: str = field(default="", compare=False)
    abandoned: bool = field(default=False, compare=False)
    """The live model does not come from it, because of a rollback or a rewind."""
    tags: Mapping[str, TagValue] = field(default_factory=dict, compare=False)
    damage: str | None = field(default=None, compare=False)

    @property
    def whole(self) -> bool:
        """It is complete, and at one step."""
        return self.complete and self.progress.settled


@dataclass(frozen=True)
class Promotion:
    snapshot: str | None
    """None if the label was removed."""
    time: float
    """Seconds since 1970."""
    author: str = ""
    message: str = ""
    reverts: bool = False
    """It took back the promotion that was in force."""

    @staticmethod
    def of(message: rpc.Label.Promotion) -> "Promotion":
        about = message.time, message.author, message.message, message.reverts
        return Promotion(message.snapshot or None, *about)


@dataclass(frozen=True)
class LabelInfo:
    """A label, the snapshot that it points at, and its promotions."""

    name: str
    snapshot: str
    history: tuple[Promotion, ...]
    """The last promotions, oldest first. For `latest`, the whole snapshots that lead to it."""


def merge_parts(parts: Sequence[rpc.Snapshot], shards: int) -> SnapshotInfo:
    """Describe a snapshot from its parts. It is incomplete if they are fewer than `shards`."""
    first, foremost = parts[0], max(parts, key=lambda part: part.order)
    damage = next((part.damage for part in parts if part.damage), None)
    tags = sorted((tag.version, key, tag.json) for p in parts for key, tag in p.tags.items())
    values = {key: text for _, key, text in tags}
    return SnapshotInfo(
        first.name,
        first.time,
        Progress.of_shards(wire.decode_progress(part.progress) for part in parts),
        first.tables,
        complete=len(parts) == shards and len({part.token for part in parts}) == 1 and not damage,
        expires=first.expires,
        id=first.token,
        parent=foremost.parent_name or None,
        lineage=foremost.lineage,
        tags={key: json.loads(values[key]) for key in sorted(values) if values[key] != REMOVED},
        damage=damage,
    )


def merge_labels(of_shards: Sequence[Sequence[rpc.Label]]) -> dict[str, list[rpc.Label.Promotion]]:
    """Each label's promotions on any shard, by rising version."""
    known: defaultdict[str, dict[tuple[int, str], rpc.Label.Promotion]] = defaultdict(dict)
    for labels in reversed(of_shards):  # so that the times are those of the first shard
        for label in labels:
            known[label.name].update({(p.version, p.snapshot): p for p in label.history})
    return {name: [found[key] for key in sorted(found)] for name, found in sorted(known.items())}


def add_tags(record: rpc.Snapshot, other: rpc.Snapshot) -> None:
    """Take the other's tags, where they are of a later version."""
    for key, tag in other.tags.items():
        if key not in record.tags or tag.version > record.tags[key].version:
            record.tags[key].CopyFrom(tag)


class History:
    def __init__(self, model: str, answers: Sequence[rpc.ListSnapshotsResponse]) -> None:
        self.model, self.answers = model, answers
        self.head = max((answer.head for answer in answers), key=lambda head: head.order)
        self.lost = {
            at: list(each.lost_tables) for at, each in enumerate(answers) if each.lost_tables
        }
        """By the index of each shard that has lost history, the tables that await a refill."""
        self.promotions = merge_labels([answer.labels for answer in answers])
        self.parts: defaultdict[str, dict[int, rpc.Snapshot]] = defaultdict(dict)
        """By a snapshot's name, and then by the index of each shard that has a part of it."""
        self._shards = len(answers)
        self._ancestors: dict[str, set[str]] = {}
        self._parents: defaultdict[str, set[str]] = defaultdict(set)
        for index, answer in enumerate(answers):
            if not answer.HasField("head"):
                raise older_release(f"shard {index}")
            for part in answer.snapshots:
                self.parts[part.name][index] = part
                self._parents[part.token].add(part.parent)
        # A shard that lacks the head's snapshot has moved its own head to that one's parent.
        heads = {each.head.snapshot for each in answers if each.head.order == self.head.order}
        current = self._reachable(heads)
        merged = (merge_parts(list(parts.values()), len(answers)) for parts in self.parts.values())
        self.snapshots = {
            each.name: replace(each, abandoned=each.id not in current)
            for each in sorted(merged, key=lambda each: (self.order(each), each.name))
        }
        """By name, oldest first."""

    @property
    def lineage(self) -> str:
        """The lineage of the live model."""
        return self.head.lineage

    def order(self, snapshot: SnapshotInfo) -> int:
        return max(part.order for part in self.parts[snapshot.name].values())

    def size(self, snapshot: SnapshotInfo) -> int:
        """The bytes of its files on all shards, if they were asked for."""
        return sum(part.bytes for part in self.parts[snapshot.name].values())

    def record(self, snapshot: SnapshotInfo) -> rpc.Snapshot:
        """The snapshot as one message, from those of its parts."""
        parts = list(self.parts[snapshot.name].values())
        record = rpc.Snapshot()
        record.CopyFrom(max(parts, key=lambda part: part.order))
        record.time, record.damage, record.bytes = snapshot.time, "", 0
        record.progress.CopyFrom(wire.encode_progress(snapshot.progress))
        for part in parts:
            add_tags(record, part)
        return record

    def descends_from(self, snapshot: SnapshotInfo, ancestor: SnapshotInfo) -> bool:
        """A snapshot counts as its own descendant."""
        if snapshot.id not in self._ancestors:
            self._ancestors[snapshot.id] = self._reachable({snapshot.id})
        return ancestor.id in self._ancestors[snapshot.id]

    def whole(self) -> list[SnapshotInfo]:
        """The whole snapshots that the live model comes from, oldest first."""
        return [each for each in self.snapshots.values() if each.whole and not each.abandoned]

    def newest(self) -> SnapshotInfo | None:
        """The snapshot that `latest` points at, and that resuming, backups and reports start from.

        It is the last whole one that the live model comes from. An older one never stands in for
        a snapshot that a shard has lost: that raises `NotReadyError`, until the shard is refilled.
        """
        for each in reversed(self.snapshots.values()):
            if each.abandoned or not each.progress.settled:
                continue
            if each.complete:
                return each
            lacking = set(range(self._shards)).difference(self.parts[each.name])
            if lacking and lacking <= self.lost.keys():
                raise self.loss()
        return None

    def loss(self) -> NotReadyError:
        """The error that names the shards which have lost history. There must be some."""
        shards = f"shard {' and shard '.join(map(str, self.lost))}"
        return lost_history(self.model, shards, {t for lost in self.lost.values() for t in lost})

    @cached_property
    def labels(self) -> dict[str, LabelInfo]:
        histories = {
            name: tuple(map(Promotion.of, known)) for name, known in self.promotions.items()
        }
        try:
            if self.newest():
                histories[LATEST] = tuple(Promotion(each.name, each.time) for each in self.whole())
        except NotReadyError:
            pass  # which `label` raises for those who ask for it
        return {
            name: LabelInfo(name, history[-1].snapshot, history)
            for name, history in sorted(histories.items())
            if history and history[-1].snapshot
        }

    def labels_on(self, snapshot: str) -> list[str]:
        return [name for name, label in self.labels.items() if label.snapshot == snapshot]

    def label(self, name: str) -> LabelInfo:
        if name in self.labels:
            return self.labels[name]
        if name == LATEST:
            self.newest()
            raise NotFoundError(
                f"model {self.model!r} has no snapshot that is at one step and on every shard, so "
                f"no label {LATEST!r}; take one"
            )
        known = ", ".join(map(repr, list(self.labels)[:8])) or "none"
        raise NotFoundError(
            f"model {self.model!r} has no label {name!r} (it has {known}); promote a snapshot"
        )

    def find(self, name: str) -> SnapshotInfo:
        if name in self.snapshots:
            return self.snapshots[name]
        if name in self.labels:
            raise NotFoundError(
                f"model {self.model!r} has no snapshot {name!r}, but a label of that name; ask "
                f"for the label, or for its snapshot {self.labels[name].snapshot!r}"
            )
        known = ", ".join(map(repr, list(self.snapshots)[-_SHOWN:])) or "none"
        raise NotFoundError(f"model {self.model!r} has no snapshot {name!r}; it has {known}")

    def complete(self, name: str) -> SnapshotInfo:
        """The snapshot of that name, which every shard must have."""
        found = self.find(name)
        if found.damage:
            raise CorruptionError(
                f"snapshot {name!r} cannot be read, since {found.damage}; use another"
            )
        if not found.complete:
            lacking = [at for at in range(self._shards) if at not in self.parts[name]]
            which = f"shard {lacking[0]}" if len(lacking) == 1 else "some shards"
            lost = ", which has lost history" * bool(self.lost.keys() & lacking)
            raise NotFoundError(f"snapshot {name!r} is missing on {which}{lost}; use another")
        return found

    def labelled(self, label: str) -> SnapshotInfo:
        return self.complete(self.label(label).snapshot)

    def named(self, name: str) -> SnapshotInfo:
        """The snapshot of that name or, if there is none, the one that has that label."""
        is_label = name not in self.snapshots and (name in self.labels or name == LATEST)
        return self.labelled(name) if is_label else self.complete(name)

    def _reachable(self, ids: set[str]) -> set[str]:
        found, frontier = set(ids), list(ids)
        while frontier:
            news = self._parents.get(frontier.pop(), set()) - found
            found |= news
            frontier += news
        return found


def history_of(client: HasConnection, *, with_sizes: bool = False) -> History:
    connection = client._connection
    request = rpc.ListSnapshotsRequest(model=connection.model, with_sizes=with_sizes)
    return History(connection.model, connection.ask_all("ListSnapshots", request))


def listing_versions(client: HasConnection) -> list[int]:
    """A number from each shard that changes whenever its snapshots, labels or losses do."""
    request = rpc.ListSnapshotsRequest(model=client._connection.model)
    return [answer.version for answer in client._connection.ask_all("ListSnapshots", request)]
