"""Finds a model's SSD-backed modules on this rank, without importing FBGEMM as they do."""

from typing import TYPE_CHECKING, TypeGuard

from torch import nn

from trainer_hooks.base.modules import is_a
from trainer_hooks.model import discovery

if TYPE_CHECKING:
    from trainer_hooks.ssd.bags import SSDEmbeddingBags


def is_ssd(module: object) -> "TypeGuard[SSDEmbeddingBags]":
    return is_a(module, "SSDEmbeddingBags")


def ssd_modules(model: nn.Module) -> "list[SSDEmbeddingBags]":
    """This rank's SSD-backed modules, to `flush`, `expire`, `reset` or `close` under TorchRec."""
    return [module for _, module in ssd_modules_of(model)]


def ssd_modules_of(model: nn.Module) -> "list[tuple[str, SSDEmbeddingBags]]":
    """Each module with the prefix of its tables' names."""
    return [(prefix, each) for prefix, _, each in discovery.holders_of(model) if is_ssd(each)]
