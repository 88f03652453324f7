"""`Location`: the address at which a client now looks for its model."""

import logging
import threading

logger = logging.getLogger(__name__)


class Location:
    """All the connections of one client share it, so they follow a move together. Thread-safe."""

    def __init__(self, address: str) -> None:
        self._lock = threading.Lock()
        self.home = address
        self.detour: str | None = None
        """The address of a fallback, while a follower gets its snapshots there."""

    @property
    def address(self) -> str:
        return self.detour or self.home

    def note_move(self, origin: str, destination: str) -> None:
        """The fleet at `origin` has named another. Late news of an earlier move changes nothing."""
        with self._lock:
            if self.home == origin:
                logger.info("the model has moved from %s to %s", origin, destination)
                self.home = destination
            elif self.detour == origin:
                self.detour = destination
