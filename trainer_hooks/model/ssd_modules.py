"""Finds the modules that hold a model's rows on this rank, sharded or not."""

from torch import nn

from trainer_hooks.model import discovery
from trainer_hooks.ssd.bags import SSDEmbeddingBags


def ssd_modules(model: nn.Module) -> list[SSDEmbeddingBags]:
    """This rank's SSD-backed modules, to `flush`, `expire`, `reset` or `close` under TorchRec."""
    return [module for _, module in prefixed_modules(model)]


def prefixed_modules(model: nn.Module) -> list[tuple[str, SSDEmbeddingBags]]:
    holders = discovery.holders_of(model)
    return [(prefix, m) for prefix, _, m in holders if isinstance(m, SSDEmbeddingBags)]
