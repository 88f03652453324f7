"""The read calls: get, scan and digest, of the live model or of a snapshot."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ps_core import framing, limits, wire
from ps_core.arrays import MAX_ID, MIN_ID, Ids
from ps_core.batch import RowBatch
from ps_core.digest import IdRange, range_digests, row_hashes
from ps_core.errors import InvalidInputError, UnavailableError
from ps_core.schema import Columns
from ps_core.v1 import data_pb2
from ps_core.v1 import service_pb2 as rpc
from ps_server.admin.snapshots import SnapshotReader, Snapshots
from ps_server.engine.committer import Store
from ps_server.state.batches import TableCounters
from ps_server.state.catalog import StoredTable
from ps_server.state.membership import Fleet
from ps_server.state.records import Records

_DIGEST_BYTES = 16 * limits.MIB


@dataclass(frozen=True)
class _Reading:
    source: Store | SnapshotReader
    table: StoredTable
    description: data_pb2.Table
    columns: Columns
    with_state: bool

    def batch(self, ids: Ids, records: Records) -> RowBatch:
        layout = self.table.rows.layout
        return layout.to_batch(ids, records, self.columns, with_state=self.with_state)

    def page(self, first: int, last: int, limit: int) -> tuple[RowBatch, int | None]:
        page = self.source.page(self.table.rows, first, last, max(limit, 1))
        return self.batch(page.ids, page.records), page.next

    def rows_in(self, size: int) -> int:
        return size // (self.table.rows.layout.size + 16)


class Reads:
    def __init__(
        self, store: Store, snapshots: Snapshots, fleet: Fleet, counters: TableCounters
    ) -> None:
        self._store = store
        self._snapshots = snapshots
        self._fleet = fleet
        self._counters = counters

    def _source(self, model: str, snapshot: str) -> Store | SnapshotReader:
        return self._snapshots.open(model, snapshot) if snapshot else self._store

    @contextmanager
    def _reading(self, selection: rpc.Selection) -> Iterator[_Reading]:
        source = self._source(selection.model, selection.snapshot)
        with self._store.lock:
            table = source.catalog.find(selection.model, selection.table)
            description = source.catalog.describe(table)
        asked = (selection.columns.start, selection.columns.stop)
        columns = table.schema.check_columns(asked if selection.HasField("columns") else None)
        yield _Reading(source, table, description, columns, selection.with_state)
        if table.id not in source.catalog.tables:  # its rows may have been freed under us
            raise UnavailableError(f"table {table.name!r} was replaced during the read; try again")

    def list_tables(self, request: rpc.ListTablesRequest) -> rpc.ListTablesResponse:
        catalog = self._source(request.model, request.snapshot).catalog
        with self._store.lock:
            catalog.check_whole(request.model)
            tables = catalog.tables_of(request.model).values()
            return rpc.ListTablesResponse(tables=map(catalog.describe, tables))

    def get(self, request: rpc.GetEmbeddingsRequest) -> bytes:
        """A serialized `GetEmbeddingsResponse`."""
        asked = wire.decode_ids(request.ids)
        with self._reading(request.selection) as reading:
            table, source = reading.table, reading.source
            layout = table.rows.layout
            if len(asked) > (most := reading.rows_in(limits.MESSAGE_BYTES // 2)):
                raise InvalidInputError(f"one call can get {most} rows of {table.name!r}; split it")
            if request.by_raw_id:
                if not layout.raw_ids:
                    raise InvalidInputError(f"table {table.name!r} has no raw ids; look up by id")
                index = table.raw_index
                ids = index.layout.fields(source.lookup(index, asked))["row"][:, 0].copy()
                records = source.lookup(table.rows, ids)
                # The row has the last word, whether the index lacks the id or is a commit behind.
                records[(layout.fields(records)["raw_id"] != asked) | (asked == MAX_ID)] = (
                    layout.blank(1)
                )
            else:
                self._fleet.check_own(asked)
                ids, records = asked, source.lookup(table.rows, asked)
            response = rpc.GetEmbeddingsResponse(
                table=reading.description, found=layout.complete(records, reading.columns).tobytes()
            )
        self._counters[table.id]["rows_read"] += len(asked)
        return b"".join(framing.with_rows(response, reading.batch(ids, records)))

    def scan(self, request: rpc.ScanRequest) -> rpc.ScanResponse:
        with self._reading(request.selection) as reading:
            most = reading.rows_in(limits.BATCH_BYTES)
            batch, following = reading.page(
                request.first if request.HasField("first") else MIN_ID,
                request.last if request.HasField("last") else MAX_ID,
                min(request.limit or most, most),
            )
        response = rpc.ScanResponse(table=reading.description, next=following)
        wire.encode_rows(batch, response.rows)
        self._counters[reading.table.id]["rows_read"] += len(batch)
        return response

    def digest(self, request: rpc.DigestRequest) -> rpc.DigestResponse:
        starts = wire.decode_ids(request.starts, "starts")
        if not len(starts) or (starts[1:] <= starts[:-1]).any():
            raise InvalidInputError("a digest needs one or more starts, in ascending order")
        scope = IdRange(modulus=request.modulus or 1, remainder=request.remainder)
        with self._reading(request.selection) as reading:
            limit = min(reading.rows_in(_DIGEST_BYTES), 1 << 16)
            batch, following = reading.page(int(starts[0]), request.last, limit)
        if scope.modulus > 1:
            batch = batch.take(scope.holds(batch.ids))
        hashes = row_hashes(batch)
        if request.each_row:
            return rpc.DigestResponse(
                hashes=hashes.tobytes(), ids=batch.ids.tobytes(), next=following
            )
        sums, counts = range_digests(batch.ids, hashes, starts)
        return rpc.DigestResponse(hashes=sums.tobytes(), counts=counts.tobytes(), next=following)
