"""`report`: one page on what has changed between two states of a model, table by table."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ps_client import SnapshotInfo
from ps_client.snapshots.labels import LATEST
from ps_core.errors import InvalidInputError, NotFoundError
from ps_tools.analysis.review import TableReview, review
from ps_tools.cli import output
from ps_tools.cli.invocation import Invocation
from ps_tools.cli.labels import labels_of
from ps_tools.cli.meter import metering
from ps_tools.cli.states import Since, States, name_of
from ps_tools.formats.export import drafting


def report(
    invocation: Invocation,
    path: Annotated[Path, Argument(metavar="FILE.html", help="The page to write.")],
    snapshot: Annotated[
        str | None, Option(metavar="NAME", help="Report on this snapshot, not on latest.")
    ] = None,
    label: Annotated[
        str | None, Option("--label", metavar="LABEL", help="Report on this label's snapshot.")
    ] = None,
    live: Annotated[bool, Option("--live", help="Report on the live model.")] = False,
    since: Since = None,
    table: Annotated[
        list[str] | None, Option(help="Report only on this table. It may be repeated.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace the file if it exists.")] = False,
) -> None:
    """Write a page that compares latest with production, the biggest changes first."""
    from ps_tools.report.page import write_page  # other commands need not load Jinja

    named = (snapshot, label) != (None, None)
    if live and named:
        raise InvalidInputError("give one of --live, --snapshot and --label")
    states = States(invocation)
    if not (live or named) and LATEST in states.listing.labels:
        label = LATEST
    state = states.chosen(snapshot, label)
    baseline = states.baseline(since, state)
    new = states.open(state)
    old = states.open(baseline) if baseline and baseline != state else None
    model = states.client.model
    sides = {"old": baseline and _side(states, baseline), "new": _side(states, state)}
    with drafting(path, folder=False, overwrite=force) as draft, metering() as meter:
        if not (tables := review(old, new, table or (), meter)):
            raise NotFoundError(f"model {model!r} has no tables; check the address and its name")
        write_page(draft, tables, model=model, compared=old is not None, **sides)
    if invocation.json:
        output.show_json({"path": str(path), **sides, "tables": list(map(_as_json, tables))})
        return
    subject = f"snapshot {state.name!r}" if state else "the live model"
    if old:
        differing = sum(each.difference.status != "same" for each in tables)
        summary = f"Tables that differ from {old.snapshot!r}: {differing} of {len(tables)}."
    elif baseline:
        summary = "Nothing differs, since that is also the one to compare with."
    else:
        summary = "There is no earlier snapshot to compare with."
    output.say(f"Wrote {path} on {subject}. {summary}")


def _side(states: States, state: SnapshotInfo | None) -> dict[str, Any]:
    return {
        "snapshot": name_of(state),
        "labels": labels_of(states.listing, state.name) if state else [],
        "time": state and state.time,
        "progress": asdict(state.progress if state else states.client.progress()),
    }


def _as_json(table: TableReview) -> dict[str, Any]:
    histograms = {name: asdict(getattr(table, name)) for name in ("norm", "norm_before", "drift")}
    measures = {"rows": table.rows, "change": table.change, "longest": table.longest}
    return {**asdict(table.difference), **measures, **histograms}
