"""`snapshot create|list|delete`, `tag`, `diff` and `rollback`."""

import json
from contextlib import suppress
from dataclasses import asdict
from typing import Annotated

import numpy as np
from typer import Argument, Option

from ps_client import SnapshotInfo
from ps_client.snapshots.history import History, history_of
from ps_core.errors import InvalidInputError
from ps_core.tags import TagValue
from ps_core.units import format_size
from ps_tools.analysis.difference import TableDifference, differences
from ps_tools.analysis.naming import add_keys, in_words
from ps_tools.cli import output
from ps_tools.cli.invocation import Invocation, Yes, confirm
from ps_tools.cli.meter import metering
from ps_tools.cli.states import States, name_of

_Name = Annotated[str, Argument(metavar="SNAPSHOT")]
_SHOWN_MOVERS = 10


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


def diff(
    invocation: Invocation,
    old: Annotated[str, Argument(metavar="SNAPSHOT", help="A snapshot or a label.")],
    new: Annotated[
        str | None, Argument(metavar="LATER", help="Another. By default, the live model.")
    ] = None,
    table: Annotated[
        list[str] | None, Option(help="Compare only this table. It may be repeated.")
    ] = None,
    state: Annotated[bool, Option("--state", help="Compare optimizer state too.")] = False,
) -> None:
    """Count the rows added, removed and changed since a snapshot, and name the movers."""
    states = States(invocation)
    first, second = states.listing.named(old), None if new is None else states.listing.named(new)
    old, new = first.name, name_of(second)
    before, after = first.progress, second.progress if second else states.client.progress()
    was, now = (states.open(each, optimizer_state=state) for each in (first, second))
    with metering() as meter:
        found = list(differences(was, now, table or (), meter))
    for each in found:
        add_keys(now, each.table, each.movers)
    differing = [each for each in found if each.status != "same"]
    if invocation.json:
        output.show_json(
            {
                "old": {"snapshot": old, "progress": asdict(before)},
                "new": {"snapshot": new, "progress": asdict(after)},
                "same": not differing,
                "tables": [asdict(each) for each in found],
            }
        )
        return
    for name, progress in ((old, before), (new, after)):
        side = "The live model" if name is None else f"Snapshot {name!r}"
        output.say(f"{side} is {output.step_phrase(progress)}.")
    if differing:
        counts = [">added", ">removed", ">changed", ">same", ">by up to"]
        headings = ["table", "status", *counts, "such as"]
        output.show(output.grid(headings, map(_difference_cells, differing)))
    if movers := _furthest_movers(differing):
        grid = output.grid(["table", ">id", ">drift", ">norm before", ">norm"], movers)
        output.say("", "The rows that drifted furthest:", grid, "")
    output.say(f"Tables that differ: {len(differing)} of {len(found)}.")


def _difference_cells(found: TableDifference) -> list[object]:
    kinds = (found.added, found.removed, found.changed)
    examples = sorted(row_id for rows in kinds for row_id in rows.first_ids)[:3]
    return [
        found.table,
        "loading" if found.loading else found.status,
        *(f"{rows.count:,}" for rows in kinds),
        f"{found.unchanged:,}",
        found.largest_change if found.changed.count else None,
        examples,
    ]


def _furthest_movers(tables: list[TableDifference]) -> list[list[object]]:
    """Of the whole model. NaN comes first."""
    movers = [(each.table, row) for each in tables for row in each.movers]
    movers.sort(key=lambda mover: -np.nan_to_num(mover[1]["drift"], nan=np.inf, posinf=np.inf))
    return [
        [table, in_words(row), row["drift"], row["norm_before"], row["norm"]]
        for table, row in movers[:_SHOWN_MOVERS]
    ]


def _report(invocation: Invocation, snapshot: SnapshotInfo, opening: str, *more: str) -> None:
    line = f"{opening} {output.step_phrase(snapshot.progress)}."
    invocation.answer(asdict(snapshot), line, *more)
