"""`Replay`: finds a place in an epoch again by drawing its batches once more.

A loader's order, its workers' seeds and what it has fetched ahead all follow from the state of
some random generators. So those are saved, and nothing of the loader's insides.
"""

from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from typing import Any, TypeGuard

import torch

from trainer_hooks.base.generators import get_generators, set_generators
from trainer_hooks.base.options import Stateful

_RECENT_DRAWS = 4
"""A batch that was fetched ahead may have been made in one of these, from shared generators."""
_HOLDERS = ("sampler", "batch_sampler", "generator", "synchronized_generator")


class Replay:
    def __init__(self) -> None:
        self.draws = 0
        """Since the epoch began."""
        self._start: dict[str, Any] = {}
        self._before: dict[int, Any] = {}  # the generators before the first draw and recent ones

    def begin(self, loaders: Iterable[object]) -> None:
        """An epoch is about to begin. Call this before making its iterator."""
        loaders = list(loaders)
        self.draws, self._before = 0, {}
        self._start = {
            "shared": get_generators(),
            "own": [generator.get_state() for generator in _generators_of(loaders)],
            "loaders": deepcopy([each.state_dict() for each in loaders if knows_its_place(each)]),
        }

    def before_draw(self) -> None:
        self._before[self.draws] = get_generators()
        if self.draws > _RECENT_DRAWS:
            self._before.pop(self.draws - _RECENT_DRAWS, None)
        self.draws += 1

    def rewind(self, loaders: Iterable[object]) -> None:
        """Put the generators and the loaders back as they were at `begin`."""
        loaders = list(loaders)
        for generator, state in zip(_generators_of(loaders), self._start["own"], strict=False):
            generator.set_state(state)
        stateful = (each for each in loaders if knows_its_place(each))
        for loader, state in zip(stateful, self._start["loaders"], strict=False):
            loader.load_state_dict(deepcopy(state))
        set_generators(self._start["shared"])

    def repeat(self, draw: Callable[[], object]) -> None:
        """Make the saved number of draws. This leaves the shared generators in no useful state."""
        for number in range(self.draws):
            set_generators(self._before.get(number, {}))
            draw()

    def state_dict(self) -> dict[str, Any]:
        return {"draws": self.draws, "start": self._start, "before": dict(self._before)}

    def load_state_dict(self, state: dict[str, Any], /) -> None:
        self.draws, self._start, self._before = (
            state["draws"],
            state["start"],
            dict(state["before"]),
        )


def knows_its_place(loader: object) -> TypeGuard[Stateful]:
    """Accelerate's loaders have the methods whether or not they work."""
    return isinstance(loader, Stateful) and getattr(loader, "use_stateful_dataloader", True)


def start_persistent_workers(loader: Any) -> None:
    """Such a loader draws its workers' seed in its first epoch only, so a later one must not."""
    if getattr(loader, "persistent_workers", False):
        next(iter(loader), None)


def _generators_of(holders: Iterable[object], depth: int = 4) -> Iterator[torch.Generator]:
    for holder in holders:
        if isinstance(holder, torch.Generator):
            yield holder
        elif holder is not None and depth:
            yield from _generators_of((getattr(holder, name, None) for name in _HOLDERS), depth - 1)
