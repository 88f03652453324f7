"""How long to pause between attempts."""

import random
from collections.abc import Iterator


def backoff(first: float = 0.02, longest: float = 1.0) -> Iterator[float]:
    """Pauses that double from `first` to `longest`, jittered so that ranks do not retry in step."""
    pause = first
    while True:
        yield pause * random.SystemRandom().uniform(0.7, 1)  # a job's own generator is left alone
        pause = min(2 * pause, longest)
