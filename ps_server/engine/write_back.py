"""The write-back: a thread that turns a generation of hot rows into table files for each model."""

import logging
import threading
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from ps_core.arrays import Ids
from ps_core.errors import PSError
from ps_server.engine.changed_ids import ChangedIds, IdFile
from ps_server.engine.cold_store import ColdStore, ModelFiles
from ps_server.engine.errors import shutdown_error, storage_error
from ps_server.engine.hot import HotRows, is_deleted
from ps_server.engine.live import LiveRows
from ps_server.engine.log import ChangeLog
from ps_server.engine.sorted_runs import SortedRun, by_sender, split_off_free
from ps_server.state.catalog import Catalog
from ps_server.state.records import Block

logger = logging.getLogger(__name__)

STOP_AT_FILES = 58
"""Write-backs stop while this many files of one model await compaction."""
_POLL_SECONDS = 0.05
_STUCK_SECONDS = 5
_BULK_WAIT_SECONDS = 15
_BLOCK_BYTES = 1 << 18


@dataclass(frozen=True)
class _Generation:
    rows: HotRows
    catalog: Catalog
    id_files: dict[str, IdFile] = field(default_factory=dict)
    """Its changed ids, once an attempt has written them."""


class WriteBack:
    """Only the committer may `begin`. Any thread may `wait`."""

    def __init__(
        self, live: LiveRows, cold: ColdStore, log: ChangeLog, changed: ChangedIds
    ) -> None:
        self.written = live.catalog
        """RocksDB holds the rows that go with this catalog."""
        self.counters: defaultdict[str, float] = defaultdict(float)
        self._live = live
        self._cold = cold
        self._log = log
        self._changed = changed
        self._too_busy: set[str] = set()
        """Models whose present compaction is too long for a full send to wait for."""
        self._condition = threading.Condition()  # guards `written` and the next three
        self._pending: _Generation | None = None
        self._error: PSError | None = None
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="write-back", daemon=True)
        self._thread.start()

    @property
    def position(self) -> int:
        return self.written.position

    @property
    def busy(self) -> bool:
        return self._pending is not None

    def begin(self) -> None:
        """Start writing the active hot rows back. Do not call this while it is `busy`."""
        with self._condition:
            self._pending = _Generation(self._live.rotate(), self._live.catalog)
            self._condition.notify_all()

    def wait(self, *, next_attempt: bool = False) -> None:
        """Wait for the pending write-back. Raises if its last, or its next, attempt failed."""
        with self._condition:
            pending, known = self._pending, self._error if next_attempt else None
            while pending and self._pending is pending:
                if self._error and self._error is not known:
                    raise type(self._error)(*self._error.args)
                if self._closing:
                    raise shutdown_error()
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
        catalog = generation.catalog
        self._cold.finish_write_back()  # an earlier attempt may have failed after its commit
        if self._cold.written.position < catalog.position:
            self._store(generation)
        self.counters["write_backs"] += 1
        self._changed.add(catalog, generation.id_files)
        self._log.trim(catalog.position)
        with self._condition:
            self.written = catalog
            self._pending = self._error = None
            self._condition.notify_all()

    def _store(self, generation: _Generation) -> None:
        catalog, hot = generation.catalog, generation.rows
        changes: dict[int, tuple[Ids, Ids]] = {}
        by_model: dict[str, list[SortedRun]] = {
            name: []
            for name, model in catalog.models.items()
            if model.tables and model.changed > self.position
        }
        for space_id in sorted(hot.index):
            if table := catalog.tables.get(space_id & ~1):
                ids, offsets = hot.index[space_id].items()
                order = np.argsort(ids)
                ids, offsets = ids[order], offsets[order]
                if space_id == table.id:
                    changes[table.id] = (ids, hot.positions(offsets))
                if len(ids):
                    space = table.rows if space_id == table.id else table.raw_index
                    run, entry = SortedRun(space, ids, offsets), table.entry
                    is_sent = entry.loading or entry.loaded > self.position
                    by_model.setdefault(entry.model, []).extend(
                        by_sender(hot, run) if is_sent else [run]
                    )
        self._too_busy &= set(catalog.models)
        files = {name: self._files(name, hot, runs) for name, runs in by_model.items()}
        with self._cold.drafted(catalog.checkpoint(), files) as draft:
            size = sum(path.stat().st_size for path in draft.iterdir())
            generation.id_files.update(self._changed.write(catalog, changes))
            self._live.cold_position = catalog.position
            self._cold.install(draft)
        self.counters["write_back_bytes"] += size

    def _files(self, model: str, hot: HotRows, runs: list[SortedRun]) -> ModelFiles:
        cold = self._cold
        split = partial(
            split_off_free, runs, cold.least_bulk_bytes, partial(cold.last_taken, model)
        )
        bulk, rest = split()
        in_bulk = sum(run.size for run in bulk) > sum(run.size for run in rest)
        cold.tune(model, in_bulk=in_bulk)
        if bulk and cold.has_compaction_due(model):
            # RocksDB would keep each of those files above the compaction, to be rewritten.
            bulk, rest = split() if in_bulk and self._await_short_compaction(model) else ([], runs)
        else:
            self._too_busy.discard(model)
        return ModelFiles(_blocks(hot, cold, rest), [_blocks(hot, cold, [run]) for run in bulk])

    def _await_short_compaction(self, model: str) -> bool:
        """Let a short compaction end. False for a long one, which is not waited for again."""
        for _ in range(0 if model in self._too_busy else int(_BULK_WAIT_SECONDS / _POLL_SECONDS)):
            if not self._pause(_POLL_SECONDS):
                return False
            self.counters["compaction_stall_seconds"] += _POLL_SECONDS
            if not self._cold.has_compaction_due(model):
                return True
        self._too_busy.add(model)
        return False


def _blocks(hot: HotRows, cold: ColdStore, runs: list[SortedRun]) -> Iterator[Block]:
    for space, ids, offsets in runs:
        step = max(_BLOCK_BYTES // space.layout.size, 1)
        for start in range(0, len(ids), step):
            some_ids, some_offsets = ids[start : start + step], offsets[start : start + step]
            gone = is_deleted(some_offsets)
            records = space.decode(hot.arena, some_offsets[~gone])
            if len(hot.sliced):
                cold.fill_unread(space, some_ids[~gone], records)
            yield Block(space.id, some_ids[~gone], records, some_ids[gone])
