"""One shard, put together: the engine, and the parts that work on it."""

import asyncio
from collections import Counter, defaultdict

from ps_server.engine.committer import Transaction
from ps_server.engine.engine import Engine
from ps_server.engine.workers import Workers
from ps_server.feed.subscriber import Feed, Subscriber
from ps_server.feed.tailer import Tailer
from ps_server.maintenance.chores import Chores
from ps_server.maintenance.reclaim import Reclaimer
from ps_server.maintenance.sweep import Sweeper
from ps_server.snapshots.cuts import Cuts
from ps_server.snapshots.store import Snapshots
from ps_server.state import garbage_collection
from ps_server.state.catalog import Catalog
from ps_server.state.commit import Commit
from ps_server.state.leases import Leases
from ps_server.state.membership import Membership

_TIDY_SECONDS = 1.0
_RECLAIM_SECONDS = 2.0


class Shard:
    """Made on the event loop, which alone may change its attributes, the counters aside."""

    def __init__(self, engine: Engine, membership: Membership, lease_seconds: float) -> None:
        self.engine = engine
        self.membership = membership
        self.first_record = engine.live.catalog.position + 1
        """The first log record of this start. A shard can have lost only earlier history."""
        models = engine.live.catalog.models.values()
        self.has_moved_models = any(model.entry.residence.moved for model in models)
        """While it is false, no call need be checked for its model having moved."""
        self.leases = Leases(lease_seconds)
        self.workers = Workers()
        self.counters: Counter[str] = Counter()
        self.table_counters: defaultdict[int, Counter[str]] = defaultdict(Counter)
        self.errors: Counter[str] = Counter()
        """Failed calls and chores, by the name of the error."""
        self.stopping = asyncio.Event()
        self.peers_asked = asyncio.Event()
        """Set once the peers have had the chance to show that this shard has lost history."""
        self.peer_started = asyncio.Event()
        self.history_changed = asyncio.Event()
        """Set, and then replaced, when some model's snapshots, labels or losses have changed."""
        self._loop, self._history_differs = asyncio.get_running_loop(), False
        self.snapshots = Snapshots(engine, lease_seconds)
        self.sweeper = Sweeper(engine)
        self.reclaimer = Reclaimer(engine)
        self.cuts = Cuts(
            engine.live, self.leases, self.snapshots, self.sweeper, self.workers.snapshots
        )
        self.tailer = Tailer(engine.log, self.workers.tailing)
        engine.committer.observer = self
        self.feed = Feed(engine, self.snapshots, self.tailer, self.workers.scans, self.stopping)
        self.subscribers: set[Subscriber] = set()

        engine.committer.submit(self.sweeper.review_all)  # before any writer can ask
        self._chores = chores = Chores(self.errors)
        chores.start("tidying", self._tidy, _TIDY_SECONDS)
        chores.start("deleting folders", self.reclaimer.delete_folders, _RECLAIM_SECONDS)
        chores.start("freeing disk", self.reclaimer.compact, _RECLAIM_SECONDS)
        chores.start(
            "sweeping",
            lambda: self.sweeper.sweep_due(chores.stopping),
            _TIDY_SECONDS,
            self.sweeper.work,
        )

    def logged(self, before: Catalog, after: Catalog, commit: Commit, models: set[str]) -> None:
        """The committer calls this and `published` for each commit."""
        self.tailer.logged(before, after, commit, models)
        self._history_differs = not all(
            before.model(name).has_same_history(after.model(name)) for name in models
        )

    def published(self, models: set[str]) -> None:
        self.tailer.published(models)
        if self._history_differs:
            self._loop.call_soon_threadsafe(self._announce_history)

    def _announce_history(self) -> None:
        self.history_changed.set()
        self.history_changed = asyncio.Event()

    def _tidy(self) -> None:
        """Collect the catalog's garbage in small commits, so that other jobs run in between."""
        while self.engine.committer.submit(self._tidy_once).result():
            pass

    def _tidy_once(self, transaction: Transaction) -> bool:
        if commit := garbage_collection.tidy(transaction.catalog, self.leases):
            transaction.commit(commit)
            return True
        self.sweeper.review_all(transaction)
        catalog = transaction.catalog
        self.leases.keep_only(catalog.writers)
        for dropped in [
            table for table in list(self.table_counters) if table not in catalog.tables
        ]:
            del self.table_counters[dropped]
        return False

    def stop(self) -> None:
        """Have streams end, and wake whatever waits."""
        self.stopping.set()
        self._announce_history()
        self.tailer.wake_all()
        self._chores.stop()
        self.engine.stop()

    def close(self) -> None:
        """Call this after `stop`, once no call is left. It blocks until all threads have ended."""
        self._chores.close()
        self.workers.close()
        self.engine.close()
