"""`tables` and `drop`."""

from dataclasses import asdict
from typing import Annotated, Any

from typer import Argument, Option

from ps_client.sources.fleet import FleetSource, snapshot_name
from ps_core import names
from ps_core.schema import TableInfo
from ps_tools.cli import output
from ps_tools.cli.invocation import Invocation, Label, Snapshot, Yes, confirm


def list_tables(
    invocation: Invocation,
    snapshot: Snapshot = None,
    label: Label = None,
    count: Annotated[
        bool, Option("--count", help="Count the stored rows, which reads them all.")
    ] = False,
) -> None:
    """List the model's tables."""
    client = invocation.connect_for_long() if count else invocation.connect()
    snapshot = snapshot_name(client, snapshot, label)
    tables = client.tables(snapshot=snapshot)
    keyed = list(map(FleetSource.of(client, snapshot).has_keys, (table.name for table in tables)))
    stored = [client.count(table.name, snapshot=snapshot) if count else None for table in tables]
    if invocation.json:
        output.show_json_array(map(_as_json, tables, stored, keyed))
    elif tables:
        rows = list(map(_as_cells, tables, stored, keyed))
        hidden = [">stored"] * (not count) + ["keys"] * (not any(keyed))
        headings = [heading for heading in rows[0] if heading not in hidden]
        output.show(output.grid(headings, ([row[each] for each in headings] for row in rows)))
    else:
        others = sorted({model for shard in client.stats() for model in shard["models"]})
        hint = f" The server has: {', '.join(others)}. Choose with --model." if others else ""
        output.say(f"Model {client.model!r} has no tables.{hint}")


def _as_cells(table: TableInfo, stored: int | None, keyed: bool) -> dict[str, object]:
    progress = table.progress
    status = "settled" if progress.settled else "changing" if progress.epoch else "new"
    if table.leftover or table.loading:
        status = "left over" if table.leftover else "loading"
    return {
        "table": table.name,
        "kind": table.kind,
        ">dim": table.dim,
        "dtype": table.dtype,
        ">rows": "any id" if table.num_rows is None else f"{table.num_rows:,}",
        ">stored": output.number(stored),
        ">step": progress.step,
        "status": status,
        "keys": "text" if keyed else None,
    }


def _as_json(table: TableInfo, stored: int | None, keyed: bool) -> dict[str, object]:
    fields: dict[str, Any] = asdict(table) | ({"text_keys": True} if keyed else {})
    del fields["id"]
    for typed in (fields, *fields["state"]):
        typed["dtype"] = typed["dtype"].name
    return fields if stored is None else {**fields, "stored_rows": stored}


def drop(
    invocation: Invocation,
    tables: Annotated[list[str], Argument(metavar="TABLE", help="Exact names.")],
    yes: Yes = False,
) -> None:
    """Delete tables and their rows. Snapshots keep theirs."""
    client = invocation.connect_for_long()
    known = {table.name for table in client.tables()}
    known.update(FleetSource.of(client).key_tables.keys() & set(tables))
    doomed = [names.resolve(n, known, client.model, exact=True) for n in dict.fromkeys(tables)]
    confirm(f"Drop {', '.join(map(repr, doomed))} from model {client.model!r}?", yes)
    for name in doomed:
        client.drop_table(name)
        if not invocation.json:
            output.say(f"Dropped {name!r}.")
    invocation.answer({"dropped": doomed})
