"""`RateLimit`: spaces out one link's batches."""

import math
import time

from ps_client.sending.tables import PIECE_BYTES

_BATCH_SECONDS = 0.1
"""What one batch is worth at most, so that fresh rows never wait long for their turn."""


class RateLimit:
    def __init__(self, bytes_per_second: float | None) -> None:
        self._rate = bytes_per_second or math.inf
        self._ready_at = 0.0
        self.piece_bytes = max(int(min(PIECE_BYTES, self._rate * _BATCH_SECONDS)), 1)

    @property
    def delay(self) -> float:
        """Seconds until the next batch may go."""
        return max(self._ready_at - time.monotonic(), 0)

    def spend(self, nbytes: int) -> None:
        # A little idle time counts, or the time that it takes to read rows would lower the rate.
        start = max(self._ready_at, time.monotonic() - _BATCH_SECONDS)
        self._ready_at = start + nbytes / self._rate
