"""`RawEmbeddingStreamer`: FBGEMM's streamer of that name, for callers that hand over rows.

`attach` remembers ids and reads rows later. Here the caller may reuse its buffer at once, so the
rows are copied, and the writer holds them, coalesced by id, until the server acknowledges them.
"""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch

from ps_client import SnapshotInfo, Writer
from ps_core import limits
from ps_core.arrays import Array, Ids, as_array, as_ids
from ps_core.batch import RowBatch
from ps_core.errors import InvalidInputError, NotFoundError, NotReadyError
from ps_core.schema import StateField, TableSchema
from trainer_hooks.base.clock import check_step
from trainer_hooks.base.options import for_rows_set_directly, pop_stream_options
from trainer_hooks.stream.linear_index import LinearIndex, Segment
from trainer_hooks.stream.stats import StreamStats
from trainer_hooks.stream.stream import Stream

_TUNING = (
    "res_chunk_size",
    "res_num_consumers",
    "res_num_uvm_hit_copy_threads",
    "res_num_hbm_copy_threads",
    "enable_hbm_streaming",
    "res_hbm_drain_interval",
    "res_use_copy_done_token",
)
"""FBGEMM's settings for its own threads and for its TBE, which have nothing to act on here."""


@dataclass(frozen=True)
class _Rows:
    segment: Segment
    ids: Ids
    rows: Array
    raw_ids: Ids | None = None
    meta: dict[str, Array] = field(default_factory=dict)


class RawEmbeddingStreamer:
    """Maps a TBE's linear indices to tables and global ids, and sends rows in the background.

    Index `i` of table `t` is row `i - start of t + table_offsets[t]`. `table_sizes` has a size for
    each table, or is cumulative from 0. `table_dims` trims padded rows to width; `table_shapes` and
    `column_offsets` place a shard in its whole table. Every field of FBGEMM's `RESParams` is an
    argument, though those that tune its own streamer are unused. The other `options` are those of
    `attach`. Thread-safe.

    Without `table_shapes`, a table takes any id. A name that repeats needs `column_offsets`. Ranks
    that share tables give `group`.
    """

    def __init__(
        self,
        table_names: Sequence[str],
        table_offsets: Sequence[int],
        table_sizes: Sequence[int],
        ps_server_port: int | None = None,
        *,
        res_server_port: int | None = None,
        res_store_shards: int | None = None,
        res_enabled_tables: Sequence[str] = (),
        table_dims: Sequence[int] | None = None,
        table_shapes: Sequence[tuple[int, int]] | None = None,
        column_offsets: Sequence[int] | None = None,
        address: str | None = None,
        **options: Any,
    ) -> None:
        self._index = LinearIndex(
            table_names,
            table_offsets,
            table_sizes,
            table_dims=table_dims,
            table_shapes=table_shapes,
            column_offsets=column_offsets,
        )
        self._enabled = set(res_enabled_tables or table_names)
        if unknown := sorted(self._enabled - set(table_names)):
            raise InvalidInputError(
                f"res_enabled_tables takes a list of the table_names, which lack {unknown[:30]}"
            )
        options = {name: value for name, value in options.items() if name not in _TUNING}
        options |= {"ps_server_port": ps_server_port, "res_server_port": res_server_port}
        options["address"] = address
        stream_options = pop_stream_options(options)
        self._stream = Stream(for_rows_set_directly(**stream_options, **options))
        self._schemas: dict[str, TableSchema] = {}
        self._calling = threading.Lock()

    def stream(
        self,
        indices: Any,
        weights: Any,
        identities: Any = None,
        runtime_meta: Any = None,
        count: Any = None,
        require_tensor_copy: bool = True,
        blocking_tensor_copy: bool = True,
        copy_done_flag: Any = None,
        use_hbm: bool = False,
        expected_flag_value: int | None = None,
        *,
        step: int | None = None,
    ) -> None:
        """Send `weights[i]` as the row at `indices[i]`, for the first `count` entries or all.

        -1 is padding, and of repeated indices the last wins. `identities` become the rows' raw
        ids, and column `k` of `runtime_meta` their state `runtime_meta_k`. Nothing is read until
        `copy_done_flag` is set. A call is one step unless `step` says otherwise. The rows are
        always copied before it returns, and a call that raises has sent nothing.

        `runtime_meta` has up to 8 columns, the same in each call for a table. `copy_done_flag` must
        equal `expected_flag_value`, or else be nonzero, and is then cleared.
        """
        if copy_done_flag is not None:
            self._await_flag(copy_done_flag, expected_flag_value)
        indices, weights = as_ids(_on_host(indices), "indices"), _on_host(weights)
        count = len(indices) if count is None else _count(count, len(indices))
        if weights.ndim != 2 or not (count <= len(weights) <= len(indices)):
            raise InvalidInputError(
                f"{len(indices)} indices need a row of weights each, not shape {weights.shape}"
            )
        raw_ids = None if identities is None else as_ids(_on_host(identities).ravel(), "identities")
        if raw_ids is not None and not count <= len(raw_ids) <= len(indices):
            raise InvalidInputError(f"{len(indices)} indices need as many identities")
        meta = {} if runtime_meta is None else _meta_columns(runtime_meta, count, len(indices))
        pieces = []
        for segment, at, ids in self._index.split(indices[:count]):
            if segment.name not in self._enabled:
                continue
            width = segment.dim or (segment.shape[1] if segment.shape else weights.shape[1])
            if weights.shape[1] < width:
                raise InvalidInputError(
                    f"table {segment.name!r} has rows of width {width}, but weights has only "
                    f"{weights.shape[1]} columns"
                )
            raw = None if raw_ids is None else raw_ids[at]
            mine = {name: column[at] for name, column in meta.items()}
            pieces.append(_Rows(segment, ids, weights[at, :width], raw, mine))
        self._put(pieces, step)

    def join_stream_tensor_copy_thread(self) -> None:
        """FBGEMM's TBE calls this before it reuses its buffers, which `stream` is done with."""

    join_hbm_dispatch_and_workers = join_stream_tensor_copy_thread

    def stream_rows(self, table: str, ids: Any, rows: Any, step: int | None = None) -> None:
        """Like `stream`, by table and global id. Rows are as wide as this rank's part of them."""
        segment, ids, rows = self._segment(table), as_ids(_on_host(ids)), _on_host(rows)
        if (
            rows.ndim != 2
            or len(rows) != len(ids)
            or rows.shape[1] != (segment.dim or rows.shape[1])
        ):
            raise InvalidInputError(
                f"table {table!r}: {len(ids)} ids need rows of shape "
                f"({len(ids)}, {segment.dim or 'dim'}), not {rows.shape}"
            )
        self._put([_Rows(segment, ids, rows)], step)

    def delete(self, table: str, ids: Any, step: int | None = None) -> None:
        """Delete rows by global id, or this rank's columns of them.

        Before a table's first rows, this asks the server for the table, and raises if it cannot.
        """
        segment, ids = self._segment(table), as_ids(_on_host(ids))
        start = segment.column
        columns = None if start is None or segment.dim is None else (start, start + segment.dim)
        with self._calling:
            step = self._step(step)
            self._stream._hand_over(lambda w: w.delete(table, ids, step, columns=columns), step)

    def flush(self, timeout: float | None = None) -> None:
        """Return once the server has acknowledged everything. No collective."""
        self._stream.flush(timeout)

    def close(self, timeout: float | None = None) -> None:
        """Flush and stop. A normal process exit does the same."""
        self._stream.close(timeout)

    def async_snapshot(self, name: str | None = None) -> "Future[SnapshotInfo]":
        """Save the rows so far as one step, as `Stream.async_snapshot` does."""
        with self._calling:
            return self._stream.async_snapshot(name)

    def stats(self) -> StreamStats:
        return self._stream.stats()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: Any) -> None:
        self._stream.__exit__(*failure)

    def _await_flag(self, flag: Any, expected: int | None) -> None:
        """A GPU sets it once it has filled the buffers, which may lie in the host's memory."""
        timeout = self._stream.options.timeout
        deadline = time.monotonic() + timeout
        while (value := int(flag[0])) != expected and (expected is not None or not value):
            if time.monotonic() > deadline:
                raise NotReadyError(
                    f"copy_done_flag is still {value} after {timeout:g} s, so nothing was sent; "
                    "set it, to expected_flag_value if given, once the buffers are filled"
                )
            time.sleep(0.0002)
        if expected is None:  # with no token to tell calls apart, the reader clears it
            flag[0] = 0

    def _put(self, pieces: list[_Rows], step: int | None) -> None:
        with self._calling:
            step = self._step(step)
            schemas, batches = {}, []
            for piece in pieces:
                segment, ids, rows = piece.segment, piece.ids, piece.rows
                schema = self._schemas.get(segment.name) or self._schema(piece)
                steps, state = np.full(len(ids), step, np.int64), _state(schema, piece)
                batch = RowBatch(ids, rows, steps, state, piece.raw_ids, column=segment.column or 0)
                if segment.column is None and rows.shape[1] != schema.dim:
                    raise InvalidInputError(
                        f"table {schema.name!r} has rows of width {schema.dim}, not {rows.shape[1]}"
                    )
                batch.check(schema)
                schemas[schema.name] = schema
                batches.append((schema.name, batch))

            def write(writer: Writer) -> None:
                for name in schemas.keys() - self._schemas.keys():
                    writer.declare(schemas[name])
                    self._schemas[name] = schemas[name]
                writer.put_many(batches)

            self._stream._hand_over(write, step)

    def _step(self, step: int | None) -> int:
        return self._stream.step + 1 if step is None else check_step(step)

    def _segment(self, table: str) -> Segment:
        segments = self._index.by_name.get(table)
        if not segments:
            raise NotFoundError(f"{table!r} is not among this streamer's table_names")
        if len({(segment.column, segment.dim) for segment in segments}) > 1:
            raise InvalidInputError(
                f"table {table!r} has several column shards here; address them by linear index"
            )
        return segments[0]

    def _schema(self, piece: _Rows) -> TableSchema:
        """The first rows of a table say what the arguments leave open."""
        segment, rows = piece.segment, piece.rows
        siblings = self._index.by_name[segment.name]
        widest = max((s.column or 0) + (s.dim or rows.shape[1]) for s in siblings)
        num_rows, dim = segment.shape or (None, widest)
        schema = self._stream._binding.schema(
            segment.name, dim, rows.dtype, num_rows, raw_ids=piece.raw_ids is not None
        )
        state = tuple(StateField(name, values.dtype, True) for name, values in piece.meta.items())
        return replace(schema, state=state)


def _meta_columns(runtime_meta: Any, least: int, most: int) -> dict[str, Array]:
    meta = _on_host(runtime_meta)
    meta = meta[:, None] if meta.ndim == 1 else meta
    if meta.ndim != 2 or not least <= len(meta) <= most or meta.shape[1] > limits.STATE_FIELDS:
        raise InvalidInputError(
            f"{most} indices need a row of runtime_meta each, of at most {limits.STATE_FIELDS} "
            f"columns, not shape {meta.shape}"
        )
    return {f"runtime_meta_{k}": column for k, column in enumerate(meta.T)}


def _state(schema: TableSchema, piece: _Rows) -> dict[str, Array]:
    if not piece.meta:
        return {f.name: np.zeros(len(piece.ids), f.dtype) for f in schema.state}
    given, stored = (
        [v.dtype.name for v in piece.meta.values()],
        [f.dtype.name for f in schema.state],
    )
    if given != stored:
        raise InvalidInputError(
            f"table {schema.name!r} has the runtime_meta of its first rows, with columns {stored}, "
            f"not {given}; give the same in every call"
        )
    return piece.meta


def _on_host(value: Any) -> Array:
    return as_array(value.cpu() if isinstance(value, torch.Tensor) else value)


def _count(count: Any, most: int) -> int:
    values = as_ids(_on_host(count).reshape(-1), "count")
    if len(values) != 1 or not 0 <= values[0] <= most:
        raise InvalidInputError(f"count must be one number from 0 to {most}, not {values.tolist()}")
    return int(values[0])
