"""Walks a model and finds this rank's part of every tensor in its `state_dict`."""

import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ps_core.errors import InvalidInputError
from ps_core.module_names import unwrap, walk
from ps_core.torch_versions import check_version
from trainer_hooks.base.modules import is_a, is_embedding
from trainer_hooks.base.part import Binding, Streamable
from trainer_hooks.base.ranks import Ranks
from trainer_hooks.capture import dtensor, tbe
from trainer_hooks.capture.dense import add_own_tensors
from trainer_hooks.capture.inventory import Inventory
from trainer_hooks.capture.optimizer_steps import watch_steps
from trainer_hooks.capture.optimizer_wrappers import flattened, plain_optimizers
from trainer_hooks.capture.optimizers import OptimizerIndex
from trainer_hooks.capture.stashing import watch_stashing
from trainer_hooks.capture.stepped import add_embedding
from trainer_hooks.capture.structure import Structure

if TYPE_CHECKING:
    from trainer_hooks.torchrec.adapter import TorchRec


def torchrec() -> "TorchRec | None":
    """Importing TorchRec takes seconds, and a model can use it only if someone already has."""
    if "torchrec" not in sys.modules:
        return None
    from trainer_hooks.torchrec.adapter import TorchRec

    return TorchRec()


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise InvalidInputError(f"the model must be a torch.nn.Module, not {type(model).__name__}")


def modules_of(model: nn.Module) -> Iterator[nn.Module]:
    """Every module that is not inside a `Streamable`, with the wrappers that TorchRec hides."""
    return (module for _, module in walk(model, stop_at=lambda m: isinstance(m, Streamable)))


def holders_of(model: nn.Module) -> Iterator[tuple[str, list[str] | None, nn.Module]]:
    """Each module once, with its prefix in `state_dict`, and its tables if it is a kernel's.

    A sharded collection is replaced by its kernels' modules, whose children are left out.
    """
    check_model(model)
    adapter, seen = torchrec(), set[int]()
    for prefix, module in walk(model, stop_at=lambda m: bool(adapter and adapter.has_kernels(m))):
        if id(module) in seen:
            continue
        seen.add(id(module))
        if adapter and adapter.has_kernels(module):
            yield from adapter.kernel_modules(module, prefix)
        elif unwrap(module) is module:
            yield prefix, None, module


def group_of(model: nn.Module, *, dense: bool = True) -> "dist.ProcessGroup | None":
    """The ranks over which the model is sharded or replicated."""
    adapter = torchrec()
    for module in modules_of(model):
        if isinstance(module, DistributedDataParallel):
            group: dist.ProcessGroup = module.process_group
            return group
        if adapter and (found := adapter.group_of(module)) is not None:
            return found
    return dtensor.group_of(modules_of(model), dense=dense)


def has_flag(model: nn.Module) -> bool:
    """Whether any table has `enable_raw_embedding_streaming`. All ranks get the same answer."""
    adapter = torchrec()
    return any(
        tbe.is_flagged(module) if tbe.is_tbe(module) else adapter and adapter.has_flag(module)
        for module in modules_of(model)
    )


def find_parts(
    model: nn.Module,
    binding: Binding,
    ranks: Ranks,
    *,
    without: nn.Module | None = None,
    found: Sequence[Optimizer] = (),
    is_stored: Callable[[str], bool] | None = None,
) -> Inventory:
    """Hooks into the model if `binding.watch`. A collective if the model has a bare TBE.

    `found` are optimizers of the model besides those in the options.
    """
    check_version("torch")
    adapter = torchrec()
    options = binding.options
    flagged = has_flag(model) and options.stateful is None  # a job that resumes needs every table
    optimizers = [*options.optimizers, *found]
    index = OptimizerIndex(
        plain_optimizers(optimizers), lenient=options._resumable and binding.watch
    )
    inventory = Inventory(binding, ranks, index, flagged, is_stored)
    if adapter:
        adapter.check(list(modules_of(model)))
    added = {id(without)}  # the modules that have been added with all that is inside them

    def visit(root: nn.Module, root_prefix: str) -> None:
        for prefix, module in walk(root, root_prefix, stop_at=lambda m: id(m) in added):
            if id(module) in added or unwrap(module) is not module:
                continue
            _refuse_fsdp1(module)
            inventory.note_fsdp(module)
            if isinstance(module, Streamable):
                _add_streamable(inventory, module, prefix)
            elif tbe.is_tbe(module):
                tbe.add_bare_tbe(inventory, module, prefix)
            elif not (adapter and adapter.add(inventory, module, prefix, visit)):
                # Tied weights are in `state_dict` under each name, so these may come again.
                (add_embedding if _is_table(module) else add_own_tensors)(inventory, module, prefix)
                continue
            added.add(id(module))

    # The first forward, at which `install` comes here, may be an evaluation.
    with torch.inference_mode(False), torch.no_grad():
        visit(model, "")
    _check_names(inventory)
    for unmatched in () if inventory.replicated or options._resumable else index.unmatched:
        warnings.warn(
            f"the {type(unmatched).__name__} in `optimizers` steps none of the tensors that are "
            "streamed or restored, so its state is left out; was it made for this model?",
            stacklevel=2,
        )
    if binding.watch:
        binding.clock.open_step.expect(flattened(optimizers))
        watch_steps(binding, inventory.step_listeners)
        watch_stashing(binding)
        streamed = (lambda _: True) if options.dense else _is_table
        inventory.checks.append(Structure(model, _is_opaque, streamed).check)
        with_state = [part for part in inventory.tables if part.schema.state]
        fused = adapter.fused_optimizers(model) if adapter else []
        for optimizer in (*options.optimizers, *plain_optimizers(found), *fused):
            inventory.resend_after(optimizer, "load_state_dict", with_state)
    return inventory


def _is_opaque(module: nn.Module) -> bool:
    """Whether its parts come from something other than the tensors and children that it shows."""
    adapter = torchrec()
    sharded = adapter and adapter.is_sharded(module) and not adapter.is_wrapper(module)
    return bool(sharded) or tbe.is_tbe(module) or isinstance(module, Streamable)


def _is_table(module: nn.Module) -> bool:
    """False of a subclass or parametrization with other tensors, which are streamed as dense."""
    only_weight = list(module._parameters) == ["weight"] and not module._buffers
    return only_weight and is_embedding(module)


def _refuse_fsdp1(module: nn.Module) -> None:
    if is_a(module, "FullyShardedDataParallel"):
        raise InvalidInputError(
            "FullyShardedDataParallel flattens its parameters, which then cannot be streamed or "
            "restored by name; use its successor, torch.distributed.fsdp.fully_shard"
        )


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
