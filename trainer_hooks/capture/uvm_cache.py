"""A TBE's UVM cache: rows in host memory, of which the GPU holds and updates the recent ones."""

from dataclasses import dataclass
from typing import Any

import torch

from ps_core.errors import InvalidInputError
from ps_core.torch_versions import private
from trainer_hooks.capture.row_hashes import Rows
from trainer_hooks.capture.tensor_part import Tensors


def first_cache_indices(tbe: Any) -> dict[int, int]:
    """For each table behind the cache, the index by which the cache knows its first row."""
    if not private(tbe, "lxu_cache_weights").numel():
        return {}
    by_feature = private(tbe, "cache_hash_size_cumsum").tolist()
    pairs = zip(private(tbe, "feature_table_map"), by_feature, strict=False)  # a total follows
    return {table: first for table, first in pairs if first >= 0}


def check_precision(tbe: Any, table: str, dtype: torch.dtype) -> None:
    """A row must keep its value as it enters and leaves the cache, which no update accompanies."""
    cache = tbe.lxu_cache_weights.dtype
    if cache.itemsize < dtype.itemsize or (cache != dtype and tbe.stochastic_rounding):
        raise InvalidInputError(
            f"{table!r} cannot be streamed: its UVM cache of {cache} rounds its {dtype} rows anew "
            "when they are loaded or evicted; set cache_precision to the precision of the weights"
        )


@dataclass(frozen=True, kw_only=True)
class CachedTensors(Tensors):
    """Reads each row from the cache if it is there. Optimizer state is never cached.

    Flushing the cache instead would write all of it to the host, on the stream that trains.
    """

    tbe: Any
    first_cache_index: int

    def select(self, rows: Rows) -> list[torch.Tensor]:
        if isinstance(rows, slice):
            rows = torch.arange(*rows.indices(len(self.rows)), device=self.rows.device)
        stored, *rest = super().select(rows)
        lines = torch.ops.fbgemm.lxu_cache_lookup(
            rows + self.first_cache_index, self.tbe.lxu_cache_state, self.tbe.total_cache_hash_size
        )
        cached = self.tbe.lxu_cache_weights.index_select(0, lines.clamp(min=0))
        cached = cached[:, : stored.shape[1]].to(stored.dtype)
        return [torch.where((lines >= 0)[:, None], cached, stored), *rest]
