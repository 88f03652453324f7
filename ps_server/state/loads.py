"""Ending a load: once all writers have sent their parts, remove the rows that none of them sent."""

import logging
import threading

import numpy as np

from ps_core import limits
from ps_core.arrays import MAX_ID, MIN_ID, Mask
from ps_core.errors import PSError
from ps_server.engine.committer import Store
from ps_server.state.catalog import RunKey, StoredTable, edited
from ps_server.state.commit import Commit
from ps_server.state.edits import RowEdits
from ps_server.state.records import MISSING, Records
from ps_server.v1 import store_pb2 as pb

logger = logging.getLogger(__name__)


class Loads:
    """Nothing here is stored: after a crash, the catalog shows which sweeps to begin again."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._catalog = store.catalog
        self._due: dict[int, RunKey] = {}  # guarded by the store's `writing` lock
        self._failures: dict[int, PSError] = {}
        self.work = threading.Event()
        """Set when there is something to sweep."""

    def review(self, table_ids: list[int]) -> None:
        """End the loads that are over, or queue their sweeps. Needs the `writing` lock."""
        clean = []
        for table in filter(None, map(self._catalog.tables.get, set(table_ids))):
            if not self._is_sent(table):
                continue
            if table.entry.stale:
                self._due[table.id] = table.owner
                self.work.set()
            else:
                clean.append(self._ended(table))
        if clean:
            self._store.commit(Commit(stored=pb.Entries(tables=clean)))

    def is_sweeping(self, run: RunKey) -> bool:
        """Raises if a sweep of the run's is failing, as its flush would otherwise wait in vain."""
        mine = [table_id for table_id, owner in list(self._due.items()) if owner == run]
        for failure in filter(None, map(self._failures.get, mine)):
            raise type(failure)(f"cannot end the full send: {failure}")
        return bool(mine)

    def sweep_due(self, stopping: threading.Event) -> None:
        """A table that fails does not hold up the others. Its error is raised at the end."""
        failures = {}
        for table_id in list(self._due):
            try:
                self._sweep(table_id, stopping)
            except PSError as error:
                failures[table_id] = error
        self._failures = failures
        for failure in failures.values():
            raise failure

    def _is_sent(self, table: StoredTable) -> bool:
        if not table.entry.loading:
            return False
        claims = self._catalog.claims_on(table)
        finished = any(claim.load for claim in claims) and not any(c.loading for c in claims)
        return finished and self._catalog.all_joined(table.owner)

    def _ended(self, table: StoredTable) -> pb.Table:
        all_sent = all(claim.load for claim in self._catalog.claims_on(table))
        return edited(
            table.entry,
            loading=False,
            stale=table.entry.stale and not all_sent,
            loaded=table.entry.loaded or self._store.position + 1,
        )

    def _sweep(self, table_id: int, stopping: threading.Event) -> None:
        first: int | None = MIN_ID
        stamp = None
        removed = 0
        while not stopping.is_set():
            with self._store.writing:
                table = self._catalog.tables.get(table_id)
                if table is None or not self._is_sent(table):
                    del self._due[table_id]  # dropped, or another load began
                    return
                if stamp != table.entry.last_stamp:
                    first, stamp = MIN_ID, table.entry.last_stamp
                if first is None:
                    self._store.commit(Commit(stored=pb.Entries(tables=[self._ended(table)])))
                    del self._due[table_id]
                    logger.info("loaded table %r and removed %d other rows", table.name, removed)
                    return
                claims = self._catalog.claims_on(table)
            limit = max(limits.BATCH_BYTES // table.rows.layout.size, 1)
            page = self._store.page(table.rows, first, MAX_ID, limit)
            suspects = page.ids[_unsent(table, claims, page.records)]
            first = page.next
            with self._store.writing:
                now = self._catalog.tables.get(table_id)
                if len(suspects) and now and now.entry.last_stamp == stamp:
                    # Look again, as a writer may have sent some of them since the page was read.
                    ids = suspects[_unsent(now, claims, self._store.lookup(now.rows, suspects))]
                    edits = RowEdits(self._store)
                    edits.delete(now, ids, now.rows.layout.columns)
                    self._store.commit(Commit(blocks=edits.blocks))
                    self._store.counters["rows_swept"] += len(ids)
                    removed += len(ids)


def _unsent(table: StoredTable, claims: list[pb.Claim], records: Records) -> Mask:
    fields = table.rows.layout.fields(records)
    unsent = ~np.isin(fields["stamp"], [claim.stamp for claim in claims])
    if not all(claim.load for claim in claims):
        # Some writer never sent its whole part, so rows of earlier runs may be all there is of it.
        unsent &= (fields["stamp"] >= table.entry.first_stamp) | (fields["stamp"] == 0)
    return np.asarray(unsent & (fields["steps"] != MISSING).any(axis=1))
