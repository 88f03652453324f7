"""`export`, `import` and `copy`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ps_client.sources.fleet import FleetSource, open_fleet
from ps_client.sources.loader import copy_model
from ps_client.sources.source import Source
from ps_core.arrays import as_dtype
from ps_core.errors import InvalidInputError
from ps_tools.cli import output
from ps_tools.cli.destination import ToFile, destination_credentials
from ps_tools.cli.invocation import Invocation, Label, Snapshot, Tables
from ps_tools.cli.meter import metering
from ps_tools.formats.export import export_model
from ps_tools.formats.hints import Hints
from ps_tools.formats.importer import RowCounts, import_source
from ps_tools.formats.kinds import Format, format_for
from ps_tools.formats.paths import open_path
from ps_tools.formats.source import FileSource, Provenance
from ps_tools.mobility.copy import copy_for_resuming

_Replace = Annotated[bool, Option("--replace", help="Replace all the rows of tables that exist.")]
_Takeover = Annotated[
    bool, Option("--takeover", help="Fence the run that holds them. Needed after a rollback.")
]
_SHOWN_COLUMNS = 4
_FOREIGN = "For files of other programs"


def export(
    invocation: Invocation,
    path: Annotated[
        Path, Argument(metavar="PATH", help="A .safetensors or .parquet file, or a new folder.")
    ],
    tables: Tables = None,
    format_: Annotated[
        Format | None, Option("--format", help="By default, as the path ends.")
    ] = None,
    state: Annotated[
        bool, Option("--state", help="Everything: optimizer state, steps and raw ids too.")
    ] = False,
    snapshot: Snapshot = None,
    label: Label = None,
    force: Annotated[bool, Option("--force", help="Replace the file if it exists.")] = False,
    prefix: Annotated[
        str, Option(help="For dcp: what to put before every key, like 'model.'.")
    ] = "",
) -> None:
    """Write tables to safetensors, Parquet or a torch.distributed.checkpoint folder."""
    format_ = format_for(path, format_)
    source = _source(invocation, tables, snapshot, label, state=state)
    with metering() as meter:
        source = export_model(source, path, format_, meter, overwrite=force, prefix=prefix)
    _report(invocation, source, "Exported", f"to {path}")
    if format_ is Format.PARQUET:
        return
    if not state and any(table.raw_ids for table in source.tables.values()):
        output.warn("the rows' raw ids were left out, as in a state_dict; --state keeps them")
    if not state and any(map(source.has_keys, source.tables)):
        output.warn("the rows' text keys were left out, as in a state_dict; --state keeps them")
    for name, table in source.tables.items():
        if table.num_rows not in (None, count := source.count(name)):
            output.warn(
                f"table {name!r} has only {count:,} of its {table.num_rows:,} rows, so it was "
                "written with its ids"
            )


def import_(
    invocation: Invocation,
    path: Annotated[
        str,
        Argument(metavar="PATH", help="A file, a folder, or a backup's URL."),
    ],
    tables: Tables = None,
    snapshot: Annotated[
        str | None,
        Option("--snapshot", metavar="NAME", help="The backup of this snapshot, not the newest."),
    ] = None,
    overwrite: _Replace = False,
    takeover: _Takeover = False,
    allow_non_finite: Annotated[
        bool, Option("--allow-non-finite", help="Let these tables hold NaN and infinity.")
    ] = False,
    name: Annotated[str | None, Option(help="For a file that holds one table.")] = None,
    dense: Annotated[
        list[str] | None,
        Option(
            metavar="PATTERN",
            help="Matrices that are not embedding tables, like 'mlp.*'.",
            rich_help_panel=_FOREIGN,
        ),
    ] = None,
    id_column: Annotated[
        str | None, Option(help="The column of ids.", rich_help_panel=_FOREIGN)
    ] = None,
    key_column: Annotated[
        str | None,
        Option(
            metavar="NAME", help="The column of text keys, such as names.", rich_help_panel=_FOREIGN
        ),
    ] = None,
    values_column: Annotated[
        str | None,
        Option(
            help="The column of vectors, or columns of numbers as 'e*' or x,y,z.",
            rich_help_panel=_FOREIGN,
        ),
    ] = None,
    row_numbers: Annotated[
        bool,
        Option(
            "--row-numbers",
            help="The rows of this file are ids 0, 1, 2 and so on.",
            rich_help_panel=_FOREIGN,
        ),
    ] = False,
    ids_file: Annotated[
        Path | None,
        Option(help="A .npy file with the ids of a .npy matrix.", rich_help_panel=_FOREIGN),
    ] = None,
    dtype: Annotated[
        str | None, Option(help="Convert embedding rows to this type.", rich_help_panel=_FOREIGN)
    ] = None,
    prefix: Annotated[
        str | None,
        Option(
            help="Take only the tensors under this, like 'ema.', without it.",
            rich_help_panel=_FOREIGN,
        ),
    ] = None,
    encoding: Annotated[
        str | None,
        Option(help="Of a text file that is not UTF-8, like cp1252.", rich_help_panel=_FOREIGN),
    ] = None,
    files: Annotated[
        int | None,
        Option(
            metavar="N",
            min=1,
            help="How many shard-*.safetensors or __*.metadata files the ranks saved.",
            rich_help_panel=_FOREIGN,
        ),
    ] = None,
) -> None:
    """Load tables from a checkpoint, a file of vectors or a backup. All of it is checked first.

    It reads safetensors, torch.distributed.checkpoint, torch.save, .npy, .npz, Parquet, Delta Lake,
    CSV, TSV, and the text files of GloVe, word2vec and fastText.
    """
    if row_numbers and (id_column or ids_file):
        raise InvalidInputError("ids are either row numbers or stored; leave one option out")
    client = invocation.connect_for_long()
    hints = Hints(
        existing={table.name: table.schema for table in client.tables()},
        dense=dense or (),
        name=name,
        id_column=id_column,
        key_column=key_column,
        values_column=values_column,
        dtype=None if dtype is None else as_dtype(dtype),
        row_numbers=row_numbers,
        ids_file=ids_file,
        snapshot=snapshot,
        prefix=prefix,
        encoding=encoding,
        files=files,
    )
    source = open_path(path, hints, tables or (), invocation.patience, client.model)
    with metering() as meter:
        counts = import_source(
            source,
            client,
            meter,
            overwrite=overwrite,
            takeover=takeover,
            allow_non_finite=allow_non_finite,
        )
    _report_import(invocation, source, counts, client.model)
    _warn_if_unsettled(source)


def copy(
    invocation: Invocation,
    tables: Tables = None,
    to: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Any shard. By default, the same fleet.")
    ] = None,
    to_model: Annotated[
        str | None, Option(metavar="NAME", help="By default, the same name.")
    ] = None,
    snapshot: Snapshot = None,
    label: Label = None,
    overwrite: _Replace = False,
    takeover: _Takeover = False,
    to_token_file: ToFile = None,
    to_tls_ca: ToFile = None,
    to_tls_cert: ToFile = None,
    to_tls_key: ToFile = None,
) -> None:
    """Copy tables to another fleet or model, and check the copy by digest."""
    credentials = destination_credentials(to_token_file, to_tls_ca, to_tls_cert, to_tls_key)
    source = _source(invocation, tables, snapshot, label, state=True)
    client = invocation.connect_for_long(to, to_model, credentials)
    with metering() as meter:
        copied = None if tables or source.snapshot else copy_for_resuming(source, client, meter)
        source = copied or copy_model(source, client, meter, overwrite=overwrite, takeover=takeover)
    where = f"to model {client.model!r} at {client.address}, and the digests match"
    _report(invocation, source, "Copied", where)
    _warn_if_unsettled(source)


def _source(
    invocation: Invocation,
    tables: list[str] | None,
    snapshot: str | None,
    label: str | None,
    *,
    state: bool,
) -> FleetSource:
    """A label is resolved once, so that all tables are of one snapshot even if it moves."""
    client = invocation.connect_for_long()
    source = invocation.cleanup.enter_context(open_fleet(client, snapshot, label))
    source = source if state else source.without_state()
    return source.select(tables or (), leftovers=label is None)


def _warn_if_unsettled(source: Source) -> None:
    if source.progress.epoch and not source.progress.settled:
        output.warn("the source was not at one step, so the new tables are not settled either")


def _report(invocation: Invocation, source: FleetSource, verb: str, where: str) -> None:
    tables: list[dict[str, Any]] = [
        {"name": name, "kind": table.kind, "rows": source.count(name)}
        for name, table in source.tables.items()
    ]
    if not invocation.json:
        cells = [[each["name"], each["kind"], f"{each['rows']:,}"] for each in tables]
        output.show(output.grid(["table", "kind", ">rows"], cells))
    _sum_up(invocation, tables, source, verb, where)


def _report_import(
    invocation: Invocation, source: Source, counts: dict[str, RowCounts], model: str
) -> None:
    tables, cells = [], []
    for name, table in source.tables.items():
        read, kept = counts[name].read, counts[name].kept
        numbers = {"read": read, "rows": kept, "repeated": read - kept}
        in_file = isinstance(source, FileSource) and source.found[name].provenance
        provenance = in_file or Provenance("id", ("values",))
        tables.append({"name": name, "kind": table.kind, **numbers, **asdict(provenance)})
        cells.append(
            [name, table.kind, *(f"{n:,}" for n in numbers.values()), *_in_words(provenance)]
        )
    if not invocation.json:
        headings = ["table", "kind", ">read", ">kept", ">repeated", "ids", "values", "ignored"]
        if any(table["keys"] for table in tables):
            headings.append("keys")
            cells = [[*row, table["keys"]] for row, table in zip(cells, tables, strict=True)]
        output.show(output.grid(headings, cells))
    _sum_up(invocation, tables, source, "Imported", f"into model {model!r}")
    if repeated := sum(each.read - each.kept for each in counts.values()):
        output.warn(f"{output.counted(repeated, 'row')} gave way to a later one with the same id")


def _in_words(found: Provenance) -> list[str | None]:
    def some(names: tuple[str, ...]) -> str:
        if len(names) <= _SHOWN_COLUMNS:
            return ", ".join(names)
        return f"{names[0]}, {names[1]} ... {names[-1]} ({len(names):,} columns)"

    return [found.ids or "(row numbers)", some(found.values), some(found.ignored) or None]


def _sum_up(
    invocation: Invocation, tables: list[dict[str, Any]], source: Source, verb: str, where: str
) -> None:
    rows, progress, snapshot = sum(t["rows"] for t in tables), source.progress, source.snapshot
    if invocation.json:
        about = {"progress": asdict(progress), "snapshot": snapshot}
        output.show_json({"tables": tables, "rows": rows, **about})
        return
    amount = f"{output.counted(rows, 'row')} of {output.counted(len(tables), 'table')}"
    output.say(f"{verb} {amount} {where}.")
    if progress.epoch:
        which = f", snapshot {snapshot!r}," if snapshot else ""
        output.say(f"The source{which} is {output.step_phrase(progress)}.")
