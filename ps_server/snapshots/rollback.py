"""Rolling a model back to a snapshot.

The snapshot's rows are first copied into new key spaces, where nothing sees them. One log record
then swaps the tables and fences the runs, so a crash leaves the old state or the new.
"""

import logging
from collections.abc import Iterator
from itertools import chain, islice

from ps_core import limits
from ps_core.arrays import MAX_ID, MIN_ID, NO_IDS
from ps_core.errors import InvalidInputError
from ps_core.v1 import service_pb2 as rpc
from ps_server.engine.engine import Engine
from ps_server.engine.view import SnapshotView
from ps_server.maintenance.reclaim import Reclaimer
from ps_server.snapshots.store import Snapshots
from ps_server.state import epochs, rollback, tables
from ps_server.state.entries import StoredTable
from ps_server.state.records import Block

logger = logging.getLogger(__name__)

_BLOCKS_PER_FILE = 128


def roll_back(
    engine: Engine, snapshots: Snapshots, reclaimer: Reclaimer, request: rpc.RollbackRequest
) -> None:
    if request.phase not in request.Phase.values():
        raise InvalidInputError(f"{request.phase} is no phase of a rollback; see service.proto")
    epochs.check(request.epoch)
    engine.live.catalog.model(request.model).check_writable()
    with snapshots.reading(request.model, request.snapshot):
        if request.phase in (request.PHASE_PREPARE, request.PHASE_FINISH):
            engine.committer.apply(lambda now: rollback.lock(now, request)).result()
        else:
            snapshot = snapshots.open(request.model, request.snapshot)
            _replace_tables(engine, snapshot, reclaimer, request)
            logger.warning("rolled model %r back to %r", request.model, request.snapshot)
    engine.log.sync_all()


def _replace_tables(
    engine: Engine, snapshot: SnapshotView, reclaimer: Reclaimer, request: rpc.RollbackRequest
) -> None:
    model = snapshot.catalog.model(request.model)
    copies = {tables.new_table_id(): table for table in model.tables.values()}
    blocks = chain.from_iterable(_blocks(snapshot, copies[id_], id_) for id_ in sorted(copies))
    try:
        for first in blocks:
            some = chain([first], islice(blocks, _BLOCKS_PER_FILE - 1))
            engine.cold.fill(request.model, copies, some)
        engine.committer.apply(lambda now: rollback.swap(now, request, model, copies)).result()
    finally:
        reclaimer.abandon({id_ for id_ in copies if id_ not in engine.live.catalog.tables})


def _blocks(snapshot: SnapshotView, table: StoredTable, new_id: int) -> Iterator[Block]:
    for target, space in enumerate((table.rows, table.raw_index), new_id):
        first: int | None = MIN_ID
        while first is not None:
            limit = max(limits.BATCH_BYTES // space.layout.size, 1)
            _, page = snapshot.page(space, first, MAX_ID, limit)
            if len(page.ids):
                yield Block(target, page.ids, page.records, NO_IDS)
            first = page.next
