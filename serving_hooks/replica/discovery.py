"""Finds what a model has to be updated, and the methods through which predictions read it."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from torch.distributed._shard.sharded_tensor.api import ShardedTensor

from ps_core.errors import InvalidInputError
from serving_hooks.cache.modules import CachedEmbeddingBag, table_of
from serving_hooks.replica import torchrec_internals
from serving_hooks.replica.matching import table_name
from serving_hooks.replica.tensors import Destination, MatrixDestination, Piece, TensorDestination


def find_destinations(model: nn.Module, exclude: Sequence[str]) -> list[Destination]:
    """Every table, parameter and buffer whose name matches no pattern of `exclude`."""
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise InvalidInputError(
            f"a replica needs an eager torch.nn.Module, not a {type(model).__name__}"
        )

    def wanted(name: str) -> bool:
        return not any(fnmatchcase(name, p) or fnmatchcase(name + ".weight", p) for p in exclude)

    destinations: list[Destination] = []
    covered: tuple[str, ...] = ()
    for prefix, module in _walk(model, ""):
        if isinstance(module, CachedEmbeddingBag):
            destinations.append(table_of(module, prefix[:-1]))
        tables, prefixes = torchrec_internals.tables_of(module, prefix)
        destinations += tables
        covered += prefixes
    destinations = [destination for destination in destinations if wanted(destination.name)]

    tied = set()
    for key, value in model.state_dict(keep_vars=True).items():
        if not key.startswith(covered) and wanted(table_name(key)) and id(value) not in tied:
            tied.add(id(value))
            destinations += _plain(table_name(key), value)

    if not destinations:
        raise InvalidInputError("the model has no tables, parameters or buffers to follow")
    for destination in destinations:
        if torch.device("meta") in destination.devices:
            raise InvalidInputError(
                f"{destination.name!r} is on the meta device and has no memory to update; wrap the "
                "model in DistributedModelParallel first, or build it on a real device"
            )
    return destinations


def find_readers(model: nn.Module) -> list[tuple[object, str]]:
    """The methods of all modules, since a caller may enter the model at any of them."""
    modules = {id(module): module for _, module in _walk(model, "")}
    return [
        (module, name)
        for module in modules.values()
        for name in ("forward", *torchrec_internals.reading_methods(module))
    ]


def _walk(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """Each module, with the prefix of its state_dict keys."""
    yield prefix, module
    if (inner := torchrec_internals.unwrap(module)) is not None:
        yield from _walk(inner, prefix)
    else:
        for name, child in module.named_children():
            yield from _walk(child, f"{prefix}{name}.")


def _plain(name: str, value: Any) -> list[Destination]:
    if isinstance(value, ShardedTensor) and value.dim() == 2:
        pieces = [Piece(s.tensor, *s.metadata.shard_offsets) for s in value.local_shards()]
        return [MatrixDestination(name, value.size(), value.dtype, pieces)] if pieces else []
    if type(value) not in (torch.Tensor, nn.Parameter) or value.is_quantized or value.is_sparse:
        raise InvalidInputError(
            f"{name!r} is not a plain tensor, so it cannot be updated in place; "
            f"to leave it as it is, pass exclude=[{name!r}]"
        )
    return [TensorDestination(name, value)] if value.numel() else []
