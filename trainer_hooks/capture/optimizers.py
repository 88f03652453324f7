"""What `optimizer.step()` does to a model: when it runs, and which state it keeps."""

import inspect
import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ps_core.errors import InvalidInputError
from trainer_hooks.base.part import Binding
from trainer_hooks.base.turnstile import while_running
from trainer_hooks.capture.dtensor import is_dtensor, local


def watch_steps(binding: Binding, listeners: list[Callable[[Optimizer], None]]) -> None:
    """Hold the clock through every optimizer's step, and tell the listeners before letting go."""
    clock, process = binding.clock, os.getpid()  # a forked child has the hooks, but no stream
    stepping: set[int] = set()

    def before(optimizer: Optimizer, *_: object) -> None:
        if os.getpid() == process:
            if id(optimizer) in stepping:  # its last step broke off, and the listeners missed it
                clock.flushes += 1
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

    clock.open_step.expect(binding.options.optimizers)
    binding.cleanup.callback(register_optimizer_step_pre_hook(before).remove)
    binding.cleanup.callback(register_optimizer_step_post_hook(after).remove)


def _stepping_frame() -> FrameType:
    """The call of torch's that runs the hooks and the step between them."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__") != Optimizer.__module__:
        frame = frame.f_back
    return frame


@dataclass(frozen=True, eq=False)
class Optimized:
    """A parameter with the optimizer that steps it."""

    optimizer: Optimizer
    group: dict[str, Any]
    parameter: torch.Tensor
    _names: set[str] = field(default_factory=set)  # of its state, once probed

    def probe(self, shape: Iterable[int]) -> dict[str, Any]:
        """The state that a parameter of this shape has after a step.

        Optimizers make their state at the first step, but a table's schema is needed before it.
        """
        kind = type(self.optimizer)
        accepted = inspect.signature(kind).parameters
        settings = {key: value for key, value in self.group.items() if key != "params"}
        dummy = local(self.parameter).new_zeros(tuple(shape)).as_subclass(torch.Tensor)
        dummy.requires_grad_()
        gradient = torch.ones_like(dummy)
        dummy.grad = gradient.to_sparse(1) if issubclass(kind, torch.optim.SparseAdam) else gradient
        try:
            twin = kind([dummy], **{key: settings[key] for key in settings if key in accepted})
            twin.param_groups[0].update(settings)
            twin.step()
        except Exception as error:
            raise InvalidInputError(
                f"cannot tell which state {kind.__name__} keeps, since a trial step failed with "
                f"{error!r}; leave it out of `optimizers`"
            ) from error
        state = {name: value for name, value in twin.state[dummy].items() if value is not None}
        self._names.update(state)
        return state

    def get(self, name: str) -> Any:
        """This rank's share, or None if the optimizer has not made it yet."""
        value = self.optimizer.state.get(self.parameter, {}).get(name)
        return local(value).to_dense() if isinstance(value, torch.Tensor) else value

    def set(self, name: str, value: Any) -> None:
        if is_dtensor(self.parameter) and isinstance(value, torch.Tensor) and value.dim():
            whole = self.optimizer.state[self.parameter].get(name)
            if whole is None or local(whole).data_ptr() != value.data_ptr():
                whole = torch.zeros_like(self.parameter, dtype=value.dtype)
                local(whole).copy_(value)
            value = whole
        self.optimizer.state[self.parameter][name] = value

    def complete(self) -> None:
        """A rank that had no row to restore has the count of steps, and needs zeros beside it."""
        state = self.optimizer.state.get(self.parameter)
        if state and not self._names <= state.keys():
            for name, value in self.probe(local(self.parameter).shape).items():
                if name not in state:
                    self.set(name, torch.zeros_like(value) if torch.is_tensor(value) else 0)

    def forget_if_blank(self) -> None:
        """State that did not exist is stored as zeros. Let the optimizer make its own again."""
        values = map(self.get, self.optimizer.state.get(self.parameter, {}))
        blank = not any(
            (value.any() if torch.is_tensor(value) else value)
            for value in values
            if value is not None
        )
        if blank and not isinstance(self.optimizer, torch.optim.Adagrad):  # which makes it once
            self.optimizer.state.pop(self.parameter, None)


class OptimizerIndex:
    """Finds the parameter in which a tensor lies. TorchRec's tables are views into larger ones."""

    def __init__(self, optimizers: Iterable[Optimizer]) -> None:
        self._by_storage: dict[int, list[Optimized]] = {}
        self.unmatched: set[Optimizer] = set()
        """Those that have parameters, of which `find` has not yet met any."""
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    if parameter.numel():
                        self.unmatched.add(optimizer)
                        entry = Optimized(optimizer, group, parameter)
                        self._by_storage.setdefault(_storage(parameter), []).append(entry)

    def find(self, tensor: torch.Tensor) -> tuple[Optimized, int] | None:
        """The parameter, and how many of its values come before `tensor`."""
        for entry in self._by_storage.get(_storage(tensor), ()) if self._by_storage else ():
            if entry.parameter is tensor:
                self.unmatched.discard(entry.optimizer)
                return entry, 0
            offset = int(tensor.storage_offset() - entry.parameter.storage_offset())
            if 0 <= offset <= entry.parameter.numel() - tensor.numel():
                self.unmatched.discard(entry.optimizer)
                return entry, offset
        return None


def _storage(tensor: torch.Tensor) -> int:
    return id(tensor) if is_dtensor(tensor) else tensor.untyped_storage().data_ptr()
