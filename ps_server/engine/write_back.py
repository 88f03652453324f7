"""The write-back: a thread that turns a full generation of hot rows into one file for RocksDB."""

import logging
import threading
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ps_core.arrays import Ids
from ps_core.errors import PSError, UnavailableError
from ps_server.engine.changed_ids import ChangedIds
from ps_server.engine.cold import ColdRows, storage_error
from ps_server.engine.hot import HotRows, is_deleted
from ps_server.engine.live import LiveRows
from ps_server.engine.log import ChangeLog
from ps_server.state.catalog import Catalog
from ps_server.state.records import Block, Space

logger = logging.getLogger(__name__)

STOP_AT_FILES = 36
"""Write-backs stop while this many files await compaction."""
_POLL_SECONDS = 0.05
_STUCK_SECONDS = 5
_BLOCK_BYTES = 1 << 18


@dataclass(frozen=True)
class _Generation:
    rows: HotRows
    catalog: Catalog


class WriteBack:
    """Only the committer may `begin`. Any thread may `wait`."""

    def __init__(
        self, live: LiveRows, cold: ColdRows, log: ChangeLog, changed: ChangedIds, scratch: Path
    ) -> None:
        self.position = live.catalog.position
        """RocksDB holds the rows up to this log record."""
        self.counters: defaultdict[str, float] = defaultdict(float)
        self._live = live
        self._cold = cold
        self._log = log
        self._changed = changed
        self._scratch = scratch
        self._condition = threading.Condition()  # guards `position` and the next three
        self._pending: _Generation | None = None
        self._error: PSError | None = None
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="write-back", daemon=True)
        self._thread.start()

    @property
    def busy(self) -> bool:
        return self._pending is not None

    def begin(self) -> None:
        """Take the active hot rows, once it is not `busy`."""
        with self._condition:
            self._pending = _Generation(self._live.rotate(), self._live.catalog)
            self._condition.notify_all()

    def wait(self, *, next_attempt: bool = False) -> None:
        """Until the pending write-back is done. Raises if its last, or its next, attempt failed."""
        with self._condition:
            pending, known = self._pending, self._error if next_attempt else None
            while pending and self._pending is pending:
                if self._error and self._error is not known:
                    raise type(self._error)(*self._error.args)
                if self._closing:
                    raise UnavailableError("the server is shutting down")
                self._condition.wait()

    def stop(self) -> None:
        with self._condition:
            self._closing = True
            self._condition.notify_all()

    def close(self) -> None:
        self.stop()
        self._thread.join()

    def _pause(self, seconds: float) -> bool:
        """False if the engine is closing."""
        with self._condition:
            return not self._condition.wait_for(lambda: self._closing, seconds)

    def _run(self) -> None:
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self._pending or self._closing)
                generation = self._pending
            if generation is None or self._closing:
                return
            try:
                if self._await_compaction():
                    self._write(generation)
            except Exception as error:
                if self._closing:  # RocksDB refuses work from then on, and the log has the rows
                    return
                failure = error if isinstance(error, PSError) else storage_error(error)
                logger.error("write-back failed and will be tried again: %s", failure)
                self.counters["write_back_errors"] += 1
                with self._condition:
                    self._error = failure
                    self._condition.notify_all()
                self._pause(1)

    def _await_compaction(self) -> bool:
        """False if the engine is closing. Raises if compaction is not going to catch up."""
        errors, idle_seconds = self._cold.gauges()["rocksdb_background_errors"], 0.0
        while self._cold.uncompacted_files() >= STOP_AT_FILES:
            if not self._pause(_POLL_SECONDS):
                return False
            self.counters["compaction_stall_seconds"] += _POLL_SECONDS
            gauges = self._cold.gauges()
            idle_seconds = (
                0 if gauges["rocksdb_running_compactions"] else idle_seconds + _POLL_SECONDS
            )
            if gauges["rocksdb_background_errors"] > errors or idle_seconds > _STUCK_SECONDS:
                raise storage_error("RocksDB cannot compact its files")
        return True

    def _write(self, generation: _Generation) -> None:
        catalog, hot = generation.catalog, generation.rows
        changes: dict[int, tuple[Ids, Ids]] = {}

        def blocks() -> Iterator[Block]:
            for space_id in sorted(hot.index):
                if table := catalog.tables.get(space_id & ~1):
                    ids, offsets = hot.index[space_id].items()
                    order = np.argsort(ids)
                    ids, offsets = ids[order], offsets[order]
                    if space_id == table.id:
                        changes[table.id] = (ids, hot.positions(offsets))
                    space = table.rows if space_id == table.id else table.raw_index
                    yield from _blocks(hot, space, ids, offsets)

        with self._cold.built(blocks(), self._scratch, catalog.checkpoint()) as table_file:
            size = table_file.stat().st_size
            id_files = self._changed.write(catalog, changes)
            self._live.cold_position = catalog.position
            self._cold.ingest(table_file)
        self.counters["write_backs"] += 1
        self.counters["write_back_bytes"] += size
        self._changed.add(catalog, id_files)
        self._log.trim(catalog.position)
        with self._condition:
            self.position = catalog.position
            self._pending = self._error = None
            self._condition.notify_all()


def _blocks(hot: HotRows, space: Space, ids: Ids, offsets: Ids) -> Iterator[Block]:
    step = max(_BLOCK_BYTES // space.layout.size, 1)
    for start in range(0, len(ids), step):
        some_ids, some_offsets = ids[start : start + step], offsets[start : start + step]
        gone = is_deleted(some_offsets)
        records = space.decode(hot.arena, some_offsets[~gone])
        yield Block(space.id, some_ids[~gone], records, some_ids[gone])
