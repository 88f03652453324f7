"""Inference modules for tables too large to hold: they look up raw ids through an int8 cache."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, Literal, cast

import fbgemm_gpu  # noqa: F401 - registers torch.ops.fbgemm
import numpy as np
import torch
from torch import nn

from ps_core import limits
from ps_core.arrays import Array, Ids
from ps_core.errors import InvalidInputError
from ps_core.quantize import SCALE_BIAS_BYTES
from serving_hooks.cache.table import CachedTable, look_up

Mode = Literal["sum", "mean"] | None
_Bags = tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]
"""Ids, offsets and weights."""

# FBGEMM's PoolingMode.SUM and MEAN, EmbeddingLocation.HOST, and SparseType.INT8 and FP32.
_POOLING = {"sum": 0, "mean": 1}
_HOST, _INT8, _FP32 = 3, 2, 0


class CachedEmbeddingBag(nn.Module):
    """Like `nn.EmbeddingBag`, for any int64 id. Put it in a model, and `follow` that model.

    It holds up to `capacity` recently used rows as int8 in host memory, and fetches the others. An
    id that has no row gives zeros. A managed-collision table is looked up by raw id, and an id that
    it has not mapped gives the shared row, as in the trainer's model.

    Args:
        table: The server's table, or a dotted suffix of its name. By default, this module's path
            in the model.
        mode: How a bag's rows are pooled. With None, the result has a row for each id.
        timeout: Seconds to wait for the server on a miss.
        strict: Raise if there is no server to ask for a miss, or it does not answer. If false, such
            ids are counted, and give their last known row, or zeros.
    """

    def __init__(
        self,
        dim: int,
        capacity: int,
        *,
        table: str | None = None,
        mode: Mode = "sum",
        timeout: float = 1.0,
        strict: bool = True,
    ) -> None:
        super().__init__()
        if not (isinstance(dim, int) and 0 < dim <= limits.DIM):
            raise InvalidInputError(f"dim must be from 1 to {limits.DIM}, not {dim!r}")
        if not (isinstance(capacity, int) and capacity > 0 and timeout > 0):
            raise InvalidInputError(
                f"capacity must be a whole number of rows above 0 and timeout above 0, not "
                f"{capacity!r} and {timeout!r}"
            )
        if mode not in (*_POOLING, None):
            raise InvalidInputError(f"mode must be 'sum', 'mean' or None, not {mode!r}")
        self.dim, self.capacity, self.mode = dim, capacity, mode
        self._table = CachedTable(table, dim, capacity, timeout, strict)

    def forward(
        self,
        ids: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Bags are the rows of a matrix of ids, or begin at `offsets` in a vector of them.

        A batch may have more distinct ids than the cache holds. The result is on the ids' device.
        """
        return _pool_all({self: [(ids, offsets, per_sample_weights)]})[0]

    def _pool(self, rows: Array, positions: Ids, bounds: torch.Tensor, bags: _Bags) -> torch.Tensor:
        """`positions` has the place in `rows` of each id."""
        ids, _, weights = bags
        if not len(positions) or len(bounds) == 1:
            pooled = torch.zeros(len(bounds) - 1, self.dim)
        else:
            # A TBE's own kernel, so that the result is that of a quantized model bit for bit.
            pooled = torch.ops.fbgemm.int_nbit_split_embedding_codegen_lookup_function(
                dev_weights=torch.from_numpy(rows.reshape(-1)),
                uvm_weights=torch.empty(0, dtype=torch.uint8),
                weights_placements=torch.tensor([_HOST], dtype=torch.int32),
                weights_offsets=torch.zeros(1, dtype=torch.int64),
                weights_tys=torch.tensor([_INT8], dtype=torch.uint8),
                D_offsets=torch.tensor([0, self.dim], dtype=torch.int32),
                total_D=self.dim,
                max_int2_D=0,
                max_int4_D=0,
                max_int8_D=self.dim,
                max_float16_D=0,
                max_float32_D=0,
                indices=torch.from_numpy(positions),
                offsets=bounds,
                pooling_mode=_POOLING[self.mode or "sum"],
                indice_weights=None if weights is None else _on_host(weights, torch.float32),
                output_dtype=_FP32,
                row_alignment=1,
            )
        return (pooled if self.mode else pooled.view(*ids.shape, self.dim)).to(ids.device)

    def extra_repr(self) -> str:
        return f"dim={self.dim}, capacity={self.capacity}, mode={self.mode!r}"

    def _bounds(
        self, ids: torch.Tensor, offsets: torch.Tensor | None, weights: torch.Tensor | None
    ) -> torch.Tensor:
        """Where each bag begins, and where the last one ends."""
        if any(t is not None and t.dtype not in (torch.int32, torch.int64) for t in (ids, offsets)):
            raise InvalidInputError("ids and offsets must be int64 or int32 tensors")
        if weights is not None and weights.shape != ids.shape:
            raise InvalidInputError(
                f"per_sample_weights must have the shape of ids, {tuple(ids.shape)}, "
                f"not {tuple(weights.shape)}"
            )
        if offsets is None and self.mode is None:
            return torch.arange(ids.numel() + 1)
        if offsets is None and ids.dim() == 2:
            return torch.arange(len(ids) + 1) * ids.shape[1]
        if self.mode is None or offsets is None or ids.dim() != 1 or offsets.dim() != 1:
            raise InvalidInputError(
                "give a matrix of ids, or a vector of ids with a vector of offsets; "
                "with mode=None, give ids alone"
            )
        bounds = torch.cat((_on_host(offsets, torch.int64), torch.tensor([len(ids)])))
        if bounds[0] != 0 or (bounds.diff() < 0).any():
            raise InvalidInputError(f"offsets must begin at 0, never fall, and not pass {len(ids)}")
        return bounds


class CachedEmbeddingBagCollection(nn.Module):
    """Takes the place of a TorchRec `EmbeddingBagCollection`, with a cache for each table.

    What all the caches lack is fetched in one call to each shard.

    Args:
        tables: The trainer's `EmbeddingBagConfig`s. Their `num_embeddings` is not used.
        capacity: Rows to cache of each table, or a number for each table's name.
        path: Where the trainer has the collection, or a dotted suffix of that, if not where this
            model has it.
        options: `timeout` and `strict`, as for `CachedEmbeddingBag`.
    """

    def __init__(
        self,
        tables: Sequence[Any],
        capacity: int | Mapping[str, int],
        *,
        is_weighted: bool = False,
        path: str | None = None,
        **options: Any,
    ) -> None:
        from torchrec.modules.embedding_modules import get_embedding_names_by_table

        super().__init__()
        if isinstance(capacity, Mapping) and set(capacity) != {table.name for table in tables}:
            raise InvalidInputError(
                f"give a capacity for each of {[table.name for table in tables]}, "
                f"not for {list(capacity)}"
            )
        self._tables = list(tables)
        for table in self._tables:
            table.feature_names = table.feature_names or [table.name]  # as TorchRec does
        self._is_weighted = is_weighted
        self._keys = [key for keys in get_embedding_names_by_table(self._tables) for key in keys]
        self.embedding_bags = nn.ModuleDict()
        for table in tables:
            rows = capacity[table.name] if isinstance(capacity, Mapping) else capacity
            name = f"{path}.embedding_bags.{table.name}" if path else None
            self.embedding_bags[table.name] = CachedEmbeddingBag(
                table.embedding_dim, rows, table=name, mode=table.pooling.name.lower(), **options
            )

    def forward(self, features: Any) -> Any:
        """From a `KeyedJaggedTensor` to a `KeyedTensor`."""
        from torchrec import KeyedTensor

        by_feature = features.to_dict()
        pooled = _pool_all(
            {
                cast(CachedEmbeddingBag, self.embedding_bags[table.name]): [
                    (f.values(), f.offsets()[:-1], f.weights() if self._is_weighted else None)
                    for f in map(by_feature.__getitem__, table.feature_names)
                ]
                for table in self._tables
            }
        )
        return KeyedTensor(self._keys, [part.shape[1] for part in pooled], torch.cat(pooled, dim=1))

    def embedding_bag_configs(self) -> list[Any]:
        return self._tables

    def is_weighted(self) -> bool:
        return self._is_weighted


def _pool_all(wanted: Mapping[CachedEmbeddingBag, list[_Bags]]) -> list[torch.Tensor]:
    """A result for each input of each module, from one lookup of all their ids."""
    bounds = [[module._bounds(*bags) for bags in inputs] for module, inputs in wanted.items()]
    keys, positions = {}, []
    for module, inputs in wanted.items():
        ids = [_on_host(bags[0], torch.int64).numpy() for bags in inputs]
        keys[module._table], inverse = np.unique(np.concatenate(ids), return_inverse=True)
        positions.append(np.split(inverse, list(accumulate(map(len, ids[:-1])))))
    pooled: list[torch.Tensor] = []
    for module, rows, places, ends in zip(wanted, look_up(keys), positions, bounds, strict=True):
        rows = np.roll(rows, SCALE_BIAS_BYTES, axis=1)  # a TBE keeps scale and bias first
        pooled += map(partial(module._pool, rows), places, ends, wanted[module])
    return pooled


def table_of(module: CachedEmbeddingBag, path: str) -> CachedTable:
    table = module._table
    if not table.named:
        if not path:
            raise InvalidInputError("a CachedEmbeddingBag that is in no model needs table=NAME")
        table.name = path
    return table


def _on_host(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor.detach().to("cpu", dtype).reshape(-1).contiguous()
