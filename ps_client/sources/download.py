"""A server's tables as `Contents`, which are of one moment or else raise.

Pages of a scan are of different moments. So the servers first digest every table, and the rows
that are then read must add up to those digests: each row was the same before and after the moment
between the two passes.
"""

import logging
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ps_client.client import Client
from ps_client.sources.contents import Contents, Meter, TableRows
from ps_core import names
from ps_core.arrays import MIN_ID
from ps_core.batch import RowBatch
from ps_core.digest import IdRange, row_hashes
from ps_core.errors import NotFoundError, NotReadyError
from ps_core.schema import Progress, TableInfo

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Digest:
    total: int = 0
    count: int = 0

    def plus(self, batch: RowBatch) -> "Digest":
        total = self.total + int(row_hashes(batch).sum(dtype=np.uint64))
        return Digest(total % 2**64, self.count + len(batch))


@dataclass(frozen=True)
class Stored:
    """A model on its servers, live or in a snapshot, read with or without optimizer state."""

    client: Client
    snapshot: str | None = None
    state: bool = True
    leftovers: bool = True
    """Whether those are read when no table is named."""

    def tables(self) -> dict[str, TableInfo]:
        return {table.name: table for table in self.client.tables(snapshot=self.snapshot)}

    def includes(self, table: TableInfo) -> bool:
        """Whether it is read when no table is named."""
        return self.state or table.kind != "optimizer"

    def scan(self, table: str) -> Iterator[RowBatch]:
        return self.client.scan(table, state=self.state, snapshot=self.snapshot)

    def digest(self, table: str) -> Digest:
        selection = self.client._selection(table, None, self.state, self.snapshot)
        digests = self.client._reader.digests()
        totals, counts = digests.of_ranges(selection, np.array([MIN_ID]), IdRange())
        return Digest(int(totals[0]), int(counts[0]))


def download(
    source: Stored, wanted: Collection[str], meter: Meter
) -> tuple[Contents, dict[str, Digest]]:
    """The wanted tables, or all, and their digests. No row is fetched until it is asked for."""
    tables = _choose(source, wanted)
    advance, digests = meter("Digesting tables", len(tables)), {}
    for table in tables:
        digests[table.name] = source.digest(table.name)
        advance(1)
    now = source.tables()
    for table in tables:
        later = now.get(table.name)
        if later is None or later.loading or (later.id, later.schema) != (table.id, table.schema):
            raise _changed(table.name)
    rows = [
        TableRows(
            table.schema if source.state else replace(table.schema, state=()),
            digests[table.name].count,
            partial(_unchanged_rows, source, table.name, digests[table.name]),
        )
        for table in tables
    ]
    # What an earlier run left behind is carried, but says nothing of the step that the model is at.
    chosen = [now[table.name] for table in tables]
    current = [table for table in chosen if not table.leftover] or chosen
    return Contents(rows, Progress.of_tables(table.progress for table in current)), digests


def _choose(source: Stored, wanted: Collection[str]) -> list[TableInfo]:
    known, model = source.tables(), source.client.model
    if wanted:
        chosen = [known[n] for n in sorted({names.resolve(n, known, model) for n in wanted})]
    else:
        chosen = list(filter(source.includes, known.values()))
        if old := [table.name for table in chosen if table.leftover]:
            chosen = [table for table in chosen if source.leftovers or not table.leftover]
            logger.warning(
                "tables that an earlier run left over, such as %r (%d in all), are %s",
                *(old[0], len(old)),
                "included; `ps-inspect drop` removes them"
                if source.leftovers
                else "left out; to include one, name it",
            )
    if not chosen:
        raise NotFoundError(f"model {model!r} has no tables; check the address and the model name")
    for table in chosen:
        if table.loading and table.leftover:
            raise NotReadyError(
                f"an earlier run left table {table.name!r} half sent; drop it, or name the others"
            )
        if table.loading:
            raise NotReadyError(
                f"table {table.name!r} is loading; wait for its trainer's flush, or use --snapshot"
            )
    return chosen


def _unchanged_rows(source: Stored, table: str, expected: Digest) -> Iterator[RowBatch]:
    seen = Digest()
    for batch in source.scan(table):
        seen = seen.plus(batch)
        if seen.count > expected.count:
            break
        yield batch
    if seen != expected:
        raise _changed(table)


def _changed(table: str) -> NotReadyError:
    return NotReadyError(
        f"table {table!r} changed while it was read; take a snapshot and read that with --snapshot"
    )
