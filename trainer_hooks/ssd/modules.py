"""Finds the modules that hold a model's rows on this rank, sharded or not."""

from collections.abc import Iterator

from torch import nn

from trainer_hooks.model import discovery
from trainer_hooks.ssd.bags import SSDEmbeddingBags


def ssd_modules(model: nn.Module) -> list[SSDEmbeddingBags]:
    """This rank's SSD-backed modules, to `flush`, `expire`, `reset` or `close` under TorchRec."""
    return [module for _, module in prefixed_modules(model)]


def prefixed_modules(model: nn.Module) -> list[tuple[str, SSDEmbeddingBags]]:
    return [(prefix, m) for prefix, _, m in walk(model) if isinstance(m, SSDEmbeddingBags)]


def walk(model: nn.Module) -> Iterator[tuple[str, list[str] | None, nn.Module]]:
    """Each module once, with its prefix in `state_dict`, and its tables if it is a kernel's.

    A sharded collection gives way to its kernels' modules, whose children are left out.
    """
    discovery.check_model(model)
    has_torchrec = discovery.torchrec() is not None
    if has_torchrec:
        from trainer_hooks._torchrec.kernel_modules import kernel_modules
    seen: set[int] = set()

    def visit(module: nn.Module, prefix: str) -> Iterator[tuple[str, list[str] | None, nn.Module]]:
        module = discovery.unwrap(module)
        if id(module) in seen:
            return
        seen.add(id(module))
        if has_torchrec and (kernels := kernel_modules(module)) is not None:
            yield from ((prefix + container, names, inner) for container, names, inner in kernels)
            return
        yield prefix, None, module
        for name, child in module.named_children():
            yield from visit(child, f"{prefix}{name}.")

    return visit(model, "")
