"""What the catalog holds: a table, a run and a model, each immutable, with its sums kept current.

A change gives a new object that shares the rest with the old, so it costs the same whether a run
has two ranks or thousands.
"""

from __future__ import annotations  # as Map takes no parameters at run time

import operator
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import filterfalse
from typing import Any, NamedTuple, TypeVar

import numpy as np
from google.protobuf.message import Message
from rpds import HashTrieMap as Map

from ps_core import key_tables, names, wire
from ps_core.errors import ConflictError, MovedError, NotReadyError, UnavailableError, lost_history
from ps_core.schema import Progress, TableSchema
from ps_core.v1 import data_pb2
from ps_core.v1 import service_pb2 as rpc
from ps_server.state.records import Layout, Space
from ps_server.v1 import store_pb2 as pb

_Entry = TypeVar("_Entry", bound=Message)
_Key = TypeVar("_Key", bound=Hashable)
_INDEX_LAYOUT = Layout(0, np.dtype(np.int64), pb.Layout(boundaries=[0, 1]))
_ASIDE = "\taside"
"""No client can give a name that has a tab."""


def aside(model: str) -> str:
    """The name of a hidden model, in which snapshots are rebuilt while a trainer has this one."""
    return model + _ASIDE


def is_aside(model: str) -> bool:
    return model.endswith(_ASIDE)


def is_copy(residence: rpc.Residence) -> bool:
    """True if the model's rows come from another fleet, and not from writers."""
    return residence.role in (residence.ROLE_MIRROR, residence.ROLE_ARRIVING)


def edited(entry: _Entry, **changes: Any) -> _Entry:
    """A copy of an entry, with some scalar fields changed."""
    copy = type(entry)()
    copy.CopyFrom(entry)
    for name, value in changes.items():
        setattr(copy, name, value)
    return copy


def _counted(counts: Map[_Key, int], key: _Key, change: int) -> Map[_Key, int]:
    count = counts.get(key, 0) + change
    return counts.insert(key, count) if count else counts.discard(key)


class StoredTable:
    """A table's entry, with what is worth deriving from it only once."""

    def __init__(self, entry: pb.Table) -> None:
        self.entry = entry
        self.id = entry.id
        self.name = entry.schema.name

    @cached_property
    def schema(self) -> TableSchema:
        return wire.decode_schema(self.entry.schema)

    @cached_property
    def rows(self) -> Space:
        layouts = enumerate(self.entry.layouts)
        return Space(self.id, [Layout(number, self.schema.dtype, m) for number, m in layouts])

    @property
    def is_in_first_load(self) -> bool:
        """Only such a table may have rows that are not in the log, which a crash would lose."""
        return self.entry.loading and not self.entry.loaded

    @property
    def raw_index(self) -> Space:
        """From a raw id to the id of its row."""
        return Space(self.id + 1, [_INDEX_LAYOUT])


class Delivery(NamedTuple):
    """How far a writer has come."""

    step: int | None
    flushed: bool
    closed: bool


class ClaimCounts(NamedTuple):
    """The numbers of one run's claims on one table."""

    total: int = 0
    loads: int = 0
    """Claims that have begun a load."""
    loading: int = 0
    """Claims whose load has not ended."""
    partial: int = 0
    """Claims that rely on a repair."""


@dataclass(frozen=True)
class Run:
    entry: pb.Run
    ranks: Map[int, tuple[pb.Writer, ...]] = field(default_factory=Map)
    """By rank, the writers that have not been retired."""
    size: int = 0
    """The number of writers in `ranks`."""
    deliveries: Map[Delivery, int] = field(default_factory=Map)
    """The number of writers at each point. A closed one counts only if its rank has no open one."""
    claims: Map[int, ClaimCounts] = field(default_factory=Map)
    """By table id."""

    @property
    def writers(self) -> Iterator[pb.Writer]:
        return (writer for writers in self.ranks.values() for writer in writers)

    @property
    def all_joined(self) -> bool:
        return len(self.ranks) >= self.entry.world_size

    @property
    def closed(self) -> bool:
        return all(delivery.closed for delivery in self.deliveries)

    @cached_property
    def progress(self) -> Progress:
        steps = [delivery.step for delivery in self.deliveries if delivery.step is not None]
        if not self.all_joined or len(steps) < len(self.deliveries):
            return Progress(self.entry.name, self.entry.epoch)
        settled = min(steps) == max(steps) and all(each.flushed for each in self.deliveries)
        return Progress(self.entry.name, self.entry.epoch, min(steps), settled)

    def with_writer(self, writer: pb.Writer) -> Run:
        before = self.ranks.get(writer.rank, ())
        after = tuple(other for other in before if other.id != writer.id)
        after += () if writer.retired else (writer,)
        deliveries = self.deliveries
        for writers, change in ((before, -1), (after, 1)):
            for each in [each for each in writers if not each.closed] or writers:
                step = each.step if each.HasField("step") else None
                deliveries = _counted(deliveries, Delivery(step, each.flushed, each.closed), change)
        ranks = self.ranks.insert(writer.rank, after) if after else self.ranks.discard(writer.rank)
        return Run(self.entry, ranks, self.size + len(after) - len(before), deliveries, self.claims)

    def with_claim_counted(self, claim: pb.Claim, change: int) -> Run:
        """The run with a claim added to its counts (`change` is 1) or taken from them (-1)."""
        traits = (True, claim.load > 0, claim.loading, claim.partial)
        before = self.claims.get(claim.table, ClaimCounts())
        counts = ClaimCounts(*map(operator.add if change > 0 else operator.sub, before, traits))
        claims = self.claims.insert(claim.table, counts)
        claims = claims if counts.total else claims.discard(claim.table)
        return Run(self.entry, self.ranks, self.size, self.deliveries, claims)


@dataclass(frozen=True)
class Model:
    entry: pb.Model
    tables: Map[str, StoredTable] = field(default_factory=Map)
    loading: Map[str, StoredTable] = field(default_factory=Map)
    """By name, the tables that are loading."""
    keyed: frozenset[str] = frozenset()
    """The names of the tables that have a companion table of text keys."""
    owners: Map[str, int] = field(default_factory=Map)
    """By run, how many tables it owns."""
    runs: Map[str, Run] = field(default_factory=Map)
    labels: Map[str, rpc.Label] = field(default_factory=Map)
    snapshots: Map[str, rpc.Snapshot] = field(default_factory=Map)
    """By name. Their files are no part of the catalog."""
    changed: int = 0
    """The last log record that changed its rows or its tables."""

    @property
    def is_empty(self) -> bool:
        return not (self.tables or self.snapshots)

    def check_not_rolling_back(self) -> None:
        if snapshot := self.entry.rolling_back:
            raise NotReadyError(
                f"model {self.entry.name!r} is in the middle of a rollback to {snapshot!r}; if "
                "that was cut short, run the same rollback again to complete it"
            )

    def check_here(self) -> None:
        if (residence := self.entry.residence).moved:
            raise MovedError(
                f"model {self.entry.name!r} has moved to the fleet at {residence.destination}; "
                "use that address",
                residence.destination,
            )

    def check_writable(self, *, as_mirror: bool = False) -> None:
        """Raise unless the model is at home. `as_mirror` is for changes that a mirror takes too."""
        residence, name = self.entry.residence, self.entry.name
        if residence.role == residence.ROLE_HOME:
            return
        self.check_here()
        if residence.role != residence.ROLE_MIRROR:
            where = "here" if residence.role == residence.ROLE_ARRIVING else "away"
            raise UnavailableError(
                f"model {name!r} is being moved {where}, and takes no writes until that ends; if "
                "`ps-inspect move` was cut short, run it again"
            )
        if not as_mirror:
            raise ConflictError(
                f"model {name!r} is a mirror here; write to its source, or end the mirroring by "
                "starting a run with takeover=True or PS_TAKEOVER=1"
            )

    @cached_property
    def lost(self) -> frozenset[str]:
        """The lost tables except those of text keys, which no trainer can refill."""
        return frozenset(filterfalse(key_tables.holds_keys, self.lost_with_keys))

    @cached_property
    def lost_with_keys(self) -> frozenset[str]:
        """The tables whose live rows this shard has lost, and has yet to be sent again."""
        loss = self.entry.loss
        found = ((name, self.tables.get(name)) for name in loss.tables)
        return frozenset(
            name
            for name, table in found
            if table is None or not (table.entry.filled >= loss.since or table.entry.leftover)
        )

    @cached_property
    def absent_key_tables(self) -> list[TableSchema]:
        """The schemas of the lost tables of text keys that the shard lacks altogether."""
        absent = {name for name in self.entry.loss.tables if name not in self.tables}
        owners = sorted(set(filter(None, map(key_tables.owner_of, absent))))
        return [s for owner in owners for s in key_tables.schemas_for(owner) if s.name in absent]

    def has_same_history(self, other: Model) -> bool:
        """True if a listing of its snapshots and labels would be the same."""
        same = self.snapshots is other.snapshots and self.labels is other.labels
        ours, theirs = self.entry, other.entry
        entries = ours is theirs or (ours.head, ours.residence) == (theirs.head, theirs.residence)
        return same and entries and self.lost == other.lost

    def check_not_lost(self, wanted: Collection[str] | None = None) -> None:
        """Raise if a table is lost. `wanted` limits that to some names or suffixes."""
        lost = self.lost if wanted is None else self.lost_with_keys
        if lost and wanted is not None:
            exact = {name for name in wanted if name in self.tables or name in lost}
            short = set(wanted) - exact
            lost = frozenset(
                n for n in lost if n in exact or any(names.matches(n, s) for s in short)
            )
        if lost and all(map(key_tables.holds_keys, lost)):
            raise NotReadyError(
                f"this shard has lost text keys of table {key_tables.owner_of(min(lost))!r}; use "
                f"`ps-inspect recover` with a backup, roll back, or drop the table {min(lost)!r} "
                "and set the keys anew"
            )
        if lost:
            raise lost_history(self.entry.name, "this shard", lost)

    def find(self, name: str, *, exact: bool = False) -> StoredTable:
        self.check_not_rolling_back()
        if table := self.tables.get(name):
            return table
        alike = [n for n in self.tables if key_tables.holds_keys(n) == key_tables.holds_keys(name)]
        return self.tables[names.resolve(name, alike, self.entry.name, exact=exact)]

    def model_tables(self) -> list[StoredTable]:
        """All but the tables of text keys, which have no part in a model's step or its history."""
        return [table for table in self.tables.values() if not key_tables.holds_keys(table.name)]

    def ordered_tables(self, *, with_keys: bool = False) -> list[StoredTable]:
        """Oldest first."""
        tables = self.tables.values() if with_keys else self.model_tables()
        return sorted(tables, key=lambda table: (table.entry.created, table.name))

    def progress(self, table: StoredTable) -> Progress:
        if table.entry.run:
            return self.runs[table.entry.run].progress
        return wire.decode_progress(table.entry.progress)

    def is_edit_finished(self, table: StoredTable) -> bool:
        """A single call is stored whole or not at all, though it need not give a step."""
        progress = self.progress(table)
        return progress.settled or progress.run.startswith(wire.CALL_RUN)

    def overall_progress(self) -> Progress:
        """The progress of all tables but leftovers. A finished edit does not move the step."""
        current = [table for table in self.model_tables() if not table.entry.leftover]
        plain = Progress.of_tables(map(self.progress, current))
        edited = [table for table in current if table.entry.HasField("trained")]
        if plain.settled or not edited or not all(map(self.is_edit_finished, edited)):
            return plain
        trained = Progress.of_tables(
            wire.decode_progress(t.entry.trained)
            if t.entry.HasField("trained")
            else self.progress(t)
            for t in current
        )
        return trained if trained.settled else plain

    def describe(self, table: StoredTable) -> data_pb2.Table:
        progress = Progress() if key_tables.holds_keys(table.name) else self.progress(table)
        return data_pb2.Table(
            schema=table.entry.schema,
            id=table.id,
            loading=table.entry.loading or table.name in self.lost_with_keys,
            progress=wire.encode_progress(progress),
            leftover=table.entry.leftover,
        )

    def with_run(self, run: Run) -> Model:
        return replace(self, runs=self.runs.insert(run.entry.name, run))

    def with_table(self, name: str, table: StoredTable | None) -> Model:
        """The model with `table` stored under that name, or with the name removed if it is None."""
        tables, loading, owners = self.tables.discard(name), self.loading.discard(name), self.owners
        if old := self.tables.get(name):
            owners = _counted(owners, old.entry.run, -1)
        if table:
            tables, owners = tables.insert(name, table), _counted(owners, table.entry.run, 1)
            loading = loading.insert(name, table) if table.entry.loading else loading
        keyed = self.keyed
        if owner := key_tables.owner_of(name):
            has_keys = any(each in tables for each in key_tables.names_for(owner))
            keyed = keyed | {owner} if has_keys else keyed - {owner}
        return replace(self, tables=tables, loading=loading, keyed=keyed, owners=owners)
