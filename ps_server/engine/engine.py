"""The engine, put together: recovery at the start, and the order in which it closes."""

import shutil
from contextlib import ExitStack
from dataclasses import dataclass

from ps_core.arrays import Ids
from ps_server.engine import changed_ids, migration, recovery
from ps_server.engine.changed_ids import ChangedIds
from ps_server.engine.cold_store import ColdStore
from ps_server.engine.committer import Committer
from ps_server.engine.directory import DataDirectory
from ps_server.engine.live import LiveRows
from ps_server.engine.log import ChangeLog
from ps_server.engine.snapshot_files import SnapshotFiles
from ps_server.engine.write_back import WriteBack
from ps_server.state.catalog import Catalog
from ps_server.state.entries import StoredTable

_IDS_PER_PAGE = 1 << 16


@dataclass(frozen=True)
class EngineOptions:
    cache_bytes: int = 1 << 30
    log_bytes: int = 1 << 30
    changes_bytes: int = 2 << 30
    sync: bool = False
    discard_damaged_log: bool = False


class Engine:
    def __init__(self, directory: DataDirectory, options: EngineOptions) -> None:
        """Changes nothing in the directory before the log has been found sound."""
        self.directory = directory
        segments = recovery.recover(directory, discard_damage=options.discard_damaged_log)
        directory.prepare()
        migration.migrate(directory, segments)
        # The log must hold both generations, so they are kept within its retention too.
        generation = min(options.cache_bytes * 3 // 8, options.log_bytes // 2)
        with ExitStack() as parts:
            self.cold = ColdStore(directory, options.cache_bytes // 8, generation)
            parts.callback(self.cold.close)
            catalog = Catalog.restored(self.cold.written)
            self.log = ChangeLog(
                directory, segments, catalog.position, options.log_bytes, durable=options.sync
            )
            parts.callback(self.log.close)
            self._changed = ChangedIds(directory.changes, options.changes_bytes, catalog)
            self.live = LiveRows(self.cold, catalog, generation, options.cache_bytes // 8)
            self._write_back = WriteBack(self.live, self.cold, self.log, self._changed)
            parts.callback(self._write_back.close)
            self.committer = Committer(self.live, self.cold, self.log, self._write_back)
            parts.callback(self.committer.close)
            self.committer.start(self.log.read(catalog.position + 1, self.log.head))
            self.snapshot_files = SnapshotFiles(directory, self.cold, self.committer)
            self._parts = parts.pop_all()

    def check_reach(self, model: str, since: int) -> None:
        """Raises `OutOfReachError` unless all that changed in a model after `since` is known."""
        if since < self.live.catalog.model(model).entry.known_from:
            raise changed_ids.OutOfReachError
        self._changed.files(model, since, since)

    def changed_ids(
        self, table: StoredTable, since: int, until: int, first: int, last: int
    ) -> tuple[Ids, int | None]:
        """A page of the ids that changed after `since`, and where the next page starts.

        It has all that changed up to `until`, and others only from the same write-back as that.
        """
        model = table.entry.model
        limit = max(_IDS_PER_PAGE // (len(self._changed.files(model, since, until)) + 1), 256)
        # In this order, a generation that moves to a file meanwhile is seen at least once.
        windows = self.live.windows(table.id, since, until, first, limit)
        files = self._changed.files(model, since, until)
        windows += (file.window(table.id, first, limit) for file in files)
        return changed_ids.merge(windows, since, last)

    def counters(self) -> dict[str, float]:
        return {**self.live.counters, **self._write_back.counters, **self.committer.counters}

    def gauges(self) -> dict[str, float]:
        disk = shutil.disk_usage(self.directory.path)
        return {
            "hot_bytes": self.live.cost,
            "log_bytes": self.log.size,
            "log_position": self.live.catalog.position,
            "changed_ids_bytes": self._changed.size,
            "write_back_pending": self._write_back.busy,
            "disk_free_bytes": disk.free,
            "disk_total_bytes": disk.total,
            **self.cold.gauges(),
        }

    def stop(self) -> None:
        """Fail whatever waits for the disk, and take no more jobs."""
        self.committer.stop()
        self._write_back.stop()
        self.cold.stop_compacting()

    def close(self) -> None:
        """The hot rows need no write-back: the next start reads them from the log."""
        self.stop()
        self._parts.close()
