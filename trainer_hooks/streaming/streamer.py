"""`RawEmbeddingStreamer`: FBGEMM's streamer of that name, for callers that hand over rows.

`attach` remembers ids and reads rows later. Here the caller may reuse its buffer at once, so the
rows are copied, and the writer holds them, coalesced by id, until the server acknowledges them.
"""

import threading
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch

from ps_client import Writer
from ps_core.arrays import Array, Ids, as_array, as_ids
from ps_core.batch import RowBatch
from ps_core.errors import InvalidInputError, NotFoundError
from ps_core.schema import TableSchema
from trainer_hooks.base.clock import check_step
from trainer_hooks.base.options import pop_stream_options, with_defaults
from trainer_hooks.streaming.linear_index import LinearIndex, Segment
from trainer_hooks.streaming.stats import StreamStats
from trainer_hooks.streaming.stream import Stream


class RawEmbeddingStreamer:
    """Maps a TBE's linear indices to tables and global ids, and sends rows in the background.

    Index `i` of table `t` is row `i - start of t + table_offsets[t]`. `table_sizes` has a size for
    each table, or is cumulative from 0. `table_dims` cuts padded rows to width; `table_shapes` and
    `column_offsets` place a shard in its whole table. `res_store_shards` is accepted and unused,
    since the server's placement decides. `options` are those of `attach`. Thread-safe.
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
        options |= {"ps_server_port": ps_server_port, "res_server_port": res_server_port}
        options["address"] = address
        stream_options = pop_stream_options(options)
        self._stream = Stream(with_defaults(**stream_options, **options))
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
        *,
        step: int | None = None,
    ) -> None:
        """Send `weights[i]` as the row at `indices[i]`, for the first `count` entries or all.

        -1 is padding, and of repeated indices the last wins. `identities` become the rows' raw
        ids. A call is one step unless `step` says otherwise. The rows are always copied before it
        returns, and a call that raises has sent nothing.
        """
        if runtime_meta is not None:
            raise InvalidInputError("the server does not store runtime_meta; pass None")
        indices, weights = as_ids(_on_host(indices), "indices"), _on_host(weights)
        count = len(indices) if count is None else _count(count, len(indices))
        if weights.ndim != 2 or not (count <= len(weights) <= len(indices)):
            raise InvalidInputError(
                f"{len(indices)} indices need a row of weights each, not shape {weights.shape}"
            )
        raw_ids = None if identities is None else as_ids(_on_host(identities).ravel(), "identities")
        if raw_ids is not None and not count <= len(raw_ids) <= len(indices):
            raise InvalidInputError(f"{len(indices)} indices need as many identities")
        pieces = []
        for segment, at, ids in self._index.split(indices[:count]):
            width = segment.dim or (segment.shape[1] if segment.shape else weights.shape[1])
            if weights.shape[1] < width:
                raise InvalidInputError(
                    f"table {segment.name!r} has rows of width {width}, but weights has only "
                    f"{weights.shape[1]} columns"
                )
            raw = None if raw_ids is None else raw_ids[at]
            pieces.append((segment, ids, weights[at, :width], raw))
        self._put(pieces, step)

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
        self._put([(segment, ids, rows, None)], step)

    def delete(self, table: str, ids: Any, step: int | None = None) -> None:
        """Delete rows by global id, or this rank's columns of them."""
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

    def stats(self) -> StreamStats:
        return self._stream.stats()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: Any) -> None:
        self._stream.__exit__(*failure)

    def _put(self, pieces: list[tuple[Segment, Ids, Array, Ids | None]], step: int | None) -> None:
        with self._calling:
            step = self._step(step)
            schemas, batches = {}, []
            for segment, ids, rows, raw_ids in pieces:
                schema = self._schemas.get(segment.name) or self._schema(segment, rows, raw_ids)
                steps = np.full(len(ids), step, np.int64)
                batch = RowBatch(ids, rows, steps, raw_ids=raw_ids, column=segment.column or 0)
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

    def _schema(self, segment: Segment, rows: Array, raw_ids: Ids | None) -> TableSchema:
        """The first rows of a table say what the arguments leave open."""
        siblings = self._index.by_name[segment.name]
        widest = max((s.column or 0) + (s.dim or rows.shape[1]) for s in siblings)
        num_rows, dim = segment.shape or (None, widest)
        schema = self._stream._binding.schema
        return schema(segment.name, dim, rows.dtype, num_rows, raw_ids=raw_ids is not None)


def _on_host(value: Any) -> Array:
    return as_array(value.cpu() if isinstance(value, torch.Tensor) else value)


def _count(count: Any, most: int) -> int:
    values = as_ids(_on_host(count).reshape(-1), "count")
    if len(values) != 1 or not 0 <= values[0] <= most:
        raise InvalidInputError(f"count must be one number from 0 to {most}, not {values.tolist()}")
    return int(values[0])
