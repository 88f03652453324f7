"""`FleetSource`: a model on its shards, live or in a snapshot."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import chain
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
from ps_client.sources.source import (
    ALL_IDS,
    Digest,
    Meter,
    Read,
    Source,
    UnknownChangesError,
    within,
)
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
    """The pages of a live table are of different moments, unless `pinned` or `unchanging`."""

    client: Client
    digests: Mapping[str, Digest] = field(default_factory=dict)
    """What each table must add up to when all of it is read."""
    counts: Mapping[str, int] = field(default_factory=dict)
    """How many rows each table must have."""
    full_tables: frozenset[str] = frozenset()
    """Tables that the shards know, without counting, to have a row for each id below `num_rows`."""
    listed_at: str = ""
    """The address of the fleet that gave `tables`, since the model may have moved on from there."""

    @classmethod
    def of(cls, client: Client, snapshot: str | None = None) -> Self:
        """List the live model or a snapshot. Unlike `open_fleet`, this takes no lease."""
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
        full = set.intersection(*(set(answer.full_tables) for answer in answers))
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
            info=history.merge_parts([each.snapshot for each in answers], len(answers))
            if snapshot
            else None,
            cursor=join_cursor([each.cursor for each in answers]) if snapshot else None,
            slice_starts=starts,
            edited=edited,
            full_tables=frozenset(full & {t.name for t in tables if not t.loading}),
        )

    def __str__(self) -> str:
        where = f"model {self.model!r} on {self.address}"
        return where if self.snapshot is None else f"snapshot {self.snapshot!r} of {where}"

    def rows(
        self, table: str, scope: IdRange = ALL_IDS, columns: Columns | None = None
    ) -> Iterator[RowBatch]:
        return (batch for _, batch in self.read_all([Read(table, scope, columns)]))

    def read_all(self, reads: Sequence[Read]) -> Iterator[tuple[int, RowBatch]]:
        """Raises `NotReadyError` if the rows are not those that were counted or digested."""
        counts, seen = [self._known_count(read) for read in reads], [0] * len(reads)
        digests = {at: Digest() for at, read in enumerate(reads) if self._is_digested(read)}
        for at, batch in self._scan(reads):
            seen[at] += len(batch)
            if (count := counts[at]) is not None and seen[at] > count:
                raise _changed(reads[at].table)
            if at in digests:
                digests[at] = digests[at].plus(batch)
            yield at, batch
        for at, read in enumerate(reads):
            is_other = at in digests and digests[at] != self.digests[read.table]
            if is_other or counts[at] not in (None, seen[at]):
                raise _changed(read.table)

    def changes(self, table: str, since: str | None = None) -> Iterator[RowBatch]:
        batches = self.rows(table) if since is None else self.changed_rows(table, since)
        return (self._with_state_of_slices(table, batch) for batch in batches)

    def changed_rows(
        self, table: str, since: str, scope: IdRange = ALL_IDS, columns: Columns | None = None
    ) -> Iterator[RowBatch]:
        """What `rows` gives of the ids that differ from the cursor `since`, and their deletes."""
        most = max(limits.BATCH_BYTES // self.tables[table].row_bytes, 1)

        def rows(pages: Iterator[Ids]) -> Iterator[RowBatch]:
            for ids in pages:
                for at in range(0, len(ids), most):
                    yield self.get(table, ids[at : at + most], columns)

        return merge([read_ahead(rows(each)) for each in self._changed_ids(table, since, scope)])

    def count_changes(self, table: str, since: str, most: float) -> int | None:
        """How many ids differ from the cursor `since`, or None if more than `most` do."""
        count = 0
        for ids in chain.from_iterable(self._changed_ids(table, since, ALL_IDS)):
            if (count := count + len(ids)) > most:
                return None
        return count

    def get(self, table: str, ids: Ids, columns: Columns | None = None) -> RowBatch:
        selection, reader = self._selection(table, columns), self.client._reader
        got = self.client._connection.following(lambda: reader.get(selection, ids, by_raw_id=False))
        return got.take(got.found, deleted=got.ids[~got.found])

    def count(self, table: str, scope: IdRange = ALL_IDS) -> int:
        if (known := self._known_count(Read(table, scope))) is not None:
            return known
        selection, reader = self._selection(table), self.client._reader
        return self.client._connection.following(lambda: reader.digests().count(selection, scope))

    def expected_rows(self, table: str) -> int:
        return self.counts[table] if table in self.counts else super().expected_rows(table)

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
        counts = {name: digest.count for name, digest in digests.items()}
        return replace(self, tables=tables, digests=digests, counts=counts)

    @contextmanager
    def unchanging(self, meter: Meter) -> Iterator[Self]:
        """The same tables, counted. The block ends by raising unless it read them as of one moment.

        Unlike `pinned`, this has the shards read a trainer's table only once: their changed ids
        show afterwards whether anything was written meanwhile.
        """
        began = None if self.snapshot else live_cursor(self.client)
        now = self._same_tables_now()
        tables = {n: replace(t, progress=now.tables[n].progress) for n, t in self.tables.items()}
        source = replace(self, tables=tables, full_tables=now.full_tables)
        advance, counts = meter("Counting rows", len(tables)), {}
        for name in tables:
            counts[name] = source.count(name)
            advance(1)
        yield replace(source, counts=counts)
        source._same_tables_now()
        for name in tables:
            with suppress(UnknownChangesError):
                if began is None or source.count_changes(name, began, 0) == 0:
                    continue
            raise _changed(name)

    def check_unchanged(self) -> None:
        now = self._same_tables_now()
        for name, table in self.tables.items():
            if now.tables[name].progress != table.progress:
                raise _changed(name)

    @property
    def _shards(self) -> list[Endpoint]:
        return self.client._connection.fleet.shards

    def _known_count(self, read: Read) -> int | None:
        scope, num_rows = read.scope, self.tables[read.table].num_rows
        if read.table in self.full_tables and num_rows is not None and scope.modulus == 1:
            return len(range(max(scope.first, 0), min(scope.last + 1, num_rows)))
        return self.counts.get(read.table) if (scope, read.columns) == (ALL_IDS, None) else None

    def _is_digested(self, read: Read) -> bool:
        return read.table in self.digests and read == Read(read.table)

    def _scan(self, reads: Sequence[Read]) -> Iterator[tuple[int, RowBatch]]:
        scans = [
            rpc.ScanRequest(
                selection=self._selection(read.table, read.columns, with_state=read.with_state),
                first=read.scope.first,
                last=min(read.scope.last, MAX_ID),
            )
            for read in reads
        ]
        for at, batch in scan_tables(self.client._connection, scans):
            yield at, within(batch, reads[at].scope)

    def _selection(
        self, table: str, columns: Columns | None = None, *, with_state: bool = True
    ) -> rpc.Selection:
        with_state &= bool(self.tables[table].state)
        return self.client._selection(table, columns, with_state, self.snapshot)

    def _same_tables_now(self) -> "FleetSource":
        """Raises if one of the tables was dropped, replaced or loaded anew."""
        now = FleetSource.of(self.client, self.snapshot)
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

    def _changed_ids(self, table: str, since: str, scope: IdRange) -> list[Iterator[Ids]]:
        """For each shard, the pages of its ids that differ from the cursor `since`."""
        if len(places := split_cursor(since)) != len(self._shards):
            raise UnknownChangesError("the cursor is of another fleet")

        def pages(shard: Endpoint, cursor: bytes) -> Iterator[Ids]:
            request = rpc.ListChangesRequest(
                model=self.model,
                table=table,
                snapshot=self.snapshot,
                cursor=cursor,
                first=scope.first,
                last=min(scope.last, MAX_ID),
                modulus=scope.modulus,
                remainder=scope.remainder,
            )
            while True:
                try:
                    answer = shard.call("ListChanges", request, self.client._connection.timeout)
                except (ConflictError, NotFoundError) as error:
                    raise UnknownChangesError(str(error)) from None
                yield np.frombuffer(answer.ids, np.int64)
                if not answer.HasField("next"):
                    return
                request.first = answer.next

        # An edit from outside has a place only on the shards that it reached.
        return [pages(shard, at) for shard, at in zip(self._shards, places, strict=True) if at]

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
