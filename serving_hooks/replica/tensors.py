"""Where a table's rows land in a model's tensors, and how they are written there in place."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from ps_core.arrays import FLOAT_DTYPES, Array, Ids, Mask, as_array, as_dtype, last_of_each
from ps_core.batch import RowBatch
from ps_core.errors import ConflictError
from ps_core.placement import Placement
from ps_core.quantize import Encoding, encode_rows
from ps_core.schema import TableSchema
from serving_hooks.follower.destination import Destination, Write

_SWEEP_VALUES = 1 << 22


class Piece:
    """A view of the model's memory that holds some columns of a range of a table's encoded rows."""

    def __init__(
        self, tensor: torch.Tensor, first_row: int = 0, columns: int | Sequence[slice] = 0
    ) -> None:
        """`columns` is the view's first column, or its ranges of columns in the view's order."""
        self.tensor = tensor.detach()
        self._first_row = first_row
        width = math.prod(tensor.shape[1:])
        self._columns = [slice(columns, columns + width)] if isinstance(columns, int) else columns
        self._dtype = as_dtype(tensor.dtype)
        # NumPy scatters rows without waking a pool of threads, and fastest if each is one item.
        self._array = as_array(tensor) if tensor.device.type == "cpu" else None
        self._item = np.dtype((np.void, width * self._dtype.itemsize))
        if self._array is not None and self._array[:1].flags.c_contiguous:
            self._array = self._array.reshape(len(tensor), width).view(self._item)

    def prepare(self, ids: Ids, rows: Array, lowest: int, highest: int) -> Write:
        """`lowest` and `highest` bound the ids. If `rows` has one row, every id gets that row."""
        end = self._first_row + len(self.tensor)
        if lowest < self._first_row or highest >= end:
            inside = (ids >= self._first_row) & (ids < end)
            ids, rows = ids[inside], rows if len(rows) == 1 else rows[inside]
        index = ids - self._first_row
        parts = [rows[:, columns] for columns in self._columns]
        values = np.concatenate(parts, axis=1, dtype=self._dtype, casting="unsafe")
        if self._array is not None and self._array.dtype == self._item:
            return Write(self._array[:, 0].__setitem__, (index, values.view(self._item)[:, 0]))
        values = values.reshape(len(values), *self.tensor.shape[1:])
        if self._array is not None:
            return Write(self._array.__setitem__, (index, values))
        last = last_of_each(index)  # unlike NumPy, a device may keep any one of repeated indices
        return Write(self._put_on_device, (index[last], values if len(rows) == 1 else values[last]))

    def _put_on_device(self, index: Ids, values: Array) -> None:
        bits = torch.from_numpy(values.view(f"i{values.itemsize}")).view(self.tensor.dtype)
        # A write through `data` leaves the version counter alone, which shows the user's writes.
        target = self.tensor.data
        target[torch.from_numpy(index).to(target.device)] = bits.to(target.device)


class MatrixDestination(Destination):
    """A matrix with a row for each id, in any number of pieces."""

    def __init__(
        self,
        name: str,
        shape: Sequence[int],
        dtype: torch.dtype,
        pieces: list[Piece],
        encoding: Encoding = "exact",
    ) -> None:
        self.name = name
        self.encoding = encoding
        self.tensors = [piece.tensor for piece in pieces]
        self._shape = tuple(shape)
        self._dtype = as_dtype(dtype)
        self._pieces = pieces
        self._copying: set[int] = set()
        self._seen: Mask = np.zeros(0, bool)
        """While any shard is copying: the rows that have come since their shard began."""

    def difference(self, schema: TableSchema, *, resized: bool = False) -> str | None:
        theirs = (schema.num_rows, schema.dim) if schema.shape is None else schema.shape
        any_length = schema.num_rows is None or (resized and schema.kind in ("embedding", "pool"))
        if theirs != self._shape and not (any_length and self._shape[1:] == theirs[1:]):
            return f"its shape is {self._shape} in the model and {theirs} on the server"
        if schema.dtype != self._dtype and not {schema.dtype, self._dtype} <= set(FLOAT_DTYPES):
            return f"it is {self._dtype} in the model and {schema.dtype} on the server"
        return None

    def describe(self, schema: TableSchema, placement: Placement) -> list[Write]:
        self._schema, self._placement = schema, placement
        self._num_rows = self._shape[0] if self._has_rows_of(schema.dim) else schema.num_rows or 0
        if (schema.num_rows or 0) > self._num_rows:
            self._report_growth(0)
        return []

    def start_copy(self, shard: int) -> list[Write]:
        if len(self._seen) != self._num_rows:
            self._seen = np.zeros(self._num_rows, bool)
        elif self._copying:
            for ids in self._ids_of(shard, seen=True):
                self._seen[ids] = False
        self._copying.add(shard)
        return []

    def prepare(self, batch: RowBatch, encoding: Encoding, shard: int) -> list[Write]:
        writes = []
        if len(batch := self._rows_with_room(batch)):
            rows = self._in_models_encoding(batch.rows) if encoding == "exact" else batch.rows
            writes += self._put(batch.ids, rows)
            if shard in self._copying:
                self._seen[batch.ids] = True
        if len(batch.deleted):
            writes += self._erase(batch.deleted[self.has_room_for(batch.deleted)])
        return writes

    def finish_copy(self, shard: int, complete: bool) -> Iterator[tuple[list[Write], Ids]]:
        if complete:
            yield from ((self._erase(ids), ids) for ids in self._ids_of(shard, seen=False))
        self._copying.discard(shard)
        if not self._copying:
            self.abandon_copies()

    def abandon_copies(self) -> None:
        self._copying, self._seen = set(), np.zeros(0, bool)

    def has_room_for(self, ids: Ids) -> Mask:
        return ids.view(np.uint64) < self._num_rows  # seen as unsigned, a negative id is huge

    def _has_rows_of(self, dim: int) -> bool:
        return len(self._shape) > 1 and math.prod(self._shape[1:]) == dim

    def _ids_of(self, shard: int, seen: bool) -> Iterator[Ids]:
        step = max(1, _SWEEP_VALUES // self._schema.dim)
        for start in range(0, len(self._seen), step):
            ids = start + np.flatnonzero(self._seen[start : start + step] == seen)
            yield ids[self._placement.shard_of(ids) == shard]

    def _rows_with_room(self, batch: RowBatch) -> RowBatch:
        beyond = ~self.has_room_for(batch.ids)
        if not beyond.any():
            return batch
        if self._schema.num_rows is None:
            raise ConflictError(
                f"table {self._schema.name!r} has id {batch.ids[beyond][0]}, but the model has "
                f"only {self._num_rows} rows for it; build the model with more rows, or serve "
                "unbounded ids with a CachedEmbeddingBag"
            )
        self._report_growth(int(beyond.sum()))
        return batch.take(~beyond, batch.deleted)

    def _report_growth(self, skipped: int) -> None:
        self.status.count_error(
            f"table {self._schema.name!r} has grown past the model's {self._num_rows} rows, and "
            "only those are followed; to serve the others, build the model with more rows",
            rows_skipped=skipped,
        )

    def _in_models_encoding(self, rows: Array) -> Array:
        """A buffer is cast as `load_state_dict` would: in a mask, infinity is meant."""
        halved = self._dtype == np.float16 and self._schema.refuses_non_finite
        return self._encode(self._schema.name, rows, "float16" if halved else self.encoding)

    def _put(self, ids: Ids, rows: Array) -> list[Write]:
        lowest, highest = int(ids.min()), int(ids.max())
        return [piece.prepare(ids, rows, lowest, highest) for piece in self._pieces]

    def _erase(self, ids: Ids) -> list[Write]:
        if not len(ids):
            return []
        zeros = np.zeros((1, self._schema.dim), self._schema.dtype)
        return self._put(ids, encode_rows(zeros, self.encoding))


class TensorDestination(MatrixDestination):
    """A tensor of any rank, whose values fill the table's rows in order."""

    def __init__(self, name: str, tensor: torch.Tensor) -> None:
        super().__init__(name, tensor.shape, tensor.dtype, [])
        self._tensor = tensor.detach()
        self.tensors = [self._tensor]

    def difference(self, schema: TableSchema, *, resized: bool = False) -> str | None:
        if problem := super().difference(schema, resized=resized):
            return problem
        if not self._has_rows_of(schema.dim) and not self._tensor.is_contiguous():
            return "it is not contiguous in the model"
        return None

    def describe(self, schema: TableSchema, placement: Placement) -> list[Write]:
        if self._has_rows_of(schema.dim):
            self._pieces = [Piece(self._tensor)]
        else:
            flat = self._tensor.view(-1)
            whole, rest = divmod(len(flat), schema.dim)
            self._pieces = [Piece(flat[: len(flat) - rest].view(whole, schema.dim))]
            if rest:
                self._pieces.append(Piece(flat[-rest:].view(1, rest), first_row=whole))
        return super().describe(schema, placement)
