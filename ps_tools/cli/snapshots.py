"""`snapshot create|list|delete`, `tag` and `rollback`."""

import json
from contextlib import suppress
from dataclasses import asdict
from typing import Annotated

from typer import Argument

from ps_client import SnapshotInfo
from ps_client.snapshots.history import History, history_of
from ps_core.errors import InvalidInputError
from ps_core.tags import TagValue
from ps_core.units import format_size
from ps_tools.cli import output
from ps_tools.cli.invocation import Invocation, Yes, confirm

_Name = Annotated[str, Argument(metavar="SNAPSHOT")]


def create(invocation: Invocation, name: _Name) -> None:
    """Keep all that the servers have acknowledged, under a name."""
    snapshot = invocation.connect_for_long().create_snapshot(name)
    tables = output.counted(snapshot.tables, "table")
    _report(invocation, snapshot, f"Created snapshot {name!r} of {tables}. It is")


def list_snapshots(invocation: Invocation) -> None:
    """List the model's snapshots, oldest first."""
    client = invocation.connect()
    history = history_of(client, with_sizes=True)
    snapshots = history.snapshots.values()
    listed = (
        {**asdict(each), "labels": history.labels_on(each.name), "bytes": history.size(each)}
        for each in snapshots
    )
    headings = ["snapshot", "taken (UTC)", ">tables", ">step", ">size", "parent", "state"]
    rows = (_cells(history, each) for each in snapshots)
    grid = output.grid([*headings, "expires", "labels", "tags"], rows)
    invocation.answer(listed, grid if snapshots else f"Model {client.model!r} has no snapshots.")
    if history.lost:
        output.warn(str(history.loss()))


def _cells(history: History, snapshot: SnapshotInfo) -> list[object]:
    states = {
        "damaged": snapshot.damage,
        "some shards lack it": not snapshot.complete and not snapshot.damage,
        "not at one step": not snapshot.progress.settled,
        "abandoned": snapshot.abandoned,
        "replaced lineage": snapshot.lineage != history.lineage,
    }
    return [
        snapshot.name,
        output.utc(snapshot.time),
        snapshot.tables,
        snapshot.progress.step,
        format_size(history.size(snapshot)),
        snapshot.parent,
        list(filter(states.get, states)) or "whole",
        "yes" if snapshot.expires else "no",
        history.labels_on(snapshot.name),
        output.pairs(snapshot.tags),
    ]


def tag(
    invocation: Invocation,
    name: Annotated[str, Argument(metavar="SNAPSHOT", help="A snapshot or a label.")],
    pairs: Annotated[
        list[str], Argument(metavar="KEY=VALUE...", help="KEY= without a value removes that tag.")
    ],
) -> None:
    """Add tags to a snapshot, such as auc=0.81."""
    snapshot = invocation.connect_for_long().tag(name, dict(map(_parse_tag, pairs)))
    tags = ", ".join(output.pairs(snapshot.tags)) or "none"
    invocation.answer(asdict(snapshot), f"Snapshot {snapshot.name!r} has the tags: {tags}.")


def _parse_tag(pair: str) -> tuple[str, TagValue | None]:
    """A value that reads as a number or a bool in JSON is one, unless it is in double quotes."""
    key, equals, text = pair.partition("=")
    if not equals:
        raise InvalidInputError(f"{pair!r} is not KEY=VALUE; write it like auc=0.81")
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), TagValue):
            return key, value
    return key, text or None


def delete(invocation: Invocation, name: _Name, yes: Yes = False) -> None:
    """Delete a snapshot, and free the disk space that only it uses."""
    client = invocation.connect_for_long()
    snapshot = history_of(client).find(name)
    confirm(f"Delete snapshot {name!r} of model {client.model!r}?", yes)
    client.delete_snapshot(name)
    _report(invocation, snapshot, f"Deleted snapshot {name!r}. It was")


def rollback(invocation: Invocation, name: _Name, yes: Yes = False) -> None:
    """Replace the model with a snapshot and fence its trainers. If cut short, run it again."""
    client = invocation.connect_for_long()
    target = history_of(client).named(name)
    name, step = target.name, output.step_phrase(target.progress)
    confirm(f"Replace model {client.model!r} with snapshot {name!r}, which is {step}?", yes)
    snapshot = client.rollback(name)
    advice = "Its trainers are fenced. Start the next run with PS_TAKEOVER=1."
    _report(invocation, snapshot, f"Rolled model {client.model!r} back to {name!r}. It is", advice)


def _report(invocation: Invocation, snapshot: SnapshotInfo, opening: str, *more: str) -> None:
    line = f"{opening} {output.step_phrase(snapshot.progress)}."
    invocation.answer(asdict(snapshot), line, *more)
