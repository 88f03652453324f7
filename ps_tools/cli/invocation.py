"""What all subcommands share: the options that may stand on either side, and the way they fail."""

import inspect
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import typer
from rich.console import RenderableType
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
Force = Annotated[bool, Option("--force", help="Replace the file if it exists.")]
Yes = Annotated[bool, Option("--yes", "-y", help="Do not ask.")]

_shared = partial(Option, rich_help_panel="Before or after any command")
_QUICK_SECONDS = 4.0
_PATIENT_SECONDS = 60.0


@dataclass
class Invocation:
    """Its fields are the options of every command."""

    address: Annotated[
        str | None, _shared(metavar="HOST:PORT", help="Any shard. By default PS_ADDRESS.")
    ] = None
    model: Annotated[
        str | None, _shared(metavar="NAME", help="By default PS_MODEL, or else 'default'.")
    ] = None
    json: Annotated[bool, _shared("--json", help="Print JSON.")] = False
    timeout: Annotated[
        float | None,
        _shared(metavar="SECONDS", help="How long to wait for a shard: 4, or 60 in long work."),
    ] = None

    def __post_init__(self) -> None:
        self.cleanup = ExitStack()

    def answer(self, data: object, *for_people: RenderableType) -> None:
        """Print `data` with --json, and otherwise the lines and grids. An iterator is an array."""
        if not self.json:
            output.say(*for_people)
        elif isinstance(data, Iterator):
            output.show_json_array(data)
        else:
            output.show_json(data)

    @property
    def patience(self) -> float:
        """Seconds for which long work waits out an outage."""
        return _PATIENT_SECONDS if self.timeout is None else self.timeout

    @property
    def _quick_timeout(self) -> float:
        return _QUICK_SECONDS if self.timeout is None else self.timeout

    def connect(self) -> Client:
        """A client that gives up soon, because somebody is waiting for the answer."""
        client = Client(self.address, self.model, timeout=self._quick_timeout)
        return self.cleanup.enter_context(client)

    def connect_for_watch(
        self, address: str | None = None, credentials: Credentials | None = None
    ) -> Client:
        """A client for `--watch`, which must start even while a shard is absent."""
        where = (address or self.address, self.model)
        client = Client(*where, credentials=credentials, timeout=self.patience)
        return self.cleanup.enter_context(client)

    def connect_for_long(
        self,
        address: str | None = None,
        model: str | None = None,
        credentials: Credentials | None = None,
        *,
        stay: bool = False,
    ) -> Client:
        """A client that outlasts a shard's restart, but fails soon if a shard is absent now.

        With `stay`, the client keeps to that fleet, even if the model has moved to another.
        """
        where = (address or self.address, self.model if model is None else model)

        def connect(timeout: float) -> Client:
            client = Client(*where, credentials=credentials, timeout=timeout)
            return staying(client) if stay else client

        with connect(self._quick_timeout) as probe:
            probe.snapshots()  # asks every shard, and works in the middle of a rollback too
        return self.cleanup.enter_context(connect(self.patience))


def command(function: Callable[..., None]) -> Callable[..., None]:
    """Give Typer a function whose first parameter, an `Invocation`, is now the shared options."""
    shared = inspect.signature(Invocation).parameters
    _, *own = inspect.signature(function).parameters.values()

    def run(context: typer.Context, **arguments: Any) -> None:
        invocation = context.ensure_object(Invocation)
        for name, option in shared.items():
            if (value := arguments.pop(name)) is not option.default:
                setattr(invocation, name, value)
        with _reporting_failure(), invocation.cleanup:
            function(invocation, **arguments)
            sys.stdout.flush()

    wanted = (*own, inspect.signature(run).parameters["context"], *shared.values())
    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in wanted]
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
