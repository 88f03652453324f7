"""Labels: names that point at one snapshot of a model, and can be moved to another."""

import getpass
import os
import socket
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

from ps_client.connection import Connection, HasConnection
from ps_client.snapshots.history import (
    LATEST,
    History,
    LabelInfo,
    Promotion,
    SnapshotInfo,
    history_of,
)
from ps_core import names
from ps_core.errors import InvalidInputError, NotFoundError, UnavailableError
from ps_core.v1 import service_pb2 as rpc

_Result = TypeVar("_Result")


def resolve(connection: Connection, label: str) -> SnapshotInfo:
    """The snapshot that a label points at."""
    names.check_name(label, "label")
    return history_of(connection).labelled(label)


async def read_at(
    connection: Connection,
    label: str,
    read: Callable[[str], Awaitable[_Result]],
    run: Callable[[Callable[[], str]], Awaitable[str]],
) -> _Result:
    """Read its snapshot, and again if that has expired because the label has moved on.

    `run` does the work that blocks.
    """
    find = partial(run, lambda: resolve(connection, label).name)
    name, deadline = await find(), time.monotonic() + connection.timeout
    while True:
        try:
            return await read(name)
        except NotFoundError:
            expired, name = name, await find()
            if name == expired or time.monotonic() > deadline:
                raise


def promote(connection: Connection, snapshot: str, label: str, message: str) -> LabelInfo:
    history = _history_to_change(connection, label)
    return _move(connection, history, label, history.named(snapshot).name, message)


def promote_previous(client: HasConnection, label: str, message: str) -> LabelInfo:
    """Take back the promotion that is in force. Repeating that goes further back, never forward."""
    connection = client._connection
    history = _history_to_change(connection, label)
    *earlier, current = _in_force(history.label(label).history)
    if not earlier:
        raise NotFoundError(
            f"label {label!r} has had no release before {current!r}; name a snapshot to promote"
        )
    return _move(
        connection, history, label, history.complete(earlier[-1]).name, message, reverts=True
    )


def remove(connection: Connection, label: str) -> None:
    history = _history_to_change(connection, label)
    _move(connection, history, history.label(label).name, "", "")


def _in_force(promotions: Sequence[Promotion]) -> list[str]:
    """The label's releases, oldest first, without those that were taken back."""
    releases: list[str] = []
    for promotion in promotions:
        if promotion.reverts:
            del releases[-1:]
        if promotion.snapshot and [promotion.snapshot] != releases[-1:]:
            releases.append(promotion.snapshot)
    return releases


def _history_to_change(connection: Connection, label: str) -> History:
    if names.check_name(label, "label") == LATEST:
        raise InvalidInputError(
            f"the label {LATEST!r} follows the newest whole snapshot by itself; use another"
        )
    return history_of(connection)


def _author() -> str:
    user = f"uid {os.getuid()}"
    with suppress(KeyError, OSError):  # a container's user may have no name
        user = getpass.getuser()
    return os.environ.get("PS_AUTHOR") or f"{user}@{socket.gethostname()}"


def _move(
    connection: Connection,
    history: History,
    label: str,
    snapshot: str,
    message: str,
    *,
    reverts: bool = False,
) -> LabelInfo:
    versions = (promotion.version + 1 for promotion in history.promotions.get(label, ()))
    request = rpc.PromoteRequest(
        model=connection.model,
        label=label,
        snapshot=snapshot,
        version=max([time.time_ns() // 1000, *versions]),
        author=_author(),
        message=message,
        reverts=reverts,
    )
    first, *others = connection.fleet.shards
    answer: rpc.Label = first.call("Promote", request, connection.timeout)
    try:
        connection.fleet.each(lambda s: s.call("Promote", request, connection.timeout), others)
    except UnavailableError as error:
        raise UnavailableError(
            f"label {label!r} has moved to {snapshot!r}, but not every shard has noted it; promote "
            f"that snapshot again once all are back ({error})"
        ) from None
    return LabelInfo(label, snapshot, tuple(map(Promotion.of, answer.history)))
