"""Walks a model and finds this rank's part of every tensor in its `state_dict`."""

import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ps_core.errors import InvalidInputError
from trainer_hooks.base.part import Binding, Streamable
from trainer_hooks.base.ranks import Ranks
from trainer_hooks.base.versions import check_version
from trainer_hooks.capture import tbe
from trainer_hooks.capture.dense import add_own_tensors
from trainer_hooks.capture.inventory import Inventory
from trainer_hooks.capture.optimizers import OptimizerIndex, watch_steps
from trainer_hooks.capture.stepped import add_embedding

if TYPE_CHECKING:
    from trainer_hooks._torchrec.adapter import TorchRec


def torchrec() -> "TorchRec | None":
    """Importing TorchRec takes seconds, and a model can use it only if someone already has."""
    if "torchrec" not in sys.modules:
        return None
    from trainer_hooks._torchrec.adapter import TorchRec

    return TorchRec()


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise InvalidInputError(f"the model must be a torch.nn.Module, not {type(model).__name__}")


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside any wrappers. They leave no trace in names, so any job can restore."""
    adapter = torchrec()
    while True:
        if isinstance(module, DistributedDataParallel):
            module = module.module
        elif "_orig_mod" in module._modules:  # torch.compile
            module = module.get_submodule("_orig_mod")
        elif adapter and (inner := adapter.unwrap(module)) is not None:
            module = inner
        else:
            return module


def modules_of(module: nn.Module) -> Iterator[nn.Module]:
    """Wrappers too, which TorchRec's `modules()` leaves out, but nothing inside a `Streamable`."""
    yield module
    for child in () if isinstance(module, Streamable) else module._modules.values():
        if child is not None:
            yield from modules_of(child)


def group_of(model: nn.Module) -> "dist.ProcessGroup | None":
    """The ranks over which the model is sharded or replicated."""
    adapter = torchrec()
    for module in modules_of(model):
        if isinstance(module, DistributedDataParallel):
            group: dist.ProcessGroup = module.process_group
            return group
        if adapter and (found := adapter.group_of(module)) is not None:
            return found
    return None


def has_flag(model: nn.Module) -> bool:
    """Whether any table has `enable_raw_embedding_streaming`. All ranks get the same answer."""
    adapter = torchrec()
    return any(
        tbe.is_flagged(module) if tbe.is_tbe(module) else adapter and adapter.has_flag(module)
        for module in modules_of(model)
    )


def find_parts(
    model: nn.Module, binding: Binding, ranks: Ranks, *, without: nn.Module | None = None
) -> Inventory:
    """Hooks into the model if `binding.watch`. A collective if the model has a bare TBE."""
    check_version("torch")
    adapter = torchrec()
    flagged = has_flag(model)
    optimizers = binding.options.optimizers
    steppers = adapter.plain_optimizers(optimizers) if adapter else optimizers
    inventory = Inventory(binding, ranks, OptimizerIndex(steppers), flagged)
    if adapter:
        adapter.check(list(modules_of(model)))
    seen = {id(without)}

    def visit(module: nn.Module, prefix: str) -> None:
        module = unwrap(module)
        if id(module) in seen:
            return
        if isinstance(module, Streamable):
            _add_streamable(inventory, module, prefix)
        elif tbe.is_tbe(module):
            tbe.add_bare_tbe(inventory, module, prefix)
        elif not (adapter and adapter.add(inventory, module, prefix, visit)):
            # Tied weights are in `state_dict` under each of their names, so these may come again.
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and _holds_only_weight(module):
                add_embedding(inventory, module, prefix)
            else:
                add_own_tensors(inventory, module, prefix)
            for name, child in module._modules.items():
                if child is not None:
                    visit(child, f"{prefix}{name}.")
            return
        seen.add(id(module))

    # The first forward, at which `install` comes here, may be an evaluation.
    with torch.inference_mode(False), torch.no_grad():
        visit(model, "")
    _check_names(inventory)
    for unmatched in () if inventory.replicated else inventory.optimizers.unmatched:
        warnings.warn(
            f"the {type(unmatched).__name__} in `optimizers` steps none of the tensors that are "
            "streamed or restored, so its state is left out; was it made for this model?",
            stacklevel=2,
        )
    if binding.watch:
        watch_steps(binding, inventory.step_listeners)
        with_state = [part for part in inventory.tables if part.schema.state]
        fused = adapter.fused_optimizers(model) if adapter else []
        for optimizer in (*optimizers, *fused):
            inventory.resend_after(optimizer, "load_state_dict", with_state)
    return inventory


def _holds_only_weight(module: nn.Module) -> bool:
    """A subclass or a parametrization with other tensors is streamed as those."""
    return list(module._parameters) == ["weight"] and not module._buffers


def _add_streamable(inventory: Inventory, module: Any, prefix: str) -> None:
    parts = module.table_parts(replace(inventory.binding, prefix=prefix))
    for part in parts:
        inventory.add(part)
    inventory.resend_after_load(module, parts)


def _check_names(inventory: Inventory) -> None:
    parts = inventory.tables + inventory.dense
    places = Counter((part.schema.name, part.id_range, part.columns) for part in parts)
    for (name, *_), count in places.items():
        if count > 1:
            raise InvalidInputError(f"two tables of this model are called {name!r}; rename one")
