"""Ending a load: once all writers have sent their parts, the rows that none sent must go."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ps_core.arrays import Ids, Mask
from ps_core.v1 import service_pb2 as rpc
from ps_server.state.catalog import Catalog
from ps_server.state.commit import Commit
from ps_server.state.edits import Lookup, RowEdits
from ps_server.state.entries import ClaimCounts, StoredTable, edited
from ps_server.state.records import MISSING, Records
from ps_server.v1 import store_pb2 as pb


def _counts(catalog: Catalog, table: StoredTable) -> ClaimCounts:
    run = catalog.run(table.entry.model, table.entry.run)
    return run.claims.get(table.id, ClaimCounts()) if run else ClaimCounts()


def is_sent(catalog: Catalog, table: StoredTable) -> bool:
    """True if the table is loading, and no rank has more of the load to send."""
    run = catalog.run(table.entry.model, table.entry.run)
    if not (table.entry.loading and run and run.all_joined):
        return False
    counts = _counts(catalog, table)
    return counts.loads > 0 and not counts.loading


def needs_sweep(catalog: Catalog, table: StoredTable) -> bool:
    """A repair leaves good rows under any stamp, and has itself deleted the others."""
    return table.entry.stale and not _counts(catalog, table).partial


def end(catalog: Catalog, tables: Iterable[StoredTable]) -> Commit:
    commit = Commit()
    for table in tables:
        counts = _counts(catalog, table)
        stale = table.entry.stale and counts.loads - counts.partial < counts.total
        loaded = table.entry.loaded or catalog.position + 1
        filled = max(table.entry.filled, min(each.began for each in _claims_on(catalog, table)))
        commit.stored.tables.append(
            edited(table.entry, loading=False, stale=stale, loaded=loaded, filled=filled)
        )
    return commit


def repairable(catalog: Catalog, hello: rpc.Hello) -> list[str]:
    """The Hello's tables that have rows here, and of which its run has no full load under way."""
    model = catalog.model(hello.model)
    found = (model.tables.get(claim.schema.name) for claim in hello.claims)
    return [
        table.name
        for table in found
        if table
        and table.entry.written
        and (table.entry.run != hello.run or not table.entry.loading or table.entry.repairing)
    ]


def filling(catalog: Catalog, hello: rpc.Hello) -> list[str]:
    """The Hello's tables that are loading, and have no rows but those of that load."""
    model = catalog.model(hello.model)
    found = (model.tables.get(claim.schema.name) for claim in hello.claims)
    return [
        table.name for table in found if table and table.entry.loading and not table.entry.stale
    ]


def _claims_on(catalog: Catalog, table: StoredTable) -> list[pb.Claim]:
    writers = catalog.models[table.entry.model].runs[table.entry.run].writers
    claims = (catalog.claims_of(writer.id).get(table.name) for writer in writers)
    return [claim for claim in claims if claim and claim.table == table.id]


@dataclass(frozen=True)
class Sweep:
    """Which records of a table its load did not send. It holds while no new stamp is taken."""

    last_stamp: int
    held: Ids
    spares_below: int
    """Rows with lower stamps stay. It is above 0 if some writer has never sent its full part."""

    @staticmethod
    def of(catalog: Catalog, table: StoredTable) -> "Sweep":
        claims = _claims_on(catalog, table)
        spares_below = 0 if all(claim.load for claim in claims) else table.entry.first_stamp
        return Sweep(table.entry.last_stamp, np.array([c.stamp for c in claims]), spares_below)

    def unsent(self, table: StoredTable, records: Records) -> Mask:
        fields = table.rows.layout.fields(records)
        stamps = fields["stamp"]
        unsent = ~np.isin(stamps, self.held) & ((stamps >= self.spares_below) | (stamps == 0))
        return np.asarray(unsent & (fields["steps"] != MISSING).any(axis=1))

    def remove(self, table: StoredTable, suspects: Ids, lookup: Lookup) -> tuple[Commit, int]:
        """Delete the suspects that are still unsent. A writer may have sent some since the scan."""
        ids = suspects[self.unsent(table, lookup(table.rows, suspects))]
        edits = RowEdits(lookup)
        edits.delete(table, ids, table.rows.layout.columns)
        return Commit(blocks=edits.blocks), len(ids)
