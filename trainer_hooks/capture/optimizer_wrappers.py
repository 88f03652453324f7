"""Optimizers that hold other optimizers, as TorchRec's, Accelerate's and ZeRO do."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch.optim import Optimizer

from trainer_hooks.base.modules import is_a


def held_by(optimizer: Any) -> list[Optimizer]:
    """The optimizers that this one holds directly."""
    if is_a(optimizer, "CombinedOptimizer"):
        return [inner for _, inner in optimizer.optimizers]
    values = vars(optimizer).values()
    held = (each for v in values for each in (v if type(v) in (list, tuple) else [v]))
    return [each for each in held if isinstance(each, Optimizer)]


def flattened(optimizers: Iterable[Optimizer]) -> list[Optimizer]:
    """These optimizers and all that they hold, each once, and each wrapper after its contents."""
    seen: set[int] = set()

    def visit(optimizer: Optimizer) -> Iterator[Optimizer]:
        if id(optimizer) not in seen:
            seen.add(id(optimizer))
            for inner in held_by(optimizer):
                yield from visit(inner)
            yield optimizer

    return [each for optimizer in optimizers for each in visit(optimizer)]


def plain_optimizers(optimizers: Iterable[Optimizer]) -> list[Optimizer]:
    """The torch optimizers among or inside these, whose state can travel with the model's tables.

    That leaves out fused ones, and ZeRO's, whose state for a parameter lies on one rank only.
    """
    everything = flattened(optimizers)
    zero = [each for each in everything if is_a(each, "ZeroRedundancyOptimizer")]
    local = set(flattened(zero))
    return [
        each
        for each in everything
        if not (held_by(each) or is_a(each, "KeyedOptimizer") or each in local)
    ]
