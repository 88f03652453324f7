"""`SnapshotSource`: a snapshot on its shards, read whole or by what differs from an older one."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from ps_client.backup.ahead import read_ahead
from ps_client.backup.manifest import Backup, SavedTable
from ps_client.client import Client
from ps_client.connection import Endpoint
from ps_client.events import Position
from ps_client.snapshots.operations import SnapshotInfo
from ps_client.sources.merge import merge
from ps_client.subscription import join_cursor, split_cursor
from ps_core import limits, wire
from ps_core.arrays import MAX_ID, MIN_ID, Ids
from ps_core.batch import RowBatch
from ps_core.errors import ConflictError, NotFoundError, NotReadyError, UnavailableError
from ps_core.v1 import service_pb2 as rpc


class UnknownChangesError(NotFoundError):
    """The shards cannot tell which rows of a table have changed."""


class SnapshotSource:
    def __init__(self, client: Client, snapshot: SnapshotInfo) -> None:
        self._client, self._connection, self._snapshot = client, client._connection, snapshot
        self.contents = self._describe()
        """A backup of it, as yet without a number or any part."""

    def _describe(self) -> Backup:
        model, snapshot = self._client.model, self._snapshot
        request = rpc.ListTablesRequest(model=model, snapshot=snapshot.name)
        answers = self._connection.ask_all("ListTables", request)
        tables = {}
        for info in self._client.tables(snapshot=snapshot.name):
            starts = {start for each in answers for start in each.slices[info.name].starts}
            slices = sorted(starts) if any(field.per_row for field in info.state) else ()
            tables[info.name] = SavedTable(info.schema, info.id, info.leftover, tuple(slices))
        cursors = [answer.cursor for answer in answers]
        cursor = join_cursor(cursors) if all(cursors) else None
        return Backup(0, model, snapshot.name, snapshot.time, snapshot.progress, cursor, tables)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep it from expiring, however long the store makes us wait between two reads."""
        name, cursor, tables = self._snapshot.name, self.contents.cursor, self.contents.tables
        if cursor is None:  # a server that gives none lets no snapshot expire
            yield
            return
        with self._client.subscribe(
            None, cursor, changes_only=tables, name="backup", snapshot=name
        ) as hold:
            deadline = time.monotonic() + self._connection.timeout
            while not isinstance(event := hold.poll(0.1), Position) or event.loading:
                if time.monotonic() > deadline:
                    raise UnavailableError(f"cannot hold snapshot {name!r}: {hold.last_error}")
            yield
        if self._describe() != self.contents:
            raise NotReadyError(f"snapshot {name!r} was replaced while it was read; back up again")

    def rows(self, table: SavedTable) -> Iterator[RowBatch]:
        shards = self._connection.fleet.shards
        return merge(read_ahead(self._scan(shard, table)) for shard in shards)

    def changes(self, table: SavedTable, cursor: str) -> Iterator[RowBatch]:
        """The rows and deletes that lead from the cursor here. Raises `UnknownChangesError`."""
        places = zip(self._connection.fleet.shards, split_cursor(cursor), strict=True)
        return merge(read_ahead(self._changed(shard, table, at)) for shard, at in places)

    def _scan(self, shard: Endpoint, table: SavedTable) -> Iterator[RowBatch]:
        selection = self._client._selection(table.schema.name, None, True, self._snapshot.name)
        request = rpc.ScanRequest(selection=selection)
        while True:
            answer = shard.call("Scan", request, self._connection.timeout)
            if len(batch := wire.decode_rows(answer.rows)):
                yield self._with_state_of_slices(table, batch)
            if not answer.HasField("next"):
                return
            request.first = answer.next

    def _changed(self, shard: Endpoint, table: SavedTable, cursor: bytes) -> Iterator[RowBatch]:
        name, snapshot = table.schema.name, self._snapshot.name
        most = max(limits.BATCH_BYTES // table.schema.row_bytes, 1)
        for ids in self._changed_ids(shard, name, cursor):
            for start in range(0, len(ids), most):
                got = self._client.get(name, ids[start:][:most], state=True, snapshot=snapshot)
                batch = got.take(got.found, deleted=got.ids[~got.found])
                yield self._with_state_of_slices(table, batch)

    def _changed_ids(self, shard: Endpoint, table: str, cursor: bytes) -> Iterator[Ids]:
        request = rpc.ListChangesRequest(
            model=self._client.model,
            table=table,
            snapshot=self._snapshot.name,
            cursor=cursor,
            first=MIN_ID,
            last=MAX_ID,
        )
        while True:
            try:
                answer = shard.call("ListChanges", request, self._connection.timeout)
            except (ConflictError, NotFoundError) as error:
                raise UnknownChangesError(str(error)) from None
            yield np.frombuffer(answer.ids, np.int64)
            if not answer.HasField("next"):
                return
            request.first = answer.next

    def _with_state_of_slices(self, table: SavedTable, batch: RowBatch) -> RowBatch:
        if not table.slices:
            return batch
        per_row = [field for field in table.schema.state if field.per_row]
        state = {name: values for name, values in batch.state.items() if values.ndim == 2}
        for columns in table.columns:
            got = self._client.get(
                table.schema.name,
                batch.ids,
                columns=columns,
                state=True,
                snapshot=self._snapshot.name,
            )
            state |= {table.state_name(each, columns[0]): got.state[each.name] for each in per_row}
        return replace(batch, state=state)


def check_history(client: Client, backup: Backup, table: str) -> None:
    """Raise unless the shards know what has changed in a table since the backup.

    That is a `ConflictError` if it was taken of other shards, or they have lost their data since,
    and else a `NotFoundError`.
    """
    connection, cursors = client._connection, split_cursor(backup.cursor)
    if len(cursors) != len(connection.fleet.shards):
        raise ConflictError("it was taken of other shards, or of release 0.1.0")
    for shard, cursor in zip(connection.fleet.shards, cursors, strict=True):
        request = rpc.ListChangesRequest(model=client.model, table=table, cursor=cursor)
        try:
            shard.call("ListChanges", request, connection.timeout)
        except ConflictError:
            raise ConflictError("it was taken of other shards, or they have lost data") from None
