"""`get` and `scan`: rows, for people or as JSON."""

from collections.abc import Iterator
from itertools import islice
from typing import Annotated, Any

import numpy as np
from typer import Argument, Option

from ps_client.sources.fleet import FleetSource, snapshot_name
from ps_core.arrays import FLOAT_DTYPES, MAX_ID, Array, id_bounds
from ps_core.batch import RowBatch
from ps_core.errors import InvalidInputError
from ps_core.schema import NO_RAW_ID, TableInfo
from ps_tools.analysis.naming import add_keys
from ps_tools.analysis.summaries import Row
from ps_tools.cli import output
from ps_tools.cli.invocation import Invocation, Label, Snapshot
from ps_tools.cli.row_names import (
    ROW_HELP,
    ByKey,
    Raw,
    ids_or_keys,
    look_up,
    naming_field,
    parse_id,
)
from ps_tools.cli.states import warn_if_loading

TableName = Annotated[str, Argument(metavar="TABLE", help="A name, or its last dotted parts.")]
_State = Annotated[bool, Option("--state", help="Also show optimizer state.")]
Full = Annotated[bool, Option("--full", help="Show every value, with all its digits.")]

_SHOWN_ROWS = 20
_SHOWN_VALUES = 5
_PAGE_ROWS = 500


def get(
    invocation: Invocation,
    table: TableName,
    ids: Annotated[list[str], Argument(metavar="ID", help=ROW_HELP)],
    by_key: ByKey = None,
    raw: Raw = False,
    state: _State = False,
    full: Full = False,
    snapshot: Snapshot = None,
    label: Label = None,
) -> None:
    """Look up rows by id or by key."""
    client = invocation.connect()
    source = FleetSource.of(client, snapshot_name(client, snapshot, label))
    name = source.table(table).name
    asked = ids_or_keys(source, name, ids, by_key=by_key, raw=raw)
    got = look_up(client, name, asked, state=state, by_raw_id=raw, snapshot=source.snapshot)
    field = naming_field(asked, raw=raw)
    rows = []
    for wanted, found, row in zip(as_json(asked), got.found.tolist(), rows_of(got), strict=True):
        missing = dict.fromkeys(row) | {field: wanted}
        rows.append({**(row if found else missing), "found": found})
    _show(invocation, source, got.table, iter(rows), state, full)


def scan(
    invocation: Invocation,
    table: TableName,
    first: Annotated[str | None, Option(metavar="ID", help="The lowest id to show.")] = None,
    last: Annotated[str | None, Option(metavar="ID", help="The highest id to show.")] = None,
    limit: Annotated[
        int | None, Option(min=0, help="At most so many rows; 0 for all. 20, or all with --json.")
    ] = None,
    state: _State = False,
    full: Full = False,
    snapshot: Snapshot = None,
    label: Label = None,
) -> None:
    """Show rows in ascending order of id."""
    low, high = id_bounds(*(None if text is None else parse_id(text) for text in (first, last)))
    if low > high:
        raise InvalidInputError(f"--first {low} is above --last {high}; ids are signed")
    client = invocation.connect()
    snapshot = snapshot_name(client, snapshot, label)
    source = FleetSource.of(client, snapshot)
    info = source.table(table)
    batches = client.scan(info.name, first=low, last=high, state=state, snapshot=snapshot)
    rows = (row for batch in batches for row in rows_of(batch))
    if limit is None:
        limit = 0 if invocation.json else _SHOWN_ROWS
    _show(invocation, source, info, islice(rows, min(limit, MAX_ID) or None), state, full)
    if not invocation.json and (following := next(rows, None)):
        output.say(f"More rows follow. Go on with --first {following['id']}, or use --limit 0.")


def rows_of(batch: RowBatch) -> Iterator[Row]:
    for index, (row_id, step) in enumerate(zip(batch.ids, batch.steps, strict=True)):
        row: Row = {"id": int(row_id), "step": int(step)}
        if batch.raw_ids is not None:
            raw_id = int(batch.raw_ids[index])
            row["raw_id"] = None if raw_id == NO_RAW_ID else raw_id
        row["values"] = batch.rows[index]
        if batch.state:
            row["state"] = {name: values[index] for name, values in batch.state.items()}
        yield row


def as_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: as_json(each) for key, each in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value


def _with_keys(source: FleetSource, table: str, rows: Iterator[Row]) -> Iterator[Row]:
    while page := list(islice(rows, _PAGE_ROWS)):
        add_keys(source, table, page)
        yield from page


def _show(
    invocation: Invocation,
    source: FleetSource,
    table: TableInfo,
    rows: Iterator[Row],
    state: bool,
    full: bool,
) -> None:
    warn_if_loading(table)
    rows = _with_keys(source, table.name, rows) if source.has_keys(table.name) else rows
    if invocation.json:
        output.show_json_array(map(as_json, rows))
        return
    keys = ["id", *["key"] * source.has_keys(table.name), *["raw_id"] * table.raw_ids, "step"]
    fields = [field.name for field in table.state] if state else []
    headings = [*map(output.heading, keys), "values", *(f"state {name}" for name in fields)]

    def cells(row: Row) -> list[object]:
        if row["values"] is None:
            return [*(row[key] for key in keys), "missing"]
        arrays = (row["values"], *(row["state"][name] for name in fields))
        return [*(row[key] for key in keys), *(format_values(each, full) for each in arrays)]

    output.say(f"{table.name}: {table.dim} x {table.dtype}")
    shown = False
    while page := list(islice(rows, _PAGE_ROWS)):
        output.show(output.grid(headings, map(cells, page)))
        shown = True
    if not shown:
        output.say("No rows.")


def format_values(values: Array, full: bool = False) -> str:
    values = np.atleast_1d(values)
    if full:
        return " ".join(map(str, values))
    shown = values[:_SHOWN_VALUES].tolist()
    text = " ".join(f"{v:9.4g}" if values.dtype in FLOAT_DTYPES else str(v) for v in shown)
    return text + " ..." * (len(values) > len(shown))
