"""The store: log first, hot rows next, RocksDB in the background.

Locks, in the order taken: `writing` admits one thread at a time to decide and log a commit. `lock`
guards the catalog and the rows in memory, and is never held across I/O, so readers do not wait for
the disk. The catalog changes only under both, and may be read under either.
"""

import logging
import secrets
import shutil
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from ps_core.arrays import NO_IDS, Ids, Mask, last_of_each
from ps_core.errors import PSError, UnavailableError
from ps_core.id_map import ABSENT
from ps_server.engine.cold import ColdRows, Page, storage_error
from ps_server.engine.directory import DataDirectory
from ps_server.engine.hot import DELETED, HotRows
from ps_server.engine.log import ChangeLog
from ps_server.state.commit import Commit
from ps_server.state.records import Block, Records, Space
from ps_server.v1 import store_pb2

logger = logging.getLogger(__name__)

_MAX_EPOCHS = 256
_POLL_SECONDS = 0.05
_STUCK_SECONDS = 5
_BLOCK_BYTES = 1 << 18
_SLOW_AT_FILES = 20
_STOP_AT_FILES = 28
_SLOWED_BYTES_PER_SECOND = 128 << 20
_MAX_PAUSE_SECONDS = 2


@dataclass(frozen=True)
class StoreOptions:
    cache_bytes: int = 1 << 30
    log_bytes: int = 1 << 30
    sync: bool = False
    discard_damaged_log: bool = False


@dataclass(frozen=True)
class _WriteBack:
    checkpoint: store_pb2.Checkpoint
    spaces: list[Space]


class Store:
    def __init__(self, directory: DataDirectory, options: StoreOptions) -> None:
        self.directory = directory
        self.writing = threading.RLock()
        self.lock = threading.Condition()
        """Notified after each commit and each write-back."""
        self.counters: defaultdict[str, float] = defaultdict(float)
        self.staged: set[int] = set()
        """Spaces that a rollback is filling, and that are not yet in the catalog."""

        shutil.rmtree(directory.scratch, ignore_errors=True)
        directory.scratch.mkdir(exist_ok=True)
        self.cold = ColdRows(directory.rows, options.cache_bytes // 8)
        self.position, self.catalog = self.cold.load_catalog()
        """The last log record that readers can see."""
        self._written_back = self.position
        self.log = ChangeLog(
            directory.log, directory.identity.int >> 96, options.log_bytes, durable=options.sync
        )
        # The log must hold both generations, so they are kept within its retention too.
        generation = min(options.cache_bytes * 3 // 8, options.log_bytes // 2)
        self._active = HotRows(generation)
        self._previous = HotRows(generation)  # is written back, then serves reads until reused
        self._read_cache = HotRows(options.cache_bytes // 8)
        self._rotations = 0
        self._write_back: _WriteBack | None = None
        self._write_back_error: PSError | None = None
        self._epoch: int | None = secrets.randbits(63) + 1
        self._recovered = False
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._write_back_forever, name="write-back")
        self._thread.start()
        try:
            for payload in self.log.replay(
                self.position, discard_damage=options.discard_damaged_log
            ):
                commit = Commit.decode(payload)
                self._make_room(commit.cost)
                self._publish(commit, commit.cost)
        except BaseException:
            self.close()
            raise
        self._recovered = True

    # Writing. The caller holds `writing`.

    def commit(self, commit: Commit) -> None:
        """Log a commit and show it to readers. If this raises, nothing has changed."""
        if self._epoch:
            # A new life starts a new history, which may part from the one that a cursor has seen.
            commit.stored.epochs.add(id=self._epoch, start=self.position + 1)
            epochs = sorted(self.catalog.epochs.values(), key=lambda epoch: epoch.start)
            commit.removed.epochs.extend(epochs[:-_MAX_EPOCHS])
        cost = commit.cost
        self._pace(cost)
        self._make_room(cost)
        parts = commit.encode()
        try:
            self.log.append(parts)
        except OSError as error:
            raise storage_error(error) from None
        self._epoch = None
        self._publish(commit, cost)
        self.counters["log_written_bytes"] += sum(map(len, parts))

    def sync(self) -> None:
        """Call before acknowledging, and without `writing`, so that writers share a sync."""
        try:
            self.log.sync()
        except OSError as error:
            raise storage_error(error) from None

    def _publish(self, commit: Commit, cost: int) -> None:
        with self.lock:
            self.catalog.apply(commit.removed, commit.stored)
            self._active.add(commit.blocks, cost)
            self._read_cache.forget(commit.blocks)
            self.position += 1
            self.lock.notify_all()

    def _pace(self, cost: int) -> None:
        """Halve the rate with each file that compaction is behind, so that writers seldom stop.

        One compaction can take minutes, and a writer takes ten silent seconds for a dead server.
        """
        excess = self.cold.uncompacted_files() - _SLOW_AT_FILES
        if excess >= 0:
            rate = _SLOWED_BYTES_PER_SECOND >> min(excess, _STOP_AT_FILES - _SLOW_AT_FILES)
            pause = min(cost / rate, _MAX_PAUSE_SECONDS)
            self.counters["write_stall_seconds"] += pause
            self._closing.wait(pause)

    def _make_room(self, cost: int) -> None:
        if not self._active.has_room(cost):
            started = time.monotonic()
            self._await_write_back(self._pending_position())
            self.counters["write_stall_seconds"] += time.monotonic() - started
            self._rotate()

    def _rotate(self) -> None:
        checkpoint = store_pb2.Checkpoint(position=self.position, entries=self.catalog.entries())
        spaces = [
            s for table in self.catalog.tables.values() for s in (table.rows, table.raw_index)
        ]
        with self.lock:
            self._previous.clear()
            self._active, self._previous = self._previous, self._active
            self._rotations += 1
            self._write_back = _WriteBack(checkpoint, sorted(spaces, key=lambda space: space.id))
            self.lock.notify_all()

    def write_back_all(self) -> None:
        """Return once RocksDB holds every commit so far. Call without `writing`."""
        with self.lock:
            position = self.position
            self._write_back_error = None  # its cause may be gone, so wait for the next attempt
        while self._written_back < position:
            self._await_write_back(self._pending_position())
            with self.writing:
                if self._write_back is None and self._written_back < position:
                    self._rotate()

    def _pending_position(self) -> int:
        pending = self._write_back
        return pending.checkpoint.position if pending else 0

    def _await_write_back(self, position: int) -> None:
        with self.lock:
            while self._written_back < position:
                if self._write_back_error:
                    raise type(self._write_back_error)(*self._write_back_error.args)
                if self._closing.is_set():
                    raise UnavailableError("the server is shutting down")
                self.lock.wait()

    # Write-back, on its own thread. `_previous` does not change while `_write_back` is set.

    def _write_back_forever(self) -> None:
        while True:
            with self.lock:
                self.lock.wait_for(lambda: self._write_back or self._closing.is_set())
                job = self._write_back
            if job is None or self._closing.is_set():
                return
            try:
                if self._await_compaction():
                    self._write(job)
            except Exception as error:
                failure = error if isinstance(error, PSError) else storage_error(error)
                logger.error("write-back failed and will be tried again: %s", failure)
                self.counters["write_back_errors"] += 1
                with self.lock:
                    self._write_back_error = failure
                    self.lock.notify_all()
                self._closing.wait(1)

    def _await_compaction(self) -> bool:
        """False if the store is closing. Raises if compaction is not going to catch up."""
        errors, idle_seconds = self.cold.gauges()["rocksdb_background_errors"], 0.0
        while self.cold.uncompacted_files() >= _STOP_AT_FILES:
            if self._closing.wait(_POLL_SECONDS):
                return False
            self.counters["compaction_stall_seconds"] += _POLL_SECONDS
            gauges = self.cold.gauges()
            idle_seconds = (
                0 if gauges["rocksdb_running_compactions"] else idle_seconds + _POLL_SECONDS
            )
            if gauges["rocksdb_background_errors"] > errors or idle_seconds > _STUCK_SECONDS:
                raise storage_error("RocksDB cannot compact its files")
        return True

    def _write(self, job: _WriteBack) -> None:
        blocks = (block for space in job.spaces for block in self._sorted_blocks(space))
        written = self.cold.ingest(blocks, self.directory.scratch, job.checkpoint)
        self.counters["write_backs"] += 1
        self.counters["write_back_bytes"] += written
        self.log.trim(job.checkpoint.position)
        if self._recovered:  # until then, a rollback's rows may be waiting for their log record
            self._free_dropped_spaces(job)
        with self.lock:
            self._written_back = job.checkpoint.position
            self._write_back = self._write_back_error = None
            self.lock.notify_all()

    def _free_dropped_spaces(self, job: _WriteBack) -> None:
        # In this order, a space that a rollback is filling is in one of the sets that we keep.
        present = self.cold.spaces()
        with self.lock:
            kept = {*self.staged, *self.catalog.tables, *(space.id for space in job.spaces)}
        self.cold.remove_spaces([space for space in present if space & ~1 not in kept])

    def _sorted_blocks(self, space: Space) -> Iterator[Block]:
        if space.id not in self._previous.index:
            return
        ids, offsets = self._previous.index[space.id].items()
        order = np.argsort(ids)
        step = max(_BLOCK_BYTES // space.layout.size, 1)
        for start in range(0, len(ids), step):
            chosen = order[start : start + step]
            gone = offsets[chosen] == DELETED
            records = space.decode(self._previous.arena, offsets[chosen[~gone]])
            yield Block(space.id, ids[chosen[~gone]], records, ids[chosen[gone]])

    # Reading, from any thread.

    def lookup(self, space: Space, ids: Ids) -> Records:
        """A record for each id, blank where there is none."""
        parts = []
        waiting = np.arange(len(ids))
        with self.lock:
            rotations = self._rotations
            for layer in (self._active, self._previous, self._read_cache):
                if len(waiting) and space.id in layer.index:
                    offsets = layer.offsets(space.id, ids[waiting])
                    here = offsets >= 0
                    parts.append((waiting[here], space.decode(layer.arena, offsets[here])))
                    waiting = waiting[offsets == ABSENT]
            self.counters["cache_hits"] += len(ids) - len(waiting)
            self.counters["cache_misses"] += len(waiting)
        if len(waiting):
            found, records = self.cold.lookup(space, ids[waiting])
            parts.append((waiting[found], records))
            self._remember(space, ids[waiting[found]], records, rotations)
        if parts and len(parts[0][0]) == len(ids):
            return parts[0][1]
        result = space.layout.blank(len(ids))
        for positions, records in parts:
            result[positions] = records
        return result

    def _remember(self, space: Space, ids: Ids, records: Records, rotations: int) -> None:
        with self.lock:
            if rotations != self._rotations:
                return
            current: Mask = self._active.offsets(space.id, ids) == ABSENT  # unless written since
            commit = Commit(blocks=[Block(space.id, ids[current], records[current], NO_IDS)])
            if current.any() and (cost := commit.cost) <= self._read_cache.capacity:
                if not self._read_cache.has_room(cost):
                    self._read_cache.clear()
                self._read_cache.add(commit.blocks, cost)

    def page(self, space: Space, first: int, last: int, limit: int) -> Page:
        """At most `limit` records from `first` on."""
        return self.pin_page(space, first, last, limit)()

    def pin_page(self, space: Space, first: int, last: int, limit: int) -> Callable[[], Page]:
        """Fix a page as of `position`, if the caller holds `lock`. Calling the result reads it."""
        with self.lock:
            view = self.cold.iterator()
            layers = [
                (layer, *layer.between(space.id, first, last, limit))
                for layer in (self._previous, self._active)
            ]
            end = min([last, *(int(ids[-1]) for _, ids, _ in layers if len(ids) == limit)])
            newer = []
            for layer, ids, offsets in layers:
                here, gone = (ids <= end) & (offsets >= 0), (ids <= end) & (offsets == DELETED)
                newer.append((ids[here], space.decode(layer.arena, offsets[here]), ids[gone]))

        def read() -> Page:
            cold = self.cold.page(space, first, end, limit, view)
            stop = end if cold.next is None else cold.next - 1
            parts = [(cold.ids, cold.records, NO_IDS), *newer]
            ids = np.concatenate([ids for part in parts for ids in (part[0], part[2])])
            sizes = [len(ids) for part in parts for ids in (part[0], part[2])]
            is_row = np.repeat([True, False] * len(parts), sizes)
            newest = last_of_each(ids)
            newest = newest[is_row[newest] & (ids[newest] <= stop)]
            if len(newest) > limit:
                newest, stop = newest[:limit], int(ids[newest[limit - 1]])
            records = np.concatenate([part[1] for part in parts])[np.cumsum(is_row)[newest] - 1]
            return Page(ids[newest], records, stop + 1 if stop < last else None)

        return read

    def gauges(self) -> dict[str, float]:
        disk = shutil.disk_usage(self.directory.path)
        return {
            "hot_bytes": self._active.cost + self._previous.cost + self._read_cache.cost,
            "log_bytes": self.log.size,
            "log_position": self.position,
            "write_back_pending": self._write_back is not None,
            "disk_free_bytes": disk.free,
            "disk_total_bytes": disk.total,
            **self.cold.gauges(),
        }

    def stop_waiting(self) -> None:
        """Fail the calls that wait for a write-back, and start no more of them."""
        with self.lock:
            self._closing.set()
            self.lock.notify_all()

    def close(self) -> None:
        """The hot rows need no write-back: the next start reads them from the log."""
        self.stop_waiting()
        self._thread.join()
        try:
            self.log.sync_all()
        finally:
            self.log.close()
            self.cold.close()
