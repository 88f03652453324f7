"""Which of the live models' RocksDBs are open, within bounds on memory and open files."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ps_server.engine.cold import GAUGES, ColdRows

_BACKLOG_FILES = 16
"""A RocksDB with this many uncompacted files is watched, and stays open until it has caught up."""


class ColdPool:
    """Opens a RocksDB when it is needed, and closes those that have been idle for longest.

    Any thread may call it. Its lock is held while a RocksDB opens or closes, which rocksdict does
    under the GIL in any case.
    """

    def __init__(self, open_rows: Callable[[str], ColdRows]) -> None:
        self._open_rows = open_rows
        self._condition = threading.Condition()  # guards all that follows
        self._open: dict[str, ColdRows] = {}
        """By model key, with the most recently used last."""
        self._users: Counter[str] = Counter()
        self._backlogged: set[str] = set()
        self._last_gauges: dict[str, dict[str, float]] = {}
        """The last gauges of each RocksDB that has been closed to make room."""

    @contextmanager
    def using(self, key: str) -> Iterator[ColdRows]:
        """The RocksDB stays open until the block ends."""
        with self._condition:
            known = self._open.pop(key, None)
            rows = self._open[key] = known or self._open_rows(key)
            self._users[key] += 1
        try:
            if not known:
                self.review(key)
            yield rows
        finally:
            with self._condition:
                self._users[key] -= 1
                if not self._users[key]:
                    del self._users[key]
                    self._condition.notify_all()

    def review(self, key: str) -> None:
        """Take note that a RocksDB, which the caller is using, has more files than before."""
        with self._condition:
            if self._open[key].uncompacted_files() >= _BACKLOG_FILES:
                self._backlogged.add(key)
            excess = sum(rows.share for rows in self._open.values()) - 1
            for other, rows in list(self._open.items()):
                if excess <= 0:
                    break
                if not (other in self._users or other in self._backlogged or rows.is_compacting()):
                    excess -= rows.share
                    self._last_gauges[other] = rows.gauges() | {"rocksdb_running_compactions": 0}
                    self._open.pop(other).close()

    def forget(self, key: str) -> None:
        """Close a RocksDB that is about to be deleted, once its users are done."""
        with self._condition:
            if rows := self._open.get(key):
                rows.stop_compacting()  # one of the users may be waiting for a long compaction
            self._condition.wait_for(lambda: key not in self._users)
            if rows := self._open.pop(key, None):
                rows.close()
            self._backlogged.discard(key)
            self._last_gauges.pop(key, None)

    def uncompacted_files(self) -> int:
        """The most that any model has, or 0 if none is behind. Each commit asks, so it is quick."""
        if not self._backlogged:
            return 0
        with self._condition:
            counts = {key: self._open[key].uncompacted_files() for key in self._backlogged}
            self._backlogged = {key for key, count in counts.items() if count >= _BACKLOG_FILES}
            return max(counts.values(), default=0)

    def gauges(self) -> dict[str, float]:
        """Sums over all models, except that the uncompacted files are those of the worst."""
        with self._condition:
            each = self._last_gauges | {key: rows.gauges() for key, rows in self._open.items()}
        totals = {name: sum(gauges[name] for gauges in each.values()) for name in GAUGES}
        worst = max((gauges["rocksdb_level0_files"] for gauges in each.values()), default=0)
        return {**totals, "rocksdb_level0_files": worst}

    def stop_compacting(self) -> None:
        with self._condition:
            for rows in self._open.values():
                rows.stop_compacting()

    def close(self) -> None:
        with self._condition:
            self._backlogged.clear()
            while self._open:
                self._open.popitem()[1].close()
