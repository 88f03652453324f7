"""The catalog: tables, runs, writers and claims, as of some log record.

Entries are never changed in place. A commit replaces them, so a reader may keep one after it has
let go of the lock.
"""

from collections.abc import Collection, Iterable
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from google.protobuf.message import Message

from ps_core import names, wire
from ps_core.errors import NotReadyError
from ps_core.schema import Progress
from ps_core.v1 import data_pb2
from ps_server.state.records import Layout, Space
from ps_server.v1 import store_pb2 as pb

RunKey = tuple[str, str]
"""A model's name and a run's."""

_Entry = TypeVar("_Entry", bound=Message)
_INDEX_LAYOUT = Layout(0, np.dtype(np.int64), pb.Layout(cuts=[0, 1]))


def edited(entry: _Entry, **changes: Any) -> _Entry:
    """A copy of an entry, with some scalar fields changed."""
    copy = type(entry)()
    copy.CopyFrom(entry)
    for name, value in changes.items():
        setattr(copy, name, value)
    return copy


class StoredTable:
    """A table's entry, with what is worth deriving from it only once."""

    def __init__(self, entry: pb.Table) -> None:
        self.entry = entry
        self.id = entry.id
        self.name = entry.schema.name
        self.schema = wire.decode_schema(entry.schema)

    @cached_property
    def rows(self) -> Space:
        layouts = enumerate(self.entry.layouts)
        return Space(self.id, [Layout(number, self.schema.dtype, m) for number, m in layouts])

    @property
    def raw_index(self) -> Space:
        """From a raw id to the id of its row."""
        return Space(self.id + 1, [_INDEX_LAYOUT])

    @property
    def owner(self) -> RunKey:
        return self.entry.model, self.entry.run


class Catalog:
    def __init__(self) -> None:
        self.models: dict[str, pb.Model] = {}
        self.tables: dict[int, StoredTable] = {}
        self.runs: dict[RunKey, pb.Run] = {}
        self.writers: dict[str, pb.Writer] = {}
        self.epochs: dict[int, pb.LogEpoch] = {}
        self._by_name: dict[str, dict[str, StoredTable]] = {}
        self._members: dict[RunKey, dict[str, pb.Writer]] = {}
        self._claims_by_writer: dict[str, dict[str, pb.Claim]] = {}
        self._claims_by_table: dict[int, dict[str, pb.Claim]] = {}
        self._progress: dict[RunKey, Progress] = {}

    def apply(self, removed: pb.Entries, stored: pb.Entries) -> None:
        # Entries are copied because each would otherwise keep its whole commit in memory.
        for model in stored.models:
            self.models[model.name] = edited(model)
        for entry in removed.tables:
            del self.tables[entry.id]
            _discard(self._by_name, entry.model, entry.schema.name)
        for entry in stored.tables:
            table = self.tables[entry.id] = StoredTable(edited(entry))
            self._by_name.setdefault(entry.model, {})[table.name] = table
        for run in removed.runs:
            del self.runs[run.model, run.name]
            self._progress.pop((run.model, run.name), None)
        for run in stored.runs:
            self.runs[run.model, run.name] = edited(run)
            self._progress.pop((run.model, run.name), None)
        for writer in removed.writers:
            del self.writers[writer.id]
        for writer in map(edited, stored.writers):
            self.writers[writer.id] = writer
            self._progress.pop((writer.model, writer.run), None)
            if writer.retired:
                _discard(self._members, (writer.model, writer.run), writer.id)
            else:
                self._members.setdefault((writer.model, writer.run), {})[writer.id] = writer
        for claim in removed.claims:
            _discard(self._claims_by_writer, claim.writer, claim.name)
            _discard(self._claims_by_table, claim.table, claim.writer)
        for claim in map(edited, stored.claims):
            self._claims_by_writer.setdefault(claim.writer, {})[claim.name] = claim
            self._claims_by_table.setdefault(claim.table, {})[claim.writer] = claim
        for epoch in removed.epochs:
            del self.epochs[epoch.id]
        for epoch in stored.epochs:
            self.epochs[epoch.id] = edited(epoch)

    def entries(self) -> pb.Entries:
        return pb.Entries(
            models=self.models.values(),
            tables=(table.entry for table in self.tables.values()),
            runs=self.runs.values(),
            writers=self.writers.values(),
            claims=(c for claims in self._claims_by_writer.values() for c in claims.values()),
            epochs=self.epochs.values(),
        )

    def model_names(self) -> list[str]:
        return sorted(self._by_name)

    def model(self, name: str) -> pb.Model:
        return self.models.get(name) or pb.Model(name=name)

    def check_whole(self, model: str) -> None:
        if snapshot := self.model(model).rolling_back:
            raise NotReadyError(
                f"model {model!r} is in the middle of a rollback to {snapshot!r}; if that was cut "
                "short, run the same rollback again to complete it"
            )

    def tables_of(self, model: str) -> dict[str, StoredTable]:
        return self._by_name.get(model, {})

    def find(self, model: str, name: str, *, exact: bool = False) -> StoredTable:
        self.check_whole(model)
        tables = self.tables_of(model)
        return tables[names.resolve(name, tables, model, exact=exact)]

    def members(self, run: RunKey) -> Collection[pb.Writer]:
        return self._members.get(run, {}).values()

    def claims_of(self, writer: str) -> dict[str, pb.Claim]:
        """By table name. A claim outlives a dropped table, so that its writer can be told."""
        return self._claims_by_writer.get(writer, {})

    def claims_on(self, table: StoredTable) -> list[pb.Claim]:
        """Those of the owning run."""
        claims = self._claims_by_table.get(table.id, {}).values()
        return [claim for claim in claims if self.writers[claim.writer].run == table.entry.run]

    def all_joined(self, run: RunKey) -> bool:
        ranks = {writer.rank for writer in self.members(run)}
        return run in self.runs and len(ranks) >= self.runs[run].world_size

    def highest_epoch(self) -> int:
        entries: Iterable[pb.Run | pb.Model] = (*self.runs.values(), *self.models.values())
        return max((entry.epoch for entry in entries), default=0)

    def run_progress(self, key: RunKey) -> Progress:
        if key not in self._progress:
            run, members = self.runs[key], self.members(key)
            open_ranks = {writer.rank for writer in members if not writer.closed}
            counted = [w for w in members if not w.closed or w.rank not in open_ranks]
            progress = Progress(run.name, run.epoch)
            if self.all_joined(key) and all(writer.HasField("step") for writer in counted):
                step = min(writer.step for writer in counted)
                settled = all(writer.flushed and writer.step == step for writer in counted)
                progress = Progress(run.name, run.epoch, step, settled)
            self._progress[key] = progress
        return self._progress[key]

    def progress(self, table: StoredTable) -> Progress:
        if table.entry.run:
            return self.run_progress(table.owner)
        return wire.decode_progress(table.entry.progress)

    def describe(self, table: StoredTable) -> data_pb2.Table:
        return data_pb2.Table(
            schema=table.entry.schema,
            id=table.id,
            loading=table.entry.loading,
            progress=wire.encode_progress(self.progress(table)),
        )


def _discard(index: dict[Any, dict[str, Any]], outer: object, inner: str) -> None:
    group = index.get(outer, {})
    group.pop(inner, None)
    if not group:
        index.pop(outer, None)
