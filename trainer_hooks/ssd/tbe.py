"""The FBGEMM TBE that serves as a cache, and the checks on what it is called with."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import (
    BoundsCheckMode,
    EmbeddingLocation,
    PoolingMode,
)
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    SplitTableBatchedEmbeddingBagsCodegen,
)

from ps_core.arrays import Ids, as_dtype, as_ids
from ps_core.errors import InvalidInputError
from ps_core.schema import StateField, TableSchema
from trainer_hooks.ssd.slots import Batch
from trainer_hooks.ssd.table import SSDTable

_OPTIMIZERS = {
    "sgd": EmbOptimType.EXACT_SGD,
    "adagrad": EmbOptimType.EXACT_ADAGRAD,
    "rowwise_adagrad": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
}
_POOLING = {"sum": PoolingMode.SUM, "mean": PoolingMode.MEAN, "none": PoolingMode.NONE}
_PRECISIONS = {"float32": SparseType.FP32, "float16": SparseType.FP16}
_STATE = "sum"


def build_tbe(
    tables: Sequence[SSDTable],
    shards: int,
    device: torch.device,
    *,
    optimizer: Any,
    pooling_mode: Any,
    weights_precision: Any,
    **options: Any,
) -> Any:
    if device.type not in ("cpu", "cuda"):
        raise InvalidInputError(f"a cache needs memory on cpu or cuda, not on {device}")
    pooling_mode = _choose(pooling_mode, _POOLING, "pooling_mode")
    for table in tables:
        if table.dim % 4 or (pooling_mode == PoolingMode.NONE and table.dim != tables[0].dim):
            raise InvalidInputError(
                f"table {table.name!r} has dim {table.dim}, but FBGEMM needs a multiple of 4, "
                "and without pooling the same dim for all tables"
            )
    on_gpu = device.type == "cuda"
    location = EmbeddingLocation.DEVICE if on_gpu else EmbeddingLocation.HOST
    compute = ComputeDevice.CUDA if on_gpu else ComputeDevice.CPU
    # `checked_batch` checks the offsets, and slots are always in range.
    options["bounds_check_mode"] = BoundsCheckMode.NONE
    tbe = SplitTableBatchedEmbeddingBagsCodegen(
        [(-(-table.cache_rows // shards), table.dim, location, compute) for table in tables],
        optimizer=_choose(optimizer, _OPTIMIZERS, "optimizer"),
        pooling_mode=pooling_mode,
        weights_precision=_choose(weights_precision, _PRECISIONS, "weights_precision"),
        device=device,
        **options,
    )
    if any(len(states) > 1 for states in tbe.split_optimizer_states()):
        raise InvalidInputError(
            "SSD-backed tables do not support this weight_decay_mode, which keeps counters for "
            "each row; use NONE, L2 or DECOUPLE"
        )
    return tbe


def _choose(value: Any, choices: dict[str, Any], what: str) -> Any:
    """Take one of our names, FBGEMM's own value or a torch type."""
    chosen = choices.get(str(value).removeprefix("torch."), value)
    if chosen not in choices.values():
        raise InvalidInputError(f"{what} must be one of {', '.join(choices)}, not {value!r}")
    return chosen


def slot_tensors(tbe: Any) -> list[dict[str, torch.Tensor]]:
    """For each table, views of the TBE's memory by the name of their field in a stored record."""
    tensors = [{"row": weights} for weights in tbe.split_embedding_weights()]
    for fields, (state,) in zip(tensors, tbe.split_optimizer_states(), strict=False):  # SGD: none
        fields[f"state.{_STATE}"] = state
    return tensors


def schema_of(table: SSDTable, tensors: dict[str, torch.Tensor]) -> TableSchema:
    state = tensors.get(f"state.{_STATE}")
    fields = () if state is None else (StateField(_STATE, as_dtype(state.dtype), state.ndim == 1),)
    return TableSchema(table.name, table.dim, as_dtype(tensors["row"].dtype), state=fields)


def checked_batch(
    indices: torch.Tensor,
    offsets: torch.Tensor,
    feature_tables: Ids,
    batch_sizes: Sequence[Sequence[int]] | None,
) -> Batch:
    """`batch_sizes` has each feature's size on each rank, if those vary."""
    ids, ends = as_ids(indices.cpu(), "indices"), as_ids(offsets.cpu(), "offsets")
    features = len(feature_tables)
    bags = [(len(ends) - 1) // features] * features
    if batch_sizes is not None:
        bags = [sum(sizes) for sizes in batch_sizes]
    if not len(ends) or len(bags) != features or sum(bags) + 1 != len(ends):
        raise InvalidInputError(
            f"{len(ends)} offsets do not fit {features} features: give one for each bag of each "
            "feature, and a last one for the end"
        )
    if ends[0] != 0 or ends[-1] != len(ids) or (ends[1:] < ends[:-1]).any():
        raise InvalidInputError(
            f"offsets must start at 0, never fall, and end at the number of indices, {len(ids)}"
        )
    return Batch(
        ids if ids.flags.carray else ids.copy(), ends[np.cumsum([0, *bags])], feature_tables
    )
