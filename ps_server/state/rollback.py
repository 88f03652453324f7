"""The log records that swap or remove all of a model's tables, and fence its runs.

Runs and writers are never taken from the snapshot: fences and sequence numbers only move forward.
"""

from collections.abc import Mapping
from dataclasses import replace

from ps_core import wire
from ps_core.v1 import service_pb2 as rpc
from ps_server.state import copies, history, runs
from ps_server.state.catalog import Catalog
from ps_server.state.commit import Commit
from ps_server.state.entries import Model, StoredTable, edited


def lock(catalog: Catalog, request: rpc.RollbackRequest) -> Commit:
    commit, model = Commit(), catalog.model(request.model)
    model.check_writable()
    unfinished = request.phase in (request.PHASE_PREPARE, request.PHASE_APPLY)
    entry = edited(model.entry, locked=True, epoch=request.epoch or catalog.next_epoch())
    entry.rolling_back = request.snapshot if unfinished else ""
    commit.stored.models.append(entry)
    for run in model.runs.values():
        runs.fence(commit, run, f"the model was rolled back to {request.snapshot!r}")
    return commit


def swap(
    catalog: Catalog, request: rpc.RollbackRequest, old: Model, refills: Mapping[int, StoredTable]
) -> Commit:
    """`refills` are the snapshot's tables, by the ids to which their rows have gone."""
    commit, position = lock(catalog, request), catalog.position + 1
    model, overall = commit.stored.models[0], old.overall_progress()
    epoch = model.epoch
    history.rewind(model, history.find(catalog.model(request.model), request.snapshot), epoch)
    model.loss.tables[:] = sorted(old.lost_with_keys)  # a snapshot can have lost only text keys
    commit.removed.tables.extend(t.entry for t in catalog.model(request.model).tables.values())
    for table_id, table in refills.items():
        entry = edited(table.entry, id=table_id, run="", epoch=epoch, stale=True, restored=True)
        entry.created, entry.loaded, entry.redeclared = position, position, 0
        entry.filled = 0 if table.name in old.lost_with_keys else position
        entry.ClearField("edits")
        entry.ClearField("trained")
        progress = overall if overall.settled and not entry.leftover else old.progress(table)
        if progress.epoch:
            progress = replace(progress, run=f"snapshot:{request.snapshot}", epoch=epoch)
            entry.progress.CopyFrom(wire.encode_progress(progress))
        commit.stored.tables.append(entry)
    return commit


def retire(catalog: Catalog, name: str) -> Commit:
    """Remove all of a model but its snapshots, whose files must go first."""
    commit, model = Commit(), catalog.model(name)
    if name not in catalog.models:
        return commit
    for run in model.runs.values():
        runs.fence(commit, run, "the model was retired")
    commit.removed.tables.extend(table.entry for table in model.tables.values())
    for label in model.labels.values():
        commit.removed.labels.add(model=name, label=label)
    commit.stored.models.add(name=name)
    copies.drop_aside(catalog, commit, name)
    return commit
