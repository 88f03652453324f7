"""`EmbeddingKVDB`: rows and their optimizer state in RocksDB, for callers with their own cache."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from numbers import Integral
from os import PathLike
from typing import Any

import numpy as np

from ps_client import exits
from ps_client.dirty import DirtyIds
from ps_core.arrays import Array, Ids, Mask, as_array, as_dtype, as_ids
from ps_core.batch import RowBatch
from ps_core.digest import IdRange
from ps_core.errors import CorruptionError, InvalidInputError
from ps_core.names import resolve
from ps_core.schema import Columns, StateField, TableSchema
from trainer_hooks.base.clock import check_step
from trainer_hooks.base.options import for_rows_set_directly, pop_stream_options
from trainer_hooks.base.part import Binding
from trainer_hooks.ssd.database import BLOCK_CACHE_BYTES, MAX_DIRTY_IDS, Database, TableSlice
from trainer_hooks.ssd.keyspace import Keyspace, to_batch, to_records
from trainer_hooks.ssd.owner import DatabaseOwner
from trainer_hooks.stream.linear_index import LinearIndex, Segment


@dataclass(frozen=True, eq=False)
class StoredRows:
    """In the order asked. Where `found` is false, and past a narrow table's width, all is zero."""

    rows: Array
    found: Mask
    state: dict[str, Array]


class EmbeddingKVDB(DatabaseOwner):
    """Rows on an SSD by table and global id, for code that has its own cache. Thread-safe.

    `get`, `set` and `delete` take a TBE's linear indices, of which -1 is padding, or with `table`
    that table's global ids. Where a table has several column shards here, `column` picks one.
    Tables are described as for `RawEmbeddingStreamer`; offsets and sizes are needed only for linear
    indices. After a signal, only `flush` or `close` marks the directory as consistent, because the
    caller's cache may hold newer rows.

    Args:
        table_shapes: With these, a shard takes only its own ids, and otherwise any int64. Ranks
            that share tables give them, and `group`.
        dtype: "float32", "float16" or "bfloat16".
        state: Optimizer state to keep with each row. `set` takes its arrays by name.
        accept_crashed: Open a directory that is not marked as consistent. `set` is logged, so the
            directory has what a killed process had set.
        enable_raw_embedding_streaming: Stream the rows. The first change or flush replaces the
            server's tables, and a server that loses rows gets them again.
        options: Those of `attach`, for the stream.
    """

    def __init__(
        self,
        directory: str | PathLike[str],
        table_names: Sequence[str],
        table_offsets: Sequence[int] | None = None,
        table_sizes: Sequence[int] | None = None,
        *,
        table_dims: int | Sequence[int],
        table_shapes: Sequence[tuple[int, int]] | None = None,
        column_offsets: Sequence[int] | None = None,
        dtype: Any = "float32",
        state: Sequence[StateField] = (),
        accept_crashed: bool = False,
        block_cache_bytes: int = BLOCK_CACHE_BYTES,
        enable_raw_embedding_streaming: bool = False,
        **options: Any,
    ) -> None:
        given = replace(for_rows_set_directly(**pop_stream_options(options)), count_steps=False)
        streaming = given if enable_raw_embedding_streaming else None
        if options:
            raise TypeError(f"EmbeddingKVDB takes no argument {next(iter(options))!r}")
        if streaming and streaming.group is not None and table_shapes is None:
            raise InvalidInputError("ranks that share tables need table_shapes, to divide the ids")
        zeros = [0] * len(table_names)
        dims: Any = [table_dims] * len(zeros) if isinstance(table_dims, Integral) else table_dims
        self._index = LinearIndex(
            table_names,
            zeros if table_offsets is None else table_offsets,
            zeros if table_sizes is None else table_sizes,
            table_dims=dims,
            table_shapes=table_shapes,
            column_offsets=column_offsets,
        )
        self._dtype, self._state = as_dtype(dtype), tuple(state)
        self._width = int(max(dims))
        slices = [self._slice(segment) for segment in self._index.segments]
        self._lock = threading.RLock()  # guards the database and the dirty ids
        self._closed = False
        self._changed_at = time.monotonic()
        with ExitStack() as undo:
            self._database = Database(
                directory, slices, log_writes=True, block_cache_bytes=block_cache_bytes
            )
            undo.callback(self._database.close)
            if self._database.crashed and not accept_crashed:
                raise CorruptionError(
                    f"the KV-DB in {self._database} was not closed, so its rows may be of "
                    "different moments; delete it, or pass accept_crashed=True to take them as "
                    "they are"
                )
            segments = zip(self._index.segments, slices, self._database.rows, strict=True)
            self._tables = {
                segment: _Table(self, table_slice, keyspace)
                for segment, table_slice, keyspace in segments
            }
            self._opened(streaming, self._parts, self._database.step)
            undo.pop_all()

    def get(self, ids: Any, *, table: str | None = None, column: int | None = None) -> StoredRows:
        ids = as_ids(ids)
        width, pieces = self._split(ids, table, column)
        state = {f.name: np.zeros(f.shape(len(ids), width), f.dtype) for f in self._state}
        got = StoredRows(np.zeros((len(ids), width), self._dtype), np.zeros(len(ids), bool), state)
        with self._lock:
            self._check_open()
            for part, positions, global_ids in pieces:
                records, got.found[positions] = part.keyspace.get(global_ids)
                got.rows[positions, : part.dim] = records["row"]
                for name, values in state.items():
                    _narrow(values, part.dim)[positions] = records[f"state.{name}"]
        return got

    def set(
        self,
        ids: Any,
        rows: Any,
        state: Mapping[str, Any] | None = None,
        *,
        table: str | None = None,
        column: int | None = None,
        step: int | None = None,
    ) -> None:
        """Replace rows whole: without `state`, theirs is zero. Of repeated ids, the last wins.

        By linear index, rows may be wider than their table. `step` becomes the stream's step.
        """
        ids, rows = as_ids(ids), as_array(rows)
        state = {name: as_array(values) for name, values in (state or {}).items()}
        width, pieces = self._split(ids, table, column)
        self._check(len(ids), rows, state, width, padded=table is None)

        def write() -> None:
            for part, positions, global_ids in pieces:
                batch = RowBatch(
                    global_ids,
                    rows[positions, : part.dim],
                    global_ids,  # stands in for steps, which are not stored
                    {name: _narrow(values, part.dim)[positions] for name, values in state.items()},
                )
                part.write(batch)

        self._change(step, write)

    def delete(
        self,
        ids: Any,
        *,
        table: str | None = None,
        column: int | None = None,
        step: int | None = None,
    ) -> None:
        _, pieces = self._split(as_ids(ids), table, column)

        def remove() -> None:
            for part, _, global_ids in pieces:
                part.will_change(global_ids)
                part.keyspace.delete(global_ids, None)

        self._change(step, remove)

    def _commit(self) -> None:
        with self._lock:
            self._check_open()
            self._database.commit()

    def _release(self) -> None:
        with self._lock, ExitStack() as finish:
            self._closed = True
            finish.callback(self._database.close)
            self._database.commit()

    def _check_open(self) -> None:
        """Call it with the lock."""
        if self._closed:
            raise InvalidInputError(f"the KV-DB in {self._database} is closed")

    def _change(self, step: int | None, change: Callable[[], None]) -> None:
        step = None if step is None else check_step(step)
        if self.stream is not None:
            self.stream._clock.before_step()
        with self._lock:
            self._check_open()
            self._database.begin_changes()
            self._database.step = self._database.step if step is None else step
            self._changed_at = time.monotonic()
            change()
        if self.stream is not None:
            self.stream._updated(self._database.step)

    def _ends_well(self) -> bool:
        # After a signal, the caller's cache may hold rows that it had no chance to set.
        return super()._ends_well() and not exits.signalled_since(self._changed_at)

    def _slice(self, segment: Segment) -> TableSlice:
        """A table's only shard holds any id, unless `table_shapes` bounds it."""
        columns = [other.column for other in self._index.by_name[segment.name]]
        bounded = segment.shape is not None or columns.count(segment.column) > 1
        return TableSlice(
            TableSchema(segment.name, segment.dim or 0, self._dtype, state=self._state),
            IdRange(segment.offset, segment.offset + segment.size - 1) if bounded else IdRange(),
            segment.column or 0,
        )

    def _parts(self, binding: Binding) -> list["_Table"]:
        """Each shard, with the schema of its whole table."""
        for segment, part in self._tables.items():
            shards = self._index.by_name[segment.name]
            rows, dim = segment.shape or (None, max((s.column or 0) + (s.dim or 0) for s in shards))
            part.schema = binding.schema(segment.name, dim, self._dtype, rows, state=self._state)
        return list(self._tables.values())

    def _split(
        self, ids: Ids, table: str | None, column: int | None
    ) -> tuple[int, list[tuple["_Table", Ids, Ids]]]:
        """The width of a row, and for each shard that occurs its positions and global ids."""
        if table is None:
            pieces = self._index.split(ids)
            return self._width, [(self._tables[segment], *rest) for segment, *rest in pieces]  # type: ignore[misc]
        name = resolve(table, self._index.by_name, str(self._database.directory), exact=True)
        parts = [self._tables[segment] for segment in self._index.by_name[name]]
        chosen = [part for part in parts if column in (None, part.columns[0])]
        if len({part.columns for part in chosen}) != 1:
            starts = sorted({part.columns[0] for part in parts})
            raise InvalidInputError(
                f"table {name!r} has shards at columns {starts}; give one as column"
            )
        held = [part.id_range.holds(ids) for part in chosen]
        if len(stray := ids[~np.any(held, axis=0)]):
            raise InvalidInputError(
                f"id {stray[0]} is outside this KV-DB's shard of table {name!r}; "
                "check table_offsets and table_sizes"
            )
        found = zip(chosen, held, strict=True)
        return chosen[0].dim, [(part, np.flatnonzero(mask), ids[mask]) for part, mask in found]

    def _check(
        self, count: int, rows: Array, state: dict[str, Array], width: int, *, padded: bool
    ) -> None:
        if padded and rows.ndim == 2:
            width = max(width, rows.shape[1])
        given = {"rows": rows} | {f"state {name!r}": values for name, values in state.items()}
        wanted: dict[str, Any] = {"rows": (self._dtype, (count, width))}
        if state:
            wanted |= {f"state {f.name!r}": (f.dtype, f.shape(count, width)) for f in self._state}
        if given.keys() != wanted.keys():
            names = [f.name for f in self._state]
            raise InvalidInputError(f"state must hold all of {names} or none, not {list(state)}")
        for what, values in given.items():
            dtype, shape = wanted[what]
            if (values.dtype, values.shape) != (dtype, shape):
                raise InvalidInputError(
                    f"{what} must be {dtype} of shape {shape}, "
                    f"not {values.dtype} of shape {values.shape}"
                )


def _narrow(state: Array, dim: int) -> Array:
    return state if state.ndim == 1 else state[:, :dim]


class _Table:
    """One shard in the KV-DB, and its `Part` for the stream."""

    def __init__(self, kvdb: EmbeddingKVDB, table_slice: TableSlice, keyspace: Keyspace) -> None:
        self._kvdb = kvdb
        self.schema = table_slice.schema
        self.dim = table_slice.schema.dim
        self.columns: Columns = (table_slice.column, table_slice.column + self.dim)
        self.id_range = table_slice.ids
        self.keyspace = keyspace
        self.dirty = DirtyIds(MAX_DIRTY_IDS)

    def will_change(self, ids: Ids) -> None:
        """Before the change, so that an interrupt cannot come between it and its mark."""
        if self._kvdb.stream is not None:
            self.dirty.add(ids)

    def write(self, batch: RowBatch) -> None:
        records = to_records(batch, self.keyspace.dtype)
        records["seen_step"], records["seen_time"] = self._kvdb._database.step, time.time()
        self.will_change(batch.ids)
        self.keyspace.put(batch.ids, records, None)

    def take_dirty(self) -> Ids:
        with self._kvdb._lock:
            if self.dirty.take_overflow() and self._kvdb.stream is not None:
                self._kvdb.stream._binding.resend([self])
            return self.dirty.take()

    def ids_from(self, first: int, limit: int) -> Ids:
        with self._kvdb._lock:
            self._kvdb._check_open()
            return self.keyspace.ids_from(first, limit)

    def read(self, ids: Ids) -> RowBatch:
        with self._kvdb._lock:
            self._kvdb._check_open()
            batch = to_batch(ids, *self.keyspace.get(ids), self.schema, self._kvdb._database.step)
        return replace(batch, column=self.columns[0])
