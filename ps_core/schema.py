"""What a table is (`TableSchema`), and how it stands on a server (`TableInfo`, `Progress`)."""

import math
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, fields
from numbers import Integral
from typing import Any, Literal, Self, get_args

import numpy as np

from ps_core import limits
from ps_core.arrays import EMBEDDING_DTYPES, FLOAT_DTYPES, MAX_ID, Array, DType, Ids, as_dtype
from ps_core.errors import InvalidInputError
from ps_core.names import check_name

Kind = Literal["embedding", "parameter", "buffer", "pool", "optimizer"]
Columns = tuple[int, int]
"""Columns `start` up to, and without, `stop`."""

NO_RAW_ID = MAX_ID
"""The raw id of a managed-collision slot that no id is mapped to."""

_SHARED_ROWS = 1024
_FLAT_DIM = 4096


@dataclass(frozen=True)
class StateField:
    """Optimizer state kept with each row: one value a column or, if `per_row`, one in all."""

    name: str
    dtype: DType = np.dtype("float32")  # noqa: RUF009 - dtypes are immutable
    per_row: bool = False

    def __post_init__(self) -> None:
        check_name(self.name, "state")
        object.__setattr__(self, "dtype", as_dtype(self.dtype))

    def shape(self, count: int, width: int) -> tuple[int, ...]:
        return (count,) if self.per_row else (count, width)


@dataclass(frozen=True)
class TableSchema:
    """A table's name, shape and type. `proto/ps_core/v1/data.proto` explains each field."""

    name: str
    dim: int
    dtype: DType = np.dtype("float32")  # noqa: RUF009
    num_rows: int | None = None
    _: KW_ONLY
    kind: Kind = "embedding"
    state_key: str = ""
    shape: tuple[int, ...] | None = None
    state: tuple[StateField, ...] = ()
    raw_ids: bool = False
    allow_non_finite: bool = False
    shared_rows: tuple[int, ...] = ()
    input_hash_size: int = 0

    def __post_init__(self) -> None:
        check_name(self.name, "table")
        if self.state_key:
            check_name(self.state_key, "state_dict key")
        object.__setattr__(self, "dtype", as_dtype(self.dtype))
        object.__setattr__(self, "state", tuple(self.state))
        object.__setattr__(self, "shared_rows", tuple(self.shared_rows))
        if problem := self._problem():
            raise InvalidInputError(f"table {self.name!r}: {problem}")

    def _problem(self) -> str | None:
        if self.kind not in get_args(Kind):
            return f"kind must be one of {get_args(Kind)}, not {self.kind!r}"
        if not _is_between(self.dim, 1, limits.DIM):
            return f"dim must be from 1 to {limits.DIM}, not {self.dim!r}"
        if self.num_rows is not None and not _is_between(self.num_rows, 0, MAX_ID):
            return f"num_rows must be None or from 0 to 2^63-1, not {self.num_rows!r}"
        if self.kind == "embedding" and self.dtype not in EMBEDDING_DTYPES:
            return f"embedding rows are float32, float16 or bfloat16, not {self.dtype}"
        if not len({field.name for field in self.state}) == len(self.state) <= limits.STATE_FIELDS:
            return f"it may have {limits.STATE_FIELDS} state fields, with distinct names"
        numbers = (*self.shared_rows, self.input_hash_size)
        if len(self.shared_rows) > _SHARED_ROWS or not all(
            _is_between(n, 0, MAX_ID) for n in numbers
        ):
            return f"it may have {_SHARED_ROWS} shared_rows, from 0 to 2^63-1 like input_hash_size"
        if self.row_bytes > limits.ROW_BYTES:
            return f"a row with its state takes over {limits.ROW_BYTES} bytes; lower dim"
        if self.shape is not None and (
            len(self.shape) > limits.TENSOR_RANK
            or min(self.shape, default=0) < 0
            or self.num_rows != -(-math.prod(self.shape) // self.dim)
        ):
            return f"shape {self.shape} does not fill {self.num_rows} rows of {self.dim}"
        return None

    @classmethod
    def for_tensor(cls, name: str, shape: Iterable[int], dtype: Any, **options: Any) -> Self:
        """Describe a tensor of any rank: a row for each first index, or flat runs of values."""
        shape = tuple(shape)
        size = math.prod(shape)
        if len(shape) > 1 and size and size // shape[0] <= limits.DIM:
            dim = size // shape[0]
        else:
            dim = min(max(size, 1), _FLAT_DIM)
        return cls(name, dim, dtype, -(-size // dim), shape=shape, **options)

    def to_rows(self, tensor: Array) -> Array:
        """All the table's rows, from the tensor that it describes."""
        flat = tensor.reshape(-1)
        padding = -len(flat) % self.dim
        return (np.pad(flat, (0, padding)) if padding else flat).reshape(-1, self.dim)

    def to_tensor(self, rows: Array) -> Array:
        """The inverse of `to_rows`."""
        if self.shape is None:
            return rows
        return rows.reshape(-1)[: math.prod(self.shape)].reshape(self.shape)

    @property
    def row_bytes(self) -> int:
        """What a whole row takes in a batch, with its id, step, state and raw id."""
        state = sum(f.dtype.itemsize * (1 if f.per_row else self.dim) for f in self.state)
        return self.dim * self.dtype.itemsize + state + 16 + 8 * self.raw_ids

    @property
    def refuses_non_finite(self) -> bool:
        checked = self.kind not in ("buffer", "optimizer") and self.dtype in FLOAT_DTYPES
        return checked and not self.allow_non_finite

    def check_ids(self, ids: Ids) -> None:
        # Seen as unsigned, negative ids are huge, so one pass finds both kinds of stray.
        if self.num_rows is not None and len(ids) and ids.view(np.uint64).max() >= self.num_rows:
            stray = ids[(ids < 0) | (ids >= self.num_rows)][0]
            raise InvalidInputError(
                f"id {stray} is outside table {self.name!r}, which has {self.num_rows} rows; "
                "raise its num_rows, or create it with num_rows=None for any id"
            )

    def shared_row_of(self, raw_ids: Ids) -> Ids:
        """For each raw id, the row that the trainer's model reads while the id has no slot."""
        ranks, unsigned = len(self.shared_rows), raw_ids.view(np.uint64)
        block = -(-self.input_hash_size // ranks)
        rank = np.where(unsigned < block * ranks, unsigned // max(block, 1), unsigned % ranks)
        return np.array(self.shared_rows, np.int64)[rank]

    def check_columns(self, columns: Columns | None) -> Columns:
        start, stop = columns or (0, self.dim)
        if not 0 <= start < stop <= self.dim:
            raise InvalidInputError(
                f"table {self.name!r} has rows of width {self.dim}, so columns {start} to {stop} "
                "do not fit; check the width of the rows"
            )
        return start, stop


def _is_between(value: object, low: int, high: int) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and low <= int(value) <= high


@dataclass(frozen=True)
class Progress:
    """How far a run has come. `step` is None until every rank has delivered one to every shard."""

    run: str = ""
    epoch: int = 0
    step: int | None = None
    settled: bool = False
    """All ranks flushed at `step`, and no row has changed since."""

    @staticmethod
    def of_shards(shards: Iterable["Progress"]) -> "Progress":
        """What all shards have of the newest run that any of them knows."""
        parts = list(shards)
        newest = max(parts, key=lambda part: part.epoch, default=Progress())
        steps = [part.step for part in parts if part.run == newest.run and part.step is not None]
        if not steps or len(steps) < len(parts):
            return Progress(newest.run, newest.epoch)
        settled = all(part.settled for part in parts) and min(steps) == max(steps)
        return Progress(newest.run, newest.epoch, min(steps), settled)

    @staticmethod
    def of_tables(tables: Iterable["Progress"]) -> "Progress":
        """The progress of the newest run, settled only if every table is, at that same step."""
        parts = {part for part in tables if part.epoch}
        run = max(parts, key=lambda part: part.epoch, default=Progress()).run
        newest = Progress.of_shards(part for part in parts if part.run == run)
        settled = all(part.settled and part.step == newest.step for part in parts)
        return Progress(newest.run, newest.epoch, newest.step, newest.settled and settled)


@dataclass(frozen=True, kw_only=True)
class TableInfo(TableSchema):
    """A schema, with the table's state on the server."""

    id: int
    """Changes when the table is re-created or rolled back."""
    loading: bool
    """A full send is under way, so rows may be missing or left from an earlier run."""
    progress: Progress
    leftover: bool = False
    """An earlier run wrote the table, and the trainer that replaced that run does not have it."""

    @property
    def schema(self) -> TableSchema:
        return TableSchema(**{f.name: getattr(self, f.name) for f in fields(TableSchema)})
