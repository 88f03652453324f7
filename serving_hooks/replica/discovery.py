"""Finds what a model has to be updated, and the methods through which predictions read it."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from torch.distributed._shard.sharded_tensor.api import ShardedTensor

from ps_core.errors import InvalidInputError
from ps_core.module_names import plain_key, table_name, walk
from serving_hooks.cache.modules import CachedEmbeddingBag, table_of
from serving_hooks.follower.destination import Destination
from serving_hooks.replica import torchrec_internals
from serving_hooks.replica.freezing import check_compiled_modules
from serving_hooks.replica.tensors import MatrixDestination, Piece, TensorDestination

TRACED_CONSTANT = re.compile(r"(.*\.)?_tensor_constant\d+")
PROXY_BUFFERS = "trace with a torch.fx.Tracer whose proxy_buffer_attributes is true"
_SHARE_TENSORS = "and call the converted one inside `with replica.paused():`"
_CURES = {
    "ExportedProgram": "follow and call its .module()",
    "AOTICompiledModel": "give it the eager model's tensors with load_constants(state_dict, "
    f"check_full_update=False, user_managed=True), follow the eager model, {_SHARE_TENSORS}",
}


def find_destinations(model: nn.Module, exclude: Sequence[str]) -> list[Destination]:
    """Every table, parameter and buffer whose name matches no pattern of `exclude`."""
    _check_reachable(model)
    found: list[Destination] = []
    covered: tuple[str, ...] = ()
    renamed: dict[str, str] = {}
    for prefix, module in walk(model):
        torchrec_internals.relink_position_weights(module)
        if isinstance(module, CachedEmbeddingBag):
            found.append(table_of(module, prefix[:-1]))
        elif not prefix.startswith(covered):
            tables, prefixes = torchrec_internals.tables_of(module, prefix)
            found += tables
            covered += prefixes
            renamed |= torchrec_internals.trainer_prefixes(module, prefix)
    found = [destination for destination in found if not is_excluded(destination.name, exclude)]

    tied = set()
    for wrapped_key, value in model.state_dict(keep_vars=True).items():
        key = plain_key(model, wrapped_key)
        wanted = not key.startswith(covered) and not is_excluded(table_name(key), exclude)
        if wanted and id(value) not in tied:
            tied.add(id(value))
            found += _destinations_of(table_name(key), value)

    if not found:
        frozen = "; torch.jit.freeze makes constants of them, so follow a model that is not frozen"
        raise InvalidInputError(
            "the model has no tables, parameters or buffers to follow"
            + (frozen if isinstance(model, torch.jit.ScriptModule) else "")
        )
    for destination in found:
        if any(tensor.is_meta for tensor in destination.tensors):
            raise InvalidInputError(
                f"{destination.name!r} is on the meta device and has no memory to update; wrap "
                "the model in DistributedModelParallel first, or build it on a real device"
            )
        if ours := next(filter(destination.name.startswith, renamed), None):
            destination.name = renamed[ours] + destination.name.removeprefix(ours)
    return found


def is_excluded(name: str, exclude: Sequence[str]) -> bool:
    return any(fnmatchcase(name, each) or fnmatchcase(name + ".weight", each) for each in exclude)


def find_readers(model: nn.Module) -> list[tuple[object, str]]:
    """The methods of all modules, since a caller may enter the model at any of them."""
    modules = {id(module): module for _, module in walk(model)}
    return [(module, name) for module in modules.values() for name in _reading_methods(module)]


def _reading_methods(module: nn.Module) -> list[str]:
    if isinstance(module, torch.jit.ScriptModule):
        return [name for name in module._c._method_names() if not name.startswith("_")]
    return ["forward", *torchrec_internals.reading_methods(module)]


def _check_reachable(model: object) -> None:
    """Refuse a model whose predictions would not read the tensors that we write."""
    if not isinstance(model, nn.Module):
        kind = type(model).__name__
        cure = _CURES.get(kind, "follow the module that holds the tensors")
        raise InvalidInputError(
            f"a replica needs an eager, compiled, traced or scripted torch.nn.Module, and this "
            f"is of type {kind}; {cure}"
        )
    check_compiled_modules(model)


def _destinations_of(name: str, value: Any) -> list[Destination]:
    if isinstance(value, ShardedTensor) and value.dim() == 2:
        pieces = [Piece(s.tensor, *s.metadata.shard_offsets) for s in value.local_shards()]
        return [MatrixDestination(name, value.size(), value.dtype, pieces)] if pieces else []
    plain = type(value) in (torch.Tensor, nn.Parameter) or torchrec_internals.is_table_view(value)
    if not plain or value.is_quantized or value.is_sparse:
        raise InvalidInputError(
            f"{name!r} is not a plain tensor, so it cannot be updated in place; "
            f"to leave it as it is, pass exclude=[{name!r}]"
        )
    constant = TRACED_CONSTANT.fullmatch(name)
    if value.dtype == torch.uint8 and value.numel() and (constant or _is_a_table(name)):
        raise InvalidInputError(
            f"{name!r} looks like quantized tables whose layout was lost in a conversion; trace "
            "the model with its TBEs registered and kept as leaves, or follow it as it was "
            f"before, {_SHARE_TENSORS}. If it is no table, pass exclude=[{name!r}]"
        )
    if constant and value.numel() and value.is_floating_point():
        raise InvalidInputError(
            f"{name!r} is a constant that tracing made, perhaps from buffers, and it would never "
            f"be updated; {PROXY_BUFFERS}. If it comes from no buffer, pass exclude=[{name!r}]"
        )
    return [TensorDestination(name, value)] if value.numel() and not constant else []


def _is_a_table(name: str) -> bool:
    return name.split(".")[-2:-1] in (["embedding_bags"], ["embeddings"])
