"""One RocksDB, with one key a row. It holds the rows of one model, live or in a snapshot.

No row goes through RocksDB's own log or memtable: sorted files are ingested whole. So each byte is
written once before compaction, and no write stall can freeze the process.
"""

import contextlib
import logging
import resource
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import rocksdict

from ps_core import keys
from ps_core.arrays import MIN_ID, NO_IDS, Array, Ids, Mask
from ps_core.errors import CorruptionError
from ps_server.engine import sst_writer
from ps_server.engine.errors import damage_error, storage_error
from ps_server.state.records import Records, Space
from ps_server.v1 import store_pb2

logger = logging.getLogger(__name__)

_Items = Iterator[tuple[Any, Any]]
Span = tuple[bytes, bytes]
"""The keys from the first up to, and without, the second."""

POSITION_KEY = keys.row_key(0, MIN_ID)
"""Holds a `Checkpoint` with the position of the last write-back that reached this RocksDB."""

PAGE_SECONDS = 1.0
"""A page ends early once it has taken this long, as it may among deleted rows."""
_KEYS_PER_TURN = 1024
_READ_BYTES = 128 << 10
_MAX_SKIPPED = 8192
"""rocksdict holds the GIL while RocksDB steps over deleted keys, at about 4 million a second."""
_BASE_LEVEL_FILES = 48
"""The level below the write-backs may hold from a tenth of this many to all. One that is smaller
than what a compaction brings only passes it on, and so has every row written once more."""
_LAST_LEVEL = 6
_COMPACT_AT_FILES = 8
_COMPACT_AT_FILES_IN_BULK = 24
"""A file that arrives during a compaction cannot go below it, so a full send has few of those."""
_SMALL_FILE = 1 / 3
"""A file counts as small if it is under this part of a full write-back."""
_GATHERED_SHARE = 1 / 4
"""Small files are merged above the last level, until they come to this part of it."""
_OPEN_TABLE_FILES = 512
_OTHER_OPEN_FILES = 6
"""A RocksDB also keeps its folder, lock, manifest and logs open."""
_OPEN_DATABASES = 256
_MAX_OPEN_FILES = 1 << 15
_DAMAGE = ("Corruption", "No such file", "NotFound")
GAUGES = {
    "rocksdb_bytes": "rocksdb.total-sst-files-size",
    "rocksdb_keys": "rocksdb.estimate-num-keys",
    "rocksdb_level0_files": "rocksdb.num-files-at-level0",
    "rocksdb_pending_compaction_bytes": "rocksdb.estimate-pending-compaction-bytes",
    "rocksdb_running_compactions": "rocksdb.num-running-compactions",
    "rocksdb_background_errors": "rocksdb.background-errors",
}


@dataclass(frozen=True)
class Page:
    """All the records of a space in some range of ids, ascending."""

    ids: Ids
    records: Records
    next: int | None
    """Where the next page starts, unless this one reached the end of the range asked for."""


class TableFile(NamedTuple):
    name: str
    level: int
    size: int
    first_key: bytes
    last_key: bytes


class _TooManyDeletedError(Exception):
    pass


def table_span(table: int) -> Span:
    """The keys of a table's rows and of its raw-id index."""
    return keys.row_key(table, MIN_ID), keys.row_key(table + 2, MIN_ID)


def _file_allowance() -> int:
    """How many files the live models may keep open together, and as many again the snapshots."""
    return min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4, _MAX_OPEN_FILES)


def _base_level_bytes(file_bytes: int) -> int:
    return max(_BASE_LEVEL_FILES * file_bytes, 1 << 30)


def database_options(cache_bytes: int, file_bytes: int = 0) -> rocksdict.Options:
    """RocksDBs opened with these share one block cache. `file_bytes` is a write-back's size."""
    options = sst_writer.rocksdb_options(rocksdict.Cache(cache_bytes))
    options.create_if_missing(True)
    options.set_max_open_files(min(_OPEN_TABLE_FILES, _file_allowance()))
    options.set_max_file_opening_threads(1)
    options.set_keep_log_file_num(2)
    options.set_max_log_file_size(1 << 20)
    options.set_stats_dump_period_sec(0)
    options.set_stats_persist_period_sec(0)
    options.set_max_manifest_file_size(4 << 20)  # each snapshot has a copy
    options.set_manifest_preallocation_size(0)
    options.set_target_file_size_base(256 << 20)
    options.set_max_bytes_for_level_base(_base_level_bytes(file_bytes))
    options.set_level_compaction_dynamic_level_bytes(True)
    options.set_level_zero_file_num_compaction_trigger(_COMPACT_AT_FILES)
    options.set_level_zero_slowdown_writes_trigger(1 << 20)  # the committer holds writers back
    options.set_level_zero_stop_writes_trigger(1 << 20)
    options.set_soft_pending_compaction_bytes_limit(0)
    options.set_hard_pending_compaction_bytes_limit(0)
    options.set_max_subcompactions(2)  # while writers wait for it, their core is free too
    options.set_bytes_per_sync(4 << 20)
    environment = rocksdict.Env()  # whose threads are those of the whole process
    # A RocksDB compacts on one thread at a time, so one large model holds up no other.
    environment.set_low_priority_background_threads(2)
    environment.lower_thread_pool_cpu_priority()
    options.set_env(environment)
    return options


def _scan_options(space: int, last: int) -> rocksdict.ReadOptions:
    """Keep the options alive while an iterator is in use, because it points at their bound."""
    options = rocksdict.ReadOptions()
    options.set_iterate_upper_bound(keys.row_key(space, last) + b"\0")
    options.set_max_skippable_internal_keys(_MAX_SKIPPED)
    options.fill_cache(False)  # type: ignore[call-arg]  # it is left to lookups
    options.set_readahead_size(_READ_BYTES)
    return options


def _take(items: _Items, limit: int) -> list[bytes]:
    """Some keys, each followed by its value."""
    pairs: list[bytes] = []
    for pair in islice(items, min(limit, _KEYS_PER_TURN)):  # a loop in C would never yield the GIL
        pairs += pair
    return pairs


class ColdRows:
    """Thread-safe. Opening it for writing creates it if it is absent."""

    def __init__(
        self,
        path: Path,
        options: rocksdict.Options,
        *,
        read_only: bool = False,
        damaged: Callable[[object], CorruptionError] = damage_error,
    ) -> None:
        """`damaged` makes the error for a damaged or missing file."""
        self._path = path
        self._damaged = damaged
        access = rocksdict.AccessType
        with self._translated():
            self._db = rocksdict.Rdict(
                str(path),
                options,
                {"default": options},  # or rocksdict would take the options of the last run
                access.read_only(False) if read_only else access.read_write(),
            )
        self._tuned = (_COMPACT_AT_FILES, 0)
        """The trigger of compactions, and the size of the base level if it gathers small files."""
        self.share = self._measure_share()
        """This RocksDB's part, from 0 to 1, of the bounds on open RocksDBs and open files."""

    def _measure_share(self) -> float:
        files = min(len(list(self._path.glob("*.sst"))), _OPEN_TABLE_FILES) + _OTHER_OPEN_FILES
        return max(1 / _OPEN_DATABASES, files / _file_allowance())

    @contextlib.contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if type(error) is not Exception:  # the one class that rocksdict raises
                raise
            if "Too many internal keys skipped" in str(error):
                raise _TooManyDeletedError from None
            if any(sign in str(error) for sign in _DAMAGE):
                raise self._damaged(error) from None
            raise storage_error(error) from None

    def load_checkpoint(self) -> store_pb2.Checkpoint:
        """What `POSITION_KEY` holds. In formats 1 and 2, that includes the catalog."""
        with self._translated():
            return store_pb2.Checkpoint.FromString(self._db.get(POSITION_KEY) or b"")

    def check_position(self, earliest: int, latest: int) -> None:
        """Raise unless the rows go with a catalog. RocksDB accepts a manifest that is truncated."""
        position = self.load_checkpoint().position
        if not earliest <= position <= latest:
            raise self._damaged(
                f"the rows in {str(self._path.resolve())!r} are those of log record {position}, "
                f"and the catalog is that of record {latest}"
            )

    def values(self, spaces: int | Array, ids: Ids) -> tuple[Mask, list[bytes]]:
        """Which ids are here, and their stored values. Give one space for all, or one for each."""
        with self._translated():
            values = self._db.get(list(keys.row_keys(spaces, ids))) or []
        return np.fromiter(map(bool, values), bool, len(ids)), list(filter(None, values))

    def page(
        self, space: Space, first: int, last: int, limit: int, seconds: float = PAGE_SECONDS
    ) -> Page:
        """RocksDB gives up on a long run of deleted keys, so those are crossed in short ranges."""
        ids, records = [NO_IDS], [space.layout.blank(0)]
        began, width, deadline = first, last - first, time.monotonic() + seconds

        def is_enough() -> bool:
            return not limit or (first > began and time.monotonic() > deadline)

        while first <= last and not is_enough():
            end, width = min(first + width, last), 2 * width + 1
            options = _scan_options(space.id, end)
            try:
                items = self._items(keys.row_key(space.id, first), options)
            except _TooManyDeletedError:
                width = (end - first) // 4
                continue
            if items is None:
                first = end + 1
            while items and not is_enough() and (pairs := _take(items, limit)):
                ids.append(keys.ids_of(pairs[::2]))
                records.append(space.decode_values(pairs[1::2]))
                first, limit = int(ids[-1][-1]) + 1, limit - len(ids[-1])
        return Page(np.concatenate(ids), np.concatenate(records), first if first <= last else None)

    def _items(self, start: bytes, options: rocksdict.ReadOptions) -> _Items | None:
        """The items from `start` on, or None. An error ends them silently; the next call raises."""
        with self._translated():
            cursor = self._db.iter(options)
            cursor.seek(start)
            cursor.status()
            return self._db.items(from_key=start, read_opt=options) if cursor.valid() else None

    def scan(self, span: Span) -> Iterator[tuple[bytes, bytes]]:
        """The keys and values as they are stored. It may hold the GIL for long."""
        (start, stop), options = span, rocksdict.ReadOptions()
        options.set_iterate_upper_bound(stop)
        options.set_readahead_size(_READ_BYTES)
        while start < stop and (items := self._items(start, options)):
            for item in items:
                yield item
            start = item[0] + b"\0"

    def ingest(self, table_files: Iterable[Path]) -> None:
        """Move these files in, all or none. Their keys must not overlap."""
        options = rocksdict.IngestExternalFileOptions()
        options.set_move_files(True)
        with self._translated():
            self._db.ingest_external_file(list(map(str, table_files)), options)
        self.share = self._measure_share()

    def last_taken(self, space: int, last: int) -> int | None:
        """The highest id up to `last` that has a row, or that a file of the last level spans."""
        first_key, key = keys.row_key(space, MIN_ID), keys.row_key(space, last)
        files = (f for f in self.table_files() if f.level == _LAST_LEVEL and f.first_key <= key)
        taken = min(max((file.last_key for file in files), default=b""), key)
        if taken < key:
            options = rocksdict.ReadOptions()
            options.set_max_skippable_internal_keys(_MAX_SKIPPED)
            try:
                with self._translated():
                    cursor = self._db.iter(options)
                    cursor.seek_for_prev(key)
                    cursor.status()
                    taken = max(taken, cursor.key() if cursor.valid() else b"")
            except _TooManyDeletedError:
                return last
        return int(keys.ids_of([taken])[0]) if taken >= first_key else None

    def tune(self, file_bytes: int, *, in_bulk: bool) -> None:
        """Suit compaction to the files that are coming. `file_bytes` is a full write-back's size.

        Large files are best merged straight into the last level. Small ones, such as the fresh rows
        beside a full send or between two snapshots, would have all of it rewritten for little.
        """
        files, (_, gathered) = self.table_files(), self._tuned
        waiting = [file.size for file in files if not file.level]
        stored = sum(file.size for file in files if file.level == _LAST_LEVEL)
        if stored < 2 * file_bytes or sum(waiting) > _SMALL_FILE * file_bytes * len(waiting):
            gathered = 0
        elif (waiting or gathered) and not 0.8 < gathered / (_GATHERED_SHARE * stored) < 1.25:
            gathered = int(_GATHERED_SHARE * stored)
        trigger = _COMPACT_AT_FILES_IN_BULK if in_bulk else _COMPACT_AT_FILES
        if (trigger, gathered) != self._tuned:  # RocksDB writes and syncs a file for each change
            most = _base_level_bytes(file_bytes)
            options = {
                "level0_file_num_compaction_trigger": str(trigger),
                "max_bytes_for_level_base": str(min(gathered or most, most)),
            }
            with self._translated():
                self._db.set_options(options)
            self._tuned = (trigger, gathered)

    def table_files(self) -> list[TableFile]:
        with self._translated():
            files = self._db.live_files()
        return [
            TableFile(f["name"].lstrip("/"), f["level"], f["size"], f["start_key"], f["end_key"])
            for f in files
        ]

    def tables(self) -> set[int]:
        """The id of every table that has rows here. It may hold the GIL for long."""
        found, space = set[int](), 0
        with self._translated():
            while True:
                cursor = self._db.iter()
                cursor.seek(keys.row_key(space + 1, MIN_ID))
                if not cursor.valid():
                    cursor.status()
                    return found
                space = int.from_bytes(cursor.key()[:8], "big") | 1
                found.add(space - 1)

    def delete(self, spans: Iterable[Span]) -> None:
        """Delete these keys. That reaches the disk with the next `flush` or compaction."""
        write = rocksdict.WriteOptions()
        write.disable_wal = True  # type: ignore[method-assign,assignment]
        with self._translated():
            for first, stop in spans:
                self._db.delete_range(first, stop, write)

    def flush(self) -> None:
        with self._translated():
            self._db.flush()

    def free(self, tables: Iterable[int]) -> None:
        """Delete these tables' rows, and compact the files that hold them."""
        compact = rocksdict.CompactOptions()
        compact.set_exclusive_manual_compaction(False)
        spans = sorted(map(table_span, tables))
        errors = self._property(GAUGES["rocksdb_background_errors"])
        self.delete(spans)
        with self._translated():
            for first, stop in spans:
                self._db.compact_range(first, stop, compact)  # which reports no failure itself
        if self._property(GAUGES["rocksdb_background_errors"]) > errors:
            raise storage_error("RocksDB cannot compact its files")

    def stop_compacting(self) -> None:
        self._db.cancel_all_background(False)

    def checkpoint(self, path: Path) -> None:
        with self._translated():
            rocksdict.Checkpoint(self._db).create_checkpoint(str(path))

    def uncompacted_files(self) -> int:
        """The number of files in level 0, each of which a lookup may have to read."""
        return self._property(GAUGES["rocksdb_level0_files"])

    def is_compacting(self) -> bool:
        return bool(self._property(GAUGES["rocksdb_running_compactions"]))

    def has_compaction_due(self) -> bool:
        """True if a compaction is running, or is about to."""
        return self.is_compacting() or bool(self._property("rocksdb.compaction-pending"))

    def gauges(self) -> dict[str, float]:
        return {name: self._property(key) for name, key in GAUGES.items()}

    def _property(self, key: str) -> int:
        return int(self._db.property_value(key) or 0)

    def close(self) -> None:
        try:
            self._db.close()
        except Exception as error:  # RocksDB repeats an earlier error; nothing is unwritten
            if not str(error).startswith("Shutdown in progress"):  # from `stop_compacting`
                logger.error("RocksDB closed with an error: %s", error)
