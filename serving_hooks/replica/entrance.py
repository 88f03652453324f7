"""`Entrance`: the gate of a model, which holds predictions back while a snapshot is partial."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.nn.utils import parametrize

from ps_core.errors import NotReadyError, PSError
from serving_hooks.follower.status import Status
from serving_hooks.replica.binding import Binding
from serving_hooks.replica.gate import Gate
from serving_hooks.replica.guards import begin_no_graph

_STALL_SECONDS = 30.0
"""A call that waits for a snapshot gives up once no row has come for so long."""


class _Caller(threading.local):
    entries = 0
    updates = -1
    """The number of updates that the model had taken at this thread's last call."""


class Entrance(Gate):
    """On a label, a call waits while the model holds anything but a snapshot or its own values."""

    def __init__(self, binding: Binding, status: Status, *, live: bool) -> None:
        super().__init__()
        self.incomplete = False
        """The model holds only a part of a snapshot. The follower's thread sets it."""
        self.refusal: PSError | None = None
        """What each call raises in a forked child, whose model would never be updated."""
        self._binding, self._status, self._live = binding, status, live
        self._caller = _Caller()
        self._updates = 0
        self._stalled_since: float | None = None

    @property
    def entries(self) -> int:
        """How often the calling thread has entered."""
        return self._caller.entries

    def __enter__(self) -> None:
        if self.refusal:
            raise self.refusal.with_traceback(None)
        self._caller.entries += 1
        nested = self.held
        super().__enter__()
        try:
            while not nested and not self._is_servable():
                self._await_snapshot()
            if self._caller.updates != self._updates:
                self._caller.updates = self._updates
                forget_derived_weights()
        except BaseException:
            self.__exit__()
            raise

    @contextmanager
    def between_updates(self) -> Iterator[None]:
        """Hold updates off without waiting for a snapshot, for a caller that does not predict."""
        super().__enter__()
        try:
            yield
        finally:
            self.__exit__()

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        with super().exclusive():
            self._updates += 1
            self._stalled_since = None
            yield

    def _is_servable(self) -> bool:
        if self._live:
            return True
        # In this order, since the follower sets `incomplete` and then renews the binding.
        changed = not self._status.stopping.is_set() and self._binding.change()
        return not changed and not self.incomplete

    def _await_snapshot(self) -> None:
        """The caller has entered, and steps out of the way of updates meanwhile."""
        since = self._stalled_since = self._stalled_since or time.monotonic()
        self.__exit__()
        try:
            left = max(since + _STALL_SECONDS - time.monotonic(), 0)
            if not self._status.wait(self._is_servable, left) and (
                self._stalled_since == since or self._status.stopping.is_set()
            ):
                raise NotReadyError(
                    f"the model holds only a part of a snapshot ({self._status.explain()}); send "
                    "it no requests unless replica.ready is true"
                )
        finally:
            super().__enter__()


def forget_derived_weights() -> None:
    """Drop the copies of weights that torch caches in `autocast` and `parametrize.cached`."""
    torch.clear_autocast_cache()
    parametrize._cache.clear()


begin_no_graph(Entrance.__enter__, nor_below=True)
