"""`ValkeyFollower`: applies a subscription to a `Mirror`, and starts over when writes are lost."""

import itertools
import json
import logging
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from ps_client import Client, Subscription
from ps_client.events import Changes, CopyFinished, CopyStarted, Resynced, TableDropped
from ps_core.errors import PSError
from ps_core.names import matches
from ps_core.placement import Placement
from serving_hooks.follower.event_groups import EventGroup, next_group
from serving_hooks.follower.status import FollowerStats, Status
from serving_hooks.valkey.connection import TIMEOUT_SECONDS, VALKEY_ERRORS, raise_if_lasting
from serving_hooks.valkey.keys import KeyScheme, rows_name, values_of
from serving_hooks.valkey.mirror import META, TABLES, Edits, LostWritesError, Mirror, Resumption
from serving_hooks.valkey.seen import SeenIds

_log = logging.getLogger(__name__)
_Result = TypeVar("_Result")

_POLL_SECONDS = 0.2
_SAVE_SECONDS = 1.0
_RETRY_SECONDS = 0.5


class _StoppedError(Exception):
    """Asked to stop while Valkey was away."""


class ValkeyFollower:
    """One thread calls `run`. Any may call `stats` and `stop`."""

    def __init__(
        self,
        client: Client,
        connect: Callable[[], Any],
        scheme: KeyScheme,
        tables: Sequence[str] = (),
    ) -> None:
        self._stopping = False
        self._client = client
        self._connect = connect
        self._scheme = scheme
        self._tables = sorted(set(tables)) or None
        self._mirror = Mirror(scheme, json.dumps(self._tables))
        self._status = Status(client, f"valkey-{scheme.namespace}")
        self._seen: dict[tuple[str, int], SeenIds] = {}
        self._dropped: dict[str, set[int]] = {}
        self._recoveries = 0

    def stats(self) -> FollowerStats:
        return self._status.stats(recoveries=self._recoveries)

    def stop(self) -> None:
        self._stopping = True  # takes no lock, as a signal handler calls it

    def run(self) -> None:
        """Follow until stopped. Raises only what trying again cannot mend."""
        try:
            while not self._stopping:
                try:
                    self._follow(self._insist(self._mirror.recover))
                except LostWritesError as error:
                    self._recoveries += 1
                    self._status.count_error(error)
                finally:
                    while self._seen:
                        self._seen.popitem()[1].close()
        except _StoppedError:
            _log.warning("stopped while Valkey was away; the next start resumes")
        except PSError as error:
            self._status.end(error)
            raise
        finally:
            self._use(None)

    def _follow(self, resumption: Resumption) -> None:
        _log.info("taking a full copy" if resumption.copy else "resuming from the saved cursor")
        whole, caught_up = not resumption.copy, False
        if resumption.copy:
            self._report(ready=False)
        saved_at = time.monotonic()
        with (
            self._client.subscribe(
                self._tables,
                resumption.cursor,
                encoding=self._scheme.encoding,
                copy=resumption.copy,
                name=self._status.name,
            ) as subscription,
            self._status.following(subscription, self._tables),
        ):
            stopping = False
            while not stopping:
                taken = next_group(subscription, _POLL_SECONDS)
                before = self._status.progress
                self._apply(taken, subscription)
                self._status.applied(taken)
                current = taken.position is not None and not taken.position.loading
                if current and not caught_up:
                    whole = caught_up = True
                    _log.info("caught up, at step %s", self._status.progress.step)
                    self._warn_of_leftovers()
                stopping = self._stopping
                due = stopping or time.monotonic() - saved_at >= _SAVE_SECONDS
                if due:
                    self._insist(partial(self._mirror.save, subscription.cursor, whole))
                    saved_at = time.monotonic()
                if caught_up and self._status.ready and (due or self._status.progress != before):
                    self._report(ready=True)

    def _apply(self, taken: EventGroup, subscription: Subscription) -> None:
        self._write([edits for changes in taken.changes for edits in self._edits(changes)])
        match taken.boundary:
            case CopyStarted(table=table, shard=shard):
                self._forget(table.name, shard)
                self._dropped.get(table.name, set()).discard(shard)
                self._seen[table.name, shard] = SeenIds()
                description = self._scheme.describe_table(table)
                self._write([self._mirror.entry(TABLES, table.name, description)])
            case CopyFinished(table=name, shard=shard, complete=complete):
                if complete:
                    self._sweep(name, shard, subscription.placement, self._seen[name, shard])
                self._forget(name, shard)
            case TableDropped(table=name, shard=shard):
                self._drop(name, shard, subscription.placement)
            case Resynced(tables=tables, shard=shard, complete=complete):
                for name, _ in list(self._seen):
                    self._forget(name, shard)
                if complete:
                    for name in set(self._insist(self._mirror.tables)) - set(tables):
                        if self._follows(name):
                            self._drop(name, shard, subscription.placement)

    def _drop(self, table: str, shard: int, placement: Placement | None) -> None:
        """One shard at a time: another may already have sent rows of a new table of this name."""
        self._forget(table, shard)
        self._sweep(table, shard, placement, None)
        self._dropped.setdefault(table, set()).add(shard)
        if placement is not None and len(self._dropped[table]) == len(placement):
            self._write([self._mirror.entry(TABLES, table, "")])
            del self._dropped[table]

    def _follows(self, table: str) -> bool:
        return not self._tables or any(matches(table, wanted) for wanted in self._tables)

    def _edits(self, changes: Changes) -> list[Edits]:
        batch, name = changes.batch, rows_name(changes.table)
        if seen := self._seen.get((changes.table, changes.shard)):
            seen.add(batch.ids)
        return [
            self._mirror.rows(name, batch.ids, values_of(batch)),
            self._mirror.deletes(name, batch.deleted),
        ]

    def _sweep(
        self, table: str, shard: int, placement: Placement | None, keep: SeenIds | None
    ) -> None:
        assert placement is not None
        name = rows_name(table)
        if keep is None and len(placement) == 1:
            self._write([self._mirror.removal(name)])
            return
        for group in self._insist(partial(self._mirror.groups, name)):
            ids = self._insist(partial(self._mirror.ids, name, group))
            ids = ids[placement.shard_of(ids) == shard]
            self._write([self._mirror.deletes(name, ids[~keep.holds(ids)] if keep else ids)])

    def _forget(self, table: str, shard: int) -> None:
        if seen := self._seen.pop((table, shard), None):
            seen.close()

    def _warn_of_leftovers(self) -> None:
        """Not removed: a mistyped --table, or a new and empty server, must not empty Valkey."""
        try:
            names = {table.name for table in self._client.tables()}
        except PSError as error:
            self._status.count_error(error)
            return
        for wanted in self._tables or ():
            if not any(matches(name, wanted) for name in names):
                _log.warning("the server has no table %r yet", wanted)
        names = set(filter(self._follows, names))
        if left := sorted(set(self._insist(self._mirror.tables)) - names):
            _log.warning("Valkey keeps %d tables that are not followed: %r", len(left), left[:10])

    def _report(self, ready: bool) -> None:
        stats = self.stats()
        status = {"ready": ready, "run": "", "step": None, "time": None}
        if ready and stats.lag_seconds is not None:
            as_of = round(time.time() - stats.lag_seconds, 3)
            status |= {"run": stats.run, "step": stats.step, "time": as_of}
        self._write([self._mirror.entry(META, "status", json.dumps(status))])

    def _write(self, edits: list[Edits]) -> None:
        self._insist(partial(self._mirror.write, edits))

    def _insist(self, call: Callable[[], _Result]) -> _Result:
        """Repeat a call until Valkey takes it. Meanwhile the server keeps our place in its log."""
        for attempt in itertools.count():
            # A cluster's pipeline repeats each unanswered command by itself, for as long as hours.
            overdue = threading.Timer(
                TIMEOUT_SECONDS, self._status.count_error, ["Valkey does not answer; waiting"]
            )
            overdue.daemon = True
            overdue.start()
            try:
                # By turns: the old client knows nodes that the URLs do not name, and a new one
                # finds a cluster whose addresses have all changed.
                if self._mirror.valkey is None or attempt % 2:
                    self._use(self._connect())
                return call()
            except VALKEY_ERRORS as error:
                raise_if_lasting(error)
                self._status.count_error(f"Valkey: {str(error)[:300]}; trying again")
            finally:
                overdue.cancel()
            if self._stopping:
                break
            time.sleep(_RETRY_SECONDS)
        raise _StoppedError

    def _use(self, valkey: Any) -> None:
        old, self._mirror.valkey = self._mirror.valkey, valkey
        if old is not None:
            old.close()
