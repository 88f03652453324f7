"""What the commands that have `--watch` share: their metrics, and how they run and end."""

import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Annotated, TypeVar

from typer import Option

from ps_core.metrics import serve_metrics

_Outcome = TypeVar("_Outcome")

watch_option = partial(Option, rich_help_panel="With --watch")
MetricsPort = Annotated[
    int | None, watch_option(min=1, max=65535, help="Serve Prometheus metrics here.")
]
MetricsHost = Annotated[str, watch_option(help="Address for the metrics.")]


def report_until_stopped(
    outcomes: Iterable[_Outcome], report: Callable[[_Outcome], None], host: str, port: int | None
) -> None:
    """A watch is meant to end by Ctrl-C or SIGTERM, both of which raise `KeyboardInterrupt`."""
    if port:
        serve_metrics(host, port)
    with suppress(KeyboardInterrupt):
        for outcome in outcomes:
            report(outcome)
            sys.stdout.flush()
