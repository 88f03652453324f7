"""Writing `Contents` to a server, from a file or from another server."""

import time
from collections.abc import Collection
from dataclasses import replace

from ps_client._transfer.contents import Contents, Meter
from ps_client._transfer.download import Stored, download
from ps_client.client import Client
from ps_client.writer import Writer
from ps_core.arrays import finite_rows
from ps_core.errors import (
    ConflictError,
    CorruptionError,
    FlushTimeoutError,
    InvalidInputError,
    UnavailableError,
)
from ps_core.schema import TableSchema

_POLL_SECONDS = 0.02


def import_contents(
    contents: Contents,
    client: Client,
    meter: Meter,
    *,
    overwrite: bool,
    takeover: bool,
    allow_non_finite: bool,
) -> None:
    """Read the file twice, so that a flaw in its last row is found before the first is sent."""
    if allow_non_finite:
        tables = [
            replace(table, schema=replace(table.schema, allow_non_finite=True))
            for table in contents.tables
        ]
        contents = replace(contents, tables=tables)
    _check_destination(contents, client, overwrite)
    _check_rows(contents.metered(meter, "Checking rows"))
    _write(contents.metered(meter, "Sending rows"), client, takeover)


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
    _write(contents.metered(meter, "Copying rows"), client, takeover)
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


def _check_rows(contents: Contents) -> None:
    for table in contents.tables:
        for batch in table.batches():
            batch.check(table.schema)
            if table.schema.refuses_non_finite and (finite := finite_rows(batch.rows)) is not None:
                raise InvalidInputError(
                    f"row {batch.ids[~finite][0]} of table {table.schema.name!r} holds NaN or "
                    "infinity; mend it, or pass --allow-non-finite"
                )


def _write(contents: Contents, client: Client, takeover: bool) -> None:
    """Every table is loading until the last row is in, so no reader trusts half of the job."""
    patience, newest = client._connection.timeout, 0
    with client.writer(takeover=takeover) as writer:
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
        writer.close(settle=contents.progress.settled or not contents.progress.epoch)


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
