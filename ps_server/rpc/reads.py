"""The read calls: get, scan, digest and changed ids, of the live model or of a snapshot."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import AbstractContextManager, aclosing, nullcontext
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from ps_core import framing, limits, wire
from ps_core.arrays import MAX_ID, MIN_ID, Ids
from ps_core.batch import RowBatch
from ps_core.digest import IdRange, hashes_with_steps, range_digests, row_hashes
from ps_core.errors import ConflictError, InvalidInputError, NotFoundError
from ps_core.schema import Columns
from ps_core.v1 import data_pb2
from ps_core.v1 import service_pb2 as rpc
from ps_server.engine.changed_ids import OutOfReachError
from ps_server.engine.view import View
from ps_server.feed.cursors import Cursor, any_scope
from ps_server.rpc.access import check_here
from ps_server.rpc.bounds import Budget, Context
from ps_server.shard import Shard
from ps_server.state import outside_edits
from ps_server.state.entries import StoredTable
from ps_server.state.records import Records

_Request = TypeVar("_Request")

_STREAMED_PAGE_BYTES = 2 * limits.MIB
_DIGEST_BYTES = 16 * limits.MIB
_ANSWER_BYTES = 64 * limits.MIB


@dataclass(frozen=True)
class _Reading:
    view: View
    table: StoredTable
    description: data_pb2.Table
    columns: Columns
    with_state: bool

    def batch(self, ids: Ids, records: Records) -> RowBatch:
        layout = self.table.rows.layout
        return layout.to_batch(ids, records, self.columns, with_state=self.with_state)

    def page(self, first: int, last: int, limit: int) -> tuple[RowBatch, int | None]:
        _, page = self.view.page(self.table.rows, first, last, max(limit, 1))
        self.view.catalog.check_unreplaced(self.table)
        return self.batch(page.ids, page.records), page.next

    @property
    def row_bytes(self) -> int:
        """The most that a row takes in an answer, with its id and its step."""
        return self.table.rows.layout.size + 16

    def rows_in(self, size: int) -> int:
        return size // self.row_bytes


class Reads:
    """The coroutines belong to the event loop, and the rest to its workers.

    An answer counts against a budget from before it is made until it has left. Lookups and pages
    have one each, so that a restore does not hold up serving.
    """

    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._live = shard.engine.live
        self.lookups = Budget(_ANSWER_BYTES)
        self._pages = Budget(_ANSWER_BYTES)

    async def exact_table(self, model: str, name: str) -> StoredTable:
        found = self._live.catalog.model(model)
        if name in found.tables:
            return found.find(name)
        return await self._shard.workers.listings.run(found.find, name, exact=True)  # which raises

    async def get(self, request: rpc.GetEmbeddingsRequest, context: Context) -> bytes:
        """A serialized `GetEmbeddingsResponse`."""
        workers, selection = self._shard.workers, request.selection
        model = self._live.catalog.model(selection.model)
        if not selection.snapshot and selection.table in model.tables:
            reading = self._select(selection, even_if_lost=not request.ids)
        else:
            with self._leasing(selection):
                reading = await workers.lookups.run(self._select, selection)
        asked = wire.decode_ids(request.ids)
        if len(asked) > (most := reading.rows_in(limits.MESSAGE_BYTES // 2)):
            name = reading.table.name
            raise InvalidInputError(f"one call can get {most} rows of {name!r}; split it")
        await self.lookups.hold(len(asked) * reading.row_bytes, context)
        return await workers.lookups.run(self._get, reading, asked, request.by_raw_id)

    async def paged(
        self, read: Callable[[_Request], bytes], request: _Request, context: Context
    ) -> bytes:
        with self._leasing(getattr(request, "selection", rpc.Selection())):
            await self._pages.hold(limits.BATCH_BYTES, context)
            return await self._shard.workers.scans.run(read, request)

    async def scan_tables(self, request: rpc.ScanTablesRequest, context: Context) -> None:
        """The next page is read while one is sent. The guard bounds the number of these calls."""
        if not request.scans:
            raise InvalidInputError("a call of ScanTables needs one or more scans")
        async with aclosing(self._pages_of(request, context)) as pages:
            reading = asyncio.ensure_future(anext(pages, None))
            try:
                while page := await reading:
                    reading = asyncio.ensure_future(anext(pages, None))
                    await context.write(page)
            finally:
                reading.cancel()
                await asyncio.gather(reading, return_exceptions=True)

    async def _pages_of(
        self, request: rpc.ScanTablesRequest, context: Context
    ) -> AsyncGenerator[bytes, None]:
        for scan in request.scans:
            scan.selection.model = request.model
            with self._leasing(scan.selection):
                while True:
                    check_here(self._shard, scan, context)  # a stream can outlast a move
                    page, following = await self._shard.workers.scans.run(
                        self._scan_page, scan, _STREAMED_PAGE_BYTES
                    )
                    yield page
                    if following is None:
                        break
                    scan.first = following

    def list_tables(self, request: rpc.ListTablesRequest) -> bytes:
        view: View = self._live
        if request.snapshot:
            view = self._shard.snapshots.open(request.model, request.snapshot, for_rows=False)
        catalog = view.catalog
        model = catalog.model(request.model)
        model.check_not_rolling_back()
        response = rpc.ListTablesResponse(
            tables=map(model.describe, model.ordered_tables(with_keys=request.with_key_tables)),
            progress=wire.encode_progress(model.overall_progress()),
            lost_tables=sorted(model.lost),
            full_tables=[table.name for table in model.tables.values() if table.entry.full],
        )
        for schema in model.absent_key_tables if request.with_key_tables else ():
            response.tables.add(schema=wire.encode_schema(schema), loading=True)
        since = None
        if request.edits_since:
            base = self._shard.snapshots.open(request.model, request.edits_since, for_rows=False)
            since = base.catalog.position
        for table, edit, unfinished in outside_edits.pending(model, since):
            before = replace(catalog, position=edit.position - 1)
            cursor = Cursor.of_snapshot(request.model, before).encode()
            found = rpc.Edit(cursor=cursor, whole_table=edit.whole_table, unfinished=unfinished)
            response.edits[table.name].CopyFrom(found)
        for table in model.tables.values():
            if len(boundaries := table.rows.layout.boundaries) > 2:
                response.slices[table.name].starts.extend(boundaries[1:-1].tolist())
        response.cursor = Cursor.of_snapshot(request.model, catalog).encode()
        if request.snapshot:
            response.snapshot.CopyFrom(
                self._shard.snapshots.describe(request.model, request.snapshot)
            )
        return response.SerializeToString()

    def scan(self, request: rpc.ScanRequest) -> bytes:
        return self._scan_page(request, limits.BATCH_BYTES)[0]

    def _scan_page(self, request: rpc.ScanRequest, size: int) -> tuple[bytes, int | None]:
        """A serialized `ScanResponse` of about `size` bytes at most, and its `next`."""
        reading = self._select(request.selection)
        most = reading.rows_in(size)
        batch, following = reading.page(
            request.first if request.HasField("first") else MIN_ID,
            request.last if request.HasField("last") else MAX_ID,
            min(request.limit or most, most),
        )
        self._shard.table_counters[reading.table.id]["rows_read"] += len(batch)
        response = rpc.ScanResponse(table=reading.description, next=following)
        return b"".join(framing.with_rows(response, batch)), following

    def digest(self, request: rpc.DigestRequest) -> bytes:
        starts = wire.decode_ids(request.starts, "starts")
        if not len(starts) or (starts[1:] <= starts[:-1]).any():
            raise InvalidInputError("a digest needs one or more starts, in ascending order")
        scope = IdRange(modulus=request.modulus or 1, remainder=request.remainder)
        # A trainer compares digests in order to refill a table.
        reading = self._select(request.selection, even_if_lost=not request.only_counts)
        limit = min(reading.rows_in(_DIGEST_BYTES), 1 << 16)
        batch, following = reading.page(int(starts[0]), request.last, limit)
        if scope.modulus > 1:
            batch = batch.take(scope.holds(batch.ids))
        hash_rows = hashes_with_steps if request.with_steps else row_hashes
        hashes = np.zeros(len(batch), np.uint64) if request.only_counts else hash_rows(batch)
        response = rpc.DigestResponse(next=following)
        if request.each_row:
            response.hashes, response.ids = hashes.tobytes(), batch.ids.tobytes()
        else:
            sums, counts = range_digests(batch.ids, hashes, starts)
            response.hashes, response.counts = sums.tobytes(), counts.tobytes()
        return response.SerializeToString()

    def list_changes(self, request: rpc.ListChangesRequest) -> bytes:
        engine, now = self._shard.engine, self._live.catalog
        then = now
        if request.snapshot or not request.cursor:
            snapshots = self._shard.snapshots
            then = snapshots.open(request.model, request.snapshot, for_rows=False).catalog
        other = now.position
        if request.cursor:
            cursor = Cursor.decode(request.cursor)
            if cursor.scope != any_scope(request.model) or not cursor.is_in(now):
                raise ConflictError(
                    "the cursor is of another model, or of a history that this shard does not "
                    "have; read all the rows"
                )
            other = cursor.position
        table = now.model(request.model).find(request.table, exact=True)
        since, until = sorted((then.position, other))
        try:
            if table.id not in then.tables or table.entry.created > since:
                raise OutOfReachError
            engine.check_reach(request.model, since)
            ids, following = engine.changed_ids(table, since, until, request.first, request.last)
        except OutOfReachError:
            start = "the cursor" if request.cursor else repr(request.snapshot)
            raise NotFoundError(
                f"the changes to {table.name!r} since {start} are not known: the table has been "
                "replaced, or they are past --changes-size; compare digests"
            ) from None
        scope = IdRange(modulus=request.modulus or 1, remainder=request.remainder)
        ids = ids[scope.holds(ids)]
        return rpc.ListChangesResponse(ids=ids.tobytes(), next=following).SerializeToString()

    def _leasing(self, selection: rpc.Selection) -> AbstractContextManager[object]:
        if not selection.snapshot:
            return nullcontext()
        return self._shard.snapshots.reading(selection.model, selection.snapshot)

    def _select(self, selection: rpc.Selection, *, even_if_lost: bool = False) -> _Reading:
        view: View = self._live
        if selection.snapshot:
            view = self._shard.snapshots.open(selection.model, selection.snapshot)
        model = view.catalog.model(selection.model)
        if not (selection.snapshot or even_if_lost):
            model.check_not_lost([selection.table])
        table = model.find(selection.table)
        asked = (selection.columns.start, selection.columns.stop)
        columns = table.schema.check_columns(asked if selection.HasField("columns") else None)
        return _Reading(view, table, model.describe(table), columns, selection.with_state)

    def _get(self, reading: _Reading, asked: Ids, by_raw_id: bool) -> bytes:
        table, view, layout = reading.table, reading.view, reading.table.rows.layout
        if by_raw_id:
            if not layout.raw_ids:
                raise InvalidInputError(f"table {table.name!r} has no raw ids; look up by id")
            index = table.raw_index
            ids = index.layout.fields(view.lookup(index, asked))["row"][:, 0].copy()
            records = view.lookup(table.rows, ids)
            # The row has the last word, whether the index lacks the id or is a commit behind.
            unmapped = (layout.fields(records)["raw_id"] != asked) | (asked == MAX_ID)
            records[unmapped] = layout.blank(1)
        else:
            self._shard.membership.check_own(asked)
            ids, records = asked, view.lookup(table.rows, asked)
        view.catalog.check_unreplaced(table)
        found = layout.complete(records, reading.columns).tobytes()
        response = rpc.GetEmbeddingsResponse(table=reading.description, found=found)
        self._shard.table_counters[table.id]["rows_read"] += len(asked)
        return b"".join(framing.with_rows(response, reading.batch(ids, records)))
