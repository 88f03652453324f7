"""`Gate`: keeps updates and predictions apart, so that no prediction sees half a row."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import update_wrapper
from typing import Any

from ps_core.errors import ConflictError

# A prediction that hands submodules to other threads would wait for ever behind an update that
# waits for it. After this many seconds a reader goes ahead of an update that has not begun.
_PATIENCE = 1.0


class GateClosedError(Exception):
    """The gate was closed while an update waited for its turn."""


class _Depth(threading.local):
    value = 0


class Gate:
    """A lock for many readers and one writer, who take turns so that neither starves.

    `with gate:` is a reader, and may nest. Only the follower's thread calls `exclusive`.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition(threading.Lock())
        self._depth = _Depth()
        self._readers = 0
        self._queued = 0
        self._wanted = False
        self._writing = False
        self._closed = False
        self._guards: list[_Guard] = []

    def __enter__(self) -> None:
        if not self._depth.value:
            with self._changed:
                if self._wanted:
                    self._let_update_pass()
                self._readers += 1
        self._depth.value += 1

    def __exit__(self, *_: object) -> None:
        self._depth.value -= 1
        if not self._depth.value:
            with self._changed:
                self._readers -= 1
                if self._wanted and not self._readers:
                    self._changed.notify_all()

    def _let_update_pass(self) -> None:
        self._queued += 1
        try:
            self._changed.wait_for(lambda: not self._wanted, _PATIENCE)
            self._changed.wait_for(lambda: not self._writing)
        finally:
            self._queued -= 1
            self._changed.notify_all()

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._queued)
            self._wanted = True
            self._changed.wait_for(lambda: not self._readers or self._closed)
            self._writing = not self._closed
        try:
            if not self._writing:
                raise GateClosedError
            yield
        finally:
            with self._changed:
                self._wanted = self._writing = False
                self._changed.notify_all()

    def guard(self, methods: list[tuple[object, str]]) -> None:
        """Make each named method of these objects a reader, until `close`.

        Forward hooks would not do: they miss `module.forward(...)` and a `KeyboardInterrupt`.
        """
        if any(isinstance(vars(owner).get(name), _Guard) for owner, name in methods):
            raise ConflictError("this model already follows a server; close that replica first")
        self._guards += [_Guard(self, owner, name) for owner, name in methods]

    def close(self) -> None:
        """Wait out an update in progress, refuse later ones, and restore the guarded methods."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._writing)
        while self._guards:
            self._guards.pop().remove()


class _Guard:
    """Stands in for one method of one object."""

    def __init__(self, gate: Gate, owner: object, name: str) -> None:
        method: Callable[..., Any] = getattr(owner, name)
        update_wrapper(self, method)
        self._gate, self._owner, self._name, self._method = gate, owner, name, method
        self._was_own = name in vars(owner)
        vars(owner)[name] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._gate:
            return self._method(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the model follows nothing, so it gets its class's plain method.
        return getattr, (self._owner, self._name)

    def remove(self) -> None:
        if self._was_own:
            vars(self._owner)[self._name] = self._method
        else:
            del vars(self._owner)[self._name]
