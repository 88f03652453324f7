"""`StepClock`: counts training steps, and keeps readers of rows out while training changes them."""

import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from numbers import Integral

import torch
from torch.utils.hooks import RemovableHandle

from ps_core.arrays import MAX_ID
from ps_core.errors import InvalidInputError

_BACKWARD = "backward"


class StepClock:
    """Shared by all parts of a stream.

    Training holds the clock while it changes rows, and the writer's threads read between holds.
    A hold waits only for reads already under way, so keep each read short. Take the clock before
    any lock of a part's own.
    """

    def __init__(self, *, counting: bool = True) -> None:
        self.step = 0
        """Backward passes that have ended, counted on from the last `set_step`."""
        self.activity = 0
        """Rises whenever rows may have changed, and at each flush."""
        self.flushes = 0
        self.before_step: Callable[[], None] = lambda: None
        """Runs before a pass changes its first row. What it raises, `backward()` raises."""
        self.after_update: Callable[[], None] = lambda: None
        self._counting = counting
        self._in_pass = False
        self._has_trained = False
        self._awaits_optimizer = False
        self._turn = threading.Condition()
        self._holds: dict[Hashable, int] = {}  # to the thread that took each
        self._readers = 0

    @property
    def finished(self) -> int:
        """The last step that has made all its changes, those of `optimizer.step()` too."""
        with self._turn:
            unfinished = self._awaits_optimizer and self._counting and not self._in_pass
            return max(self.step - unfinished, 0)

    def set_step(self, step: int) -> None:
        with self._turn:
            self.step, self._awaits_optimizer = check_step(step), False

    def backward(self, *, hold: bool = True) -> None:
        """Call from an autograd hook. However many call, the pass counts as one step when it ends.

        With `hold`, readers stay out until then, so call it before the update (from
        `grad_fn.register_prehook`), and mark the rows as dirty at any time in the pass.
        """
        if not self._in_pass:
            self.before_step()
            with self._turn:
                first, self._in_pass = not self._in_pass, True
            if first:
                _PassEnd(self._end_pass).queue()
        if hold:
            self.hold(_BACKWARD)

    def _end_pass(self) -> None:
        with self._turn:
            self.step += self._counting
            self._in_pass, self._has_trained = False, True
            self.release(_BACKWARD)
        self.after_update()

    def await_optimizer(self) -> None:
        """Like `backward`, for a table whose gradient `optimizer.step()` has yet to apply."""
        self.backward(hold=False)
        self._awaits_optimizer = True

    def optimizer_stepped(self) -> None:
        self._awaits_optimizer = False
        if self._has_trained and not self._in_pass:
            self.after_update()

    def hold(self, key: Hashable) -> None:
        """Keep readers out until `release(key)`. Holding a key twice is holding it once."""
        with self._turn:
            self._holds[key] = threading.get_ident()
            while self._readers:
                self._turn.wait()

    def release(self, key: Hashable) -> None:
        with self._turn:
            self._holds.pop(key, None)
            self.activity += 1
            self._turn.notify_all()

    def settle(self) -> None:
        """Begin a flush. Its thread is between updates, so any hold it has is an exception's."""
        with self._turn:
            me = threading.get_ident()
            self._holds = {key: thread for key, thread in self._holds.items() if thread != me}
            self.flushes += 1
            self.activity += 1
            self._turn.notify_all()

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Hold the clock for a change outside the backward pass."""
        key = object()
        try:
            self.hold(key)
            yield
        finally:
            self.release(key)

    @contextmanager
    def reading(self) -> Iterator[int]:
        """Keep training from changing rows. Gives the step whose values they have. Do not nest."""
        with self._turn:
            while self._holds:
                self._turn.wait()
            self._readers += 1
        try:
            yield self.step
        finally:
            with self._turn:
                self._readers -= 1
                self._turn.notify_all()


def check_step(step: object) -> int:
    if not isinstance(step, Integral) or not 0 <= int(step) < MAX_ID:
        raise InvalidInputError(f"a step is an integer from 0 to 2^63-2, not {step!r}")
    return int(step)


class _PassEnd:
    """Runs `action` once, when the backward pass in which it is queued ends or fails."""

    def __init__(self, action: Callable[[], None]) -> None:
        # A pass that fails drops its callbacks without calling them, which the finalizer notices.
        self._once = weakref.finalize(self, action)
        self._once.atexit = False
        self._hook: RemovableHandle | None = None

    def queue(self, *_: object) -> None:
        if self._hook:
            self._hook.remove()
        torch.autograd.Variable._execution_engine.queue_callback(self)

    def __call__(self) -> None:
        if outer := torch._C._current_autograd_node():  # a reentrant checkpoint nests its passes
            self._hook = outer.register_hook(self.queue)
        else:
            self._once()
