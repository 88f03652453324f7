"""`install`: attaches a stream to each flagged model at its first forward pass.

torch tells us of every module that is given a child or a buffer. From that we learn of sharded
modules and TBEs as they are built, and who their parents are. Nothing is patched, and a model's
triggers come off once it has run.
"""

import weakref
from typing import Any

from torch import nn
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_module_registration_hook,
)
from torch.utils.hooks import RemovableHandle

from trainer_hooks.base.hooks import Hook
from trainer_hooks.base.options import StreamOptions, installed
from trainer_hooks.capture import tbe
from trainer_hooks.model import attachment, discovery

_handles: list[RemovableHandle] = []
_parents: weakref.WeakKeyDictionary[nn.Module, list[weakref.ref[nn.Module]]] = (
    weakref.WeakKeyDictionary()
)
_triggers: weakref.WeakKeyDictionary[nn.Module, RemovableHandle] = weakref.WeakKeyDictionary()
_armed: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # ever: a TBE sets buffers in each forward


def install(address: str | None = None, **options: Any) -> None:
    """Make `enable_raw_embedding_streaming=True` stream, in models built from now on.

    Every rank must call it. `options` are those of `attach`, and become every stream's defaults.
    """
    StreamOptions(address=address, **options)
    installed.clear()
    installed.update(options, address=address)
    if not _handles:
        _handles.append(register_module_module_registration_hook(_child_added))
        _handles.append(register_module_buffer_registration_hook(_buffer_added))


def uninstall() -> None:
    """Undo `install`. Streams that have been attached go on."""
    for handle in (*_handles, *_triggers.values()):
        handle.remove()
    for registry in (_handles, _triggers, _armed, _parents, installed):
        registry.clear()


def _disarm(model: nn.Module) -> None:
    for module in discovery.modules_of(model):
        if handle := _triggers.pop(module, None):
            handle.remove()


def _child_added(parent: nn.Module, _: str, child: nn.Module | None) -> None:
    if child is None or type(child).__hash__ is None or type(parent).__hash__ is None:
        return
    known = [ref for ref in _parents.get(child, ()) if ref() not in (None, parent)]
    _parents[child] = [*known, weakref.ref(parent)]
    adapter = discovery.torchrec() if _from_torchrec(parent) else None
    if adapter and adapter.is_sharded(parent):
        _arm(parent)


def _buffer_added(module: nn.Module, *_: object) -> None:
    if tbe.is_tbe(module) and tbe.is_flagged(module):
        _arm(module)


def _from_torchrec(module: nn.Module) -> bool:
    """By name, so that other modules, built while TorchRec is half imported, do not import more."""
    return any(kind.__module__.startswith("torchrec.distributed") for kind in type(module).__mro__)


def _arm(module: nn.Module) -> None:
    if module not in _armed:
        _armed.add(module)
        _triggers[module] = module.register_forward_pre_hook(Hook(_first_forward))


def _first_forward(module: nn.Module, _: object) -> None:
    if module not in _triggers:
        return
    lineage = _lineage(module)
    adapter = discovery.torchrec()
    if tbe.is_tbe(module) and any(map(_owns_its_tbe, lineage[1:])):
        _disarm(module)
        return
    wrappers = [above for above in lineage if adapter and adapter.unwrap(above) is not None]
    model = (wrappers or lineage)[-1]
    if discovery.has_flag(model) and attachment.attached.isdisjoint(map(discovery.unwrap, lineage)):
        attachment.attach(model)
    _disarm(model)


def _owns_its_tbe(module: nn.Module) -> bool:
    is_kernel = _from_torchrec(module) and hasattr(type(module), "emb_module")
    return is_kernel or hasattr(module, "table_parts")


def _lineage(module: nn.Module) -> list[nn.Module]:
    """The module and those above it. Of several parents, the first that still holds it counts."""
    lineage = [module]
    while True:
        parents = [ref() for ref in _parents.get(lineage[-1], ())]
        holders = [
            parent
            for parent in parents
            if parent is not None
            and parent not in lineage
            and lineage[-1] in parent._modules.values()
        ]
        if not holders:
            return lineage
        lineage.append(holders[0])
