"""Finds the optimizers, schedulers and gradient scalers that train a model but were not passed in.

Nothing leads from a parameter to its optimizer, so this searches the objects of the process.
"""

import gc
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler


@dataclass(frozen=True)
class Companions:
    """Each list is in no particular order."""

    optimizers: list[Optimizer]
    """Optimizers that wrap others are included."""
    schedulers: list[LRScheduler]
    """Schedulers that are inside another scheduler are left out."""
    scalers: list[GradScaler]
    """Only the scalers that are enabled and have not been used yet."""

    def __len__(self) -> int:
        return len(self.optimizers) + len(self.schedulers) + len(self.scalers)


def find_companions(trained: Collection[int], known: Collection[object]) -> Companions:
    """`trained` has the `id` of each parameter and parameter group that belongs to the job."""
    if not _search(trained, known):
        return Companions([], [], [])
    gc.collect()  # which is slow, but an optimizer that the program has dropped must not count
    return _search(trained, known)


def _search(trained: Collection[int], known: Collection[object]) -> Companions:
    kinds = {kind for base in (Optimizer, LRScheduler, GradScaler) for kind in _family(base)}
    # An instance refers to its class. `gc.get_objects()` would also hold the tuples that other
    # threads are still building, and CPython then raises SystemError in those threads.
    everything: list[Any] = [each for each in gc.get_referrers(*kinds) if type(each) in kinds]
    inner = [each for outer in everything for each in getattr(outer, "_schedulers", ())]
    left_out = set(map(id, [*known, *inner]))
    found = [each for each in everything if id(each) not in left_out]

    def trains(optimizer: object) -> bool:
        groups = getattr(optimizer, "param_groups", ())
        return any(id(each) in trained for group in groups for each in (group, *group["params"]))

    return Companions(
        [each for each in found if isinstance(each, Optimizer) and trains(each)],
        [s for s in found if isinstance(s, LRScheduler) and trains(getattr(s, "optimizer", None))],
        [s for s in found if isinstance(s, GradScaler) and s.is_enabled() and s._scale is None],
    )


def _family(kind: Any) -> Iterator[type]:
    yield kind
    for subclass in kind.__subclasses__():
        yield from _family(subclass)
