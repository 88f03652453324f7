"""The modules that hold a sharded collection's rows, which `modules()` does not reach."""

from collections.abc import Iterator

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from trainer_hooks._torchrec.sharded import COLLECTIONS, container_of
from trainer_hooks.base.versions import private


def kernel_modules(module: nn.Module) -> list[tuple[str, list[str], nn.Module]] | None:
    """Each one's prefix, table names and module on this rank. None if this is no collection."""
    return list(_walk(module)) if isinstance(module, COLLECTIONS) else None


def _walk(collection: nn.Module) -> Iterator[tuple[str, list[str], nn.Module]]:
    for lookup in private(collection, "_lookups"):
        while isinstance(lookup, DistributedDataParallel):
            lookup = lookup.module
        for kernel in private(lookup, "_emb_modules"):
            yield f"{container_of(collection)}.", kernel.config.table_names(), kernel.emb_module
