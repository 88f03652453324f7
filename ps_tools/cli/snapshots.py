"""`snapshot create|list|delete`, `diff` and `rollback`. Each says if a state is at one step."""

from dataclasses import asdict
from typing import Annotated

import numpy as np
from typer import Argument, Option

from ps_client import Client, SnapshotInfo
from ps_client.snapshots.labels import LATEST, listing_of
from ps_client.snapshots.operations import find
from ps_tools.analysis.difference import TableDifference, differences
from ps_tools.cli import output
from ps_tools.cli.invocation import Invocation, Yes, confirm
from ps_tools.cli.labels import labels_of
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
    listing = listing_of(client)
    snapshots = [(each, labels_of(listing, each.name)) for each in listing.snapshots.values()]
    if invocation.json:
        output.show_json_array({**asdict(each), "labels": labels} for each, labels in snapshots)
    elif snapshots:
        headings = ["snapshot", "taken (UTC)", ">tables", "run", ">step", "at one step"]
        if any(each.expires or set(labels) - {LATEST} for each, labels in snapshots):
            headings += ["expires", "labels"]
        rows = (_cells(each, labels)[: len(headings)] for each, labels in snapshots)
        output.show(output.grid(headings, rows))
    else:
        output.say(f"Model {client.model!r} has no snapshots.")


def _cells(snapshot: SnapshotInfo, labels: list[str]) -> list[object]:
    settled = "yes" if snapshot.progress.settled else "no"
    return [
        snapshot.name,
        output.utc(snapshot.time),
        snapshot.tables,
        snapshot.progress.run or None,
        snapshot.progress.step,
        settled if snapshot.complete else "no: some shards lack it",
        "yes" if snapshot.expires else "no",
        ", ".join(labels) or None,
    ]


def delete(invocation: Invocation, name: _Name, yes: Yes = False) -> None:
    """Delete a snapshot, and free the disk space that only it uses."""
    client = invocation.connect_for_long()
    snapshot = _find(client, name)
    confirm(f"Delete snapshot {name!r} of model {client.model!r}?", yes)
    client.delete_snapshot(name)
    _report(invocation, snapshot, f"Deleted snapshot {name!r}. It was")


def rollback(invocation: Invocation, name: _Name, yes: Yes = False) -> None:
    """Replace the model with a snapshot and fence its trainers. If cut short, run it again."""
    client = invocation.connect_for_long()
    target = listing_of(client).named(name)
    name, step = target.name, output.step_phrase(target.progress)
    confirm(f"Replace model {client.model!r} with snapshot {name!r}, which is {step}?", yes)
    snapshot = client.rollback(name)
    _report(invocation, snapshot, f"Rolled model {client.model!r} back to {name!r}. It is")
    if not invocation.json:
        output.say("Its trainers are fenced. Start the next run with PS_TAKEOVER=1.")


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
        output.say()
        output.say("The rows that drifted furthest:")
        output.show(output.grid(["table", ">id", ">drift", ">norm before", ">norm"], movers))
        output.say()
    output.say(f"Tables that differ: {len(differing)} of {len(found)}.")


def _difference_cells(found: TableDifference) -> list[object]:
    kinds = (found.added, found.removed, found.changed)
    examples = sorted(row_id for rows in kinds for row_id in rows.first_ids)[:3]
    return [
        found.table,
        "loading" if found.loading else found.status,
        *(f"{rows.count:,}" for rows in kinds),
        f"{found.unchanged:,}",
        f"{found.largest_change:.4g}" if found.changed.count else None,
        ", ".join(map(str, examples)) or None,
    ]


def _furthest_movers(tables: list[TableDifference]) -> list[list[object]]:
    """Of the whole model. NaN comes first."""
    movers = [(each.table, row) for each in tables for row in each.movers]
    movers.sort(key=lambda mover: -np.nan_to_num(mover[1]["drift"], nan=np.inf, posinf=np.inf))
    return [
        [table, row["id"], *(output.number(row[key]) for key in ("drift", "norm_before", "norm"))]
        for table, row in movers[:_SHOWN_MOVERS]
    ]


def _find(client: Client, name: str) -> SnapshotInfo:
    return find(client.model, client.snapshots(), name)


def _report(invocation: Invocation, snapshot: SnapshotInfo, opening: str) -> None:
    if invocation.json:
        output.show_json(asdict(snapshot))
    else:
        output.say(f"{opening} {output.step_phrase(snapshot.progress)}.")
