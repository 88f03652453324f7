"""Making batches of the rows that callers hand over."""

from dataclasses import replace
from typing import Any

import numpy as np

from ps_core.arrays import Array, as_array
from ps_core.batch import RowBatch
from ps_core.schema import NO_RAW_ID, TableSchema


def as_rows(rows: Any, schema: TableSchema, count: int) -> Array:
    """Arrays keep their type, so that nothing is rounded unasked. Lists take the table's."""
    array = as_array(rows)
    if isinstance(rows, list | tuple) and np.can_cast(array.dtype, np.float64):
        array = array.astype(schema.dtype)
    return array.reshape(0, schema.dim) if array.shape == (0,) == (count,) else array


def with_defaults(schema: TableSchema, batch: RowBatch) -> RowBatch:
    """Give the batch every array that its table has, so that batches can be joined."""
    if schema.state and not batch.state:
        shape = batch.rows.shape
        batch = replace(
            batch, state={f.name: np.zeros(f.shape(*shape), f.dtype) for f in schema.state}
        )
    if schema.raw_ids and batch.raw_ids is None:
        batch = replace(batch, raw_ids=np.full(len(batch), NO_RAW_ID))
    return batch
