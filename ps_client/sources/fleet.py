"""`FleetSource`: a model on its shards, live or in a snapshot."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from ps_client.ahead import read_ahead
from ps_client.client import Client
from ps_client.connection import Endpoint
from ps_client.lookup.tables import decode_tables
from ps_client.merge import merge
from ps_client.scans import scan_tables
from ps_client.snapshots import history
from ps_client.snapshots.leases import leased
from ps_client.sources.source import ALL_IDS, Digest, Meter, Read, Source, UnknownChangesError
from ps_client.subscription import join_cursor, split_cursor
from ps_core import limits, wire
from ps_core.arrays import MAX_ID, MIN_ID, Ids
from ps_core.batch import RowBatch
from ps_core.digest import IdRange
from ps_core.errors import ConflictError, NotFoundError, NotReadyError
from ps_core.schema import Columns, Progress
from ps_core.v1 import service_pb2 as rpc


@contextmanager
def open_fleet(
    client: Client, snapshot: str | None = None, label: str | None = None
) -> Iterator["FleetSource"]:
    """The live model, a snapshot, or the snapshot at which a label points now.

    A snapshot is leased until the block ends, so it does not expire however slowly it is read.
    """
    name = snapshot_name(client, snapshot, label)
    if name is None:
        live = FleetSource.of(client)
        if (
            any(t.loading for t in live.tables.values())
            and (known := history.history_of(client)).lost
        ):
            raise known.loss()
        yield live
        return
    with leased(client._connection, name):
        yield FleetSource.of(client, name)


def tables_by_shard(client: Client, edits_since: str | None = None) -> list[rpc.ListTablesResponse]:
    """What each shard says of the live model."""
    request = rpc.ListTablesRequest(model=client.model, edits_since=edits_since)
    return client._connection.ask_all("ListTables", request)


def live_cursor(client: Client) -> str:
    """The present position of the shards' logs, for `Source.changes`."""
    return join_cursor([answer.cursor for answer in tables_by_shard(client)])


def snapshot_name(client: Client, snapshot: str | None, label: str | None) -> str | None:
    """The snapshot that one of these means, or None for the live model."""
    return client._snapshot_name(snapshot, label)


def knows_cursor(client: Client, cursor: str | None) -> bool:
    """False if the cursor is of other shards, or if they have lost data since."""
    return client._connection.following(lambda: _knows_cursor(client, split_cursor(cursor)))


def _knows_cursor(client: Client, places: list[bytes]) -> bool:
    connection = client._connection
    if len(places) != len(connection.fleet.shards):
        return False
    for shard, place in zip(connection.fleet.shards, places, strict=True):
        # A shard looks at the cursor before it looks for the table.
        request = rpc.ListChangesRequest(model=client.model, table="any", cursor=place)
        try:
            shard.call("ListChanges", request, connection.timeout)
        except ConflictError:
            return False
        except NotFoundError:
            continue
    return True


@dataclass(frozen=True, kw_only=True)
class FleetSource(Source):
    """The pages of a live table are of different moments, unless it is read through `pinned`."""

    client: Client
    digests: Mapping[str, Digest] = field(default_factory=dict)
    """What each table must add up to when all of it is read."""
    listed_at: str = ""
    """The address of the fleet that gave `tables`, since the model may have moved on from there."""

    @classmethod
    def of(cls, client: Client, snapshot: str | None = None) -> Self:
        """Without a lease: see `open_fleet`."""
        request = rpc.ListTablesRequest(model=client.model, snapshot=snapshot, with_key_tables=True)
        connection = client._connection

        def ask() -> tuple[str, list[rpc.ListTablesResponse]]:
            fleet, timeout = connection.fleet, connection.timeout
            found = fleet.each(
                lambda shard: shard.call("ListTables", request, timeout), fleet.shards
            )
            return fleet.address, found

        listed_at, answers = connection.following(ask)
        tables = decode_tables(answers)
        edited = frozenset(name for answer in answers for name in answer.edits)
        overall = Progress.of_shards(wire.decode_progress(each.progress) for each in answers)
        if edited and overall.settled:  # an import has a step of its own, which is not the model's
            tables = [t if t.leftover else replace(t, progress=overall) for t in tables]
        starts = {
            name: tuple({start for each in answers for start in each.slices[name].starts})
            for name in {name for each in answers for name in each.slices}
        }
        return cls(
            client=client,
            listed_at=listed_at,
            model=client.model,
            address=client.address,
            tables={table.name: table for table in tables},
            snapshot=snapshot,
            info=history.merge([each.snapshot for each in answers], len(answers))
            if snapshot
            else None,
            cursor=join_cursor([each.cursor for each in answers]) if snapshot else None,
            slice_starts=starts,
            edited=edited,
            full_tables=frozenset.intersection(*(frozenset(a.full_tables) for a in answers)),
        )

    def __str__(self) -> str:
        where = f"model {self.model!r} on {self.address}"
        return where if self.snapshot is None else f"snapshot {self.snapshot!r} of {where}"

    def rows(
        self, table: str, scope: IdRange = ALL_IDS, columns: Columns | None = None
    ) -> Iterator[RowBatch]:
        expected = self.digests.get(table) if (scope, columns) == (ALL_IDS, None) else None
        seen = Digest()
        for _, batch in self._scan([Read(table, scope, columns)]):
            if expected is not None and (seen := seen.plus(batch)).count > expected.count:
                break
            yield batch
        if expected not in (None, seen):
            raise _changed(table)

    def read_all(self, reads: Sequence[Read]) -> Iterator[tuple[int, RowBatch]]:
        return super().read_all(reads) if self.digests else self._scan(reads)

    def _scan(self, reads: Sequence[Read]) -> Iterator[tuple[int, RowBatch]]:
        scans = [
            rpc.ScanRequest(
                selection=self._selection(read.table, read.columns, with_state=read.with_state),
                first=read.scope.first,
                last=min(read.scope.last, MAX_ID),
            )
            for read in reads
        ]
        for position, batch in scan_tables(self.client._connection, scans):
            scope = reads[position].scope
            yield position, batch.take(scope.holds(batch.ids)) if scope.modulus > 1 else batch

    def changes(self, table: str, since: str | None = None) -> Iterator[RowBatch]:
        if since is None:
            batches = self.rows(table)
        elif len(split_cursor(since)) != len(self._shards):
            raise UnknownChangesError("the cursor is of another fleet")
        else:
            pairs = zip(self._shards, split_cursor(since), strict=True)
            places = [(shard, at) for shard, at in pairs if at]  # an edit may be of only some
            batches = merge(read_ahead(self._changed_rows(s, table, at)) for s, at in places)
        return (self._with_state_of_slices(table, batch) for batch in batches)

    def get(self, table: str, ids: Ids, columns: Columns | None = None) -> RowBatch:
        selection, reader = self._selection(table, columns), self.client._reader
        got = self.client._connection.following(lambda: reader.get(selection, ids, by_raw_id=False))
        return got.take(got.found, deleted=got.ids[~got.found])

    def count(self, table: str, scope: IdRange = ALL_IDS) -> int:
        if scope == ALL_IDS and table in self.digests:
            return self.digests[table].count
        selection, reader = self._selection(table), self.client._reader
        return self.client._connection.following(lambda: reader.digests().count(selection, scope))

    def expected_rows(self, table: str) -> int:
        return self.digests[table].count if self.digests else super().expected_rows(table)

    def digest(self, table: str) -> Digest:
        """The shards work it out, so no row travels."""
        digests, starts = self.client._reader.digests(), np.array([MIN_ID])
        totals, counts = digests.of_ranges(self._selection(table), starts, ALL_IDS)
        return Digest(int(totals[0]), int(counts[0]))

    def pinned(self, meter: Meter) -> Self:
        """The same tables, which are read as of one moment or else raise.

        The shards first digest every table, and the rows that are then read must add up to those
        digests. So each row was the same before and after the moment between the two passes.
        """
        advance, digests = meter("Digesting tables", len(self.tables)), {}
        for name in self.tables:
            digests[name] = self.digest(name)
            advance(1)
        now = self._same_tables_now()
        tables = {n: replace(t, progress=now.tables[n].progress) for n, t in self.tables.items()}
        return replace(self, tables=tables, digests=digests)

    def check_unchanged(self) -> None:
        now = self._same_tables_now()
        for name, table in self.tables.items():
            if now.tables[name].progress != table.progress:
                raise _changed(name)

    def check_shares_history(self, cursor: str | None) -> None:
        if not knows_cursor(self.client, cursor):
            raise ConflictError("it was taken of other shards, or they have lost data")

    @property
    def _shards(self) -> list[Endpoint]:
        return self.client._connection.fleet.shards

    def _selection(
        self, table: str, columns: Columns | None = None, *, with_state: bool = True
    ) -> rpc.Selection:
        with_state &= bool(self.tables[table].state)
        return self.client._selection(table, columns, with_state, self.snapshot)

    def _same_tables_now(self) -> Self:
        """Raises if one of the tables was dropped, replaced or loaded anew."""
        now = self.of(self.client, self.snapshot)
        now = now.with_key_tables() if self.lists_key_tables else now
        for name, then in self.tables.items():
            later = now.tables.get(name)
            if not later or later.loading or later.num_rows != then.num_rows:
                raise _changed(name)
            # A move gives each table a new id, and keeps its progress.
            moved = now.listed_at != self.listed_at
            if later.progress != then.progress if moved else later.id != then.id:
                raise _changed(name)
        return now

    def _changed_rows(self, shard: Endpoint, table: str, cursor: bytes) -> Iterator[RowBatch]:
        most = max(limits.BATCH_BYTES // self.tables[table].row_bytes, 1)
        request = rpc.ListChangesRequest(
            model=self.model,
            table=table,
            snapshot=self.snapshot,
            cursor=cursor,
            first=MIN_ID,
            last=MAX_ID,
        )
        while True:
            try:
                answer = shard.call("ListChanges", request, self.client._connection.timeout)
            except (ConflictError, NotFoundError) as error:
                raise UnknownChangesError(str(error)) from None
            ids = np.frombuffer(answer.ids, np.int64)
            yield from (self.get(table, ids[at : at + most]) for at in range(0, len(ids), most))
            if not answer.HasField("next"):
                return
            request.first = answer.next

    def _with_state_of_slices(self, table: str, batch: RowBatch) -> RowBatch:
        slices = self.slices(table)
        if not slices.starts:
            return batch
        per_row = [each for each in slices.schema.state if each.per_row]
        state = {name: values for name, values in batch.state.items() if values.ndim == 2}
        for columns in slices.columns:
            if len(got := self.get(table, batch.ids, columns)) != len(batch):
                raise _changed(table)
            state |= {slices.state_name(each, columns[0]): got.state[each.name] for each in per_row}
        return replace(batch, state=state)


def _changed(table: str) -> NotReadyError:
    return NotReadyError(
        f"table {table!r} changed while it was read; take a snapshot and read that with --snapshot"
    )
