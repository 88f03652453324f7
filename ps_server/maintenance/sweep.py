"""Sweeps: scanning a table whose load has been sent, to remove the rows that the load left out."""

import functools
import logging
import threading
from collections import Counter
from collections.abc import Iterable

from ps_core import limits
from ps_core.arrays import MAX_ID, MIN_ID, Ids
from ps_core.errors import PSError
from ps_server.engine.committer import Transaction
from ps_server.engine.engine import Engine
from ps_server.state import loads
from ps_server.state.catalog import Catalog
from ps_server.state.entries import StoredTable
from ps_server.state.leases import RunKey
from ps_server.state.loads import Sweep

logger = logging.getLogger(__name__)


class Sweeper:
    """Nothing here is stored: after a crash, the catalog shows which sweeps to begin again."""

    def __init__(self, engine: Engine) -> None:
        self.counters: Counter[str] = Counter()
        self.work = threading.Event()
        """Set when there is something to sweep."""
        self._engine = engine
        self._due: dict[int, RunKey] = {}  # only the committer changes it
        self._failures: dict[int, PSError] = {}

    def review(self, transaction: Transaction, tables: Iterable[StoredTable]) -> None:
        """For each table whose load has been sent, end the load or queue its sweep."""
        catalog, clean = transaction.catalog, []
        for table in tables:
            if not loads.is_sent(catalog, table):
                continue
            if loads.needs_sweep(catalog, table):
                self._due[table.id] = (table.entry.model, table.entry.run)
                self.work.set()
            else:
                clean.append(table)
        transaction.commit(loads.end(catalog, clean))

    def review_all(self, transaction: Transaction) -> None:
        models = transaction.catalog.models.values()
        self.review(transaction, (table for model in models for table in model.loading.values()))

    def is_sweeping(self, run: RunKey) -> bool:
        """Raises if a sweep of the run's is failing, as its flush would otherwise wait in vain."""
        mine = [table for table, owner in list(self._due.items()) if owner == run]
        for failure in filter(None, map(self._failures.get, mine)):
            raise type(failure)(f"cannot end the full send: {failure}")
        return bool(mine)

    def sweep_due(self, stopping: threading.Event) -> None:
        """A table that fails does not hold up the others. Its error is raised at the end."""
        failures = {}
        for table in list(self._due):
            try:
                self._sweep(table, stopping)
            except PSError as error:
                failures[table] = error
        self._failures = failures
        for failure in failures.values():
            raise failure

    def _sweep(self, table_id: int, stopping: threading.Event) -> None:
        live, submit = self._engine.live, self._engine.committer.submit
        sweep: Sweep | None = None
        first: int | None = MIN_ID
        before = self.counters["rows_swept"]
        if table := _table_to_sweep(catalog := live.catalog, table_id):
            sweep = Sweep.of(catalog, table)
        while (
            sweep
            and first is not None
            and (table := _table_to_sweep(live.catalog, table_id, sweep))
        ):
            if stopping.is_set():
                return
            limit = max(limits.BATCH_BYTES // table.rows.layout.size, 1)
            _, page = live.page(table.rows, first, MAX_ID, limit)
            if len(suspects := page.ids[sweep.unsent(table, page.records)]):
                submit(functools.partial(self._remove, table_id, sweep, suspects)).result()
            first = page.next

        def finish(transaction: Transaction) -> None:
            catalog = transaction.catalog
            if first is None and (table := _table_to_sweep(catalog, table_id, sweep)):
                transaction.commit(loads.end(catalog, [table]))
                removed = self.counters["rows_swept"] - before
                logger.info("loaded table %r and removed %d other rows", table.name, removed)
            if _table_to_sweep(transaction.catalog, table_id):
                self.work.set()  # a later load has been sent meanwhile
            else:
                del self._due[table_id]

        submit(finish).result()

    def _remove(self, table_id: int, sweep: Sweep, suspects: Ids, transaction: Transaction) -> None:
        if table := _table_to_sweep(transaction.catalog, table_id, sweep):
            commit, count = sweep.remove(table, suspects, transaction.lookup)
            transaction.commit(commit)
            self.counters["rows_swept"] += count


def _table_to_sweep(
    catalog: Catalog, table_id: int, sweep: Sweep | None = None
) -> StoredTable | None:
    """The table if it needs a sweep, unless a later load has made the given sweep outdated."""
    table = catalog.tables.get(table_id)
    if table and loads.is_sent(catalog, table) and loads.needs_sweep(catalog, table):
        return table if sweep is None or sweep.last_stamp == table.entry.last_stamp else None
    return None
