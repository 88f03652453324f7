"""`history`: one row, as each snapshot and the live model have it."""

from typing import Annotated

import numpy as np
from typer import Option

from ps_client import SnapshotInfo
from ps_client.sources.fleet import FleetSource
from ps_core import names
from ps_core.arrays import Ids
from ps_core.errors import NotFoundError
from ps_tools.analysis.naming import add_keys
from ps_tools.analysis.summaries import Row, gaps, norms
from ps_tools.cli import output
from ps_tools.cli.invocation import Invocation, Label, Snapshot
from ps_tools.cli.meter import metering
from ps_tools.cli.row_names import ByKey, Raw, RowName, ids_or_keys, look_up, naming_field
from ps_tools.cli.rows import Full, TableName, as_json, format_values, rows_of
from ps_tools.cli.states import States, name_of, warn_if_loading


def history(
    invocation: Invocation,
    table: TableName,
    row_id: RowName,
    limit: Annotated[int, Option(min=0, help="Only the last so many snapshots; 0 for all.")] = 0,
    by_key: ByKey = None,
    raw: Raw = False,
    full: Full = False,
    snapshot: Snapshot = None,
    label: Label = None,
) -> None:
    """Show one row in each snapshot, oldest first, and then live."""
    states = States(invocation)
    last = states.chosen(snapshot, label)
    timeline: list[SnapshotInfo | None] = [*states.up_to(last)[-limit:], *[None] * (last is None)]
    sources = [_source(states, state) for state in timeline]
    name, entries = _resolve(states, table, sources), []
    keyed = [source for source in sources if source and source.has_keys(name)]
    wanted = ids_or_keys(keyed[-1] if keyed else None, name, [row_id], by_key=by_key, raw=raw)
    with metering() as meter:
        advance = meter("Reading snapshots", len(timeline))
        for state, source in zip(timeline, sources, strict=True):
            entries.append(_entry(states, state, source, name, wanted, raw))
            advance(1)
    _add_drifts(entries)
    key = naming_field(wanted, raw=raw)
    (named,) = as_json(wanted)
    # The names of the row that were not asked for may change.
    other = [f for f in ("id", "key", "raw_id") if f != key and any(f in e for e in entries)]
    headings = ["snapshot", "labels", *map(output.heading, (*other, "step", "norm", "drift"))]
    invocation.answer(
        {"table": name, key: named, "history": list(map(as_json, entries))},
        f"{name}: {key.replace('_', ' ')} {named!r}",
        output.grid([*headings, "values"], (_cells(each, other, full) for each in entries)),
    )


def _source(states: States, state: SnapshotInfo | None) -> FleetSource | None:
    """None if some shard lacks the snapshot, which may have expired since it was listed."""
    try:
        return FleetSource.of(states.client, name_of(state))
    except NotFoundError:
        return None


def _resolve(states: States, table: str, sources: list[FleetSource | None]) -> str:
    """The name means what it does in the newest state that has such a table."""
    known: set[str] = set()
    for source in filter(None, reversed(sources)):
        known.update(source.tables)
        if any(names.matches(name, table) for name in known):
            break
    return names.resolve(table, known, states.client.model)


def _entry(
    states: States,
    state: SnapshotInfo | None,
    source: FleetSource | None,
    table: str,
    asked: Ids | list[str],
    raw: bool,
) -> Row:
    entry: Row = {
        "snapshot": name_of(state),
        "time": state and state.time,
        "labels": states.listing.labels_on(state.name) if state else [],
    }
    if source is None:
        return {**entry, "status": "incomplete"}
    if table not in source.tables:
        return {**entry, "status": "no table"}
    if isinstance(asked, list) and not source.has_keys(table):
        return {**entry, "status": "no keys"}
    try:
        got = look_up(states.client, table, asked, by_raw_id=raw, snapshot=source.snapshot)
        add_keys(source, table, [row := next(rows_of(got))])
    except NotFoundError:  # it has gone just now
        return {**entry, "status": "incomplete"}
    warn_if_loading(got.table)
    if not got.found[0]:
        return {**entry, "status": "missing"}
    return {**entry, "status": "found", **row, "norm": norms(got.rows)[0]}


def _add_drifts(entries: list[Row]) -> None:
    """Measure each drift from the last earlier state that has the row."""
    last = np.empty(0)
    for entry in entries:
        if entry["status"] == "found":
            values = entry["values"][None]
            entry["drift"] = norms(gaps(last, values))[0] if last.shape == values.shape else None
            last = values


def _cells(entry: Row, other: list[str], full: bool) -> list[object]:
    values = format_values(entry["values"], full) if "values" in entry else entry["status"]
    measures = map(entry.get, (*other, "step", "norm", "drift"))
    return [entry["snapshot"] or "(live)", entry["labels"], *measures, values]
