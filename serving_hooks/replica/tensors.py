"""Where a table's rows land in a model, and how they are written there in place."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch

from ps_core.arrays import FLOAT_DTYPES, Array, Ids, Mask, as_array, as_dtype, last_of_each
from ps_core.batch import RowBatch
from ps_core.errors import ConflictError
from ps_core.placement import Placement
from ps_core.quantize import Encoding, encode_rows
from ps_core.schema import TableSchema

Write = Callable[[], None]
"""The last and shortest part of an update, which runs while no prediction does."""

_SWEEP_VALUES = 1 << 22


class Destination(ABC):
    """A part of a model that one table feeds. Only the follower's thread calls it."""

    name: str
    """Its state_dict key, without `.weight`."""
    named = False
    """`name` is instead what the user called the server's table."""
    encoding: Encoding
    """The form in which it keeps rows. It takes them in that form, or exact."""
    devices: frozenset[torch.device] = frozenset()

    @abstractmethod
    def difference(self, schema: TableSchema) -> str | None:
        """What keeps this table from feeding it, if anything."""

    @abstractmethod
    def start_copy(self, schema: TableSchema, shard: int, placement: Placement) -> None:
        """Comes before any rows."""

    @abstractmethod
    def prepare(self, batch: RowBatch, encoding: Encoding, shard: int) -> list[Write]: ...

    @abstractmethod
    def finish_copy(self, shard: int, complete: bool) -> Iterator[list[Write]]:
        """Drop what the copy did not bring, in steps between which predictions may run."""


class Piece:
    """A view of the model's memory that holds a rectangle of a table's encoded rows."""

    def __init__(self, tensor: torch.Tensor, first_row: int = 0, first_column: int = 0) -> None:
        self.tensor = tensor.detach()
        self.first_row = first_row
        self._columns = slice(first_column, first_column + math.prod(tensor.shape[1:]))
        # NumPy scatters a row with one memcpy. Torch goes value by value, and wakes its threads.
        self._array = as_array(tensor) if tensor.device.type == "cpu" else None

    def prepare(self, ids: Ids, rows: Array, lowest: int, highest: int) -> Write:
        end = self.first_row + len(self.tensor)
        if lowest < self.first_row or highest >= end:
            inside = (ids >= self.first_row) & (ids < end)
            ids, rows = ids[inside], rows[inside]
        index = ids - self.first_row if self.first_row else ids
        values = rows[:, self._columns].reshape(len(ids), *self.tensor.shape[1:])
        if self._array is not None:
            return partial(self._array.__setitem__, index, values)
        last = last_of_each(index)  # unlike NumPy, a device may keep any one of repeated indices
        cast = values[last].astype(as_dtype(self.tensor.dtype), order="C")
        bits = torch.from_numpy(cast.view(f"i{cast.itemsize}")).view(self.tensor.dtype)
        device = self.tensor.device
        return partial(
            self.tensor.__setitem__, torch.from_numpy(index[last]).to(device), bits.to(device)
        )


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
        self.devices = frozenset(piece.tensor.device for piece in pieces)
        self._shape = tuple(shape)
        self._dtype = as_dtype(dtype)
        self._pieces = pieces
        self._copying: set[int] = set()
        self._seen: Mask = np.zeros(0, bool)
        """While any shard is copying: the rows that have come since their shard began."""

    def difference(self, schema: TableSchema) -> str | None:
        unbounded = schema.num_rows is None and self._shape[1:] == (schema.dim,)
        theirs = (schema.num_rows, schema.dim) if schema.shape is None else schema.shape
        if theirs != self._shape and not unbounded:
            return f"its shape is {self._shape} in the model and {theirs} on the server"
        if schema.dtype != self._dtype and not {schema.dtype, self._dtype} <= set(FLOAT_DTYPES):
            return f"it is {self._dtype} in the model and {schema.dtype} on the server"
        return None

    def start_copy(self, schema: TableSchema, shard: int, placement: Placement) -> None:
        self._schema, self._placement = schema, placement
        self._num_rows = self._shape[0] if schema.num_rows is None else schema.num_rows
        if len(self._seen) != self._num_rows:
            self._seen = np.zeros(self._num_rows, bool)
        elif self._copying:
            for ids in self._ids_of(shard, seen=True):
                self._seen[ids] = False
        self._copying.add(shard)

    def prepare(self, batch: RowBatch, encoding: Encoding, shard: int) -> list[Write]:
        writes = []
        if len(batch):
            exact = encoding == "exact"
            writes += self._put(
                batch.ids, encode_rows(batch.rows, self.encoding) if exact else batch.rows
            )
            if shard in self._copying:
                self._seen[batch.ids] = True
        if len(batch.deleted):
            inside = (batch.deleted >= 0) & (batch.deleted < self._num_rows)
            writes += self._erase(batch.deleted[inside])
        return writes

    def finish_copy(self, shard: int, complete: bool) -> Iterator[list[Write]]:
        if complete:
            yield from map(self._erase, self._ids_of(shard, seen=False))
        self._copying.discard(shard)
        if not self._copying:
            self._seen = np.zeros(0, bool)

    def _ids_of(self, shard: int, seen: bool) -> Iterator[Ids]:
        step = max(1, _SWEEP_VALUES // self._schema.dim)
        for start in range(0, len(self._seen), step):
            ids = start + np.flatnonzero(self._seen[start : start + step] == seen)
            yield ids[self._placement.shard_of(ids) == shard]

    def _put(self, ids: Ids, rows: Array) -> list[Write]:
        lowest, highest = int(ids.min()), int(ids.max())
        if lowest < 0 or highest >= self._num_rows:
            raise ConflictError(
                f"table {self._schema.name!r} has id {lowest if lowest < 0 else highest}, but the "
                f"model has only {self._num_rows} rows for it; build the model with more rows, or "
                "serve unbounded ids with a CachedEmbeddingBag"
            )
        return [piece.prepare(ids, rows, lowest, highest) for piece in self._pieces]

    def _erase(self, ids: Ids) -> list[Write]:
        if not len(ids):
            return []
        zeros = encode_rows(np.zeros((1, self._schema.dim), self._schema.dtype), self.encoding)
        return self._put(ids, np.broadcast_to(zeros, (len(ids), zeros.shape[1])))


class TensorDestination(MatrixDestination):
    """A tensor of any rank, whose values fill the table's rows in order."""

    def __init__(self, name: str, tensor: torch.Tensor) -> None:
        super().__init__(name, tensor.shape, tensor.dtype, [])
        self.devices = frozenset([tensor.device])
        self._tensor = tensor.detach()

    def difference(self, schema: TableSchema) -> str | None:
        if problem := super().difference(schema):
            return problem
        if not self._has_rows_of(schema.dim) and not self._tensor.is_contiguous():
            return "it is not contiguous in the model"
        return None

    def start_copy(self, schema: TableSchema, shard: int, placement: Placement) -> None:
        if self._has_rows_of(schema.dim):
            self._pieces = [Piece(self._tensor)]
        else:
            flat = self._tensor.view(-1)
            whole, rest = divmod(len(flat), schema.dim)
            self._pieces = [Piece(flat[: len(flat) - rest].view(whole, schema.dim))]
            if rest:
                self._pieces.append(Piece(flat[-rest:].view(1, rest), first_row=whole))
        super().start_copy(schema, shard, placement)

    def _has_rows_of(self, dim: int) -> bool:
        return len(self._shape) > 1 and math.prod(self._shape[1:]) == dim
