"""Rows on the SSD: RocksDB, one key a row.

Nothing goes through RocksDB's own log or memtable. A write-back is one sorted file, holding rows
and the catalog, which is ingested atomically. RocksDB thus always holds the exact state after some
log record, each byte is written once before compaction, and no write stall can freeze the process.
"""

import contextlib
import logging
import subprocess
import sys
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import rocksdict

from ps_core import keys
from ps_core.arrays import MAX_ID, MIN_ID, NO_IDS, Ids, Mask
from ps_core.errors import CorruptionError, ExhaustedError, PSError
from ps_core.files import sync_path
from ps_server.engine import sst_writer
from ps_server.state.catalog import Catalog
from ps_server.state.records import Block, Records, Space
from ps_server.v1 import store_pb2

logger = logging.getLogger(__name__)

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


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if type(error) is not Exception:  # the one class that rocksdict raises
            raise
        raise storage_error(error) from None


class ColdRows:
    """Thread-safe."""

    def __init__(self, path: Path, cache_bytes: int, *, read_only: bool = False) -> None:
        options = sst_writer.rocksdb_options(rocksdict.Cache(cache_bytes))
        options.create_if_missing(not read_only)
        options.set_max_open_files(512)
        options.set_keep_log_file_num(4)
        options.set_max_log_file_size(4 << 20)
        options.set_max_manifest_file_size(16 << 20)
        options.set_target_file_size_base(256 << 20)
        options.set_max_bytes_for_level_base(2 << 30)
        options.set_level_compaction_dynamic_level_bytes(True)
        options.set_level_zero_file_num_compaction_trigger(8)
        options.set_level_zero_slowdown_writes_trigger(1 << 20)  # the store holds writers back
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

    def load_catalog(self) -> tuple[int, Catalog]:
        """The last log record whose rows are here, and the catalog as of that record."""
        with _translated():
            checkpoint = store_pb2.Checkpoint.FromString(self._db.get(_CHECKPOINT_KEY) or b"")
        catalog = Catalog()
        catalog.apply(store_pb2.Entries(), checkpoint.entries)
        return checkpoint.position, catalog

    def lookup(self, space: Space, ids: Ids) -> tuple[Mask, Records]:
        """Which ids are here, and the records of those."""
        with _translated():
            values = self._db.get(list(keys.row_keys(space.id, ids))) or []
        found = np.fromiter(map(bool, values), bool, len(ids))
        return found, space.decode_values(list(filter(None, values)))

    def iterator(self) -> rocksdict.RdictIter:
        """A view of this moment, for `page`."""
        return self._db.iter()

    def page(
        self, space: Space, first: int, last: int, limit: int, at: rocksdict.RdictIter | None = None
    ) -> Page:
        cursor = self.iterator() if at is None else at
        with _translated():
            ids, values = next(keys.pages(cursor, space.id, first, last, limit), (NO_IDS, []))
        more = len(ids) == limit and ids[-1] < last
        return Page(ids, space.decode_values(values), int(ids[-1]) + 1 if more else None)

    def ingest(
        self, blocks: Iterable[Block], scratch: Path, checkpoint: store_pb2.Checkpoint | None = None
    ) -> int:
        """Store all or none of some blocks, given in key order, and return the bytes written."""
        path = scratch / f"{uuid.uuid4().hex}.sst"
        frames = _frames(blocks, checkpoint)
        first = next(frames, None)
        if first is None:
            return 0
        try:
            _build_table(path, first, frames)
            size = path.stat().st_size
            # rocksdict holds the GIL through its own syncs, which are quick once this is done.
            sync_path(scratch)
            options = rocksdict.IngestExternalFileOptions()
            options.set_move_files(True)
            with _translated():
                self._db.ingest_external_file([str(path)], options)
            return size
        finally:
            path.unlink(missing_ok=True)

    def spaces(self) -> list[int]:
        """Every key space that has rows."""
        found = [0]
        with _translated():
            cursor = self.iterator()
            while True:
                cursor.seek(keys.row_key(found[-1] + 1, MIN_ID))
                if not cursor.valid():
                    cursor.status()
                    return found[1:]
                found.append(int.from_bytes(cursor.key()[:8], "big"))

    def remove_spaces(self, spaces: list[int]) -> None:
        options = rocksdict.WriteOptions()
        # If this is lost, the next write-back finds the spaces again.
        options.disable_wal = True  # type: ignore[method-assign,assignment]
        with _translated():
            for space in spaces:
                end = keys.row_key(space, MAX_ID) + b"\0"
                self._db.delete_range(keys.row_key(space, MIN_ID), end, options)
            if spaces:
                self._db.flush()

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


def _build_table(path: Path, first: _Frame, rest: Iterator[_Frame]) -> None:
    # In a session of its own, so that a Ctrl-C meant for the server lets it finish.
    with subprocess.Popen(
        [sys.executable, "-P", sst_writer.__file__, str(path)],
        stdin=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
        pipesize=1 << 20,
    ) as builder:
        assert builder.stdin
        with contextlib.suppress(BrokenPipeError):  # its exit status tells more
            builder.stdin.writelines(first)
            for frame in rest:
                builder.stdin.writelines(frame)
            builder.stdin.write(sst_writer.FRAME.pack(0, 0))
        _, complaint = builder.communicate()
    if builder.returncode:
        raise storage_error(complaint.decode().strip() or f"exit status {builder.returncode}")
