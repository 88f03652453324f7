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
        wake = due or threading.Event()

        def repeat() -> None:
            while not self.stopping.is_set():
                try:
                    work()
                except Exception as error:
                    if self.stopping.is_set():
                        return
                    self._errors[type(error).__name__] += 1
                    is_bug = not isinstance(error, PSError)
                    logger.error("%s failed: %s", name, error, exc_info=is_bug)
                    self.stopping.wait(every)
                wake.wait(every)
                wake.clear()

        thread = threading.Thread(target=repeat, name=name, daemon=True)
        self._threads[thread] = wake
        thread.start()

    def stop(self) -> None:
        self.stopping.set()
        for due in self._threads.values():
            due.set()

    def close(self) -> None:
        self.stop()
        for thread in self._threads:
            thread.join()
