"""`OpenStep`: what a training step has begun and not yet finished.

A step changes buffers and creates rows in its forward pass, updates fused tables in its backward
pass, and everything else in any number of optimizers. The model is consistent only between
steps.
"""

import sys
import time
from collections.abc import Iterable, Sequence

import torch
from torch import nn
from torch.optim import Optimizer

from ps_client import exits


class OpenStep:
    """The training thread reports each event of a step. Any thread may read the properties."""

    def __init__(self) -> None:
        self.passes = 0
        self.in_pass = False
        self._pass_failed = False
        self._created_rows = self._set_by_caller = False
        self._progressed_at = time.monotonic()
        self._waiting: dict[int, torch.Tensor] = {}  # parameters with a gradient to apply
        self._optimized: set[int] = set()  # parameters that an optimizer is known to step
        self._optimizers_given = False
        self._flushed = False  # since the last backward pass or optimizer step
        self._ended_by_loop = False  # so any gradients that wait belong to a later step
        self._first_stepped_at: int | None = None  # the pass after which an optimizer first ran
        self._buffers: list[tuple[dict[str, torch.Tensor | None], str]] = []
        self._versions: list[int] = []

    def watch_buffers(self, modules: Iterable[nn.Module]) -> None:
        """A forward pass may change these modules' buffers, as BatchNorm's does."""
        self._buffers += [
            (module._buffers, name)
            for module in modules
            for name in module._buffers.keys() - module._non_persistent_buffers_set
        ]
        self._note_progress()

    def expect(self, optimizers: Sequence[Optimizer]) -> None:
        """Name all the optimizers that training has, or none if they are not known."""
        self._optimizers_given = bool(optimizers)
        self._optimized.update(*map(_parameters_of, optimizers))

    def creating_rows(self) -> None:
        """A forward pass is about to create rows."""
        self._created_rows = True

    def set_by_caller(self) -> None:
        """Rows have been set directly, so only the caller knows whether their step has more."""
        self._set_by_caller = True

    def got_gradient(self, parameter: torch.Tensor) -> None:
        self._waiting[id(parameter)] = parameter

    def pass_ended(self, *, failed: bool) -> None:
        self.passes += 1
        self._pass_failed, self._flushed, self._ended_by_loop = failed, False, False
        self._note_progress()
        self.in_pass = False

    def optimizer_stepped(self, optimizer: Optimizer) -> None:
        applied, self._flushed = _parameters_of(optimizer), False
        self._optimized |= applied
        if self._first_stepped_at is None and self.passes:
            self._first_stepped_at = self.passes
        # After one round of the optimizers, what none of them steps is frozen or set by hand.
        first_round = not self._optimizers_given and self._first_stepped_at in (None, self.passes)
        self._waiting = {
            key: parameter
            for key, parameter in self._waiting.copy().items()
            if key not in applied and (first_round or key in self._optimized)
        }
        self._note_progress()

    def declare_ended(self) -> None:
        """The user has set the step or loaded a model, so nothing of the last step is pending."""
        self._waiting, self._pass_failed = {}, False
        self._note_progress()

    def loop_ended_step(self) -> None:
        """The loop has ended a step. Gradients that wait are saved with the trainer's state."""
        self._pass_failed, self._flushed, self._ended_by_loop = False, False, True
        self._note_progress()

    def flushed(self) -> None:
        """The user has flushed here, so an exit with no further training may settle the model."""
        self._flushed = True
        self._note_progress()

    def _note_progress(self) -> None:
        self._created_rows = self._set_by_caller = False
        self._progressed_at = time.monotonic()
        self._versions = self._buffer_versions()

    def lacks_updates(self, *, surely: bool) -> bool:
        """True if the last backward pass has failed, or if a gradient awaits an optimizer.

        A pass that fails may leave no gradient to show for the updates that it never made.
        """
        return self._pass_failed or self.awaits_optimizer(surely=surely)

    def awaits_optimizer(self, *, surely: bool) -> bool:
        """True if a gradient has been neither applied nor dropped.

        With `surely`, only the parameters that a known optimizer steps count.
        """
        return bool(self.awaiting_optimizer(surely=surely))

    def awaiting_optimizer(self, *, surely: bool) -> list[torch.Tensor]:
        """The parameters for which `awaits_optimizer` is true."""
        return [
            parameter
            for key, parameter in self._waiting.copy().items()
            if parameter.grad is not None and (not surely or key in self._optimized)
        ]

    @property
    def has_created_rows(self) -> bool:
        """True if a forward pass may have created rows since the last update."""
        return self._created_rows

    @property
    def knows_optimizers(self) -> bool:
        """Whether any optimizer that training has would have shown itself by now."""
        return self.passes > 1 or self._first_stepped_at is not None

    @property
    def is_unfinished(self) -> bool:
        """True if a backward pass is running or has failed, or if gradients await an optimizer."""
        waits = not self._ended_by_loop and self.awaits_optimizer(surely=True)
        return self.in_pass or self._pass_failed or waits

    @property
    def is_between_steps(self) -> bool:
        """True only if no gradient is left, not even one that no known optimizer would apply."""
        return not (self.in_pass or self.lacks_updates(surely=False))

    @property
    def is_as_flushed(self) -> bool:
        """Whether training has changed nothing since `flushed`."""
        begun = self._created_rows or self._versions != self._buffer_versions()
        return not begun and self._flushed  # in this order, since a step that ends clears both

    @property
    def signalled(self) -> bool:
        """Whether a signal to stop has come, and training has not gone on since."""
        return exits.signalled_since(self._progressed_at)

    def is_interrupted(self, *, exiting: bool) -> bool:
        """Whether a flush now would save half a step.

        Whoever calls `flush` with no exception or signal under way vouches for the model.
        """
        signalled, error = self.signalled, sys.exception()
        if not (exiting or signalled or error):
            return False
        if self.in_pass or (self.is_unfinished and not self._flushed):
            return True
        succeeds = error is None or (isinstance(error, SystemExit) and not error.code)
        if not signalled and (succeeds or not exiting):
            return False  # a last evaluation, or a script with no optimizer, leaves the rest too
        return (
            self._created_rows
            or (exiting and self._set_by_caller)
            or self._versions != self._buffer_versions()
            or (self.passes < 2 and not self._flushed and self.awaits_optimizer(surely=False))
        )

    def _buffer_versions(self) -> list[int]:
        buffers = (owner.get(name) for owner, name in self._buffers)
        plain = (t for t in buffers if type(t) is torch.Tensor)  # a ShardedTensor has no version
        return [id(t) + t._version for t in plain if not t.is_inference()]


def _parameters_of(optimizer: Optimizer) -> set[int]:
    """By identity. A table on TorchRec's dense kernel is a slice of what gets the gradient."""
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    return {id(getattr(parameter, "_original_tensor", parameter)) for parameter in parameters}
