"""Rows that wait on the disk, in a temporary RocksDB that keeps only each id's newest."""

import contextlib
import multiprocessing.util
import shutil
import tempfile
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import rocksdict

from ps_client.writer.tables import Lane
from ps_core import keys
from ps_core.arrays import MAX_ID, MIN_ID, DType
from ps_core.batch import RowBatch
from ps_core.errors import BacklogFullError


def _record_type(lane: Lane) -> DType:
    schema, width = lane.table.schema, lane.columns[1] - lane.columns[0]
    state = [(f"state.{f.name}", f.dtype, f.shape(0, width)[1:]) for f in schema.state]
    return np.dtype([("step", "i8"), ("raw_id", "i8"), ("row", schema.dtype, (width,)), *state])


def _destroy(db: rocksdict.Rdict, folder: str) -> None:
    with contextlib.suppress(Exception):  # closing flushes rows that nobody wants any more
        db.close()
    shutil.rmtree(folder, ignore_errors=True)


class Spill:
    """Written under the writer's lock, then read by links. It vanishes with its last reference."""

    def __init__(self, parent: str | Path | None) -> None:
        options = rocksdict.Options(raw_mode=True)
        options.set_write_buffer_size(16 << 20)
        options.set_max_write_buffer_number(4)
        options.set_compression_type(rocksdict.DBCompressionType.none())
        # rocksdict would sit out a stall holding the GIL, so let compaction fall behind instead.
        options.set_level_zero_slowdown_writes_trigger(1 << 20)
        options.set_level_zero_stop_writes_trigger(1 << 20)
        options.set_max_open_files(64)
        try:
            folder = tempfile.mkdtemp(prefix="ps-spill-", dir=parent)
            self._db = rocksdict.Rdict(folder, options)
        except Exception as error:  # rocksdict raises nothing more specific
            raise _cannot_spill(error) from None
        # When it is collected, or else at exit after the last flush; never in a forked child.
        multiprocessing.util.Finalize(self, _destroy, (self._db, folder), exitpriority=0)
        self._spaces: dict[Lane, int] = {}
        self.rows = 0
        """Counting an id as often as it was added."""

    @property
    def nbytes(self) -> int:
        sizes = ("rocksdb.live-sst-files-size", "rocksdb.cur-size-all-mem-tables")
        return sum(self._db.property_int_value(size) or 0 for size in sizes)

    @property
    def lanes(self) -> list[Lane]:
        return list(self._spaces)

    def add(self, lane: Lane, batch: RowBatch) -> None:
        space = self._spaces.setdefault(lane, len(self._spaces))
        records = np.zeros(len(batch), _record_type(lane))
        records["step"], records["row"] = batch.steps, batch.rows
        if batch.raw_ids is not None:
            records["raw_id"] = batch.raw_ids
        for name, values in batch.state.items():
            records[f"state.{name}"] = values
        ids = np.concatenate((batch.ids, batch.deleted))
        values_and_deletes = keys.split_bytes(records) + [b""] * len(batch.deleted)
        puts = rocksdict.WriteBatch(raw_mode=True)
        deque(map(puts.put, keys.row_keys(space, ids), values_and_deletes), maxlen=0)
        options = rocksdict.WriteOptions()
        options.disable_wal = True  # type: ignore[method-assign,assignment]
        try:
            self._db.write(puts, options)
        except Exception as error:
            raise _cannot_spill(error) from None
        self.rows += len(ids)

    def read(self, lane: Lane, limit: int) -> Iterator[RowBatch]:
        if lane not in self._spaces:
            return
        space, schema = self._spaces[lane], lane.table.schema
        for found, values in keys.pages(self._db.iter(), space, MIN_ID, MAX_ID, limit):
            is_row = np.fromiter(map(bool, values), bool, len(values))
            records = np.frombuffer(b"".join(values), _record_type(lane))
            yield RowBatch(
                found[is_row],
                records["row"],
                records["step"],
                {field.name: records[f"state.{field.name}"] for field in schema.state},
                records["raw_id"] if schema.raw_ids else None,
                found[~is_row],
                lane.columns[0],
            )


def _cannot_spill(cause: Exception) -> BacklogFullError:
    return BacklogFullError(
        f"the backlog cannot spill to disk ({cause}), so this call was refused whole; "
        "free some space or set spill_dir, and try it again"
    )
