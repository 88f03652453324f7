"""The catalog: all that a shard keeps beside its rows, as of one log record.

It never changes. Applying a commit gives the next one, so any thread may read it without a lock,
for as long as it likes.
"""

from __future__ import annotations  # as Map takes no parameters at run time

from dataclasses import dataclass, field, replace
from typing import TypeVar

from rpds import HashTrieMap as Map

from ps_core.errors import UnavailableError
from ps_server.state import epochs
from ps_server.state.commit import Commit
from ps_server.state.entries import Model, Run, StoredTable, edited
from ps_server.v1 import store_pb2 as pb

_WithEpoch = TypeVar("_WithEpoch", pb.Model, pb.Run, pb.Table)
_NO_CLAIMS: Map[str, pb.Claim] = Map()


@dataclass(frozen=True)
class Catalog:
    position: int = 0
    models: Map[str, Model] = field(default_factory=Map)
    tables: Map[int, StoredTable] = field(default_factory=Map)
    dropped: Map[int, pb.DroppedTable] = field(default_factory=Map)
    writers: Map[str, pb.Writer] = field(default_factory=Map)
    claims: Map[str, Map[str, pb.Claim]] = field(default_factory=Map)
    """By writer and table name. A claim outlives a dropped table, so that its writer is told."""
    incarnations: tuple[pb.LogEpoch, ...] = ()
    """Oldest first."""
    highest_epoch: int = 0
    forgotten: int = 0
    """Before this log record, there may have been models of which nothing is left."""

    def model(self, name: str) -> Model:
        """The model of that name, or an empty model if there is none."""
        return self.models.get(name) or Model(pb.Model(name=name, known_from=self.forgotten))

    def run(self, model: str, name: str) -> Run | None:
        found = self.models.get(model)
        return found.runs.get(name) if found else None

    def claims_of(self, writer: str) -> Map[str, pb.Claim]:
        return self.claims.get(writer, _NO_CLAIMS)

    def check_unreplaced(self, table: StoredTable) -> None:
        """Call this after a read: once a table has left the catalog, its rows may be freed."""
        if table.id not in self.tables:
            raise UnavailableError(f"table {table.name!r} was replaced during the read; try again")

    def next_epoch(self) -> int:
        return max(epochs.now(), self.highest_epoch + 1)

    def incarnation_at(self, position: int) -> int:
        """Which start of the server wrote a record, or 0 if that is too old to tell."""
        return next((each.id for each in reversed(self.incarnations) if each.start <= position), 0)

    def models_changed_by(self, commit: Commit) -> set[str]:
        """The models whose rows or tables the commit changes, ignoring rows of dropped tables."""
        tables = (self.tables.get(block.space) for block in commit.blocks)
        entries = (*commit.removed.tables, *commit.stored.tables, *(t.entry for t in tables if t))
        return {entry.model for entry in entries}

    def after(self, commit: Commit) -> tuple[Catalog, set[str]]:
        """The next catalog, and the models that differ in it."""
        draft = _Draft(self, self.position + 1)
        draft.remove(commit.removed)
        draft.store(commit.stored)
        for name in self.models_changed_by(commit):
            draft.put(replace(draft.model(name), changed=draft.position))
        return draft.finish(), draft.touched

    def checkpoint(self) -> pb.Checkpoint:
        models = list(self.models.values())
        entries = pb.Entries(
            models=(model.entry for model in models),
            tables=(table.entry for table in self.tables.values()),
            runs=(run.entry for model in models for run in model.runs.values()),
            writers=self.writers.values(),
            claims=(claim for claims in self.claims.values() for claim in claims.values()),
            epochs=self.incarnations,
            dropped=self.dropped.values(),
            snapshots=(each for model in models for each in model.snapshots.values()),
            labels=(
                pb.Label(model=model.entry.name, label=label)
                for model in models
                for label in model.labels.values()
            ),
        )
        changed = {model.entry.name: model.changed for model in models}
        return pb.Checkpoint(
            position=self.position, entries=entries, changed=changed, forgotten=self.forgotten
        )

    @staticmethod
    def restored(checkpoint: pb.Checkpoint) -> Catalog:
        forgotten = (
            checkpoint.forgotten if checkpoint.HasField("forgotten") else checkpoint.position
        )
        draft = _Draft(Catalog(forgotten=forgotten), checkpoint.position)
        draft.store(checkpoint.entries)
        for name, model in draft.models.items():
            draft.put(replace(model, changed=checkpoint.changed.get(name, checkpoint.position)))
        return draft.finish()


class _Draft:
    """The next catalog, while it is put together.

    Entries are copied in, since each would otherwise keep its whole commit in memory.
    """

    def __init__(self, base: Catalog, position: int) -> None:
        self.position = position
        self.models, self.tables, self.dropped = base.models, base.tables, base.dropped
        self.writers, self.claims = base.writers, base.claims
        self.incarnations, self.highest_epoch = base.incarnations, base.highest_epoch
        self.forgotten = base.forgotten
        self.touched: set[str] = set()

    def finish(self) -> Catalog:
        return Catalog(
            self.position,
            self.models,
            self.tables,
            self.dropped,
            self.writers,
            self.claims,
            self.incarnations,
            self.highest_epoch,
            self.forgotten,
        )

    def model(self, name: str) -> Model:
        return self.models.get(name) or Model(pb.Model(name=name, known_from=self.forgotten))

    def put(self, model: Model) -> None:
        self.models = self.models.insert(model.entry.name, model)
        self.touched.add(model.entry.name)

    def remove(self, entries: pb.Entries) -> None:
        """Claims need no removing: they go when their writer is retired."""
        for table in entries.tables:
            self.tables = self.tables.remove(table.id)
            self.put(self.model(table.model).with_table(table.schema.name, None))
            dropped = pb.DroppedTable(
                id=table.id,
                model=table.model,
                name=table.schema.name,
                created=table.created,
                dropped=self.position,
            )
            self.dropped = self.dropped.insert(table.id, dropped)
        for dropped in entries.dropped:
            self.dropped = self.dropped.remove(dropped.id)
            model = self.model(dropped.model)
            known_from = max(model.entry.known_from, dropped.dropped)
            self.put(replace(model, entry=edited(model.entry, known_from=known_from)))
        for run in entries.runs:
            model = self.model(run.model)
            self.put(replace(model, runs=model.runs.remove(run.name)))
        for label in entries.labels:
            model = self.model(label.model)
            self.put(replace(model, labels=model.labels.remove(label.label.name)))
        for snapshot in entries.snapshots:
            model = self.model(snapshot.model)
            self.put(replace(model, snapshots=model.snapshots.remove(snapshot.name)))
        for writer in entries.writers:
            self.writers = self.writers.remove(writer.id)
        for entry in entries.models:
            self.models, self.forgotten = self.models.remove(entry.name), self.position
        if entries.epochs:
            self.incarnations = tuple(i for i in self.incarnations if i not in entries.epochs)

    def store(self, entries: pb.Entries) -> None:
        for entry in map(self._with_epoch, entries.models):
            if not entry.HasField("known_from"):
                entry.known_from = self.model(entry.name).entry.known_from
            self.put(replace(self.model(entry.name), entry=entry))
        for table in map(StoredTable, map(self._with_epoch, entries.tables)):
            self.tables = self.tables.insert(table.id, table)
            self.put(self.model(table.entry.model).with_table(table.name, table))
        for run in map(self._with_epoch, entries.runs):
            model = self.model(run.model)
            self.put(model.with_run(replace(model.runs.get(run.name, Run(run)), entry=run)))
        for writer in map(edited, entries.writers):
            self._store_writer(writer)
        for claim in map(edited, entries.claims):
            self._store_claim(claim)
        for dropped in map(edited, entries.dropped):
            self.dropped = self.dropped.insert(dropped.id, dropped)
        for label in map(edited, entries.labels):
            model = self.model(label.model)
            self.put(replace(model, labels=model.labels.insert(label.label.name, label.label)))
        for snapshot in map(edited, entries.snapshots):
            model = self.model(snapshot.model)
            self.put(replace(model, snapshots=model.snapshots.insert(snapshot.name, snapshot)))
        if entries.epochs:
            incarnations = (*self.incarnations, *map(edited, entries.epochs))
            self.incarnations = tuple(sorted(incarnations, key=lambda each: each.start))

    def _with_epoch(self, entry: _WithEpoch) -> _WithEpoch:
        entry = edited(entry)
        if not epochs.is_plausible(entry.epoch):  # format 1 took any, and none could follow it
            entry.epoch = 1
        self.highest_epoch = max(self.highest_epoch, entry.epoch)
        return entry

    def _store_writer(self, writer: pb.Writer) -> None:
        self.writers = self.writers.insert(writer.id, writer)
        model = self.models.get(writer.model)
        if model is None or writer.run not in model.runs:
            return  # a retired writer, which may be remembered for longer than its run
        run = model.runs[writer.run].with_writer(writer)
        if writer.retired:
            for claim in self.claims.get(writer.id, _NO_CLAIMS).values():
                run = run.with_claim_counted(claim, -1)
            self.claims = self.claims.discard(writer.id)
        self.put(model.with_run(run))

    def _store_claim(self, claim: pb.Claim) -> None:
        writer, claims = self.writers[claim.writer], self.claims.get(claim.writer, _NO_CLAIMS)
        model = self.models[writer.model]
        run = model.runs[writer.run].with_claim_counted(claim, 1)
        if earlier := claims.get(claim.name):
            run = run.with_claim_counted(earlier, -1)
        self.claims = self.claims.insert(writer.id, claims.insert(claim.name, claim))
        self.put(model.with_run(run))
