"""One shard, put together: the store, and the parts that work on it."""

import logging
import threading
from collections import Counter, defaultdict

from ps_core.errors import PSError
from ps_server.admin.snapshots import Snapshots
from ps_server.engine.committer import Store
from ps_server.feed.subscriber import Feed, SharedEncodings
from ps_server.rpc.reads import Reads
from ps_server.state.batches import Ingest, TableCounters
from ps_server.state.loads import Loads
from ps_server.state.membership import Fleet
from ps_server.state.runs import Runs

logger = logging.getLogger(__name__)

_TIDY_SECONDS = 1.0


class Shard:
    def __init__(self, store: Store, fleet: Fleet, lease_seconds: float) -> None:
        self.store = store
        self.fleet = fleet
        self.table_counters: TableCounters = defaultdict(Counter)
        self.errors: Counter[str] = Counter()
        """Failed calls and chores, by the name of the error."""
        self.feeds: set[Feed] = set()
        self.stopping = threading.Event()
        self.runs = Runs(store, lease_seconds)
        self.snapshots = Snapshots(store)
        self.encodings = SharedEncodings(store)
        self.reads = Reads(store, self.snapshots, fleet, self.table_counters)
        self._loads = Loads(store)
        self.ingest = Ingest(store, fleet, self.runs, self._loads, self.table_counters)
        self._thread = threading.Thread(target=self._do_chores, name="chores")
        self._thread.start()

    def _do_chores(self) -> None:
        catalog = self.store.catalog
        while not self.stopping.is_set():
            self._loads.work.clear()
            try:
                with self.store.writing:
                    self.runs.tidy()
                    self._loads.review([t.id for t in catalog.tables.values() if t.entry.loading])
                    for dropped in self.table_counters.keys() - catalog.tables.keys():
                        del self.table_counters[dropped]
                self._loads.sweep_due(self.stopping)
            except Exception as error:
                self.errors[type(error).__name__] += 1
                logger.error("a chore failed: %s", error, exc_info=not isinstance(error, PSError))
                self.stopping.wait(_TIDY_SECONDS)
            self._loads.work.wait(_TIDY_SECONDS)

    def stop(self) -> None:
        """Have streams end at their next message, and wake whatever waits."""
        self.stopping.set()
        self._loads.work.set()
        self.store.stop_waiting()

    def close(self) -> None:
        self.stop()
        self._thread.join()
        self.store.close()
