"""Subscriptions: the change log, with full copies woven in.

Each subscriber reads the log files by itself, on its own thread, so writers never wait for one and
nothing queues up on its behalf. In each turn it fixes a position, sends the log up to there, and
then either a page of a copy as of that position or, if none is under way, the position itself.
"""

import logging
import threading
import time
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from ps_core import limits, names, wire
from ps_core.arrays import MAX_ID, MIN_ID
from ps_core.batch import RowBatch
from ps_core.errors import CorruptionError, InvalidInputError
from ps_core.quantize import Encoding, encode_rows
from ps_core.schema import Progress
from ps_core.v1 import service_pb2 as rpc
from ps_server.engine.cold import Page
from ps_server.engine.committer import Store
from ps_server.engine.log import TrimmedError
from ps_server.feed.cursors import Cursor, epoch_at
from ps_server.state.catalog import StoredTable
from ps_server.state.commit import Commit
from ps_server.state.records import Block

logger = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 1.0
_SHARED_BYTES = 32 * limits.MIB


def _entry(table: StoredTable, batch: RowBatch, encoding: Encoding) -> rpc.Changes.Entry:
    if table.schema.kind != "embedding":
        encoding = "exact"
    entry = rpc.Changes.Entry(table=table.name, encoding=wire.encode_encoding(encoding))
    wire.encode_rows(replace(batch, rows=encode_rows(batch.rows, encoding)), entry.rows)
    return entry


class SharedEncodings:
    """Recent blocks of the log as messages, so that all who ask alike share one encoding."""

    def __init__(self, store: Store) -> None:
        self._counters = store.counters
        self._lock = threading.Lock()
        self._entries: OrderedDict[object, tuple[rpc.Changes.Entry | None, int]] = OrderedDict()
        self._bytes = 0

    def get(
        self, place: tuple[int, int], table: StoredTable, block: Block, encoding: Encoding
    ) -> rpc.Changes.Entry | None:
        """The message for the block at `place` in the log, unless it has no whole row."""
        with self._lock:
            if (place, encoding) in self._entries:
                self._counters["encodings_shared"] += 1
                return self._entries[place, encoding][0]
            batch = RowBatch.empty(table.schema).without_state()
            if len(block.ids):
                layout = table.rows.layouts[int(block.records[0, :4].view("<u4")[0])]
                batch = layout.to_batch(block.ids, block.records, layout.columns)
            batch = replace(batch, deleted=block.deleted)
            entry = _entry(table, batch, encoding) if batch.nbytes else None
            self._counters["encodings_made"] += 1
            self._entries[place, encoding] = (entry, batch.nbytes + 1024)
            self._bytes += batch.nbytes + 1024
            while self._bytes > _SHARED_BYTES:
                self._bytes -= self._entries.popitem(last=False)[1][1]
            return entry


@dataclass
class _Copy:
    table: int
    next: int | None
    """The first id yet to be sent."""
    trusted: bool
    """What it lacks has been deleted, even if no trainer has loaded the table."""


class Feed:
    """One subscription. Other threads only read its public attributes, for stats."""

    def __init__(
        self, store: Store, shared: SharedEncodings, request: rpc.SubscribeRequest, peer: str
    ) -> None:
        if len(request.tables) + len(request.changes_only) > limits.TABLES:
            raise InvalidInputError(f"a subscription may name at most {limits.TABLES} tables")
        self._store = store
        self._catalog = store.catalog
        self._shared = shared
        self._filters = {names.check_name(name, "table") for name in request.tables}
        self._scope = zlib.crc32("\0".join([request.model, *sorted(self._filters)]).encode())
        self._resume = Cursor.decode(request.cursor) if request.cursor else None
        self._copies: dict[str, _Copy] = {}
        self._foreign = False
        self._replaced = False
        """The subscriber has not yet caught up with this store since its history was lost."""
        self._log: Iterator[bytes] | None = None
        self.request = request
        self.encoding = wire.decode_encoding(request.encoding)
        self.peer = peer
        self.position = self._epoch = 0
        self.caught_up_at = time.monotonic()
        self.bytes_sent = 0

    @property
    def copying(self) -> bool:
        return bool(self._copies)

    def events(self, is_active: Callable[[], bool]) -> Iterator[rpc.Event]:
        yield from self._begin()
        last_position: rpc.Position | None = None
        reported_at = 0.0
        while is_active():
            with self._store.lock:
                head, seen_at = self._store.position, time.monotonic()
                position = self._describe_position()
                tables = {
                    name: self._catalog.tables.get(c.table) for name, c in self._copies.items()
                }
                paging = self._pin_page(tables)
            copies = dict(self._copies)
            try:
                yield from self._read_log(head)
            except (TrimmedError, CorruptionError) as error:
                logger.warning("subscriber %s needs a full copy: %r", self.peer, error)
                yield from self._copy_all(rpc.COPY_REASON_LOG_TRIMMED)
                continue
            self.caught_up_at = seen_at
            # What was fixed above holds only for the copies that the log has not begun anew.
            same = [name for name, copy in copies.items() if self._copies.get(name) is copy]
            current = {name: table for name in same if (table := tables[name])}
            for replaced in set(same) - current.keys():
                del self._copies[replaced]
            if paging and paging[0].name in current:
                yield from self._send_page(*paging)
            yield from self._finish_copies(current)

            position.loading |= self.copying
            self._replaced &= self.copying
            if position != last_position or seen_at - reported_at >= _HEARTBEAT_SECONDS:
                last_position, reported_at = position, seen_at
                yield self._event(
                    position=rpc.Position(
                        progress=position.progress,
                        loading=position.loading,
                        time=time.time() - (time.monotonic() - seen_at),
                    )
                )
            if not paging and all(name in current for name in self._copies):
                with self._store.lock:
                    if self._store.position == head:
                        self._store.lock.wait(_HEARTBEAT_SECONDS)

    def _begin(self) -> Iterator[rpc.Event]:
        cursor = self._resume
        with self._store.lock:
            self._catalog.check_whole(self.request.model)
            self._check_filters()
            lost = cursor and (
                cursor.position > self._store.position
                or cursor.epoch != epoch_at(self._catalog, cursor.position)
            )
        self._foreign = bool(cursor and (lost or cursor.foreign))
        self._replaced = bool(lost or (cursor and cursor.foreign and cursor.copying))
        if lost:
            yield from self._copy_all(rpc.COPY_REASON_HISTORY_LOST)
        elif not cursor or cursor.copying or cursor.scope != self._scope or self.request.copy:
            yield from self._copy_all(rpc.COPY_REASON_REQUESTED)
        elif not self._store.log.holds(cursor.position + 1):
            yield from self._copy_all(rpc.COPY_REASON_LOG_TRIMMED)
        else:
            self.position, self._epoch = cursor.position, cursor.epoch

    def _check_filters(self) -> None:
        """Refuse a suffix that is ambiguous. One that matches nothing may yet come to."""
        tables = self._catalog.tables_of(self.request.model)
        for wanted in self._filters - tables.keys():
            if any(names.matches(name, wanted) for name in tables):
                names.resolve(wanted, tables, self.request.model)

    def _wants(self, model: str, name: str) -> bool:
        if model != self.request.model:
            return False
        if not self._filters or name in self._filters:
            return True
        parts = name.split(".")
        suffixes = self._filters & {".".join(parts[start:]) for start in range(1, len(parts))}
        return any(suffix not in self._catalog.tables_of(model) for suffix in suffixes)

    def _tables(self) -> list[StoredTable]:
        model = self.request.model
        return [t for t in self._catalog.tables_of(model).values() if self._wants(model, t.name)]

    def _describe_position(self) -> rpc.Position:
        tables = self._tables()
        rolling_back = bool(self._catalog.model(self.request.model).rolling_back)
        return rpc.Position(
            progress=wire.encode_progress(Progress.of_tables(map(self._catalog.progress, tables))),
            loading=rolling_back or any(table.entry.loading for table in tables),
        )

    def _event(self, *, within_record: bool = False, **body: Any) -> rpc.Event:
        """An event in the middle of a record has a cursor that starts over, with a full copy."""
        copying = self.copying or within_record
        cursor = Cursor(self._epoch, self.position, self._scope, copying, self._foreign)
        event = rpc.Event(cursor=cursor.encode(), **body)
        self.bytes_sent += event.ByteSize()
        return event

    # Copies

    def _copy_all(self, reason: rpc.CopyReason) -> Iterator[rpc.Event]:
        self._store.counters["full_copies"] += 1
        with self._store.lock:
            self.position = self._store.position
            self._epoch = epoch_at(self._catalog, self.position)
            tables = self._tables()
            described = list(map(self._catalog.describe, tables))
        self._log = None
        # A store that has taken another's place is believed only where it has been written since.
        trusted = {
            table.name: not self._foreign or (table.entry.written and not self._replaced)
            for table in tables
        }
        self._copies = {t.name: self._new_copy(t.id, t.name, trusted[t.name]) for t in tables}
        complete = not self._foreign or any(trusted.values())
        started = rpc.Resynced(tables=self._copies, reason=reason, complete=complete)
        yield self._event(resynced=started)
        for table in described:
            yield self._event(copy_started=rpc.CopyStarted(table=table, reason=reason))

    def _new_copy(self, table_id: int, name: str, trusted: bool, *, empty: bool = False) -> _Copy:
        empty |= any(names.matches(name, suffix) for suffix in self.request.changes_only)
        return _Copy(table_id, None if empty else MIN_ID, trusted)

    def _pin_page(
        self, tables: dict[str, StoredTable | None]
    ) -> tuple[StoredTable, Callable[[], Page]] | None:
        for name, copy in self._copies.items():
            if copy.next is not None and (table := tables[name]):
                limit = max(limits.BATCH_BYTES // (table.rows.layout.size + 8), 1)
                return table, self._store.pin_page(table.rows, copy.next, MAX_ID, limit)
        return None

    def _send_page(self, table: StoredTable, read: Callable[[], Page]) -> Iterator[rpc.Event]:
        page, layout = read(), table.rows.layout
        self._copies[table.name].next = page.next
        if len(batch := layout.to_batch(page.ids, page.records, layout.columns)):
            yield self._event(changes=rpc.Changes(entries=[_entry(table, batch, self.encoding)]))

    def _finish_copies(self, tables: dict[str, StoredTable]) -> Iterator[rpc.Event]:
        for name, table in tables.items():
            if self._copies[name].next is None and not table.entry.loading:
                complete = self._copies.pop(name).trusted or bool(table.entry.loaded)
                yield self._event(copy_finished=rpc.CopyFinished(table=name, complete=complete))

    # The log

    def _read_log(self, head: int) -> Iterator[rpc.Event]:
        while self.position < head:
            self._log = self._log or self._store.log.read(self.position + 1)
            commit = Commit.decode(next(self._log))
            self.position += 1
            for epoch in commit.stored.epochs:
                self._epoch = epoch.id
            bodies = [*self._table_events(commit), *self._row_events(commit)]
            for left, body in enumerate(bodies, 1 - len(bodies)):
                yield self._event(within_record=left < 0, **body)

    def _table_events(self, commit: Commit) -> Iterator[dict[str, Any]]:
        kept = {entry.schema.name for entry in commit.stored.tables}
        for entry in commit.removed.tables:
            name = entry.schema.name
            if self._wants(entry.model, name) and name not in kept:
                self._copies.pop(name, None)
                yield {"table_dropped": rpc.TableDropped(table=name)}
        for entry in commit.stored.tables:
            name = entry.schema.name
            created = entry.created == self.position
            first_load = (
                self._foreign and entry.loaded == self.position and name not in self._copies
            )
            if not (created or first_load) or not self._wants(entry.model, name):
                continue
            reason = rpc.COPY_REASON_HISTORY_LOST
            if created:
                reason = (
                    rpc.COPY_REASON_ROLLED_BACK if entry.restored else rpc.COPY_REASON_TABLE_CREATED
                )
            # All the rows of a new table come by the log, so it needs no pages.
            empty = reason == rpc.COPY_REASON_TABLE_CREATED
            self._copies[name] = self._new_copy(entry.id, name, not self._foreign, empty=empty)
            table = {"schema": entry.schema, "id": entry.id, "loading": entry.loading}
            yield {"copy_started": rpc.CopyStarted(table=table, reason=reason)}

    def _row_events(self, commit: Commit) -> Iterator[dict[str, Any]]:
        entries = []
        for number, block in enumerate(commit.blocks):
            table = self._catalog.tables.get(block.space)  # gone if a later record drops it
            if table and self._wants(table.entry.model, table.name):
                entries.append(
                    self._shared.get((self.position, number), table, block, self.encoding)
                )
        if any(entries):
            yield {"changes": rpc.Changes(entries=filter(None, entries))}
