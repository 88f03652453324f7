"""Following the live model: the log, with copies woven in.

In each turn a subscriber reads one page of a copy, sends the log up to the position of that page,
and then the page. A row therefore never goes back in time, and a copy may outlast the log.
"""

import asyncio
import logging
import time
from collections.abc import Iterator
from typing import Any

from ps_core.errors import CorruptionError
from ps_core.v1 import service_pb2 as rpc
from ps_server.engine.changed_ids import OutOfReachError
from ps_server.engine.log import TrimmedError
from ps_server.feed.subscriber import HEARTBEAT_SECONDS, Subscriber, reason_for
from ps_server.feed.tailer import Record
from ps_server.state.catalog import Catalog
from ps_server.state.entries import Model, StoredTable, edited

logger = logging.getLogger(__name__)


class LiveSubscriber(Subscriber):
    _after: int
    """The model has not changed between this log record and `position`."""
    _reached: tuple[Catalog, float]
    """The catalog that it will have reached once its copies end, and when that was the newest."""
    _reviewed: object = None
    """The model's tables, as they were when all unfinished copies were last looked at."""
    _reported: tuple[rpc.Position, bool] | None = None
    _reported_at = 0.0

    async def run(self) -> None:
        live = self._feed.engine.live
        with self._feed.tailer.following(self.request.model) as bell:
            await self._begin(live.catalog)
            while True:
                self._check_running()
                bell.clear()
                try:
                    await self._turn()
                except OutOfReachError:
                    await self._start_over(self._plan())
                    continue
                if not self._copies and not bell.is_set():
                    left = self._reported_at + HEARTBEAT_SECONDS - time.monotonic()
                    timer = asyncio.get_running_loop().call_later(left, bell.set)
                    await bell.wait()
                    timer.cancel()

    async def _begin(self, catalog: Catalog) -> None:
        model = catalog.model(self.request.model)
        model.check_not_rolling_back()
        model.check_not_lost(self.request.tables or None)
        await self._scope.check(model)
        reason = self._resume()
        self._after, self._reached = self.position, (catalog, time.monotonic())
        if reason is not None:
            await self._copy_all(self._plan(), reason)
        elif self._since is not None or (not model.changed and self.position < catalog.forgotten):
            await self._catch_up(self._plan())

    def _plan(self) -> Catalog:
        catalog = self._feed.engine.live.catalog
        self._reached, self._reviewed = (catalog, time.monotonic()), None
        self._after = catalog.model(self.request.model).changed
        return catalog

    async def _turn(self) -> None:
        live, seen_at = self._feed.engine.live, time.monotonic()
        page = await self._read_page(live) if self._copies else None
        catalog = page[2].catalog if page else live.catalog
        model = catalog.model(self.request.model)
        model.check_not_lost(self.request.tables or None)
        try:
            await self._send_log(catalog, model)
        except (TrimmedError, CorruptionError) as error:
            if isinstance(error, CorruptionError):
                logger.error("subscriber %s goes round damage in the log: %s", self.peer, error)
            await self._fall_behind()
            return
        self._reached = (catalog, seen_at)
        if page:
            await self._send_page(*page)
        if not self._copies:
            self._since = None
        if model.tables is not self._reviewed:
            await self._finish_copies(model, live, self._unfinished)
        elif page:
            await self._finish_copies(model, live, [page[0]])
        self._reviewed = model.tables
        self._replaced &= bool(self._unfinished)
        if self._since is None:
            self.caught_up_at = seen_at
            await self._report((await self._scope.select(model)).position(model), seen_at)

    async def _fall_behind(self) -> None:
        """The log has moved on. If it did so even during a copy, the subscriber is slower than the
        writers: it finishes without the log, and so still moves forward in whole steps."""
        live, (reached, seen_at) = self._feed.engine.live, self._reached
        if self._copies:
            sent = self.position
            self._since = sent if self._since is None else self._since
            while self._copies:
                name, copy, page = await self._read_page(live)
                self.position = page.catalog.position
                await self._send_page(name, copy, page)
            self._since, self.caught_up_at = sent, seen_at
            model = reached.model(self.request.model)
            await self._finish_copies(model, live, self._unfinished)
            position = edited((await self._scope.select(model)).position(model))
            position.progress.settled = False  # some of its rows are newer
            await self._report(position, seen_at)
        await self._catch_up(self._plan())

    async def _report(self, position: rpc.Position, seen_at: float) -> None:
        now, news = time.monotonic(), (position, bool(self._unfinished))
        if news != self._reported or now - self._reported_at >= HEARTBEAT_SECONDS:
            self._reported, self._reported_at = news, now
            await self._emit_position(position, seen_at)

    async def _send_log(self, catalog: Catalog, model: Model) -> None:
        tailer = self._feed.tailer
        while self.position < model.changed:
            self._check_running()
            record = await tailer.next_record(catalog, model.entry.name, self._after, self.position)
            if record.position > catalog.position:
                break  # what lay between has changed only tables that are gone
            rows = await tailer.changes(record, catalog, self._scope, self._encoding, self._cursor)
            if record.commit.stored.tables or record.commit.removed.tables:
                await self._send_table_events(record, model)
            self.position = self._after = record.position
            await self._emit_shared(rows)
        self.position, self._after = catalog.position, model.changed

    async def _send_table_events(self, record: Record, model: Model) -> None:
        """The events' cursors catch up from before the record, whose rows have yet to be sent."""
        since = self._since
        self._since, self.position = self.position if since is None else since, record.position
        for body in list(self._table_events(record, model)):
            await self._emit(**body)
        self._since = since

    def _table_events(self, record: Record, model: Model) -> Iterator[dict[str, Any]]:
        def wanted(entries: Any) -> Iterator[StoredTable]:
            ours = (StoredTable(entry) for entry in entries if entry.model == model.entry.name)
            return (table for table in ours if self._scope.wants(model, table.name))

        stored = {table.name: table for table in wanted(record.commit.stored.tables)}
        for table in wanted(record.commit.removed.tables):
            if table.name not in stored:
                yield self._drop(table.name)
        for name, table in stored.items():
            entry = table.entry
            described = {"schema": entry.schema, "id": entry.id, "loading": entry.loading}
            first_load = self._foreign and entry.loaded == record.position
            if entry.created == record.position or (first_load and name not in self._unfinished):
                created = entry.created == record.position
                reason = reason_for(table) if created else rpc.COPY_REASON_HISTORY_LOST
                self._owe_copy(table, trusted=not self._foreign)
                if reason == rpc.COPY_REASON_TABLE_CREATED:
                    self._copies.pop(name, None)  # all its rows come by the log
                yield {"copy_started": {"table": described, "reason": reason}}
            elif entry.redeclared == record.position and self.request.table_changes:
                yield {"table_changed": described}
