"""What one shard tells another of a model's runs, so that leases and fences outlast a move.

The mover carries it as bytes. The receiving shard joins what all the giving shards have said.
"""

from collections import defaultdict
from collections.abc import Sequence

from ps_core import names
from ps_server.state.commit import Commit
from ps_server.state.entries import Model, edited
from ps_server.state.outside_edits import BEFORE_ANY_SNAPSHOT
from ps_server.v1 import store_pb2 as pb


def pack(model: Model) -> bytes:
    entry = model.entry
    entries = pb.Entries(
        models=[{"locked": entry.locked, "epoch": entry.epoch, "trained": entry.trained}],
        runs=(run.entry for run in model.runs.values()),
        writers=(writer for run in model.runs.values() for writer in run.writers),
    )
    for table in model.tables.values():
        own = table.entry
        packed = entries.tables.add(schema={"name": table.name}, run=own.run, epoch=own.epoch)
        if own.HasField("trained"):
            packed.trained.CopyFrom(own.trained)
        packed.edits.extend(edit for edit in own.edits if edit.position > entry.snapshot_noted)
    return entries.SerializeToString()


class Handover:
    """The packed states of all the giving shards."""

    def __init__(self, states: Sequence[bytes]) -> None:
        self._parts = [pb.Entries.FromString(state) for state in states]
        self._tables: defaultdict[str, list[pb.Table]] = defaultdict(list)
        for table in (table for part in self._parts for table in part.tables):
            self._tables[table.schema.name].append(table)

    @property
    def trained(self) -> bool:
        return any(packed.trained for part in self._parts for packed in part.models)

    def keep_edits(self, entry: pb.Table, position: int) -> None:
        """Mark a table as edited from outside. This shard cannot know which rows were edited."""
        parts = self._tables[entry.schema.name]
        for trained in (part.trained for part in parts if part.HasField("trained")):
            entry.trained.CopyFrom(trained)
        if edits := [edit for part in parts for edit in part.edits]:
            whole_table = any(edit.whole_table for edit in edits)
            entry.edits.add(position=position, whole_table=whole_table, rows_unknown=True)
        elif entry.HasField("trained"):
            entry.edits.add(position=BEFORE_ANY_SNAPSHOT, whole_table=True)

    def keep_fences(self, commit: Commit, model: Model, entry: pb.Model) -> None:
        """Store the runs, and update the draft of the model's entry."""
        for packed in (packed for part in self._parts for packed in part.models):
            entry.locked = packed.locked if packed.epoch > entry.epoch else entry.locked
            entry.locked &= packed.locked or packed.epoch < entry.epoch
            entry.epoch = max(entry.epoch, packed.epoch)
        runs = {name: edited(run.entry) for name, run in model.runs.items()}
        for run in (run for part in self._parts for run in part.runs):
            known = runs.setdefault(names.check_name(run.name, "run"), edited(run))
            known.model, known.ended, known.fenced = entry.name, 0, known.fenced or run.fenced
            known.epoch, known.origin = max(known.epoch, run.epoch), max(known.origin, run.origin)
        commit.stored.runs.extend(runs.values())

    def keep_writers(self, commit: Commit, model: Model) -> None:
        """After `keep_fences`, have the commit's tables belong to the runs that held them."""
        by_id: defaultdict[str, list[pb.Writer]] = defaultdict(list)
        runs = {run.name for run in commit.stored.runs}
        for writer in (w for part in self._parts for w in part.writers if w.run in runs):
            by_id[writer.id].append(writer)
        earlier = (writer for run in model.runs.values() for writer in run.writers)
        commit.stored.writers.extend(edited(w, retired=True) for w in earlier if w.id not in by_id)
        name = model.entry.name
        for parts in by_id.values():
            first, everywhere = parts[0], len(parts) == len(self._parts)
            writer = commit.stored.writers.add(
                id=first.id, model=name, run=first.run, rank=first.rank, time=first.time
            )
            writer.closed = all(part.closed for part in parts)
            steps = {part.step for part in parts}
            if everywhere and all(part.HasField("step") for part in parts):
                writer.step = min(steps)
                writer.flushed = len(steps) == 1 and all(part.flushed for part in parts)
        for entry in commit.stored.tables:
            if owners := [(part.epoch, part.run) for part in self._tables[entry.schema.name]]:
                entry.epoch, run = max(owners)
                entry.run = run if run in runs else ""
