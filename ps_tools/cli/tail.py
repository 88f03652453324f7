"""`tail`: a subscription's events, a line each."""

import re
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict
from itertools import islice
from typing import Annotated, Any, cast

from typer import Option

from ps_client import Subscription, events
from ps_core import names
from ps_core.arrays import Ids
from ps_core.quantize import Encoding
from ps_tools.cli import output
from ps_tools.cli.invocation import Invocation, Tables
from ps_tools.cli.rows import as_json, format_values, rows_of

_SHOWN_IDS = 5


def tail(
    invocation: Invocation,
    tables: Tables = None,
    copy: Annotated[bool, Option("--copy", help="Begin with all the stored rows.")] = False,
    cursor: Annotated[
        str | None, Option(help="Resume after the --json line that had this cursor.")
    ] = None,
    values: Annotated[bool, Option("--values", help="Show the rows, not only their ids.")] = False,
    encoding: Annotated[str, Option(help="exact, float16, int8 or int4.")] = "exact",
    count: Annotated[int, Option(min=0, help="Stop after so many events; 0 for never.")] = 0,
) -> None:
    """Show changes as they arrive. Ctrl-C ends it."""
    client = invocation.connect()
    known = [table.name for table in client.tables()]
    wanted = [names.resolve(name, known, client.model) for name in tables or ()]
    # With a cursor that the log has left behind, only a full copy shows what was missed.
    live_only = not copy and cursor is None
    subscription = client.subscribe(
        wanted or None,
        cursor,
        encoding=cast(Encoding, encoding),
        copy=copy,
        changes_only=(wanted or known) if live_only else (),
        name="ps-inspect tail",
    )
    for event in islice(_news(subscription, live_only), count or None):
        if invocation.json:
            output.show_json({**_as_json(event, values), "cursor": subscription.cursor})
        else:
            output.say(f"{time.strftime('%H:%M:%S')} {_as_line(event)}")
            for row in rows_of(event.batch) if values and isinstance(event, events.Changes) else ():
                output.say(f"{row['id']:>20}  {format_values(row['values'])}")
        sys.stdout.flush()


def _news(subscription: Subscription, live_only: bool) -> Iterator[events.Event]:
    """Leave out positions that repeat the last, and the empty copies with which we begin."""
    shown: object = None
    empty: set[tuple[str, int]] = set()
    for event in subscription:
        match event:
            case events.Position(progress, loading):
                if not subscription.connected or shown == (progress, loading):
                    continue
                if shown is None and loading and progress.step is None:
                    continue  # as it seems until every shard has said where it stands
                shown = (progress, loading)
            case events.Resynced(reason="requested"):
                continue
            case events.CopyStarted(table, shard, "requested") if live_only:
                empty.add((table.name, shard))
                continue
            case events.CopyFinished(name, shard) if (name, shard) in empty:
                empty.remove((name, shard))
                continue
        yield event


def _as_json(event: events.Event, values: bool) -> dict[str, Any]:
    """The event's fields, after the name of its class in snake case. A table is its name."""
    kind = re.sub("(?<=.)(?=[A-Z])", "_", type(event).__name__).lower()
    match event:
        case events.Changes(table, batch, encoding, shard):
            arrays = {"ids": batch.ids, "steps": batch.steps, "deleted": batch.deleted}
            if batch.raw_ids is not None:
                arrays["raw_ids"] = batch.raw_ids
            rows = {"encoding": encoding, "values": batch.rows.tolist()} if values else {}
            return {"event": kind, "table": table, "shard": shard, **as_json(arrays), **rows}
        case events.CopyStarted(table) | events.TableChanged(table):
            return {"event": kind, **vars(event), "table": table.name}
    return {"event": kind, **asdict(event)}


def _as_line(event: events.Event) -> str:
    match event:
        case events.Changes(table, batch):
            parts = []
            if len(batch):
                parts.append(f"set {_counted_ids(batch.ids)} at step {batch.steps.max()}")
            if len(batch.deleted):
                parts.append(f"deleted {_counted_ids(batch.deleted)}")
            return f"{table}: {', '.join(parts)}"
        case events.CopyStarted(table, shard, reason):
            return f"{table.name}: full copy from shard {shard} begins ({reason.replace('_', ' ')})"
        case events.CopyFinished(name, shard):
            return f"{name}: full copy from shard {shard} has ended"
        case events.TableChanged(table, shard):
            return f"{table.name}: its schema has changed on shard {shard}"
        case events.TableDropped(name, shard):
            return f"{name}: dropped on shard {shard}"
        case events.Resynced(_, shard, reason):
            return f"shard {shard} starts over ({reason.replace('_', ' ')})"
        case events.Position(progress, loading):
            if progress.step is None:
                return "no step has been delivered" + ", loading" * loading
            notes = ", settled" * progress.settled + ", loading" * loading
            return f"run {progress.run} has delivered step {progress.step}{notes}"


def _counted_ids(ids: Ids) -> str:
    listed = ", ".join(map(str, ids[:_SHOWN_IDS].tolist())) + ", ..." * (len(ids) > _SHOWN_IDS)
    return f"{output.counted(len(ids), 'row')} ({listed})"
