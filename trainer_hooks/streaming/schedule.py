"""`SnapshotSchedule`: finds the moments for `snapshot_every`.

A snapshot must catch the loop between two steps: after the last optimizer, after the schedulers
that follow it, and before the next batch is drawn. No hook marks that place, so the schedule waits
for the same calls that ended the step before.
"""

import functools
import inspect
import logging
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch.amp.grad_scaler import GradScaler

from trainer_hooks.base.clock import StepClock
from trainer_hooks.base.options import StreamOptions

_log = logging.getLogger(__name__)

_OVERDUE_STEPS = 256


class SnapshotSchedule:
    """It belongs to the training thread, and decides alike on all ranks."""

    def __init__(
        self,
        options: StreamOptions,
        clock: StepClock,
        cleanup: ExitStack,
        take: Callable[[], object],
    ) -> None:
        self._every, self._clock, self._take = options.snapshot_every, clock, take
        self._last = 0  # the step of the last snapshot
        self._ended: tuple[int, int] | None = None  # the passes and the step at the last end
        self._awaited: set[str] = set()
        self._called: set[str] = set()  # since that end
        self._warned: set[str] = set()
        for name, each in (options.stateful or {}).items() if self._every else ():
            method = "update" if isinstance(each, GradScaler) else "step"
            if inspect.isfunction(inspect.getattr_static(each, method, None)):
                call = f"stateful[{name!r}].{method}()"
                _after_calls(each, method, functools.partial(self._after_call, call), cleanup)
                self._called.add(call)  # the first step waits for them all

    def count_from(self, step: int) -> None:
        self._last = step

    def after_update(self) -> None:
        if not self._every:
            return
        if self._clock.open_step.is_between_steps:
            if self._ended != self._now:
                self._ended, self._awaited, self._called = self._now, self._called, set()
            self._take_if_due()
        elif self._clock.step > self._last + 2 * self._every + _OVERDUE_STEPS:
            self._warn(
                f"snapshot_every has seen no step end since step {self._last}, as when no torch "
                "optimizer applies the gradients, or rows are set directly; call "
                "stream.async_snapshot() between steps"
            )

    @property
    def _now(self) -> tuple[int, int]:
        return self._clock.open_step.passes, self._clock.step

    def _after_call(self, call: str) -> None:
        if self._ended == self._now and self._clock.open_step.is_between_steps:
            if self._last == self._clock.step and call not in self._awaited | self._called:
                self._warn(
                    f"{call} came after a snapshot of the same step, so a run that resumes from "
                    "that must repeat it; to avoid this, call stream.async_snapshot() after it"
                )
            self._called.add(call)
            self._take_if_due()

    def _take_if_due(self) -> None:
        step, every = self._clock.step, self._every
        if every and step // every > self._last // every and self._awaited <= self._called:
            self._last = step
            self._take()

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            _log.warning("%s", message)


def _after_calls(owner: object, name: str, then: Callable[[], None], cleanup: ExitStack) -> None:
    """On its class, since a scheduler's `state_dict` is whatever attributes it has."""
    kind, watched = type(owner), [owner]
    method, inherited = getattr(kind, name), name not in vars(kind)

    @functools.wraps(method)
    def around(self: object, *arguments: Any, **keywords: Any) -> Any:
        result = method(self, *arguments, **keywords)
        if any(self is each for each in watched):
            then()
        return result

    def undo() -> None:
        watched.clear()
        if vars(kind).get(name) is around:  # or else another stream's is on top, and calls this
            delattr(kind, name) if inherited else setattr(kind, name, method)

    setattr(kind, name, around)
    cleanup.callback(undo)
