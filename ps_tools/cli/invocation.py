"""What all subcommands share: the options that may stand on either side, and the way they fail."""

import inspect
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Annotated, Any

import typer
from typer import Argument, Option

from ps_client import Client, Credentials
from ps_client.sources.residence import staying
from ps_core.errors import InvalidInputError, PSError
from ps_tools.cli import output

Snapshot = Annotated[
    str | None, Option("--snapshot", metavar="NAME", help="Read this snapshot, not the live model.")
]
Label = Annotated[
    str | None, Option("--label", metavar="LABEL", help="Read the snapshot that this points at.")
]
Tables = Annotated[
    list[str] | None, Argument(metavar="TABLE", help="By default, all.", show_default=False)
]
Yes = Annotated[bool, Option("--yes", "-y", help="Do not ask.")]

_PANEL = "Before or after any command"
_QUICK_SECONDS = 4.0
_PATIENT_SECONDS = 60.0


@dataclass
class Invocation:
    address: str | None = None
    model: str | None = None
    json: bool = False
    timeout: float | None = None
    cleanup: ExitStack = field(default_factory=ExitStack)

    @property
    def patience(self) -> float:
        """Seconds for which long work waits out an outage."""
        return _PATIENT_SECONDS if self.timeout is None else self.timeout

    def connect(self) -> Client:
        """For a question whose answer somebody is waiting for."""
        timeout = _QUICK_SECONDS if self.timeout is None else self.timeout
        return self.cleanup.enter_context(Client(self.address, self.model, timeout=timeout))

    def connect_for_long(
        self,
        address: str | None = None,
        model: str | None = None,
        credentials: Credentials | None = None,
        *,
        stay: bool = False,
    ) -> Client:
        """For work that should outlast a shard's restart, yet not wait for one that is absent.

        With `stay`, it is about that fleet, even if the model has moved to another.
        """
        where = (address or self.address, self.model if model is None else model)
        quick, patient = _QUICK_SECONDS if self.timeout is None else self.timeout, self.patience

        def connect(timeout: float) -> Client:
            client = Client(*where, credentials=credentials, timeout=timeout)
            return staying(client) if stay else client

        with connect(quick) as probe:
            probe.snapshots()  # asks every shard, and works in the middle of a rollback too
        return self.cleanup.enter_context(connect(patient))


def take_shared_options(
    context: typer.Context,
    address: Annotated[
        str | None,
        Option(
            metavar="HOST:PORT", help="Any shard. By default PS_ADDRESS.", rich_help_panel=_PANEL
        ),
    ] = None,
    model: Annotated[
        str | None,
        Option(
            metavar="NAME", help="By default PS_MODEL, or else 'default'.", rich_help_panel=_PANEL
        ),
    ] = None,
    json: Annotated[bool, Option("--json", help="Print JSON.", rich_help_panel=_PANEL)] = False,
    timeout: Annotated[
        float | None,
        Option(metavar="SECONDS", help="How long to wait for a shard.", rich_help_panel=_PANEL),
    ] = None,
) -> None:
    invocation = context.ensure_object(Invocation)
    invocation.json |= json
    for name, value in (("address", address), ("model", model), ("timeout", timeout)):
        if value is not None:
            setattr(invocation, name, value)


def command(function: Callable[..., None]) -> Callable[..., None]:
    """Give Typer a function whose first parameter, an `Invocation`, is now the shared options."""
    shared = inspect.signature(take_shared_options).parameters
    _, *own = inspect.signature(function).parameters.values()

    def run(**arguments: Any) -> None:
        invocation = arguments["context"].ensure_object(Invocation)
        take_shared_options(**{name: arguments.pop(name) for name in shared})
        with _reporting_failure(), invocation.cleanup:
            function(invocation, **arguments)
            sys.stdout.flush()

    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in (*own, *shared.values())]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    run.__doc__ = function.__doc__
    return run


def confirm(question: str, yes: bool, *, always: bool = False) -> None:
    """A script is not asked, unless the step is so final that it must `always` be confirmed."""
    if not yes and sys.stdin.isatty():
        typer.confirm(output.printable(question), abort=True, err=True)
    elif not yes and always:
        raise InvalidInputError(f"{question} There is no terminal to ask; pass --yes to go ahead")


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.WARNING:  # an error is also raised, and reported then
            output.warn(record.getMessage())


@contextmanager
def _reporting_failure() -> Iterator[None]:
    loggers, handler = [logging.getLogger(name) for name in ("ps_client", "ps_tools")], _Warnings()
    for logger in loggers:
        logger.addHandler(handler)
    try:
        yield
    except BrokenPipeError:
        # The reader has had enough. Python's last flush must not find the pipe again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise typer.Exit(128 + signal.SIGPIPE) from None
    except (PSError, OSError) as error:
        output.warn(str(error))
        raise typer.Exit(1) from None
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
