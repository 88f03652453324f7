"""Keeping the catalog bounded: retiring, and then forgetting, what can matter no more."""

from collections.abc import Iterator
from itertools import islice

from ps_core import wire
from ps_server.state import losses
from ps_server.state.catalog import Catalog
from ps_server.state.commit import Commit
from ps_server.state.entries import Model, Run, edited
from ps_server.state.leases import Leases
from ps_server.v1 import store_pb2 as pb

# How many of each are remembered. An older run is refused by its epoch, and a follower that has not
# heard of an older drop gets a full copy.
ENDED_RUNS = 1024
RETIRED_WRITERS = 4096
DROPPED_TABLES = 4096
DEAD_AFTER_LEASES = 40
"""A run that owns no table is dead once it has been silent for this many leases."""
_PER_COMMIT = 128


def retire_writers(catalog: Catalog, writers: list[pb.Writer]) -> Commit:
    """Take writers out of their runs. Their rows then bear stamps that no claim holds."""
    commit, orphaned = Commit(), {}
    for writer in writers:
        commit.stored.writers.append(edited(writer, retired=True, retired_at=catalog.position + 1))
        for claim in catalog.claims_of(writer.id).values():
            table = catalog.tables.get(claim.table)
            if table and table.entry.run == writer.run and not table.entry.stale:
                orphaned[table.id] = table.entry
    commit.stored.tables.extend(edited(entry, stale=True) for entry in orphaned.values())
    return commit


def tidy(catalog: Catalog, leases: Leases) -> Commit:
    """The next small commit of garbage collection, which is empty once nothing is left to do."""
    return (
        _release_fenced_tables(catalog)
        or retire_writers(catalog, list(islice(_gone_writers(catalog, leases), _PER_COMMIT)))
        or _end_runs(catalog)
        or losses.forget_refilled(catalog)
        or _forget_oldest(catalog)
        or _forget_models(catalog)
    )


def _runs(catalog: Catalog) -> Iterator[tuple[Model, Run]]:
    return ((model, run) for model in catalog.models.values() for run in model.runs.values())


def _release_fenced_tables(catalog: Catalog) -> Commit:
    """Copy a fenced run's progress into its tables, so that the run can be forgotten."""
    commit = Commit()
    for model, run in _runs(catalog):
        if run.entry.fenced and run.entry.name in model.owners:
            owned = (t for t in model.tables.values() if t.entry.run == run.entry.name)
            for table in islice(owned, 8 * _PER_COMMIT):
                entry = edited(table.entry, run="", epoch=max(table.entry.epoch, run.entry.epoch))
                entry.progress.CopyFrom(wire.encode_progress(run.progress))
                commit.stored.tables.append(entry)
            break
    return commit


def _gone_writers(catalog: Catalog, leases: Leases) -> Iterator[pb.Writer]:
    silence = DEAD_AFTER_LEASES * leases.seconds
    for model, run in _runs(catalog):
        if run.entry.name not in model.owners and (
            run.entry.fenced
            or all(w.closed or leases.idle_seconds(w.id) > silence for w in run.writers)
        ):
            yield from run.writers
        elif run.size > len(run.ranks):
            for writers in run.ranks.values():
                yield from leases.replaced(writers)


def _end_runs(catalog: Catalog) -> Commit:
    emptied = (run.entry for _, run in _runs(catalog) if not run.size and not run.entry.ended)
    ended = (edited(run, ended=catalog.position + 1) for run in islice(emptied, 8 * _PER_COMMIT))
    return Commit(stored=pb.Entries(runs=ended))


def _forget_oldest(catalog: Catalog) -> Commit:
    runs = [r.entry for m, r in _runs(catalog) if r.entry.ended and r.entry.name not in m.owners]
    writers, dropped = [], []
    if len(catalog.writers) - sum(run.size for _, run in _runs(catalog)) > RETIRED_WRITERS:
        writers = [writer for writer in catalog.writers.values() if writer.retired]
    if len(catalog.dropped) > DROPPED_TABLES:
        dropped = [table for table in catalog.dropped.values() if table.freed]
    most = 8 * _PER_COMMIT
    removed = pb.Entries(
        runs=sorted(runs, key=lambda run: run.ended)[:-ENDED_RUNS][:most],
        writers=sorted(writers, key=lambda writer: writer.retired_at)[:-RETIRED_WRITERS][:most],
        dropped=sorted(dropped, key=lambda table: table.dropped)[:-DROPPED_TABLES][:most],
    )
    return Commit(removed=removed)


def _forget_models(catalog: Catalog) -> Commit:
    empty = {
        name: model.entry
        for name, model in catalog.models.items()
        if model.is_empty
        and not (model.runs or model.labels)
        and not (model.entry.rolling_back or model.lost_with_keys or model.entry.residence.role)
    }
    for table in catalog.dropped.values() if empty else ():
        empty.pop(table.model, None)
    return Commit(removed=pb.Entries(models=empty.values()))
