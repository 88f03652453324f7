"""Rows on the SSD: RocksDB, one key a row.

Nothing goes through RocksDB's own log or memtable. A write-back is one sorted file, holding rows
and the catalog, which is ingested atomically. RocksDB thus always holds the exact state after some
log record, each byte is written once before compaction, and no write stall can freeze the process.
"""

import contextlib
import logging
import subprocess
import sys
import time
import uuid
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import rocksdict

from ps_core import keys
from ps_core.arrays import MIN_ID, NO_IDS, Array, Ids, Mask
from ps_core.errors import CorruptionError, ExhaustedError, PSError
from ps_core.files import sync_path
from ps_server.engine import sst_writer
from ps_server.state.records import Block, Records, Space
from ps_server.v1 import store_pb2

logger = logging.getLogger(__name__)

_Items = Iterator[tuple[Any, Any]]

PAGE_SECONDS = 1.0
"""A page ends early once it has taken this long, as it may among deleted rows."""
_KEYS_PER_TURN = 1024
_READ_BYTES = 128 << 10
_MAX_SKIPPED = 8192
"""rocksdict holds the GIL while RocksDB steps over deleted keys, at about 4 million a second."""
_BASE_LEVEL_FILES = 48
"""The level below the write-backs may hold from a tenth of this many to all. One that is smaller
than what a compaction brings only passes it on, and so has every row written once more."""
_CHECKPOINT_KEY = keys.row_key(0, MIN_ID)
_PROPERTIES = {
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


def storage_error(cause: object) -> PSError:
    """Name the error for what RocksDB or the system said."""
    if "Corruption" in str(cause):
        return CorruptionError(
            f"a data file is damaged ({cause}); restore a backup, or empty the data directory and "
            "let trainers send their tables again"
        )
    return ExhaustedError(
        f"the server's disk failed or is full ({cause}); free some space, "
        "and restart the server if this lasts"
    )


class _TooManyDeletedError(Exception):
    pass


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if type(error) is not Exception:  # the one class that rocksdict raises
            raise
        if "Too many internal keys skipped" in str(error):
            raise _TooManyDeletedError from None
        raise storage_error(error) from None


def _scan_options(space: int, last: int) -> rocksdict.ReadOptions:
    """Keep them while an iterator is in use: it points at their bound."""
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


def written_position(path: Path) -> int:
    """The last log record whose rows are in this folder, found without changing it."""
    if not (path / "CURRENT").exists():
        return 0
    with contextlib.closing(ColdRows(path, 1 << 20, read_only=True)) as rows:
        return rows.load_checkpoint().position


class ColdRows:
    """Thread-safe."""

    def __init__(
        self, path: Path, cache_bytes: int, file_bytes: int = 0, *, read_only: bool = False
    ) -> None:
        """`file_bytes` is the size of a write-back."""
        options = sst_writer.rocksdb_options(rocksdict.Cache(cache_bytes))
        options.create_if_missing(not read_only)
        options.set_max_open_files(512)
        options.set_keep_log_file_num(4)
        options.set_max_log_file_size(4 << 20)
        options.set_max_manifest_file_size(16 << 20)
        options.set_target_file_size_base(256 << 20)
        options.set_max_bytes_for_level_base(max(_BASE_LEVEL_FILES * file_bytes, 1 << 30))
        options.set_level_compaction_dynamic_level_bytes(True)
        options.set_level_zero_file_num_compaction_trigger(8)
        options.set_level_zero_slowdown_writes_trigger(1 << 20)  # the committer holds writers back
        options.set_level_zero_stop_writes_trigger(1 << 20)
        options.set_soft_pending_compaction_bytes_limit(0)
        options.set_hard_pending_compaction_bytes_limit(0)
        options.set_max_subcompactions(2)  # while writers wait for it, their core is free too
        options.set_bytes_per_sync(4 << 20)
        environment = rocksdict.Env()
        environment.lower_thread_pool_cpu_priority()
        options.set_env(environment)
        access = rocksdict.AccessType
        with _translated():
            self._db = rocksdict.Rdict(
                str(path),
                options,
                {"default": options},  # or rocksdict would take the options of the last run
                access.read_only(False) if read_only else access.read_write(),
            )

    def load_checkpoint(self) -> store_pb2.Checkpoint:
        """The catalog as of the last log record whose rows are here."""
        with _translated():
            return store_pb2.Checkpoint.FromString(self._db.get(_CHECKPOINT_KEY) or b"")

    def lookup(self, space: Space, ids: Ids) -> tuple[Mask, Records]:
        """Which ids are here, and the records of those."""
        found, values = self.values(space.id, ids)
        return found, space.decode_values(values)

    def values(self, spaces: int | Array, ids: Ids) -> tuple[Mask, list[bytes]]:
        """The same, as stored, with one space for all ids or one for each."""
        with _translated():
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
        """None if there are none. They end silently at an error, which the next call raises."""
        with _translated():
            cursor = self._db.iter(options)
            cursor.seek(start)
            cursor.status()
            return self._db.items(from_key=start, read_opt=options) if cursor.valid() else None

    @contextlib.contextmanager
    def built(
        self, blocks: Iterable[Block], scratch: Path, checkpoint: store_pb2.Checkpoint | None = None
    ) -> Iterator[Path]:
        """A table file of some blocks, which come in key order and hold at least one row."""
        path = scratch / f"{uuid.uuid4().hex}.sst"
        try:
            _build_table(path, _frames(blocks, checkpoint))
            # rocksdict holds the GIL through its own syncs, which are quick once this is done.
            sync_path(scratch)
            yield path
        finally:
            path.unlink(missing_ok=True)

    def ingest(self, table_file: Path) -> None:
        """Store all of it or none."""
        options = rocksdict.IngestExternalFileOptions()
        options.set_move_files(True)
        with _translated():
            self._db.ingest_external_file([str(table_file)], options)

    def tables(self) -> set[int]:
        """The id of every table that has rows here. It may hold the GIL for long."""
        found, space = set[int](), 0
        with _translated():
            while True:
                cursor = self._db.iter()
                cursor.seek(keys.row_key(space + 1, MIN_ID))
                if not cursor.valid():
                    cursor.status()
                    return found
                space = int.from_bytes(cursor.key()[:8], "big") | 1
                found.add(space - 1)

    def free(self, tables: Collection[int]) -> None:
        """Delete these tables' rows, and compact the files that hold them."""
        write = rocksdict.WriteOptions()
        write.disable_wal = True  # type: ignore[method-assign,assignment]
        compact = rocksdict.CompactOptions()
        compact.set_exclusive_manual_compaction(False)
        spans = [(keys.row_key(table, MIN_ID), keys.row_key(table + 2, MIN_ID)) for table in tables]
        errors = self._property(_PROPERTIES["rocksdb_background_errors"])
        with _translated():
            for first, stop in spans:
                self._db.delete_range(first, stop, write)
            for first, stop in sorted(spans):
                self._db.compact_range(first, stop, compact)  # which reports no failure itself
        if self._property(_PROPERTIES["rocksdb_background_errors"]) > errors:
            raise storage_error("RocksDB cannot compact its files")

    def stop_compacting(self) -> None:
        self._db.cancel_all_background(False)

    def checkpoint(self, path: Path) -> None:
        with _translated():
            rocksdict.Checkpoint(self._db).create_checkpoint(str(path))

    def uncompacted_files(self) -> int:
        """A lookup may have to ask each of them."""
        return self._property(_PROPERTIES["rocksdb_level0_files"])

    def gauges(self) -> dict[str, float]:
        return {name: self._property(key) for name, key in _PROPERTIES.items()}

    def _property(self, key: str) -> int:
        return int(self._db.property_value(key) or 0)

    def close(self) -> None:
        try:
            self._db.close()
        except Exception as error:  # an earlier one, which RocksDB repeats; nothing is unwritten
            if not str(error).startswith("Shutdown in progress"):  # from `stop_compacting`
                logger.error("RocksDB closed with an error: %s", error)


_Frame = tuple[bytes, bytes | memoryview, bytes | memoryview]


def _frames(blocks: Iterable[Block], checkpoint: store_pb2.Checkpoint | None) -> Iterator[_Frame]:
    if checkpoint is not None:
        value = checkpoint.SerializeToString()
        yield sst_writer.FRAME.pack(1, len(value)), _CHECKPOINT_KEY, value
    for block in blocks:
        ids, records = block.ids, block.records
        if len(block.deleted):
            ids = np.concatenate((ids, block.deleted))
            order = np.argsort(ids)
            tombstones = np.full((len(block.deleted), records.shape[1]), 0xFF, np.uint8)
            ids, records = ids[order], np.concatenate((records, tombstones))[order]
        if len(ids):
            head = sst_writer.FRAME.pack(*records.shape)
            yield head, keys.key_array(block.space, ids).data, records.data


def _build_table(path: Path, frames: Iterator[_Frame]) -> None:
    # In a process group of its own, so that a Ctrl-C meant for the server lets it finish. Not in
    # a session: Linux shares the CPU evenly between those, whatever their processes' niceness.
    with subprocess.Popen(
        [sys.executable, "-P", sst_writer.__file__, str(path)],
        stdin=subprocess.PIPE,
        stderr=subprocess.PIPE,
        process_group=0,
        pipesize=1 << 20,
    ) as builder:
        assert builder.stdin
        with contextlib.suppress(BrokenPipeError):  # its exit status tells more
            for frame in frames:
                builder.stdin.writelines(frame)
            builder.stdin.write(sst_writer.FRAME.pack(0, 0))
        _, complaint = builder.communicate()
    if builder.returncode:
        raise storage_error(complaint.decode().strip() or f"exit status {builder.returncode}")
