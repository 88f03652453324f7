"""Ways to share two cores between a trainer and its server."""

import contextlib
import os
from collections.abc import Iterator

import psutil


def _threads(pid: int) -> list[int]:
    return [thread.id for thread in psutil.Process(pid).threads()]


def pin(pid: int, cores: set[int]) -> None:
    for thread in _threads(pid):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread, cores)


@contextlib.contextmanager
def one_each(server: int) -> Iterator[None]:
    cores = os.sched_getaffinity(0)
    pin(os.getpid(), {min(cores)})
    pin(server, {max(cores)})
    try:
        yield
    finally:
        pin(os.getpid(), cores)


@contextlib.contextmanager
def one_for_this_thread(server: int) -> Iterator[None]:
    """The process's other threads share the server's core."""
    cores = os.sched_getaffinity(0)
    with one_each(server):
        pin(os.getpid(), {max(cores)})
        os.sched_setaffinity(0, {min(cores)})
        yield


def give_way(server: int) -> None:
    """Give the server idle priority for good, so that it never preempts the GIL's holder."""
    for thread in _threads(server):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
