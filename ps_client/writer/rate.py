"""`RateLimit`: spaces out one link's batches."""

import math
import time

_FULL_BYTES = 2_900_000
"""Pieces are added until a batch has this much, so that it stays under gRPC's default 4 MB."""
_BATCH_SECONDS = 0.1
"""A batch uses at most this much of the rate, so that fresh rows never wait long for a turn."""


class RateLimit:
    def __init__(self, bytes_per_second: float | None) -> None:
        self._rate = bytes_per_second or math.inf
        self._ready_at = 0.0
        self.batch_bytes = max(int(min(_FULL_BYTES, self._rate * _BATCH_SECONDS)), 1)

    @property
    def delay(self) -> float:
        """Seconds until the next batch may go."""
        return max(self._ready_at - time.monotonic(), 0)

    def spend(self, nbytes: int) -> None:
        # A little idle time counts, or the time that it takes to read rows would lower the rate.
        start = max(self._ready_at, time.monotonic() - _BATCH_SECONDS)
        self._ready_at = start + nbytes / self._rate
