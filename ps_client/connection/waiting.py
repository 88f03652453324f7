"""Retries, and running a coroutine on a thread that may block.

Code that serves both the blocking client and asyncio's is written once, as coroutines. The blocking
client gives them only awaitables that block in place of suspending, and runs them with `complete`.
"""

import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, TypeVar, cast

from ps_core.backoff import backoff
from ps_core.errors import UnavailableError

_Result = TypeVar("_Result")

_SHORTEST_ATTEMPT_SECONDS = 0.1


def wait_limit(timeout: float | None) -> float | None:
    """The timeout in the form that `threading` accepts, with None in place of infinity."""
    return None if timeout is None or timeout > threading.TIMEOUT_MAX else timeout


def time_left(deadline: float) -> float:
    """The timeout of an attempt that begins now. Even the last attempt gets a chance."""
    return max(deadline - time.monotonic(), _SHORTEST_ATTEMPT_SECONDS)


def pauses_before(deadline: float) -> Iterator[float]:
    """The pause before each further attempt, for as long as that can begin in time."""
    for pause in backoff():
        if time.monotonic() + pause >= deadline:
            return
        yield pause


def retrying(attempt: Callable[[float], _Result], timeout: float) -> _Result:
    """Call `attempt` with the time left, until the server is there or the time is up."""
    pauses = pauses_before(deadline := time.monotonic() + timeout)
    while True:
        try:
            return attempt(time_left(deadline))
        except UnavailableError:
            if (pause := next(pauses, None)) is None:
                raise
            time.sleep(pause)


async def in_place(work: Callable[[], _Result]) -> _Result:
    """Do blocking work on this thread, for a coroutine that `complete` runs."""
    return work()


def complete(coroutine: Coroutine[Any, Any, _Result]) -> _Result:
    """Run a coroutine that never suspends, without an event loop."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        return cast(_Result, end.value)
    raise AssertionError("a coroutine of the blocking client has waited for an event loop")
