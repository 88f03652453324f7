"""Writing any `Source` to a fleet, with the optimizer state of each column slice."""

import time
from collections.abc import Container
from contextlib import suppress
from dataclasses import replace

from ps_client.client import Client
from ps_client.sources.fleet import FleetSource
from ps_client.sources.source import Meter, Source, metered
from ps_client.writer.writer import Writer
from ps_core.errors import (
    AccessDeniedError,
    ConflictError,
    CorruptionError,
    FlushTimeoutError,
    InvalidInputError,
    NotFoundError,
    UnavailableError,
)
from ps_core.key_tables import owner_of
from ps_core.schema import TableSchema

_POLL_SECONDS = 0.02


def check_fits(source: Source, client: Client, *, overwrite: bool) -> None:
    """Raise unless the source's tables may take the place of those that the fleet has."""
    existing = {table.name: table for table in client.tables()}
    for new in source.tables.values():
        if (old := existing.get(new.name)) is None:
            continue
        where = f"table {new.name!r} exists in model {client.model!r}"
        shrinks = new.num_rows is not None and (old.num_rows is None or new.num_rows < old.num_rows)
        if shrinks or (old.dim, old.dtype) != (new.dim, new.dtype):
            raise ConflictError(f"{where} with {_shape(old)}, not {_shape(new)}; drop it first")
        if not overwrite:
            raise ConflictError(f"{where}; pass --replace to replace all its rows")


def load(source: Source, client: Client, meter: Meter, *, takeover: bool) -> None:
    """Replace the fleet's tables by the source's.

    Every table is loading until the last row is in, so that no reader trusts half of the job.
    """
    source, present = source.with_key_tables(), FleetSource.of(client).key_tables
    # The keys of the old rows must not name the new ones, even if the load is cut short.
    stale = [
        t for n, t in present.items() if owner_of(n) in source.tables and n not in source.tables
    ]
    tables = [*source.tables.values(), *stale]
    patience, newest_step, progress = client._connection.timeout, 0, source.progress
    advance = meter("Sending rows", sum(map(source.expected_rows, source.tables)))
    with client.writer(takeover=takeover) as writer:
        for table in tables:
            writer.declare(table.schema, replace=True)
        for name in source.tables:
            slices = source.slices(name)
            for batch in metered(source.changes(name), advance):
                writer.put_many([(name, piece) for piece in slices.split(batch)], wait=True)
                newest_step = max(newest_step, int(batch.steps.max(initial=0)))
                _await_connection(writer, patience)
        for table in tables:
            writer.end_replace(table.name)
        writer.advance(newest_step if progress.step is None else progress.step)
        _flush(writer, patience)
        writer.close(settle=progress.settled or not progress.epoch)
    for table in stale:
        # They are empty by now. Both go at once, and only for a token that may drop tables.
        with suppress(AccessDeniedError, NotFoundError):
            client.drop_table(table.name)


def load_missing_keys(source: Source, client: Client, *, takeover: bool) -> None:
    """Load the source's text keys, without its rows, for each table that has none on the fleet."""
    named = {owner_of(name) for name in FleetSource.of(client).key_tables}
    load_keys(source, client, source.tables.keys() - named, takeover=takeover)


def load_keys(source: Source, client: Client, tables: Container[str], *, takeover: bool) -> None:
    """Replace the text keys of these tables by the source's. A trainer may hold the rows."""
    source = source.with_key_tables()
    keys = {name: each for name, each in source.tables.items() if (owner_of(name) or "") in tables}
    if keys:
        load(replace(source, tables=keys), client, lambda *_: lambda _: None, takeover=takeover)


def copy_model(
    source: FleetSource, client: Client, meter: Meter, *, overwrite: bool, takeover: bool
) -> FleetSource:
    """Returns the source as it was copied, once the destination's digests equal its own."""
    ids = {table.id for table in source.tables.values()}
    if not source.snapshot and ids & {table.id for table in client.tables()}:
        raise InvalidInputError("that would copy the model onto itself; change --to or --to-model")
    check_fits(source, client, overwrite=overwrite)
    chosen, source = source.tables, source.with_key_tables().pinned(meter)
    load(source, client, meter, takeover=takeover)
    check_digests(source, client, meter)
    return replace(source, tables={name: source.tables[name] for name in chosen})


def check_digests(source: FleetSource, client: Client, meter: Meter) -> None:
    """Raise unless the client's live tables equal those of a source that was pinned."""
    copy = FleetSource.of(client).with_key_tables()
    advance = meter("Comparing digests", len(source.tables))
    for name, digest in source.digests.items():
        if copy.digest(name) != digest:
            raise CorruptionError(
                f"the copy of table {name!r} differs from its source; make sure that nothing else "
                "writes to it, and copy again with --replace"
            )
        advance(1)


def _shape(schema: TableSchema) -> str:
    rows = "unbounded" if schema.num_rows is None else schema.num_rows
    return f"{rows} rows of {schema.dim} x {schema.dtype}"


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
