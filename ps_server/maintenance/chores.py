"""Work that nobody asks for, each kind on a thread of its own."""

import logging
import threading
from collections import Counter
from collections.abc import Callable

from ps_core.errors import PSError

logger = logging.getLogger(__name__)


class Chores:
    def __init__(self, errors: Counter[str]) -> None:
        self.stopping = threading.Event()
        self._errors = errors
        self._threads: dict[threading.Thread, threading.Event] = {}

    def start(
        self, name: str, work: Callable[[], None], every: float, due: threading.Event | None = None
    ) -> None:
        """Do the work each `every` seconds, and at once when `due` is set."""
        due = due or threading.Event()
        thread = threading.Thread(
            target=self._repeat, args=(name, work, every, due), name=name, daemon=True
        )
        self._threads[thread] = due
        thread.start()

    def _repeat(
        self, name: str, work: Callable[[], None], every: float, due: threading.Event
    ) -> None:
        while True:
            due.clear()
            if self.stopping.is_set():
                return
            try:
                work()
            except Exception as error:
                if self.stopping.is_set():
                    return
                self._errors[type(error).__name__] += 1
                logger.error("%s failed: %s", name, error, exc_info=not isinstance(error, PSError))
                self.stopping.wait(every)
            due.wait(every)

    def stop(self) -> None:
        self.stopping.set()
        for due in self._threads.values():
            due.set()

    def close(self) -> None:
        self.stop()
        for thread in self._threads:
            thread.join()
