"""Rolling a model back to a snapshot.

The snapshot's rows are first copied into new key spaces, where nothing sees them. One log record
then swaps the tables and fences the runs, so a crash leaves the old state or the new. Runs and
writers are never taken from the snapshot: fences and sequence numbers only move forward.
"""

import logging
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice

from ps_core import limits, wire
from ps_core.arrays import MAX_ID, MIN_ID, NO_IDS
from ps_core.errors import InvalidInputError
from ps_core.v1 import service_pb2 as rpc
from ps_server.admin.snapshots import SnapshotReader, Snapshots
from ps_server.engine.committer import Store
from ps_server.state import tables
from ps_server.state.catalog import StoredTable, edited
from ps_server.state.commit import Commit
from ps_server.state.records import Block
from ps_server.state.runs import Runs

logger = logging.getLogger(__name__)

_Phase = rpc.RollbackRequest
_BLOCKS_PER_FILE = 128


def roll_back(store: Store, runs: Runs, snapshots: Snapshots, request: rpc.RollbackRequest) -> None:
    if request.phase not in _Phase.Phase.values() or request.epoch >= 2**63:
        raise InvalidInputError("a rollback needs a known phase, and an epoch below 2^63")
    with snapshots.lock:
        snapshot = snapshots.open(request.model, request.snapshot)
        if request.phase in (_Phase.PHASE_PREPARE, _Phase.PHASE_FINISH):
            with store.writing:
                store.commit(_fencing(store, runs, request))
        else:
            _replace_tables(store, runs, snapshot, request)
            logger.warning("rolled model %r back to %r", request.model, request.snapshot)
        store.log.sync_all()


def _fencing(store: Store, runs: Runs, request: rpc.RollbackRequest) -> Commit:
    commit = Commit()
    unfinished = request.phase in (_Phase.PHASE_PREPARE, _Phase.PHASE_APPLY)
    commit.stored.models.add(
        name=request.model,
        locked=True,
        rolling_back=request.snapshot if unfinished else "",
        epoch=request.epoch or runs.next_epoch(),
    )
    for key in store.catalog.runs:
        if key[0] == request.model:
            runs.fence(commit, key, f"the model was rolled back to {request.snapshot!r}")
    return commit


def _replace_tables(
    store: Store, runs: Runs, snapshot: SnapshotReader, request: rpc.RollbackRequest
) -> None:
    copies = {
        tables.new_table_id(): table for table in snapshot.catalog.tables_of(request.model).values()
    }
    with store.lock:
        store.staged.update(copies)
    try:
        blocks = chain.from_iterable(_blocks(snapshot, copies[id_], id_) for id_ in sorted(copies))
        while store.cold.ingest(islice(blocks, _BLOCKS_PER_FILE), store.directory.scratch):
            pass
        with store.writing:
            commit = _fencing(store, runs, request)
            epoch = commit.stored.models[0].epoch
            commit.removed.tables.extend(
                table.entry for table in store.catalog.tables_of(request.model).values()
            )
            for table_id, table in copies.items():
                position = store.position + 1
                entry = edited(table.entry, id=table_id, run="", epoch=epoch, stale=True)
                entry.created, entry.loaded, entry.restored = position, position, True
                progress = snapshot.catalog.progress(table)
                if progress.epoch:
                    progress = replace(progress, run=f"snapshot:{request.snapshot}", epoch=epoch)
                    entry.progress.CopyFrom(wire.encode_progress(progress))
                commit.stored.tables.append(entry)
            store.commit(commit)
    finally:
        with store.lock:
            store.staged.difference_update(copies)


def _blocks(snapshot: SnapshotReader, table: StoredTable, new_id: int) -> Iterator[Block]:
    for target, space in enumerate((table.rows, table.raw_index), new_id):
        first: int | None = MIN_ID
        while first is not None:
            limit = max(limits.BATCH_BYTES // space.layout.size, 1)
            page = snapshot.page(space, first, MAX_ID, limit)
            if len(page.ids):
                yield Block(target, page.ids, page.records, NO_IDS)
            first = page.next
