"""Epochs order the runs of a fleet. They are times in microseconds, or a little more.

The bound moves with the clock, so there is always room above whatever a request has brought.
"""

import time

from ps_core.errors import InvalidInputError

_CENTURY = 100 * 365 * 86_400 * 10**6


def now() -> int:
    return time.time_ns() // 1000


def is_plausible(epoch: int) -> bool:
    return epoch <= now() + _CENTURY


def check(epoch: int, what: str = "an epoch") -> None:
    if not is_plausible(epoch):
        raise InvalidInputError(
            f"{what} is a time in microseconds, and {epoch} is over a century ahead; check the "
            "unit, and the clocks of both ends"
        )
