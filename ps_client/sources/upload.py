"""Writing `Contents` to a server, from a file or from another server."""

import time
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from ps_client.client import Client
from ps_client.sources.contents import Contents, Meter, TableRows
from ps_client.sources.download import Stored, download
from ps_client.writer.writer import Writer
from ps_core.arrays import NO_IDS, finite_rows
from ps_core.errors import (
    ConflictError,
    CorruptionError,
    FlushTimeoutError,
    InvalidInputError,
    UnavailableError,
)
from ps_core.schema import Progress, TableSchema

_POLL_SECONDS = 0.02


def import_contents(
    contents: Contents,
    client: Client,
    meter: Meter,
    *,
    overwrite: bool,
    takeover: bool,
    allow_non_finite: bool,
) -> tuple[Contents, dict[str, int]]:
    """Returns what was read, and how many rows each table has kept: fewer, if ids repeat.

    The file is read twice, so that a flaw in its last row is found before the first is sent.
    """
    if allow_non_finite:
        tables = [
            replace(table, schema=replace(table.schema, allow_non_finite=True))
            for table in contents.tables
        ]
        contents = replace(contents, tables=tables)
    _check_destination(contents, client, overwrite)
    checks = list(map(_check_rows, contents.metered(meter, "Checking rows").tables))
    counted = list(zip(contents.tables, checks, strict=True))
    contents = replace(contents, tables=[replace(t, count=count) for t, (count, _) in counted])
    unordered = [table.schema.name for table, (_, ascending) in counted if not ascending]
    with client.writer(takeover=takeover) as writer:
        _write(contents.metered(meter, "Sending rows"), writer, client)
        # To find repeats here would take memory for every id. The servers have them sorted.
        kept = {table.schema.name: table.count for table in contents.tables}
        advance = meter("Counting the rows kept", len(unordered))
        for name in unordered:
            kept[name] = client.count(name)
            advance(1)
        _close(writer, contents.progress)
    return contents, kept


def copy_model(
    source: Stored,
    wanted: Collection[str],
    client: Client,
    meter: Meter,
    *,
    overwrite: bool,
    takeover: bool,
) -> Contents:
    """Returns what was copied, once the destination's digests equal the source's."""
    destination = Stored(client)
    source_ids = {table.id for table in source.tables().values()}
    if not source.snapshot and source_ids & {t.id for t in destination.tables().values()}:
        raise InvalidInputError("that would copy the model onto itself; change --to or --to-model")
    contents, digests = download(source, wanted, meter)
    _check_destination(contents, client, overwrite)
    with client.writer(takeover=takeover) as writer:
        _write(contents.metered(meter, "Copying rows"), writer, client)
        _close(writer, contents.progress)
    advance = meter("Comparing digests", len(digests))
    for name, digest in digests.items():
        if destination.digest(name) != digest:
            raise CorruptionError(
                f"the copy of table {name!r} differs from its source; make sure that nothing else "
                "writes to it, and copy again with --replace"
            )
        advance(1)
    return contents


def _check_destination(contents: Contents, client: Client, overwrite: bool) -> None:
    existing = {table.name: table for table in client.tables()}
    for new in (table.schema for table in contents.tables):
        if (old := existing.get(new.name)) is None:
            continue
        where = f"table {new.name!r} exists in model {client.model!r}"
        shrinks = new.num_rows is not None and (old.num_rows is None or new.num_rows < old.num_rows)
        if shrinks or (old.dim, old.dtype) != (new.dim, new.dtype):
            raise ConflictError(f"{where} with {_shape(old)}, not {_shape(new)}; drop it first")
        if not overwrite:
            raise ConflictError(f"{where}; pass --replace to replace all its rows")


def _shape(schema: TableSchema) -> str:
    rows = "unbounded" if schema.num_rows is None else schema.num_rows
    return f"{rows} rows of {schema.dim} x {schema.dtype}"


def _check_rows(table: TableRows) -> tuple[int, bool]:
    """Raise what the server would. Returns the count, and whether the ids strictly ascend."""
    schema, count, ascending, last = table.schema, 0, True, NO_IDS
    for batch in table.batches():
        if schema.num_rows is not None:
            strays = batch.ids[(batch.ids < 0) | (batch.ids >= schema.num_rows)]
            if len(strays):
                raise InvalidInputError(
                    f"id {strays[0]} is outside table {schema.name!r}, which has {schema.num_rows} "
                    "rows; mend the id, or drop the table first"
                )
        batch.check(schema)
        if schema.refuses_non_finite and (finite := finite_rows(batch.rows)) is not None:
            raise InvalidInputError(
                f"the row with id {batch.ids[~finite][0]} of table {schema.name!r} holds NaN or "
                "infinity; mend it, or pass --allow-non-finite"
            )
        if not batch.column:  # or it is a further slice of the same rows
            ids, count = np.concatenate((last, batch.ids)), count + len(batch)
            ascending, last = ascending and bool((ids[1:] > ids[:-1]).all()), ids[-1:]
    return count, ascending


def _write(contents: Contents, writer: Writer, client: Client) -> None:
    """Every table is loading until the last row is in, so no reader trusts half of the job."""
    patience, newest = client._connection.timeout, 0
    for table in contents.tables:
        writer.declare(table.schema, replace=True)
    for table in contents.tables:
        for batch in table.batches():
            writer.put_many([(table.schema.name, batch)], wait=True)
            newest = max(newest, int(batch.steps.max(initial=0)))
            _await_connection(writer, patience)
    for table in contents.tables:
        writer.end_replace(table.schema.name)
    writer.advance(newest if contents.progress.step is None else contents.progress.step)
    _flush(writer, patience)


def _close(writer: Writer, source: Progress) -> None:
    writer.close(settle=source.settled or not source.epoch)


def _await_connection(writer: Writer, patience: float) -> None:
    """A writer would spill to disk and wait for ever. We can read the source again, and give up."""
    deadline = time.monotonic() + patience
    while not writer.error and not (stats := writer.stats()).connected:
        if time.monotonic() > deadline:
            raise UnavailableError(f"gave up after {patience:g} s: {stats.last_error}")
        time.sleep(_POLL_SECONDS)
    if writer.error:
        raise writer.error


def _flush(writer: Writer, patience: float) -> None:
    """Removing the old rows of a large table takes as long as it takes."""
    while True:
        try:
            return writer.flush(patience, settle=False)
        except FlushTimeoutError:
            if not writer.stats().connected:
                raise
