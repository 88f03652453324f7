"""All that `serving_hooks` knows of TorchRec's insides. Tests cover each attribute named here."""

import re
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ps_core.errors import InvalidInputError
from ps_core.quantize import SCALE_BIAS_BYTES, Encoding
from ps_core.torch_versions import check_version, private
from serving_hooks.replica.tensors import MatrixDestination, Piece

_Views = tuple[Any, ...]
"""Of one shard of a table: its codes, its scales and biases, and its first row and column."""

_ENCODINGS: dict[str, Encoding] = {
    "FP32": "exact",
    "FP16": "float16",
    "INT8": "int8",
    "INT4": "int4",
}

_QUANTIZED = "torchrec.quant.embedding_modules"
_BAGS = (
    f"{_QUANTIZED}.EmbeddingBagCollection",
    "torchrec.distributed.quant_embeddingbag.ShardedQuantEmbeddingBagCollection",
)
_SEQUENCES = (
    f"{_QUANTIZED}.EmbeddingCollection",
    "torchrec.distributed.quant_embedding.ShardedQuantEmbeddingCollection",
)
_TBE = "IntNBitTableBatchedEmbeddingBagsCodegen"
_NO_POOLING = 2
_MANAGED_COLLISION = (
    "torchrec.modules.mc_modules.ManagedCollisionModule",
    "torchrec.distributed.mc_modules.ShardedManagedCollisionCollection",
    "torchrec.distributed.mc_modules.ShardedQuantManagedCollisionCollection",
)


def reading_methods(module: nn.Module) -> list[str]:
    """The methods other than `forward` by which a prediction reads this module."""
    if _is(module, "torchrec.modules.object_pool.ObjectPool"):
        return ["lookup"]
    if _is(module, "torchrec.distributed.types.ShardedModule"):
        return ["compute"]
    return []


def is_table_view(value: object) -> bool:
    """True for the parameter of a data-parallel table, which is a plain view of its TBE."""
    file = "torchrec.distributed.composable.table_batched_embedding_slice"
    return _is(value, f"{file}.TableBatchedEmbeddingSlice")


def hidden_modules(module: nn.Module) -> list[nn.Module]:
    """The TBEs of a quantized collection, which it need not have registered as submodules."""
    return [tbe for tbe, _ in _tbes(module)] if _is(module, *_BAGS, *_SEQUENCES) else []


def trainer_prefixes(module: nn.Module, prefix: str) -> dict[str, str]:
    """Quantizing a collection with feature processors renames its keys. This names them back."""
    children = dict(module._modules.items())
    if not _is(module, *_BAGS) and "tbes" not in children:  # which is all that tracing leaves
        return {}
    if (per_rank := children.get("feature_processors_per_rank")) is not None:
        processors = [
            f"feature_processors_per_rank.{rank}." for rank in range(len(per_rank._modules))
        ]
    elif "feature_processor" in children:
        processors = ["feature_processor."]
    else:
        return {}
    tables = {prefix + "embedding_bags.": prefix + "_embedding_bag_collection.embedding_bags."}
    return tables | {prefix + each: prefix + "_feature_processors." for each in processors}


def relink_position_weights(module: nn.Module) -> None:
    """Predictions read them from a dict that `load_state_dict(assign=True)` leaves stale."""
    if _is(module, "torchrec.modules.feature_processor_.PositionWeightedModuleCollection"):
        private(module, "position_weights_dict").update(private(module, "position_weights").items())


def tables_of(module: nn.Module, prefix: str) -> tuple[list[MatrixDestination], tuple[str, ...]]:
    """The tables that the state_dict does not show as they are, and the prefixes of their keys."""
    if _is(module, *_MANAGED_COLLISION):
        raise InvalidInputError(
            f"{prefix[:-1]!r} manages collisions, and a replica cannot keep its id map in step "
            "with its rows; serve these tables by raw id with a CachedEmbeddingBag"
        )
    if _is(module, *_BAGS, *_SEQUENCES):
        check_version("torchrec")
        bags = _is(module, *_BAGS)
        tables = prefix + ("embedding_bags." if bags else "embeddings.")
        configs = private(module, "embedding_bag_configs" if bags else "embedding_configs")()
        # Its private buffers say how it is sharded, and the trainer has none like them.
        return _quantized_tables(module, tables, configs), (tables, prefix + "tbes.", prefix + "_")
    if _is(module, "torchrec.distributed.tensor_pool.ShardedInferenceTensorPool"):
        check_version("torchrec")
        return [_pool(module, prefix + "_pool")], (prefix,)
    registered = re.fullmatch(r"(.*\.|)tbes\.\d+\.", prefix)
    if registered and getattr(module, "original_name", type(module).__name__) == _TBE:
        return _traced_tables(module, registered[1]), (prefix,)
    return [], ()


def _pool(module: Any, name: str) -> MatrixDestination:
    pieces, first_row = [], 0
    for local in private(module, "_local_shard_pools"):
        shard = private(local, "_shard")
        pieces.append(Piece(shard, first_row))
        first_row += len(shard)
    return MatrixDestination(name, (module.pool_size, module.dim), module.dtype, pieces)


def _quantized_tables(
    module: nn.Module, prefix: str, configs: list[Any]
) -> list[MatrixDestination]:
    shards: dict[str, list[_Views]] = {config.name: [] for config in configs}
    for tbe, offsets in _tbes(module):
        for (spec, views), offset in zip(_held_by(tbe, prefix), offsets, strict=True):
            shards[spec[0]].append((*views, *offset))
    tables = []
    for config in configs:
        name, shape = prefix + config.name, (config.num_embeddings, config.embedding_dim)
        if private(config, "use_virtual_table") or private(config, "num_embeddings_post_pruning"):
            raise InvalidInputError(
                f"table {name!r} is pruned or virtual, so its rows are not at their ids; "
                "serve it with a CachedEmbeddingBag"
            )
        tables.append(_quantized_table(name, shape, config.data_type.name, shards[config.name]))
    return tables


def _traced_tables(tbe: nn.Module, collection: str) -> list[MatrixDestination]:
    """Tracing keeps nothing of a collection but its TBEs, which do not say where a shard begins.

    Each is taken for a whole table, so a shard of one is refused for its shape.
    """
    sequences = private(tbe, "pooling_mode") == _NO_POOLING
    prefix = collection + ("embeddings." if sequences else "embedding_bags.")
    return [
        _quantized_table(prefix + name, (rows, dim), kind.name, [(*views, 0, 0)])
        for (name, rows, dim, kind, _), views in _held_by(tbe, prefix)
    ]


def _held_by(tbe: nn.Module, prefix: str) -> Iterator[tuple[Any, Any]]:
    """The spec of each table, with the views of its codes and of its scales and biases."""
    specs = private(tbe, "embedding_specs")
    if any(spec[4].name == "MANAGED_CACHING" for spec in specs):
        raise InvalidInputError(
            f"table {prefix + specs[0][0]!r} is behind a UVM cache, which would go on serving "
            "old rows; plan it with the quant or quant_uvm kernel"
        )
    return zip(specs, private(tbe, "split_embedding_weights")(), strict=True)


def _tbes(module: nn.Module) -> Iterator[tuple[Any, list[list[int]]]]:
    """Each TBE, with the row and column at which each of its tables begins."""
    if _is(module, "torchrec.distributed.types.ShardedModule"):
        for tbe, group in private(module, "tbes_configs")().items():
            tables = private(group, "embedding_tables")
            yield tbe, [private(table, "local_metadata").shard_offsets for table in tables]
    else:
        for tbe in private(module, "_emb_modules"):
            yield tbe, [[0, 0] for _ in private(tbe, "embedding_specs")]


def _quantized_table(
    name: str, shape: tuple[int, int], data_type: str, shards: list[_Views]
) -> MatrixDestination:
    encoding = _ENCODINGS.get(data_type)
    if encoding is None:
        raise InvalidInputError(
            f"table {name!r} is {data_type}; quantize it to one of " + ", ".join(_ENCODINGS)
        )
    pieces = []
    for codes, scale_bias, row, column in shards:
        if scale_bias is None:
            dtype = torch.float32 if encoding == "exact" else torch.float16
            pieces.append(Piece(codes.view(dtype), row, column))
            continue
        # Each column shard has the scale and bias beside its codes; the wire has them once, last.
        start = column // 2 if encoding == "int4" else column
        parts = [
            (codes, slice(start, start + codes.shape[1])),
            (scale_bias, slice(-SCALE_BIAS_BYTES, None)),
        ]
        parts.sort(key=lambda part: part[0].storage_offset())
        first = parts[0][0]
        rows = first.as_strided((len(first), codes.shape[1] + SCALE_BIAS_BYTES), first.stride())
        pieces.append(Piece(rows, row, [columns for _, columns in parts]))
    return MatrixDestination(name, shape, torch.float32, pieces, encoding)


def _is(value: object, *classes: str) -> bool:
    """`isinstance` without an import: no model holds a class whose file was never loaded."""
    paths = (path.rpartition(".") for path in classes)
    return any(
        file in sys.modules and isinstance(value, private(sys.modules[file], name))
        for file, _, name in paths
    )
