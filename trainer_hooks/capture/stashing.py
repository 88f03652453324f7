"""TorchRec's `MemoryStashingManager`, which moves optimizer state off the GPU between steps.

Under `TrainPipelineSparseDistOptStash` a thread of its own points each tensor at a buffer that a
copy has yet to fill, first on the host and later on the GPU again. That thread holds the clock
while it does, and reads are ordered after the copies.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from ps_core.torch_versions import private
from trainer_hooks.base.clock import StepClock
from trainer_hooks.base.part import Binding

_clocks: list[StepClock] = []
"""The clocks of the open streams that read optimizer state."""


def watch_stashing(binding: Binding) -> None:
    module = sys.modules.get("torchrec.distributed.memory_stashing")
    if module and binding.options.optimizer_state:
        _wrap_once(private(module, "MemoryStashingManager"))
        _clocks.append(binding.clock)
        binding.cleanup.callback(_clocks.remove, binding.clock)


@functools.cache
def _wrap_once(manager: Any) -> None:
    """With no stream open, the wrappers only pass calls on."""

    def stashed() -> None:
        manager.d2h_stream().synchronize()  # since the host reads its buffers directly

    def restored() -> None:
        with torch.cuda.stream(manager.h2d_stream()), _holding_clocks():
            pass  # a clock learns of each CUDA stream on which it is held

    _wrap(manager, "stash_optimizer_state", stashed)
    _wrap(manager, "restore_optimizer_state", restored)


def _wrap(manager: Any, name: str, then: Callable[[], None]) -> None:
    method = private(manager, name)

    @functools.wraps(method)
    def around(*arguments: Any, **keywords: Any) -> Any:
        with _holding_clocks() as any_held:
            result = method(*arguments, **keywords)
            if any_held:
                then()
        return result

    setattr(manager, name, staticmethod(around))


@contextmanager
def _holding_clocks() -> Iterator[bool]:
    with ExitStack() as holds:
        for clock in (clocks := _clocks.copy()):
            holds.enter_context(clock.changing())
        yield bool(clocks)
