"""Progress of long work, on stderr: bars in a terminal, and a line now and then in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from ps_client.sources.source import Meter
from ps_tools.cli import output

_LOG_SECONDS = 10.0


@contextmanager
def metering() -> Iterator[Meter]:
    console = output.console(stderr=True)
    if not console.is_terminal:
        yield logged
        return
    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bars:
        yield lambda phase, total: partial(bars.advance, bars.add_task(phase, total=total or None))


def logged(phase: str, total: int) -> Callable[[int], None]:
    done, logged_at = 0, time.monotonic()

    def advance(units: int) -> None:
        nonlocal done, logged_at
        done += units
        if time.monotonic() - logged_at >= _LOG_SECONDS:
            logged_at = time.monotonic()
            output.warn(f"{phase.lower()}: {done:,}" + f" of {total:,}" * bool(total))

    return advance
