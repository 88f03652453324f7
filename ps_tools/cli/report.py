"""`report`: one page on what has changed between two states of a model, table by table."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from ps_client import SnapshotInfo
from ps_client.snapshots.history import LATEST
from ps_core.errors import InvalidInputError, NotFoundError
from ps_tools.analysis.concerns import Concern
from ps_tools.analysis.difference import paired_tables
from ps_tools.analysis.review import TableReview, review
from ps_tools.cli import output
from ps_tools.cli.invocation import Force, Invocation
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
    force: Force = False,
    check: Annotated[
        bool, Option("--check", help="Exit with 1 if there is a warning, to stop a promotion.")
    ] = False,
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
    sides: dict[str, Any] = {
        "old": baseline and _side(states, baseline),
        "new": _side(states, state),
    }
    warnings, notes = _about_snapshots(states, state, is_latest=label == LATEST)
    if not sides["new"]["progress"]["settled"]:
        warnings.append(Concern("unsettled", f"The rows of {_subject(state)} are not of one step"))
    with drafting(path, folder=False, overwrite=force) as draft, metering() as meter:
        if not (tables := review(old, new, table or (), meter)):
            raise NotFoundError(f"model {model!r} has no tables; check the address and its name")
        shown = {each.table.name for each in tables}
        if left_out := sorted(paired_tables(old or new, new, ()).keys() - shown):
            others = output.counted(len(left_out), "other table")
            notes.append(f"This report is only on what --table names, and leaves out {others}")
        about = {"model": model, "compared": old is not None, "notes": notes, **sides}
        write_page(draft, tables, warnings, **about)
    found: list[tuple[str | None, Concern]] = [(None, each) for each in warnings]
    found += [(each.table.name, concern) for each in tables for concern in each.concerns]
    listed = [{"table": name, **asdict(concern)} for name, concern in found]
    about = {"path": str(path), **sides, "notes": notes, "warnings": listed, "left_out": left_out}
    invocation.answer(
        {**about, "tables": list(map(_as_json, tables))},
        f"Wrote {path} on {_subject(state)}. {_summary(tables, baseline, state)}",
        *(f"{note}." for note in notes),
        *(f"Warning: {f'Table {name!r} ' if name else ''}{each.text}." for name, each in found),
    )
    if check and found:
        raise Exit(1)


def _subject(state: SnapshotInfo | None) -> str:
    return f"snapshot {state.name!r}" if state else "the live model"


def _summary(
    tables: list[TableReview], baseline: SnapshotInfo | None, state: SnapshotInfo | None
) -> str:
    if baseline is None:
        return "There is no earlier snapshot to compare with."
    if baseline == state:
        return "Nothing was compared, since that is also the one to compare with."
    differing = sum(each.difference.status != "same" for each in tables)
    return f"Tables that differ from {baseline.name!r}: {differing} of {len(tables)}."


def _about_snapshots(
    states: States, state: SnapshotInfo | None, *, is_latest: bool
) -> tuple[list[Concern], list[str]]:
    """Warnings and notes on where `state` is in the history, such as on what `latest` skips."""
    known = states.up_to(state)
    newer = [each for each in states.up_to(None) if each not in known]
    warnings, notes = [], []
    if state and state.abandoned:
        text = f"The model has left snapshot {state.name!r} behind, as by a rollback"
        return [Concern("abandoned", text)], []
    if unsettled := [each.name for each in newer if each.complete and not each.whole]:
        text = (
            f"Snapshot {unsettled[-1]!r} is newer, but is not at one step, so it is not latest "
            "and not in this report; --snapshot reports on it"
        )
        if is_latest:
            warnings.append(Concern("newer_snapshot", text))
        else:
            notes.append(text)
    if incomplete := [each.name for each in newer if not each.complete]:
        notes.append(f"Snapshot {incomplete[-1]!r} is newer, but is not on every shard so far")
    return warnings, notes


def _side(states: States, state: SnapshotInfo | None) -> dict[str, Any]:
    return {
        "snapshot": name_of(state),
        "labels": states.listing.labels_on(state.name) if state else [],
        "tags": dict(state.tags) if state else {},
        "time": state and state.time,
        "progress": asdict(state.progress if state else states.client.progress()),
    }


def _as_json(table: TableReview) -> dict[str, Any]:
    histograms = {name: asdict(getattr(table, name)) for name in ("norm", "norm_before", "drift")}
    measures = {"rows": table.rows, "change": table.change, "longest": table.longest}
    return {**asdict(table.difference), **measures, **histograms}
