"""Keeps readers of rows out while any `optimizer.step()` runs."""

import os
import sys
from collections.abc import Callable
from types import FrameType

from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from trainer_hooks.base.part import Binding
from trainer_hooks.base.turnstile import while_running


def watch_steps(binding: Binding, listeners: list[Callable[[Optimizer], None]]) -> None:
    """Hold the clock through every optimizer's step, and tell the listeners before letting go."""
    clock, process = binding.clock, os.getpid()  # a forked child has the hooks, but no stream
    stepping: set[int] = set()

    def before(optimizer: Optimizer, *_: object) -> None:
        if os.getpid() == process:
            if id(optimizer) in stepping:  # its last step raised, so the listeners marked no rows
                clock.flushes += 1  # which makes the next send scan every table
            stepping.add(id(optimizer))
            # No hook runs after a step that raises, so the hold ends with the call itself.
            what = f"{type(optimizer).__name__}.step()"
            clock.hold(id(optimizer), what, while_running(_stepping_frame()))

    def after(optimizer: Optimizer, *_: object) -> None:
        if os.getpid() == process:
            for listener in listeners:
                listener(optimizer)
            stepping.discard(id(optimizer))
            clock.release(id(optimizer))
            clock.optimizer_stepped(optimizer)

    binding.cleanup.callback(register_optimizer_step_pre_hook(before).remove)
    binding.cleanup.callback(register_optimizer_step_post_hook(after).remove)


def _stepping_frame() -> FrameType:
    """The frame of torch's wrapper, which runs the pre-hooks, the step and the post-hooks."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__") != Optimizer.__module__:
        frame = frame.f_back
    return frame
