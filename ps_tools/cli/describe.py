"""`describe`: histograms of a table's row norms and ages, and the rows at their ends."""

import math
from typing import Annotated, Any

from rich.table import Table
from typer import Option

from ps_tools.analysis.naming import add_keys, in_words
from ps_tools.analysis.summaries import Row
from ps_tools.analysis.survey import Survey, current_step
from ps_tools.cli import output
from ps_tools.cli.invocation import Invocation, Label, Snapshot
from ps_tools.cli.meter import metering
from ps_tools.cli.rows import TableName
from ps_tools.cli.states import States

_BAR_WIDTH = 40


def describe(
    invocation: Invocation,
    table: TableName,
    limit: Annotated[int, Option(min=0, help="Read only the lowest so many ids; 0 for all.")] = 0,
    snapshot: Snapshot = None,
    label: Label = None,
) -> None:
    """Show histograms of the rows' norms and ages, and name the extreme rows."""
    states = States(invocation)
    source = states.open(states.chosen(snapshot, label))
    info = source.table(table)
    survey = Survey(current_step(source, info))
    with metering() as meter:
        advance = meter("Reading rows", min(filter(None, (limit, info.num_rows)), default=0))
        for batch in source.rows(info.name):
            survey.add(batch.take(slice(limit - survey.rows)) if limit else batch)
            advance(len(batch))
            if survey.rows == limit:
                break
    norms, ages = survey.norm_summary(), survey.age_summary()
    named = [*norms["highest"], *norms["lowest"], *norms["non_finite"], *ages["highest"]]
    add_keys(source, info.name, named)
    zero, non_finite = survey.norms.zero, survey.norms.non_finite
    counts = {"rows": survey.rows, "zero": zero, "non_finite": non_finite}
    about = {"table": info.name, "step": survey.step, "loading": info.loading}
    invocation.answer(
        {**about, **counts, "norm": norms, "age": ages},
        f"{info.name}: {output.counted(survey.rows, 'row')} of {info.dim} x {info.dtype}; "
        f"{zero:,} all zero, {non_finite:,} not finite{'; loading' * info.loading}",
        *_named_rows("Not finite", norms["non_finite"], "norm"),
        *_histogram("L2 norm", norms),
        *_named_rows("Highest", norms["highest"], "norm"),
        *_named_rows("Lowest", norms["lowest"], "norm"),
        *_histogram(f"Age in steps at step {survey.step}", ages),
        *_named_rows("Oldest", ages["highest"], "age"),
    )


def _named_rows(title: str, rows: list[Row], measure: str) -> list[str]:
    named = (f"id {in_words(row)} ({output.number(row[measure])})" for row in rows)
    return [f"{title}: {', '.join(named)}"] if rows else []


def _histogram(title: str, summary: dict[str, Any]) -> list[str | Table]:
    if not (bins := summary["histogram"]):
        return []
    most = max(each["rows"] for each in bins)
    block = "#" if output.console().options.ascii_only else "█"
    rows = [
        [*map(output.number, each.values()), block * math.ceil(_BAR_WIDTH * each["rows"] / most)]
        for each in bins
    ]
    extremes = (f"{key} {output.number(summary[key])}" for key in ("min", "mean", "max"))
    return ["", f"{title}: {', '.join(extremes)}", output.grid([">from", ">to", ">rows", ""], rows)]
