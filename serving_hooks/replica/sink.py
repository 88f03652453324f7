"""`ModelSink`: prepares changes while predictions run, and pauses predictions to copy them in.

Live, that is a short pause for each group of changes. Between two snapshots, all is staged, and
applied in one pause. The first snapshot goes straight in, and calls of the model wait for it.
"""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch

from ps_client import SnapshotInfo, events
from ps_client.sources.source import Source
from ps_core.arrays import NO_IDS, Ids, distinct, is_among
from ps_core.errors import ConflictError, ExhaustedError, InvalidInputError, PSError
from ps_core.placement import Placement
from ps_core.schema import TableSchema
from serving_hooks.cache.fetcher import Fetcher
from serving_hooks.follower.destination import Destination, Write
from serving_hooks.follower.event_groups import TableEvent
from serving_hooks.follower.sink import LoadingSink, Request, ResetError, StoppedError
from serving_hooks.follower.status import Status
from serving_hooks.replica.binding import Binding
from serving_hooks.replica.entrance import Entrance
from serving_hooks.replica.matcher import Match, Matcher
from serving_hooks.replica.stage import Stage

_log = logging.getLogger(__name__)

_MOST_RESETS = 10
"""Each reset costs a full copy, and a model may change a tensor in every call."""


@dataclass(frozen=True, eq=False)
class Update:
    """What `on_update` is told. Both arrays are ascending, and no id is in them twice."""

    table: str
    """The server's name for it."""
    ids: Ids
    """Rows that were written."""
    deleted: Ids
    """Rows that are gone. After a full copy, every row that the server lacks."""
    whole_table: bool = False
    """Any row may have changed. Only for a table that is cached, and so gets no full copy."""


@dataclass(frozen=True)
class _Position:
    """A version of the model, from which a subscription can go on."""

    match: Match = field(default_factory=Match)
    cursor: str | None = None

    def cursor_for(self, match: Match) -> str | None:
        ours = self.match.destinations, self.match.encoding
        return self.cursor if ours == (match.destinations, match.encoding) else None


class ModelSink(LoadingSink):
    atomic = True
    needs_every_table = True

    def __init__(
        self,
        binding: Binding,
        matcher: Matcher,
        status: Status,
        gate: Entrance,
        fetcher: Fetcher,
        stage: Stage,
        on_update: Callable[[Update], object] | None,
        *,
        live: bool,
    ) -> None:
        self.pause_seconds = 0.0
        self.needs_shards = bool(binding.caches)
        self._binding, self._matcher, self._status, self._gate = binding, matcher, status, gate
        self._fetcher, self._stage, self._on_update, self._live = fetcher, stage, on_update, live
        self._match = Match()
        self._staging = False
        """True once a snapshot is served, after which writes wait in the stage for a switch."""
        self._served = _Position()
        """Where the model's tensors are."""
        self._fetched = _Position()
        """Where they will be once the stage is applied."""
        self._resets = 0

    def begin(self, snapshot: SnapshotInfo | None) -> Request | None:
        self._check_binding()
        if snapshot is None:
            found = self._matcher.live()
        else:
            tables = self._matcher.client.tables(snapshot=snapshot.name)
            found = self._matcher.fit(tables, resized=self._staging)
        if found is None:
            return None
        self._match = found
        self._fetcher.learn_fleet()
        if snapshot is not None and not self._staging:
            self._fetcher.snapshot = snapshot.name
        cursor = self._fetched.cursor_for(found)
        if snapshot is not None or cursor is not None:
            placement = self._matcher.client.placement()
            for table in found.tables.values():
                self._describe(table, placement)
        cached = [name for name in found.tables if self._is_only_cached(name)]
        return Request(list(found.tables), found.encoding, cursor, changes_only=cached)

    def load(self, source: Source, *, to_serve: bool) -> None:
        self._check_binding()
        self._match = self._matcher.fit(source.tables.values(), resized=not to_serve)
        for name, table in self._match.tables.items():
            self._start_copy(table, 0, Placement())  # as if from a fleet of one shard
            for batch in () if self._is_only_cached(name) else source.rows(name):
                if self._status.stopping.is_set():
                    raise StoppedError
                self.write([events.Changes(name, batch, "exact", 0)])
                self._status.count_rows(batch)
            self._finish_copy(name, 0, complete=True)
        self._fetched = _Position(self._match, source.cursor)
        if self._live:
            self._served = self._fetched

    def write(self, changes: Sequence[events.Changes]) -> None:
        writes = []
        for each in changes:
            for destination in self._match.destinations.get(each.table, ()):
                prepared = destination.prepare(each.batch, each.encoding, each.shard)
                writes += [(destination, write) for write in prepared]
        self._run(writes)
        for each in changes:
            self._notify(each.table, each.batch.ids, each.batch.deleted)

    def handle(self, event: TableEvent, placement: Placement) -> None:
        ours = self._match.destinations
        match event:
            case events.TableChanged(table=table) if table.name in ours:
                self._describe(table, placement)
            case events.CopyStarted(table=table, shard=shard) if table.name in ours:
                self._start_copy(table, shard, placement)
            case events.CopyFinished(table=name, shard=shard, complete=complete) if name in ours:
                self._finish_copy(name, shard, complete)
            case events.TableDropped(table=name) if self._live:
                self._report_gone(ours.keys() & {name})
            case events.Resynced(tables=tables):
                self._report_gone(ours.keys() - set(tables))

    def arrive(
        self, snapshot: SnapshotInfo | None, cursor: str | None, wanted: Callable[[], bool]
    ) -> bool:
        if snapshot is None:
            return True
        self._fetched = _Position(self._match, cursor)
        with self._pause():
            if not wanted():  # asked only now, since a slow prediction may have kept us waiting
                return False
            self._switch(snapshot)
        self._served = self._fetched
        self._stage.apply_afterwards()
        self._stage.close()
        return True

    def checkpoint(self, cursor: str | None) -> None:
        """A model keeps nothing across a restart."""
        self._check_binding()

    def abandon(self) -> None:
        self._stage.close()
        self._fetched = self._served
        for destination in self._binding.destinations:
            destination.abandon_copies()

    def _switch(self, snapshot: SnapshotInfo) -> None:
        began = time.monotonic()
        self._fetcher.snapshot = snapshot.name
        try:
            self._stage.apply()
        except Exception as error:
            self._gate.incomplete = True
            self._status.reset()
            raise PSError(
                f"the switch to snapshot {snapshot.name!r} broke off with {error!r}, and the "
                "model holds parts of two snapshots; restart the replica"
            ) from error
        self._staging, self._gate.incomplete = True, False
        self._status.serve(snapshot)
        self.pause_seconds = time.monotonic() - began

    def _check_binding(self) -> None:
        """Start a new full copy if the user has replaced or overwritten a followed tensor."""
        if (change := self._binding.change()) is None:
            return
        self._resets += self._status.ready
        self._gate.incomplete |= self._staging
        self._staging, self._served = False, _Position()
        self._status.reset()
        if self._resets > _MOST_RESETS:
            raise InvalidInputError(
                f"the model keeps changing after follow(), and now {change}; if the model does "
                "that itself, call its eval(), or name the tensor in `exclude`"
            )
        self._binding.renew()
        self._matcher.forget()
        raise ResetError(f"{change} after follow(), so the replica takes a new full copy")

    def _start_copy(self, table: TableSchema, shard: int, placement: Placement) -> None:
        self._describe(table, placement)
        ours = self._match.destinations[table.name]
        self._run([(each, write) for each in ours for write in each.start_copy(shard)])

    def _finish_copy(self, table: str, shard: int, complete: bool) -> None:
        for destination in self._match.destinations[table]:
            for writes, dropped in destination.finish_copy(shard, complete):
                self._run([(destination, write) for write in writes])
                self._notify(table, NO_IDS, dropped)
        if self._is_only_cached(table):
            self._notify(table, NO_IDS, NO_IDS, whole_table=True)

    def _is_only_cached(self, table: str) -> bool:
        return not any(each.holds_all for each in self._match.destinations[table])

    def _describe(self, table: TableSchema, placement: Placement) -> None:
        for destination in self._match.destinations[table.name]:
            problem = destination.difference(table, resized=True)
            sent_as = self._match.encoding
            if table.kind == "embedding" and sent_as not in ("exact", destination.encoding):
                problem = f"it is an embedding table, and would come as {sent_as}"
            if problem:
                raise ConflictError(
                    f"table {table.name!r} has changed, and now {problem}; "
                    "build the model as the trainer does and follow again"
                )
            self._run([(destination, write) for write in destination.describe(table, placement)])

    def _run(self, writes: list[tuple[Destination, Write]]) -> None:
        exclusive: list[Write] = []
        for destination, write in writes:
            if self._staging:
                self._add_to_stage(write)
            elif destination.holds_all or not self._live:
                exclusive.append(write)
            else:
                write()
        if exclusive:
            with self._pause():
                self._served, self._gate.incomplete = _Position(), not self._live
                for write in exclusive:
                    write()

    def _add_to_stage(self, write: Write, afterwards: bool = False) -> None:
        try:
            self._stage.add(write, afterwards=afterwards)
        except OSError as error:
            raise ExhaustedError(
                f"cannot stage a snapshot on disk ({error.strerror}); make room in spill_dir or "
                "TMPDIR, or raise memory_limit"
            ) from None

    @contextmanager
    def _pause(self) -> Iterator[None]:
        with self._gate.exclusive():
            self._check_binding()
            with torch.inference_mode():
                self._wait_for_gpus()  # a prediction's kernels may outlast its call
                yield
                self._wait_for_gpus()

    def _wait_for_gpus(self) -> None:
        for device in self._binding.gpus:
            torch.cuda.synchronize(device)

    def _notify(self, table: str, ids: Ids, deleted: Ids, whole_table: bool = False) -> None:
        if self._on_update is None or table not in self._match.destinations:
            return
        ids, deleted = self._ids_in_model(table, ids), self._ids_in_model(table, deleted)
        if len(ids) or len(deleted) or whole_table:
            arrays = ids[~is_among(ids, deleted)], deleted
            call = Write(partial(self._call_on_update, table, whole_table), arrays)
            if self._live:
                call()
            else:
                self._add_to_stage(call, afterwards=True)

    def _ids_in_model(self, table: str, ids: Ids) -> Ids:
        ids = distinct(ids)
        held = [destination.has_room_for(ids) for destination in self._match.destinations[table]]
        return ids[np.any(held, axis=0)]

    def _call_on_update(self, table: str, whole_table: bool, ids: Ids, deleted: Ids) -> None:
        assert self._on_update is not None
        try:
            self._on_update(Update(table, ids, deleted, whole_table))
        except Exception as error:
            _log.debug("on_update raised", exc_info=True)
            self._status.count_error(f"on_update raised {error!r}, and misses that update")

    def _report_gone(self, tables: set[str]) -> None:
        if tables:
            self._status.count_error(
                f"{len(tables)} of its tables are gone from the server, such as {min(tables)!r}; "
                "the model keeps their rows until they are back"
            )
