"""`SnapshotSchedule`: finds the moments for `snapshot_every`.

A snapshot must catch the loop between two steps: after the last optimizer, after the schedulers
that follow it, and before the next batch is drawn. No hook marks that place, so the schedule waits
for the same calls that ended the step before.
"""

import functools
import inspect
import logging
import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch.amp.grad_scaler import GradScaler

from ps_core.logs import Throttle
from trainer_hooks.base.clock import StepClock
from trainer_hooks.base.hooks import wrap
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
        self._warnings = Throttle(math.inf)
        self._rate_set = False  # since the last of those calls
        self._rate_set_last_time = False
        self.rates_follow = False
        """A snapshot is being taken, and the loop has yet to pass its fused rates on."""
        for name, each in (options.stateful or {}).items() if self._every else ():
            method = "update" if isinstance(each, GradScaler) else "step"
            if inspect.isfunction(inspect.getattr_static(each, method, None)):
                call = f"stateful[{name!r}].{method}()"
                _after_calls(each, method, functools.partial(self._after_call, call), cleanup)
                self._called.add(call)  # the first step waits for them all

    def watch_rate(self, module: object, cleanup: ExitStack) -> None:
        """A fused optimizer passes its rate to the module in `step` and in `zero_grad`.

        A loop that calls one of those after its scheduler will not do so again on resuming.
        """

        def around(call: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
            self._rate_set |= self._ended == self._now
            return call(*arguments, **keywords)

        if self._every and self._called and hasattr(module, "set_learning_rate"):
            wrap(module, "set_learning_rate", around, cleanup)
            self._called.add("a whole step, which shows the order")

    def count_from(self, step: int) -> None:
        self._last = step

    def after_update(self) -> None:
        if not self._every:
            return
        if self._clock.open_step.is_between_steps:
            if self._ended != self._now:
                self._ended, self._awaited, self._called = self._now, self._called, set()
                self._rate_set_last_time, self._rate_set = self._rate_set, False
            self._take_if_due()
        elif self._clock.step > self._last + 2 * self._every + _OVERDUE_STEPS:
            self._warn(
                f"snapshot_every has seen no step end since step {self._last}, as when no torch "
                "optimizer applies the gradients; call stream.async_snapshot() between steps"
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
            self._rate_set = False
            self._take_if_due()

    def _take_if_due(self) -> None:
        step, every = self._clock.step, self._every
        if every and step // every > self._last // every and self._awaited <= self._called:
            self._last, self.rates_follow = step, self._rate_set_last_time
            try:
                self._take()
            finally:
                self.rates_follow = False

    def _warn(self, message: str) -> None:
        if self._warnings.allows(message):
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
