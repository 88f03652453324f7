"""`diff`: the rows that were added, removed and changed between two states of a model."""

from dataclasses import asdict
from typing import Annotated

import numpy as np
from typer import Argument, Option

from ps_tools.analysis.difference import TableDifference, differences
from ps_tools.analysis.naming import add_keys, in_words
from ps_tools.cli import output
from ps_tools.cli.invocation import Invocation
from ps_tools.cli.meter import metering
from ps_tools.cli.states import States, name_of

_SHOWN_MOVERS = 10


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
    """The rows of all tables that drifted furthest. A drift of NaN comes first."""
    movers = [(each.table, row) for each in tables for row in each.movers]
    movers.sort(key=lambda mover: -np.nan_to_num(mover[1]["drift"], nan=np.inf, posinf=np.inf))
    return [
        [table, in_words(row), row["drift"], row["norm_before"], row["norm"]]
        for table, row in movers[:_SHOWN_MOVERS]
    ]
