"""`history`: one row, as each snapshot and the live model have it."""

from typing import Annotated

import numpy as np
from typer import Option

from ps_client import SnapshotInfo
from ps_core import names
from ps_core.arrays import Ids, as_ids
from ps_core.errors import NotFoundError
from ps_tools.analysis.summaries import Row, gaps, norms
from ps_tools.cli import output
from ps_tools.cli.invocation import Invocation, Label, Snapshot
from ps_tools.cli.meter import metering
from ps_tools.cli.rows import (
    Full,
    Id,
    Raw,
    TableName,
    as_json,
    format_values,
    parse_id,
    rows_of,
)
from ps_tools.cli.states import States, name_of, warn_if_loading


def history(
    invocation: Invocation,
    table: TableName,
    row_id: Id,
    limit: Annotated[int, Option(min=0, help="Only the last so many snapshots; 0 for all.")] = 0,
    raw: Raw = False,
    full: Full = False,
    snapshot: Snapshot = None,
    label: Label = None,
) -> None:
    """Show one row in each snapshot, oldest first, and then live."""
    wanted = as_ids([parse_id(row_id)])
    states = States(invocation)
    last = states.chosen(snapshot, label)
    timeline: list[SnapshotInfo | None] = [*states.up_to(last)[-limit:], *[None] * (last is None)]
    name, entries = _resolve(states, table, timeline), []
    with metering() as meter:
        advance = meter("Reading snapshots", len(timeline))
        for state in timeline:
            entries.append(_entry(states, state, name, wanted, raw))
            advance(1)
    _add_drifts(entries)
    key = "raw_id" if raw else "id"
    if invocation.json:
        output.show_json(
            {"table": name, key: int(wanted[0]), "history": list(map(as_json, entries))}
        )
        return
    # Under managed collision, the one that was not asked for may change.
    other = ["id" if raw else "raw_id"] * any("raw_id" in entry for entry in entries)
    headings = ["snapshot", "labels", *(f">{each}" for each in (*other, "step", "norm", "drift"))]
    output.say(f"{name}: {key.replace('_', ' ')} {wanted[0]}")
    output.show(output.grid([*headings, "values"], (_cells(e, other, full) for e in entries)))


def _tables(states: States, state: SnapshotInfo | None) -> set[str] | None:
    """None if some shard lacks the snapshot, which may have expired since it was listed."""
    try:
        return {table.name for table in states.client.tables(snapshot=name_of(state))}
    except NotFoundError:
        return None


def _resolve(states: States, table: str, timeline: list[SnapshotInfo | None]) -> str:
    """The name means what it does in the newest state that has such a table."""
    known: set[str] = set()
    for state in reversed(timeline):
        known |= _tables(states, state) or set()
        if any(names.matches(name, table) for name in known):
            break
    return names.resolve(table, known, states.client.model)


def _entry(states: States, state: SnapshotInfo | None, table: str, ids: Ids, raw: bool) -> Row:
    entry: Row = {
        "snapshot": name_of(state),
        "time": state and state.time,
        "labels": states.listing.labels_on(state.name) if state else [],
    }
    if (tables := _tables(states, state)) is None:
        return {**entry, "status": "incomplete"}
    if table not in tables:
        return {**entry, "status": "no table"}
    try:
        got = states.client.get(table, ids, by_raw_id=raw, snapshot=entry["snapshot"])
    except NotFoundError:  # it has gone just now
        return {**entry, "status": "incomplete"}
    warn_if_loading(got.table)
    if not got.found[0]:
        return {**entry, "status": "missing"}
    return {**entry, "status": "found", **next(rows_of(got)), "norm": norms(got.rows)[0]}


def _add_drifts(entries: list[Row]) -> None:
    """From the last state before that has the row."""
    last = np.empty(0)
    for entry in entries:
        if entry["status"] == "found":
            values = entry["values"][None]
            entry["drift"] = norms(gaps(last, values))[0] if last.shape == values.shape else None
            last = values


def _cells(entry: Row, other: list[str], full: bool) -> list[object]:
    found = entry["status"] == "found"
    return [
        entry["snapshot"] or "(live)",
        ", ".join(entry["labels"]) or None,
        *(entry.get(key) for key in (*other, "step")),
        *(output.number(entry.get(key)) for key in ("norm", "drift")),
        format_values(entry["values"], full) if found else entry["status"],
    ]
