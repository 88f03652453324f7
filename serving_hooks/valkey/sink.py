"""`ValkeySink`: applies a follower's events to a `Keyspace`, row by row."""

import json
import logging
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ps_client import Client, SnapshotInfo, events
from ps_core.errors import PSError
from ps_core.names import matches
from ps_core.placement import Placement
from ps_core.schema import Progress, TableSchema
from serving_hooks.follower.event_groups import TableEvent
from serving_hooks.follower.sink import Request, Sink
from serving_hooks.follower.stats import FollowerStats
from serving_hooks.follower.status import Status
from serving_hooks.valkey.keys import KeyScheme, rows_name, values_of
from serving_hooks.valkey.keyspace import META, TABLES, Edits, Keyspace, Resumption
from serving_hooks.valkey.retries import Retrier
from serving_hooks.valkey.seen_ids import SeenIds

_log = logging.getLogger(__name__)

_SAVE_SECONDS = 1.0


class ValkeySink(Sink):
    """Raises `LostWritesError` when Valkey has lost writes, and then begins from what is left."""

    def __init__(
        self,
        client: Client,
        status: Status,
        connect: Callable[[], Any],
        scheme: KeyScheme,
        tables: Sequence[str] = (),
        *,
        live: bool,
    ) -> None:
        self._client, self._status, self._scheme, self._live = client, status, scheme, live
        self._tables = sorted(set(tables)) or None
        self._keyspace = Keyspace(scheme, json.dumps(self._tables), live)
        self._retrier = Retrier(self._keyspace, connect, status)
        self._retry = self._retrier.run
        self._resumption: Resumption | None = None
        """The point up to which Valkey has every change, or None before Valkey has been asked."""
        self._began_with_copy = False
        self._caught_up = False
        self._snapshot: str | None = None
        """The snapshot that Valkey equals, if any."""
        self._saved_at = 0.0
        self._reported: Progress | None = None
        self._seen: dict[tuple[str, int], SeenIds] = {}
        self._dropped: dict[str, set[int]] = {}

    def stats(self) -> FollowerStats:
        return self._status.stats(recoveries=self._keyspace.losses)

    def begin(self, snapshot: SnapshotInfo | None) -> Request:
        resumption = self._recovered()
        self._began_with_copy = resumption.copy
        _log.info("taking a full copy" if resumption.copy else "resuming from the saved cursor")
        if snapshot is not None:
            self._snapshot, self._resumption = None, Resumption(resumption.cursor, copy=True)
            self._save()
        if resumption.copy:
            self._caught_up = False
            self._report(ready=False)
        elif snapshot is not None:
            self._report(ready=True)
        return Request(self._tables, self._scheme.encoding, resumption.cursor, resumption.copy)

    def write(self, changes: Sequence[events.Changes]) -> None:
        edits = []
        for each in changes:
            batch, name = each.batch, rows_name(each.table)
            if seen := self._seen.get((each.table, each.shard)):
                seen.add(batch.ids)
            edits.append(self._keyspace.rows(name, batch.ids, values_of(batch)))
            edits.append(self._keyspace.deletes(name, batch.deleted))
        self._write(edits)

    def handle(self, event: TableEvent, placement: Placement) -> None:
        match event:
            case events.CopyStarted(table=table, shard=shard):
                self._end_copy(table.name, shard)
                self._dropped.get(table.name, set()).discard(shard)
                self._seen[table.name, shard] = SeenIds()
                self._describe([table])
            case events.TableChanged(table=table):
                self._describe([table])
            case events.CopyFinished(table=name, shard=shard, complete=complete):
                if complete:
                    self._sweep(name, shard, placement, self._seen[name, shard])
                self._end_copy(name, shard)
            case events.TableDropped(table=name, shard=shard):
                self._drop(name, shard, placement)
            case events.Resynced(tables=tables, shard=shard, complete=complete):
                for name, _ in list(self._seen):
                    self._end_copy(name, shard)
                if complete:
                    for name in set(self._retry(self._keyspace.tables)) - set(tables):
                        if self._follows(name):
                            self._drop(name, shard, placement)

    def arrive(
        self, snapshot: SnapshotInfo | None, cursor: str | None, wanted: Callable[[], bool]
    ) -> bool:
        self._review_tables(snapshot.name if snapshot else None)
        self._resumption, self._caught_up = Resumption(cursor, copy=False), True
        if snapshot is None:
            _log.info("caught up, at step %s", self._status.progress.step)
            return True
        self._save()
        self._snapshot, self._reported = snapshot.name, None
        self._status.serve(snapshot)
        return True

    def turn_back(self, cursor: str | None) -> None:
        """A cursor from the middle of a switch covers the rows of both its ends."""
        self.abandon()
        if not self._began_with_copy:
            self._resumption = Resumption(cursor, copy=False)

    def checkpoint(self, cursor: str | None) -> None:
        resumption = self._recovered()
        if cursor is not None:
            self._resumption = Resumption(cursor, resumption.copy)
        due = self._status.stopping.is_set() or time.monotonic() - self._saved_at >= _SAVE_SECONDS
        if due:
            self._save()
        has_news = due or self._status.progress != self._reported
        if has_news and self._caught_up and self._status.ready:
            self._report(ready=True)

    def abandon(self) -> None:
        self._resumption, self._caught_up = None, False
        while self._seen:
            self._seen.popitem()[1].close()
        if self._status.stopping.is_set():
            self._retrier.disconnect()

    def _recovered(self) -> Resumption:
        self._resumption = self._resumption or self._retry(self._keyspace.recover)
        return self._resumption

    def _save(self) -> None:
        resumption = self._recovered()
        self._retry(partial(self._keyspace.save, resumption.cursor, whole=not resumption.copy))
        self._saved_at = time.monotonic()

    def _describe(self, tables: Sequence[TableSchema]) -> None:
        entry, describe = self._keyspace.entry, self._scheme.describe_table
        self._write([entry(TABLES, table.name, describe(table)) for table in tables])

    def _drop(self, table: str, shard: int, placement: Placement) -> None:
        """One shard at a time: another may already have sent rows of a new table of this name."""
        self._end_copy(table, shard)
        self._sweep(table, shard, placement, None)
        self._dropped.setdefault(table, set()).add(shard)
        if len(self._dropped[table]) == len(placement):
            self._write([self._keyspace.entry(TABLES, table, "")])
            del self._dropped[table]

    def _follows(self, table: str) -> bool:
        return not self._tables or any(matches(table, wanted) for wanted in self._tables)

    def _sweep(self, table: str, shard: int, placement: Placement, keep: SeenIds | None) -> None:
        name = rows_name(table)
        if keep is None and len(placement) == 1:
            self._write([self._keyspace.removal(name)])
            return
        for group in self._retry(partial(self._keyspace.groups, name)):
            ids = self._retry(partial(self._keyspace.ids, name, group))
            ids = ids[placement.shard_of(ids) == shard]
            self._write([self._keyspace.deletes(name, ids[~keep.holds(ids)] if keep else ids)])

    def _end_copy(self, table: str, shard: int) -> None:
        if seen := self._seen.pop((table, shard), None):
            seen.close()

    def _review_tables(self, snapshot: str | None) -> None:
        """Warn of tables that the server lacks or that are not followed.

        They are not deleted, since a mistyped --table or an empty server must not empty Valkey.
        """
        try:
            tables = self._client.tables(snapshot=snapshot)
        except PSError as error:
            self._status.count_error(error)
            return
        for wanted in self._tables or ():
            if not any(matches(table.name, wanted) for table in tables):
                _log.warning("the server has no table %r yet", wanted)
        tables = [table for table in tables if self._follows(table.name)]
        if snapshot is not None:  # a switch back may shrink one
            self._describe(tables)
        if left := sorted(set(self._retry(self._keyspace.tables)) - {t.name for t in tables}):
            _log.warning("Valkey keeps %d tables that are not followed: %r", len(left), left[:10])

    def _report(self, ready: bool) -> None:
        stats, self._reported = self.stats(), self._status.progress
        status = {"ready": ready, "run": "", "step": None, "time": None}
        if ready and stats.lag_seconds is not None:
            as_of = round(time.time() - stats.lag_seconds, 3)
            status |= {"run": stats.run, "step": stats.step, "time": as_of}
        if not self._live:
            status["snapshot"] = self._snapshot
        self._write([self._keyspace.entry(META, "status", json.dumps(status))])

    def _write(self, edits: list[Edits]) -> None:
        if edits:
            self._retry(partial(self._keyspace.write, edits))
