"""`export`, `import` and `copy`."""

from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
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
from ps_tools.cli.invocation import Force, Invocation, Label, Snapshot, Tables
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
_foreign = partial(Option, rich_help_panel="For files of other programs")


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
    force: Force = False,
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
    path: Annotated[str, Argument(metavar="PATH", help="A file, a folder, or a backup's URL.")],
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
        _foreign(metavar="PATTERN", help="Matrices that are not embedding tables, like 'mlp.*'."),
    ] = None,
    id_column: Annotated[str | None, _foreign(help="The column of ids.")] = None,
    key_column: Annotated[
        str | None, _foreign(metavar="NAME", help="The column of text keys, such as names.")
    ] = None,
    values_column: Annotated[
        str | None, _foreign(help="The column of vectors, or columns of numbers as 'e*' or x,y,z.")
    ] = None,
    row_numbers: Annotated[
        bool, _foreign("--row-numbers", help="The rows of this file are ids 0, 1, 2 and so on.")
    ] = False,
    ids_file: Annotated[
        Path | None, _foreign(help="A .npy file with the ids of a .npy matrix.")
    ] = None,
    dtype: Annotated[str | None, _foreign(help="Convert embedding rows to this type.")] = None,
    prefix: Annotated[
        str | None, _foreign(help="Take only the tensors under this, like 'ema.', without it.")
    ] = None,
    encoding: Annotated[
        str | None, _foreign(help="Of a text file that is not UTF-8, like cp1252.")
    ] = None,
    files: Annotated[
        int | None,
        _foreign(
            metavar="N",
            min=1,
            help="How many shard-*.safetensors or __*.metadata files the ranks saved.",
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
    cells = [[each["name"], each["kind"], f"{each['rows']:,}"] for each in tables]
    grid = output.grid(["table", "kind", ">rows"], cells)
    invocation.answer(_as_json(tables, source), grid, *_summary(tables, source, verb, where))


def _report_import(
    invocation: Invocation, source: Source, counts: dict[str, RowCounts], model: str
) -> None:
    tables, cells = [], []
    for name, table in source.tables.items():
        read, kept = counts[name].read, counts[name].kept
        numbers = {"read": read, "rows": kept, "repeated": read - kept}
        provenance = Provenance("id", ("values",))  # These are a backup's columns.
        if isinstance(source, FileSource):
            provenance = source.found[name].provenance
        tables.append({"name": name, "kind": table.kind, **numbers, **asdict(provenance)})
        cells.append(
            [name, table.kind, *(f"{n:,}" for n in numbers.values()), *_in_words(provenance)]
        )
    headings = ["table", "kind", ">read", ">kept", ">repeated", "ids", "values", "ignored"]
    if any(table["keys"] for table in tables):
        headings.append("keys")
        cells = [[*row, table["keys"]] for row, table in zip(cells, tables, strict=True)]
    summary = _summary(tables, source, "Imported", f"into model {model!r}")
    invocation.answer(_as_json(tables, source), output.grid(headings, cells), *summary)
    if repeated := sum(each.read - each.kept for each in counts.values()):
        output.warn(f"{output.counted(repeated, 'row')} gave way to a later one with the same id")


def _in_words(found: Provenance) -> list[str | None]:
    def some(names: tuple[str, ...]) -> str:
        if len(names) <= _SHOWN_COLUMNS:
            return ", ".join(names)
        return f"{names[0]}, {names[1]} ... {names[-1]} ({len(names):,} columns)"

    return [found.ids or "(row numbers)", some(found.values), some(found.ignored) or None]


def _as_json(tables: list[dict[str, Any]], source: Source) -> dict[str, Any]:
    about = {"progress": asdict(source.progress), "snapshot": source.snapshot}
    return {"tables": tables, "rows": sum(each["rows"] for each in tables), **about}


def _summary(tables: list[dict[str, Any]], source: Source, verb: str, where: str) -> Iterator[str]:
    rows = output.counted(sum(each["rows"] for each in tables), "row")
    yield f"{verb} {rows} of {output.counted(len(tables), 'table')} {where}."
    if source.progress.epoch:
        which = f", snapshot {source.snapshot!r}," if source.snapshot else ""
        yield f"The source{which} is {output.step_phrase(source.progress)}."
