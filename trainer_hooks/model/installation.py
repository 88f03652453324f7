"""`install`: attaches a stream to each flagged model at its first forward pass.

torch tells us of every module that is given a child or a buffer. From that we learn of sharded
modules and TBEs as they are built, and who their parents are. Only those with the flag get
triggers, which come off once the model has run. Other models are not touched.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.utils.hooks import RemovableHandle

from ps_core.module_names import unwrap
from trainer_hooks.base.hooks import Wrapper, uncompiled
from trainer_hooks.base.modules import is_embedding
from trainer_hooks.base.options import StreamOptions, installed
from trainer_hooks.capture import tbe
from trainer_hooks.model import attachment, discovery

_handles: list[RemovableHandle] = []
_for_all: list[RemovableHandle] = []  # the extra hook of `install_all`
_parents: weakref.WeakKeyDictionary[nn.Module, list[weakref.ref[nn.Module]]] = (
    weakref.WeakKeyDictionary()
)
_triggers: weakref.WeakKeyDictionary[nn.Module, weakref.WeakSet[Wrapper]] = (
    weakref.WeakKeyDictionary()
)
_armed: weakref.WeakSet[nn.Module] = weakref.WeakSet()
"""Modules that have ever had triggers. A TBE sets buffers in each forward, and must get no more."""


def install(address: str | None = None, **options: Any) -> None:
    """Make `enable_raw_embedding_streaming=True` stream, in models built from now on.

    Every rank must call it. `options` are those of `attach`, and become every stream's defaults.
    """
    StreamOptions(address=address, **options)
    installed.clear()
    installed.update(options, address=address)
    if not _handles:
        _handles.append(register_module_module_registration_hook(_child_added))
        _handles.append(register_module_buffer_registration_hook(_tensor_added))


def install_all(address: str | None = None, **options: Any) -> None:
    """Like `install`, for every model that has a table, with the flag or without."""
    install(address, **options)
    if not _for_all:
        _for_all.append(register_module_parameter_registration_hook(_tensor_added))


def _disarm(model: nn.Module) -> None:
    for module in discovery.modules_of(model):
        for trigger in list(_triggers.pop(module, ())):
            trigger.remove()


def _child_added(parent: nn.Module, _: str, child: nn.Module | None) -> None:
    if torch.compiler.is_compiling() or child is None:
        return
    if type(child).__hash__ is None or type(parent).__hash__ is None:
        return
    known = [ref for ref in _parents.get(child, ()) if ref() not in (None, parent)]
    _parents[child] = [*known, weakref.ref(parent)]
    _arm_table(parent)
    _arm_table(child)
    if child in _triggers and _owns_its_tables(parent):
        _disarm(child)
    adapter = discovery.torchrec() if _from_torchrec(parent) else None
    if not adapter or not adapter.is_sharded(parent) or parent in _armed:
        return
    if _for_all or discovery.has_flag(parent) or discovery.has_flag(child):
        # A pipeline distributes a batch, and may even look it up, before the model's forward.
        _arm(parent, "forward" if adapter.is_wrapper(parent) else "input_dist")


def _tensor_added(module: nn.Module, *_: object) -> None:
    if not torch.compiler.is_compiling() and type(module).__hash__ is not None:
        _arm_table(module)


def _arm_table(module: nn.Module) -> None:
    if tbe.is_tbe(module):
        if _for_all or tbe.is_flagged(module):
            _arm(module, *(name for name in ("forward", "prefetch") if hasattr(module, name)))
    elif _for_all and (_is_streamable(module) or is_embedding(module)):
        _arm(module, "forward")


def _from_torchrec(module: nn.Module) -> bool:
    """By name, so that other modules, built while TorchRec is half imported, do not import more."""
    return any(kind.__module__.startswith("torchrec.distributed") for kind in type(module).__mro__)


def _arm(module: nn.Module, *methods: str) -> None:
    """Wrap these methods in triggers. Compiled code would go on calling a removed hook."""
    if module not in _armed:
        _armed.add(module)
        _triggers[module] = weakref.WeakSet(
            Wrapper(module, name, uncompiled(partial(_first_call, module, name), "this model"))
            for name in methods
        )


def _first_call(
    module: nn.Module, name: str, _: Callable[..., Any], /, *arguments: Any, **keywords: Any
) -> Any:
    _attach(module)
    _disarm(module)
    return getattr(module, name)(*arguments, **keywords)  # as the stream has wrapped it


def _attach(module: nn.Module) -> None:
    chain = _with_ancestors(module)
    adapter = discovery.torchrec()
    if any(map(_owns_its_tables, chain[1:])):
        return
    wrappers = [above for above in chain if adapter and adapter.is_wrapper(above)]
    model = (wrappers or chain)[-1]
    wanted = _for_all or discovery.has_flag(model)
    if wanted and attachment.attached.isdisjoint(map(unwrap, chain)):
        attachment.attach(model)._steps.began_after_first_batch()
    _disarm(model)


def _owns_its_tables(module: nn.Module) -> bool:
    is_kernel = _from_torchrec(module) and hasattr(type(module), "emb_module")
    return is_kernel or _is_streamable(module)


def _is_streamable(module: nn.Module) -> bool:
    return hasattr(type(module), "table_parts")  # a module that is being built may lack anything


def _with_ancestors(module: nn.Module) -> list[nn.Module]:
    """The module and those above it. Of several parents, the first that still holds it counts."""
    chain = [module]
    while True:
        parents = [ref() for ref in _parents.get(chain[-1], ())]
        holders = [
            parent
            for parent in parents
            if parent is not None and parent not in chain and chain[-1] in parent._modules.values()
        ]
        if not holders:
            return chain
        chain.append(holders[0])
