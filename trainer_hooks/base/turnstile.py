"""`Turnstile`: keeps readers of rows out while training changes them.

An exception or a Ctrl-C may stop the training thread at any line, so the turnstile has no lock
that it could be left holding. Each side enters itself in a dictionary and then looks at the
other's, and whoever waits drops the entries whose owners are gone.
"""

import inspect
import sys
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from types import FrameType

_RECHECK_SECONDS = 0.05


@dataclass(frozen=True)
class Entry:
    what: str
    lasts: Callable[[], object]
    """Returns a false value once the entry's owner is gone, and so will never remove it."""
    thread: int = field(default_factory=threading.get_ident)
    since: float = field(default_factory=time.monotonic)


class _Token:
    """Lives as long as the `with` block that made it."""


class Turnstile:
    """Admits any number of holds, or else any number of reads. A hold goes before a new read."""

    def __init__(self) -> None:
        self._holds: dict[Hashable, Entry] = {}
        self._reads: dict[Hashable, Entry] = {}
        self._waiters: set[SimpleQueue[None]] = set()

    def hold(self, key: Hashable, what: str, lasts: Callable[[], object]) -> None:
        """Keep readers out until `release(key)`, or until `lasts()` is false."""
        self._holds[key] = Entry(what, lasts)
        if self._reads:
            self._drop_mine(self._reads)
            self._wait_until_empty(self._reads)

    def release(self, key: Hashable) -> None:
        self._holds.pop(key, None)
        self._wake()

    def abandon(self) -> None:
        """Drop this thread's holds, which an exception has left behind."""
        self._drop_mine(self._holds)

    def oldest_hold(self) -> Entry | None:
        holds = [hold for hold in self._holds.copy().values() if hold.lasts()]
        return min(holds, key=lambda hold: hold.since, default=None)

    @contextmanager
    def holding(self, what: str) -> Iterator[None]:
        token = _Token()
        try:
            self.hold(id(token), what, weakref.ref(token))
            yield
        finally:
            self.release(id(token))

    @contextmanager
    def reading(self) -> Iterator[None]:
        token = _Token()
        try:
            while True:
                self._reads[id(token)] = Entry("a read", weakref.ref(token))
                if not self._holds:
                    break
                self._reads.pop(id(token), None)
                self._wake()
                self._wait_until_empty(self._holds)
            yield
        finally:
            self._reads.pop(id(token), None)
            self._wake()

    def _drop_mine(self, entries: dict[Hashable, Entry]) -> None:
        me = threading.get_ident()
        self._drop(entries, lambda entry: entry.thread == me)

    def _drop(self, entries: dict[Hashable, Entry], unwanted: Callable[[Entry], bool]) -> None:
        for key, entry in entries.copy().items():
            if unwanted(entry) and entries.get(key) is entry:
                entries.pop(key, None)
                self._wake()

    def _wait_until_empty(self, entries: dict[Hashable, Entry]) -> None:
        waiter = SimpleQueue[None]()
        try:
            self._waiters.add(waiter)
            while entries:
                try:
                    waiter.get(timeout=_RECHECK_SECONDS)
                except Empty:
                    self._drop(entries, lambda entry: not entry.lasts())
        finally:
            self._waiters.discard(waiter)

    def _wake(self) -> None:
        for waiter in self._waiters.copy():
            waiter.put(None)


def while_running(frame: FrameType) -> Callable[[], bool]:
    """For `hold`: lasts until this call of the current thread returns or raises."""
    thread = threading.get_ident()

    def lasts() -> bool:
        caller = sys._current_frames().get(thread)
        while caller is not None and caller is not frame:
            # A generator that yields during the walk forgets its caller. Ask again later.
            if caller.f_back is None and caller.f_code.co_flags & inspect.CO_GENERATOR:
                return True
            caller = caller.f_back
        return caller is frame

    return lasts
