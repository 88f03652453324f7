"""`StepClock`: counts training steps, and keeps readers of rows out while training changes them."""

import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from numbers import Integral

import torch
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from ps_core.arrays import MAX_ID
from ps_core.errors import InvalidInputError
from trainer_hooks.base.device import Device, refuse_graph_capture
from trainer_hooks.base.open_step import OpenStep
from trainer_hooks.base.turnstile import Turnstile


class StepClock:
    """Shared by all parts of a stream.

    Training holds the clock while it changes rows, and the writer's threads read between holds.
    A hold waits only for reads already under way, so keep each read short. Take the clock before
    any lock of a part's own.
    """

    def __init__(self, *, counting: bool = True) -> None:
        self.step = 0
        """The step whose values the rows have. Each backward pass is one, unless `marks_steps`."""
        self.activity = 0
        """Rises whenever rows may have changed, and at each flush."""
        self.flushes = 0
        self.before_step: Callable[[], None] = lambda: None
        """Runs before a pass changes its first row. What it raises, `backward()` raises."""
        self.after_update: Callable[[], None] = lambda: None
        self.before_flush: list[Callable[[], None]] = []
        self.turnstile = Turnstile()
        self.open_step = OpenStep()
        self._counting = counting
        self._ended: int | None = None  # the last step that the loop itself has ended
        self._pass: _Pass | None = None
        self._beginning = threading.RLock()  # autograd has a thread for each device
        self._awaited: set[Hashable] = (
            set()
        )  # the keys of `await_pass` whose passes are yet to come
        self._devices: dict[torch.device, Device] = {}

    def device(self, device: torch.device) -> Device:
        """The shared `Device`, which learns of each CUDA stream on which the clock is held."""
        if device not in self._devices:
            self._devices[device] = Device(device)
        return self._devices[device]

    def finished(self, *, paused: bool = False) -> int:
        """The last step that has made all its changes, those of its optimizers too.

        Once training has `paused`, gradients that no known optimizer applies are ignored.
        """
        if self._ended is not None:
            return self._ended
        step, state = self.step, self.open_step
        surely = paused and state.knows_optimizers
        # In a pass, the gradients that wait are already those of the next step.
        waits = self._counting and self._pass is None and state.lacks_updates(surely=surely)
        return max(step - waits, 0)

    def rests_at(self, step: int) -> bool:
        """Whether the model is still as it was flushed at this step. Any thread may ask."""
        return self.open_step.is_as_flushed and self.step == step

    def set_step(self, step: int) -> None:
        self.step = check_step(step)
        self._ended = None if self._ended is None else self.step
        self.open_step.declare_ended()

    @property
    def marks_steps(self) -> bool:
        """Whether the loop says where its steps end. A step may then have any number of passes."""
        return self._ended is not None

    @property
    def has_open_step(self) -> bool:
        """True if a loop that marks its steps has made a backward pass in the current step."""
        return self._ended is not None and self.step > self._ended

    def begin_marking(self, *, ended: int | None = None) -> None:
        """From now on, only `end_step` ends a step.

        `ended` is the last finished step, if the backward passes since then belong to the next.
        """
        if self._ended is None:
            self.step = self._ended = self.step if ended is None else ended

    def end_step(self, *, completed: bool = True) -> None:
        assert self._ended is not None
        self.step = self._ended = check_step(self._ended + 1)
        self.activity += 1
        if completed:
            self.open_step.loop_ended_step()

    def backward(self, *, hold: bool = True) -> None:
        """Call from an autograd hook. However many call, the pass counts as one step when it ends.

        With `hold`, readers stay out until then, so call it before the update (from
        `grad_fn.register_prehook`), and mark the rows as dirty at any time in the pass.
        """
        current = self._pass or self._begin_pass()
        if current.suspended:
            current.resume()
        if hold:
            self.hold(current, "a backward pass", lambda: self._pass is current)

    def await_pass(self, key: Hashable, outputs: Iterable[torch.Tensor]) -> None:
        """These outputs were detached from the graph, and get a backward pass of their own later.

        All the passes of such a batch count as one, which ends with the last.
        """

        def arrived(_: torch.Tensor) -> None:
            self.backward(hold=False)
            self._awaited.discard(key)

        self._stop_waiting(failed=True)
        self._awaited.discard(key)
        for output in outputs:
            if output.requires_grad:
                output.register_hook(arrived)
                self._awaited.add(key)

    def _stop_waiting(self, *, failed: bool) -> None:
        """End a pass that is suspended for `await_pass`, whose further passes will not come."""
        if (current := self._pass) and current.suspended:
            self._awaited.clear()
            self._end_pass(current, failed)

    def _begin_pass(self) -> "_Pass":
        _refuse_compiled_autograd()
        refuse_graph_capture()
        self.before_step()
        with self._beginning:
            if self._pass is None:
                current = _Pass(self._end_pass)
                current.queue()
                self._pass, self.open_step.in_pass = current, True
            return self._pass

    def _end_pass(self, ended: "_Pass", failed: bool) -> None:
        if ended is not self._pass:
            return
        if self._awaited and not failed:
            ended.suspend()
            return
        self.open_step.pass_ended(failed=failed)
        step = self.step + self._counting if self._ended is None else self._ended + 1
        self._pass, self.step = None, step
        self.release(ended)
        self.after_update()

    def await_optimizer(self, parameter: torch.Tensor) -> None:
        """Like `backward`, for a parameter whose gradient `optimizer.step()` has yet to apply."""
        self.backward(hold=False)
        self.open_step.got_gradient(parameter)

    def optimizer_stepped(self, optimizer: Optimizer) -> None:
        self._stop_waiting(failed=False)
        self.open_step.optimizer_stepped(optimizer)
        if self.open_step.passes and self._pass is None:
            self.after_update()

    def hold(self, key: Hashable, what: str, lasts: Callable[[], object]) -> None:
        """Like `Turnstile.hold`."""
        refuse_graph_capture()
        self.turnstile.hold(key, what, lasts)
        self._changes_may_follow()

    def _changes_may_follow(self) -> None:
        self.activity += 1
        for device in self._devices.values():
            device.follow()

    def release(self, key: Hashable) -> None:
        """End a hold on the turnstile."""
        self.activity += 1
        self.turnstile.release(key)

    def begin_flush(self) -> None:
        """The caller is between updates, so any hold that it has was left by an exception."""
        self.flushes += 1
        self._changes_may_follow()
        self.turnstile.abandon()
        for action in self.before_flush:
            action()

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Hold the clock for a change outside the backward pass."""
        refuse_graph_capture()
        with self.turnstile.holding("a change outside the backward pass, such as a load"):
            try:
                self._changes_may_follow()
                yield
            finally:
                self.activity += 1

    @contextmanager
    def reading(self) -> Iterator[int]:
        """Keep training from changing rows. Gives the step whose values they have. Do not nest."""
        with self.turnstile.reading():
            yield self.step


def check_step(step: object) -> int:
    if not isinstance(step, Integral) or not 0 <= int(step) < MAX_ID:
        raise InvalidInputError(f"a step is an integer from 0 to 2^63-2, not {step!r}")
    return int(step)


def _refuse_compiled_autograd() -> None:
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    if getattr(module, "in_compiled_autograd_region", False):
        raise InvalidInputError(
            "a model cannot be streamed under compiled autograd, which takes the hooks of its "
            "backward pass into a graph; turn that off"
        )


class _Pass:
    """Calls `end` when the current backward pass ends or fails. `end` must bear a second call."""

    def __init__(self, end: Callable[["_Pass", bool], None]) -> None:
        self._end = end
        self._hook: RemovableHandle | None = None
        self._watch: object = None
        self.suspended = False

    def suspend(self) -> None:
        """Keep the step open, so that the next backward pass can `resume` it."""
        self._watch, self.suspended = None, True

    def resume(self) -> None:
        self.queue()
        self.suspended = False

    def queue(self, *_: object) -> None:
        if self._hook:
            self._hook.remove()
        torch.autograd.Variable._execution_engine.queue_callback(self._watched(self._ended))

    def _ended(self) -> None:
        if outer := torch._C._current_autograd_node():  # a reentrant checkpoint nests its passes
            self._hook = outer.register_hook(self._watched(self.queue))
        else:
            self._end(self, False)
            del self._watch  # a weak reference's callback would swallow a Ctrl-C

    def _watched(self, method: Callable[..., None]) -> Callable[..., None]:
        """A pass that fails drops its callbacks without calling them, which a weak reference sees.

        No frame holds the partial while it runs, so a traceback cannot keep it alive.
        """
        callback = partial(method)
        try:
            self._watch = weakref.ref(callback, lambda _: self._end(self, True))
            return callback
        finally:
            del callback
