"""One subscription, as a coroutine: what the subscriber holds, and the copies that it is owed.

`Subscriber` can bring it from its cursor to any catalog, with as few rows as will do.
`LiveSubscriber` then follows the log, and `SnapshotSubscriber` stays where it is. Nothing queues up
on a subscriber's behalf, so one that reads slowly holds up only itself.
"""

from __future__ import annotations  # as an enum of protobuf 5 has no `|`

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any

from ps_core import framing, limits, names, wire
from ps_core.errors import InvalidInputError, UnavailableError
from ps_core.v1 import service_pb2 as rpc
from ps_server.engine.changed_ids import OutOfReachError
from ps_server.engine.engine import Engine
from ps_server.engine.errors import shutdown_error
from ps_server.engine.view import View
from ps_server.engine.workers import Pool
from ps_server.feed.copy import CopiedPage, Copy, read_page
from ps_server.feed.cursors import Cursor, any_scope
from ps_server.feed.scope import suffixes
from ps_server.feed.tailer import Tailer
from ps_server.snapshots.store import Snapshots
from ps_server.state.catalog import Catalog
from ps_server.state.entries import Model, StoredTable

logger = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 1.0
_LARGE_BYTES = 64 << 10


@dataclass(frozen=True)
class Feed:
    """What all of a shard's subscribers share."""

    engine: Engine
    snapshots: Snapshots
    tailer: Tailer
    pages: Pool
    stopping: asyncio.Event


class Subscriber(ABC):
    """Other threads only read its public attributes, for stats."""

    def __init__(
        self,
        feed: Feed,
        request: rpc.SubscribeRequest,
        peer: str,
        send: Callable[[bytes], Awaitable[None]],
    ) -> None:
        if len(request.tables) + len(request.changes_only) > limits.TABLES:
            raise InvalidInputError(f"a subscription may name at most {limits.TABLES} tables")
        filters = frozenset(names.check_name(name, "table") for name in request.tables)
        self.request = request
        self.peer = peer
        self.position = 0
        """The subscriber has no row from after this log record."""
        self.caught_up_at = time.monotonic()
        self.bytes_sent = 0
        self._feed = feed
        self._send = send
        self._scope = feed.tailer.scope(request.model, filters)
        self._encoding = wire.decode_encoding(request.encoding)
        self._changes_only = frozenset(request.changes_only)
        self._since: int | None = None
        """While it catches up: it has no row that is older than this log record."""
        self._copies: dict[str, Copy] = {}
        """By table, the pages that it is owed."""
        self._unfinished: dict[str, tuple[int, bool]] = {}
        """The tables for which it is owed a CopyFinished: the id, and whether what the copy lacks
        has been deleted even if no trainer has loaded the table."""
        self._foreign = False
        """It may hold rows from a history that this shard has lost."""
        self._replaced = False
        """It is `_foreign`, and has finished no full copy from this shard since."""

    @property
    def copying(self) -> bool:
        return bool(self._unfinished or self._copies)

    def records_behind(self, catalog: Catalog) -> int:
        """Other models' records count only while its own has some that it lacks."""
        held = self.position if self._since is None else self._since
        is_behind = not self.request.snapshot and held < catalog.model(self.request.model).changed
        return catalog.position - held if is_behind else 0

    @abstractmethod
    async def run(self) -> None:
        """Until the call is cancelled, or the server stops."""

    def _resume(self) -> rpc.CopyReason | None:
        """Take up the request's cursor, or say why there must be a full copy."""
        if not self.request.cursor:
            return rpc.COPY_REASON_REQUESTED
        cursor, catalog = Cursor.decode(self.request.cursor), self._feed.engine.live.catalog
        lost = not cursor.is_in(catalog)
        self._foreign = lost or cursor.foreign
        self._replaced = lost or (cursor.foreign and cursor.copying)
        if lost:
            return rpc.COPY_REASON_HISTORY_LOST
        scopes = (self._scope.hash, any_scope(self.request.model))
        if cursor.copying or cursor.scope not in scopes or self.request.copy:
            return rpc.COPY_REASON_REQUESTED
        self.position = cursor.position
        self._since = cursor.since if cursor.since < cursor.position else None
        return None

    # Planning the way to a catalog.

    async def _copy_all(self, target: Catalog, reason: rpc.CopyReason) -> None:
        self._feed.tailer.counters["full_copies"] += 1
        model = target.model(self.request.model)
        tables = (await self._scope.select(model)).tables.values()
        self.position, self._since, self._copies, self._unfinished = target.position, None, {}, {}
        for table in tables:
            # A shard that has taken another's place is believed only where it has been written.
            trusted = not self._foreign or (table.entry.written and not self._replaced)
            self._owe_copy(table, trusted)
        complete = not self._foreign or any(trusted for _, trusted in self._unfinished.values())
        await self._emit(
            resynced=rpc.Resynced(tables=self._unfinished, reason=reason, complete=complete)
        )
        for table in tables:
            await self._emit(copy_started={"table": model.describe(table), "reason": reason})

    async def _catch_up(self, target: Catalog) -> None:
        """Plan copies of only the rows that may differ in `target`, which can be in the past."""
        engine, model = self._feed.engine, target.model(self.request.model)
        held = self.position if self._since is None else self._since
        since, until = min(held, target.position), max(self.position, target.position)
        try:
            engine.check_reach(self.request.model, since)
        except OutOfReachError:
            await self._start_over(target)
            return
        self._feed.tailer.counters["catch_ups"] += 1
        live, tables = engine.live.catalog, (await self._scope.select(model)).tables
        gone = self._names_held(live, held) - tables.keys()
        self._since, self.position = since, until
        bodies = [self._drop(name) for name in sorted(gone)]
        for name, table in tables.items():
            entry = table.entry
            if entry.created > since or table.id not in live.tables:
                bodies.append(self._begin_copy(model, table, reason_for(table)))
            elif self._foreign and entry.loaded > since and name not in self._unfinished:
                bodies.append(self._begin_copy(model, table, rpc.COPY_REASON_HISTORY_LOST))
            elif table.is_in_first_load and not (self.request.snapshot or name in self._unfinished):
                # Only a full copy would take back rows that the shard has sent and then lost.
                bodies.append(self._begin_copy(model, table, rpc.COPY_REASON_LOG_TRIMMED))
            else:
                self._copies[name] = Copy(table.id, (since, until))
                if self.request.table_changes and live.tables[table.id].entry.redeclared > since:
                    bodies.append({"table_changed": model.describe(table)})
        for body in bodies:
            await self._emit(**body)

    async def _start_over(self, target: Catalog) -> None:
        logger.warning("subscriber %s is past the changed ids, and gets a full copy", self.peer)
        await self._copy_all(target, rpc.COPY_REASON_LOG_TRIMMED)

    def _names_held(self, live: Catalog, held: int) -> set[str]:
        """The names of the tables that existed at any time from `held` to `position`."""
        model = live.model(self.request.model)
        found = {t.name for t in model.tables.values() if t.entry.created <= self.position}
        for table in live.dropped.values():
            overlaps = table.created <= self.position and held < table.dropped
            if overlaps and table.model == self.request.model:
                found.add(table.name)
        return {name for name in found if self._scope.wants(model, name)}

    def _drop(self, name: str) -> dict[str, Any]:
        self._copies.pop(name, None)
        self._unfinished.pop(name, None)
        return {"table_dropped": {"table": name}}

    def _begin_copy(
        self, model: Model, table: StoredTable, reason: rpc.CopyReason
    ) -> dict[str, Any]:
        self._owe_copy(table, trusted=not self._foreign)
        return {"copy_started": {"table": model.describe(table), "reason": reason}}

    def _owe_copy(self, table: StoredTable, trusted: bool) -> None:
        self._unfinished[table.name] = (table.id, trusted)
        self._copies.pop(table.name, None)
        if self._changes_only.isdisjoint({table.name, *suffixes(table.name)}):
            self._copies[table.name] = Copy(table.id)

    # Sending.

    async def _read_page(self, view: View) -> tuple[str, Copy, CopiedPage]:
        """Read the next page of the first unsent copy. Raises `OutOfReachError`."""
        name, copy = next(iter(self._copies.items()))
        while True:
            self._check_running()
            try:
                engine, pages = self._feed.engine, self._feed.pages
                return name, copy, await pages.run(read_page, engine, view, copy, self._encoding)
            except UnavailableError:
                continue  # a writer gave the table a new layout just then

    async def _send_page(self, name: str, copy: Copy, page: CopiedPage) -> None:
        if self._copies.get(name) is not copy:
            return  # the log has dropped the table since, or begun its copy anew
        await self._emit_rows(page.body)
        if page.rest:
            self._copies[name] = page.rest
        else:
            del self._copies[name]

    async def _finish_copies(self, model: Model, view: View, among: Iterable[str]) -> None:
        """Send CopyFinished for each table that has no pages left and is not loading in `model`."""
        for name in list(among):
            table = model.tables.get(name)
            table_id, trusted = self._unfinished.get(name, (0, False))
            if not table or table.id != table_id or table_id not in view.catalog.tables:
                continue
            # In a snapshot, that is only ever a leftover, whose load will never end.
            if name not in self._copies and (not table.entry.loading or self.request.snapshot):
                del self._unfinished[name]
                complete = trusted or bool(table.entry.loaded)
                await self._emit(copy_finished={"table": name, "complete": complete})

    async def _emit_position(self, position: rpc.Position, seen_at: float) -> None:
        """`seen_at` is by the monotonic clock."""
        when = time.time() - (time.monotonic() - seen_at)
        loading = position.loading or bool(self._unfinished)
        await self._emit(
            position=rpc.Position(progress=position.progress, loading=loading, time=when)
        )

    async def _emit(self, **body: Any) -> None:
        await self._emit_rows(rpc.Event(**body).SerializeToString())

    async def _emit_rows(self, body: bytes) -> None:
        """Send a serialized Event, if there is one, and add the cursor to it."""
        if body:
            await self._send_event(body + self._cursor(self.position))

    async def _emit_shared(self, message: bytes) -> None:
        """Send an Event that ends in some subscriber's cursor. Of two, protobuf keeps the last."""
        if message:
            cursor = self._cursor(self.position)
            await self._send_event(message if message.endswith(cursor) else message + cursor)

    async def _send_event(self, message: bytes) -> None:
        if len(message) > _LARGE_BYTES:
            await self._feed.tailer.large_sends.wait()
        self.bytes_sent += len(message)
        await self._send(message)

    def _cursor(self, position: int) -> bytes:
        """The subscriber's cursor at that position, serialized as a field of an Event."""
        cursor = Cursor(
            bool(self._unfinished),
            self._foreign,
            self._feed.engine.live.catalog.incarnation_at(position),
            position,
            self._scope.hash,
            position if self._since is None else self._since,
        )
        return b"".join(framing.field(rpc.Event.CURSOR_FIELD_NUMBER, [cursor.encode()]))

    def _check_running(self) -> None:
        if self._feed.stopping.is_set():
            raise shutdown_error()
        self._feed.engine.live.catalog.model(self.request.model).check_here()


def reason_for(table: StoredTable) -> rpc.CopyReason:
    return rpc.COPY_REASON_ROLLED_BACK if table.entry.restored else rpc.COPY_REASON_TABLE_CREATED
