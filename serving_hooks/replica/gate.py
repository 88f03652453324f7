"""`Gate`: keeps updates and predictions apart, so that no prediction sees half a row."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from serving_hooks.follower.sink import StoppedError

# A prediction that hands submodules to other threads would wait for ever behind an update that
# waits for it. After this many seconds a reader goes ahead of an update that has not begun.
_PATIENCE = 1.0


class _Reader(threading.local):
    depth = 0
    inside = False
    """Equals `depth > 0`. If Dynamo read `depth`, it would compile again for each value."""


class Gate:
    """A lock for many readers and one writer, who take turns so that neither starves.

    `with gate:` is a reader, and may nest. Only the follower's thread calls `exclusive`.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition(threading.Lock())
        self._reader = _Reader()
        self._readers = 0
        self._queued = 0
        self._wanted = False
        self._writing = False
        self._closed = False

    @property
    def held(self) -> bool:
        """Whether the calling thread is a reader."""
        return self._reader.inside

    def __enter__(self) -> None:
        if not self._reader.depth:
            with self._changed:
                if self._wanted:
                    self._let_update_pass()
                self._readers += 1
            self._reader.inside = True
        self._reader.depth += 1

    def __exit__(self, *_: object) -> None:
        self._reader.depth -= 1
        if not self._reader.depth:
            self._reader.inside = False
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
                raise StoppedError
            yield
        finally:
            with self._changed:
                self._wanted = self._writing = False
                self._changed.notify_all()

    def close(self) -> None:
        """Wait out an update in progress, and refuse later ones."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._writing)

    def after_fork(self) -> None:
        """In the child, which has none of the threads that were waiting or holding the lock."""
        self._changed = threading.Condition(threading.Lock())
        self._wanted, self._closed = False, True
