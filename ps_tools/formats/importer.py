"""Importing a file or a backup. All of it is checked before the first row is sent."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ps_client import Client
from ps_client.sources.loader import check_fits, load
from ps_client.sources.source import Meter, Source, metered
from ps_core.arrays import NO_IDS, finite_rows
from ps_core.errors import InvalidInputError


@dataclass(frozen=True)
class RowCounts:
    read: int
    kept: int
    """Fewer than were read, if ids repeat."""


def import_source(
    source: Source,
    client: Client,
    meter: Meter,
    *,
    overwrite: bool,
    takeover: bool,
    allow_non_finite: bool,
) -> dict[str, RowCounts]:
    if allow_non_finite:
        tables = {name: replace(t, allow_non_finite=True) for name, t in source.tables.items()}
        source = replace(source, tables=tables)
    check_fits(source, client, overwrite=overwrite)
    with_keys = source.with_key_tables()
    advance = meter("Checking rows", sum(map(with_keys.expected_rows, with_keys.tables)))
    checked = {name: _check_rows(with_keys, name, advance) for name in with_keys.tables}
    checked = {name: checked[name] for name in source.tables}
    load(source, client, meter, takeover=takeover)
    # To find repeats here would take memory for every id. The servers have them sorted.
    advance, counts = meter("Counting the rows kept", len(checked)), {}
    for name, (read, ascending) in checked.items():
        counts[name] = RowCounts(read, read if ascending else client.count(name))
        advance(1)
    return counts


def _check_rows(source: Source, name: str, advance: Callable[[int], None]) -> tuple[int, bool]:
    """Raise what the server would. Returns the count, and whether the ids strictly ascend."""
    schema, count, ascending, last = source.tables[name], 0, True, NO_IDS
    for batch in metered(source.rows(name), advance):
        if schema.num_rows is not None:
            strays = batch.ids[(batch.ids < 0) | (batch.ids >= schema.num_rows)]
            if len(strays):
                raise InvalidInputError(
                    f"id {strays[0]} is outside table {name!r}, which has {schema.num_rows} "
                    "rows; mend the id, or drop the table first"
                )
        batch.check(schema)
        if schema.refuses_non_finite and (finite := finite_rows(batch.rows)) is not None:
            raise InvalidInputError(
                f"the row with id {batch.ids[~finite][0]} of table {name!r} holds NaN or "
                "infinity; mend it, or pass --allow-non-finite"
            )
        ids, count = np.concatenate((last, batch.ids)), count + len(batch)
        ascending, last = ascending and bool((ids[1:] > ids[:-1]).all()), ids[-1:]
    return count, ascending
