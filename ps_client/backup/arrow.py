"""Rows as Arrow columns, which is how backups and Parquet exports hold them."""

import numpy as np
import pyarrow as pa

from ps_core.arrays import BFLOAT16
from ps_core.batch import RowBatch

ID, STEP, VALUES, RAW_ID, STATE = "id", "step", "values", "raw_id", "state:"
"""The names of the columns. The name of a state field follows `STATE`."""


def to_arrow(batch: RowBatch) -> pa.RecordBatch:
    arrays = {ID: batch.ids, STEP: batch.steps, VALUES: batch.rows}
    if batch.raw_ids is not None:
        arrays[RAW_ID] = batch.raw_ids
    arrays.update({STATE + name: batch.state[name] for name in sorted(batch.state)})
    columns = {}
    for name, values in arrays.items():
        if values.dtype == BFLOAT16:  # which Parquet lacks; it is the upper half of a float32
            values = (values.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        flat = pa.array(values.reshape(-1))
        is_list = values.ndim == 2
        columns[name] = (
            pa.FixedSizeListArray.from_arrays(flat, values.shape[1]) if is_list else flat
        )
    return pa.record_batch(columns)
