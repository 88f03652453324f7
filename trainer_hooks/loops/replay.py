"""`Replay`: finds a place in an epoch again by drawing its batches once more.

A loader's order, its workers' seeds and what it has fetched ahead all follow from the state of
some random generators. So those are saved, and nothing of the loader's insides. Persistent workers
carry their state from one epoch to the next, so they are taken through the earlier epochs too.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from copy import deepcopy
from typing import Any, TypeGuard

import torch

from ps_core.errors import ConflictError
from ps_core.torch_versions import private
from trainer_hooks.base.generators import get_generators, set_generators
from trainer_hooks.base.options import Stateful

_log = logging.getLogger(__name__)

_RECENT_DRAWS = 4
"""The generators are saved before so many draws, any of which may have made a prefetched batch."""
_MOST_PAST_EPOCHS = 256
"""Each adds about 10 KiB to the trainer's state."""
_HOLDERS = ("sampler", "batch_sampler", "generator", "synchronized_generator")


class Replay:
    def __init__(self) -> None:
        self.draws = 0
        """Since the epoch began."""
        self._start: dict[str, Any] = {}
        self._before: dict[int, Any] = {}  # the generators before the first draw and recent ones
        self._past: list[dict[str, Any]] = []  # the earlier epochs of persistent workers

    def begin(self, loaders: Iterable[object], epoch: int | None = None) -> None:
        """An epoch is about to begin. Call this before making its iterator.

        `epoch` is what the samplers were told, if that is not the count of earlier epochs.
        """
        loaders = list(loaders)
        if self.draws and any(map(keeps_workers, loaders)) and not self._has_forgotten_epochs:
            self._past.append({"start": self._start, "batches": list(map(_yielded, loaders))})
        self.draws, self._before = 0, {}
        self._start = {
            "epoch": epoch,
            "shared": get_generators(),
            "own": [generator.get_state() for generator in _generators_of(loaders)],
            "loaders": deepcopy([each.state_dict() for each in loaders if knows_its_place(each)]),
        }

    def before_draw(self) -> None:
        self._before[self.draws] = get_generators()
        if self.draws > _RECENT_DRAWS:
            self._before.pop(self.draws - _RECENT_DRAWS, None)
        self.draws += 1

    def catch_up(self, loaders: Iterable[Any], *, begun: bool = False) -> None:
        """Take persistent workers through the earlier epochs.

        `begun`: the caller has made the first epoch's iterator already.
        """
        loaders = list(loaders)
        if not (self._past and any(map(keeps_workers, loaders))):
            return
        if self._has_forgotten_epochs:
            raise ConflictError(
                f"persistent_workers cannot be brought back to their state after more than "
                f"{_MOST_PAST_EPOCHS} passes; turn them off to go on with new workers"
            )
        _log.warning(
            "reading a loader's %d finished passes again, to bring its persistent_workers back to "
            "their state; without persistent_workers, no finished pass is read",
            len(self._past),
        )
        for epoch, past in enumerate(self._past):
            _put_back(loaders, past["start"])
            iterators = []
            for loader in loaders:
                told = past["start"]["epoch"]
                set_epoch(loader, epoch if told is None else told)
                goes_on = begun and not epoch
                iterators.append(getattr(loader, "_iterator", None) if goes_on else iter(loader))
            for loader, iterator, count in zip(loaders, iterators, past["batches"], strict=True):
                with suppress(StopIteration):
                    while iterator is not None and count:
                        next(iterator)
                        if _yielded(loader) >= count:
                            break

    @property
    def _has_forgotten_epochs(self) -> bool:
        return len(self._past) > _MOST_PAST_EPOCHS

    def rewind(self, loaders: Iterable[object]) -> None:
        """Put the generators and the loaders back as they were at `begin`."""
        _put_back(list(loaders), self._start)

    def repeat(self, draw: Callable[[], object]) -> None:
        """Make the saved number of draws. This leaves the shared generators in no useful state."""
        for number in range(self.draws):
            set_generators(self._before.get(number, {}))
            draw()

    def state_dict(self) -> dict[str, Any]:
        place = {"draws": self.draws, "start": self._start, "before": dict(self._before)}
        return place | {"past": list(self._past)}

    def load_state_dict(self, state: dict[str, Any], /) -> None:
        self.draws, self._start = state["draws"], state["start"]
        self._before, self._past = dict(state["before"]), list(state["past"])


def knows_its_place(loader: object) -> TypeGuard[Stateful]:
    """Accelerate's loaders have the methods whether or not they work."""
    return isinstance(loader, Stateful) and getattr(loader, "use_stateful_dataloader", True)


def keeps_workers(loader: object) -> bool:
    return bool(getattr(loader, "persistent_workers", False))


def set_epoch(loader: object, epoch: int) -> None:
    batch_sampler = getattr(loader, "batch_sampler", None)
    for holder in (loader, *(getattr(each, "sampler", None) for each in (loader, batch_sampler))):
        if tell := getattr(holder, "set_epoch", None):
            tell(epoch)


def _yielded(loader: object) -> int:
    """How many batches persistent workers have given in their current epoch."""
    iterator = private(loader, "_iterator") if keeps_workers(loader) else None
    return 0 if iterator is None else int(private(iterator, "_num_yielded"))


def _put_back(loaders: list[Any], start: dict[str, Any]) -> None:
    for generator, state in zip(_generators_of(loaders), start["own"], strict=False):
        generator.set_state(state)
    stateful = (each for each in loaders if knows_its_place(each))
    for loader, state in zip(stateful, start["loaders"], strict=False):
        loader.load_state_dict(deepcopy(state))
    set_generators(start["shared"])


def _generators_of(holders: Iterable[object], depth: int = 4) -> Iterator[torch.Generator]:
    for holder in holders:
        if isinstance(holder, torch.Generator):
            yield holder
        elif holder is not None and depth:
            yield from _generators_of((getattr(holder, name, None) for name in _HOLDERS), depth - 1)
