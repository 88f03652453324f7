"""The one rule by which a model's tensors are named, for the trainer and the replica alike.

A name is a `state_dict` key without what wrappers add to it, so the two may wrap, compile or shard
the same model differently. Wrappers are told by their classes' names, which needs no torch.
"""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

_Module = TypeVar("_Module")

_WRAPPERS = {
    "DistributedDataParallel": "module",
    "DistributedModelParallel": "_dmp_wrapped_module",
    "OptimizedModule": "_orig_mod",
}
"""By a wrapper's class, the name of the child that is the wrapped model."""
_HIDDEN = ("_checkpoint_wrapped_module", "_fsdp_wrapped_module")
"""Children that `state_dict` leaves out of its keys, and that a stored name may have."""


def unwrap(module: _Module) -> _Module:
    """The module inside any wrappers."""
    while child := _wrapped_child(module):
        module = getattr(module, child)
    return module


def walk(
    module: Any, prefix: str = "", *, stop_at: Callable[[Any], bool] = lambda module: False
) -> Iterator[tuple[str, Any]]:
    """Yield each module, wrappers too, with the prefix of its tensors' names.

    A shared module comes once for each parent. Modules for which `stop_at` is true are not entered.
    """
    yield prefix, module
    wrapped = _wrapped_child(module)
    if not wrapped and stop_at(module):
        return
    for name, child in module._modules.items():
        if child is not None:
            inner = prefix if name in (wrapped, *_HIDDEN) else f"{prefix}{name}."
            yield from walk(child, inner, stop_at=stop_at)


def plain_key(model: Any, key: str) -> str:
    """A key of `model.state_dict()`, without the parts that wrappers have added."""
    kept, module = [], model
    for part in key.split("."):
        if part != _wrapped_child(module):
            kept.append(part)
            module = unwrap(module)  # a wrapper may also keep its child out of the key
        module = getattr(module, part, None)
    return ".".join(kept)


def table_name(key: str) -> str:
    """The form in which a `state_dict` key and a stored table's `state_key` are compared."""
    return ".".join(part for part in key.split(".") if part not in _HIDDEN).removesuffix(".weight")


def _wrapped_child(module: object) -> str | None:
    names = (kind.__name__ for kind in type(module).__mro__)
    return next((_WRAPPERS[name] for name in names if name in _WRAPPERS), None)
