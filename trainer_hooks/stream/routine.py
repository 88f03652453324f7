"""`Routine`: tells whether a loop that never says where its steps end is in the middle of one.

A run's earlier steps show what the loop does around its optimizers. An object that changes before
the first backward pass, such as a loader, opens a step. Any other object that has changed after the
optimizers in every step so far, such as a scheduler, closes a step. A step has ended once all that
closes it has changed, and nothing that opens the next step has.
"""

from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import nn

from trainer_hooks.base.options import Stateful
from trainer_hooks.stream.trainer_state import Job

# The objects are looked at in every step, so these bound what is read of each.
_MOST_BYTES = 16 << 10
_MOST_ITEMS = 64
_MOST_LEVELS = 8


class Routine:
    """It belongs to the training thread."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._opening: set[str] | None = None  # until the first backward pass
        self._closing: set[str] | None = None  # until the first one that follows an optimizer
        self._marks = self._now(job.driven_by_loop())  # from the start, or the last optimizer
        self._in_gap = True  # no backward pass has followed those marks

    def after_optimizer(self) -> None:
        known = self._closing is not None
        watched = self._drawn() | (self._closing or set()) if known else self._job.driven_by_loop()
        self._marks, self._in_gap = self._now(watched), True

    def before_backward(self) -> None:
        in_gap, self._in_gap = self._in_gap, False
        if not in_gap:
            return
        if self._opening is None:
            self._opening = self._changed(self._marks)
        elif self._closing is None:
            self._closing = self._changed(self._marks.keys() - self._opening)
        else:  # a warm-up's scheduler, say, is stepped only for a while
            self._closing = self._changed(self._closing)

    def out_of_step(self, *, before_draw: bool) -> list[str]:
        """The names of the objects that are not as a step's end leaves them.

        `before_draw`: the caller says that the next step has not begun. A loader that has changed
        has then reached the end of an epoch.
        """
        if not self._in_gap:
            return []
        closing, drawn = self._closing or set(), set() if before_draw else self._drawn()
        return sorted((closing - self._changed(closing)) | self._changed(drawn))

    def _drawn(self) -> set[str]:
        """It leaves out modules, such as metrics, which an evaluation between steps changes too."""
        objects = self._job.driven_by_loop()
        return {n for n in self._opening or () if not isinstance(objects.get(n), nn.Module)}

    def _changed(self, names: Iterable[str]) -> set[str]:
        now = self._now(self._marks.keys() & set(names))
        return {name for name, mark in now.items() if mark != self._marks[name]}

    def _now(self, names: Iterable[str]) -> dict[str, object]:
        objects, marks = self._job.driven_by_loop(), {}
        for name in objects.keys() & set(names):
            with suppress(Exception):  # which saving the state reports, and training must not see
                marks[name] = _mark(_state_of(objects[name]))
        return marks


def _state_of(each: Stateful) -> object:
    """A module is not asked for its `state_dict`, which for a metric may be a collective."""
    if not isinstance(each, nn.Module):
        return each.state_dict()
    updates = sum(getattr(module, "_update_count", 0) for module in each.modules())
    return updates, list(each.parameters()), list(each.buffers())


def _mark(value: Any, level: int = 0) -> object:
    """A small value that differs if `value` has changed in a place that is cheap to read."""
    if isinstance(value, torch.Tensor):
        if value.is_cpu and value.layout == torch.strided and value.nbytes < _MOST_BYTES:
            return value.detach().flatten().contiguous().view(torch.uint8).numpy().tobytes()
        return None if value.is_inference() else value._version  # which waits for no GPU
    if isinstance(value, np.ndarray):
        return value.tobytes() if value.nbytes < _MOST_BYTES else value.shape
    if isinstance(value, Mapping | list | tuple | deque) and level < _MOST_LEVELS:
        items = value.values() if isinstance(value, Mapping) else value
        return len(value), [_mark(item, level + 1) for item in islice(items, _MOST_ITEMS)]
    if isinstance(value, float | np.generic):
        return repr(value)  # so that NaN equals itself
    return value if isinstance(value, int | str | bytes) else None
