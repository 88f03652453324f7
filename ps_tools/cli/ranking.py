"""`rank` and `neighbors`: the few rows of a table that stand out, from one scan."""

from enum import StrEnum
from typing import Annotated

from rich.table import Table
from typer import Option

from ps_core.errors import InvalidInputError, NotFoundError
from ps_tools.analysis import ranking
from ps_tools.analysis.naming import add_keys, in_words
from ps_tools.analysis.ranking import Metric
from ps_tools.analysis.summaries import Extremes, Row
from ps_tools.cli import output
from ps_tools.cli.invocation import Invocation, Label, Snapshot
from ps_tools.cli.meter import metering
from ps_tools.cli.row_names import ByKey, Raw, RowName, ids_or_keys, look_up
from ps_tools.cli.rows import TableName
from ps_tools.cli.states import Since, States, warn_if_loading

_Limit = Annotated[int, Option(min=1, max=10_000, help="How many rows to list.")]


class Measure(StrEnum):
    NORM = "norm"
    DRIFT = "drift"
    AGE = "age"


def rank(
    invocation: Invocation,
    table: TableName,
    by: Annotated[
        Measure,
        Option(help="A row's length, how far it has moved, or the steps since it was sent."),
    ] = Measure.NORM,
    lowest: Annotated[bool, Option("--lowest", help="List the lowest, not the highest.")] = False,
    limit: _Limit = 10,
    since: Since = None,
    snapshot: Snapshot = None,
    label: Label = None,
) -> None:
    """List the rows with the highest norm, drift or age."""
    if since is not None and by is not Measure.DRIFT:
        raise InvalidInputError(f"a row's {by} is not compared with anything; use --by drift")
    states = States(invocation)
    state = states.chosen(snapshot, label)
    source = states.open(state)
    warn_if_loading(info := source.table(table))
    best = Extremes(limit, lowest=lowest)
    about = {"table": info.name, "snapshot": source.snapshot, "by": by.value}
    title = f"{info.name}: the {'lowest' if lowest else 'highest'} {by}"
    with metering() as meter:
        if by is Measure.DRIFT:
            if (baseline := states.baseline(since, state)) is None:
                raise NotFoundError(
                    "drift is measured from an earlier snapshot, and model "
                    f"{states.client.model!r} has none; take one, or name another with --since"
                )
            rows = ranking.by_drift(states.open(baseline), source, info, best, meter)
            about["since"] = baseline.name
            title += f" since snapshot {baseline.name!r}"
        else:
            find = ranking.by_norm if by is Measure.NORM else ranking.by_age
            rows = find(source, info, best, meter)
    add_keys(source, info.name, rows)
    none = "No row has moved." if by is Measure.DRIFT else "No rows."
    invocation.answer({**about, "rows": rows}, title, _grid(rows) if rows else none)


def neighbors(
    invocation: Invocation,
    table: TableName,
    row_id: RowName,
    metric: Annotated[Metric, Option(help="What near means.")] = Metric.COSINE,
    limit: _Limit = 10,
    by_key: ByKey = None,
    raw: Raw = False,
    snapshot: Snapshot = None,
    label: Label = None,
) -> None:
    """List the rows that are nearest to one row."""
    states = States(invocation)
    source = states.open(states.chosen(snapshot, label))
    warn_if_loading(info := source.table(table))
    asked = ids_or_keys(source, info.name, [row_id], by_key=by_key, raw=raw)
    row = look_up(states.client, info.name, asked, by_raw_id=raw, snapshot=source.snapshot)
    if not row.found[0]:
        name = f"the key {row_id!r}" if isinstance(asked, list) else f"{'raw ' * raw}id {row_id}"
        raise NotFoundError(f"table {info.name!r} has no row with {name}; try scan")
    with metering() as meter:
        rows = ranking.nearest(source, info, row, metric, limit, meter)
    query: Row = {"id": int(row.ids[0])}
    add_keys(source, info.name, [query, *rows])
    about = {"table": info.name, "snapshot": source.snapshot, **query, "metric": metric.value}
    title = f"{info.name}: nearest to row {in_words(query)}, by {metric}"
    invocation.answer({**about, "rows": rows}, title, _grid(rows) if rows else "No other rows.")


def _grid(rows: list[Row]) -> Table:
    return output.grid(list(map(output.heading, rows[0])), (list(row.values()) for row in rows))
