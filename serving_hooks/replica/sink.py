"""`ModelSink`: readies changes while predictions go on, and holds those off only to copy them in.

Live, that is a short pause for each group of changes. On the way to a snapshot, all is staged, and
applied in one pause.
"""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch

from ps_client import SnapshotInfo
from ps_client.events import (
    Changes,
    CopyFinished,
    CopyStarted,
    Resynced,
    TableChanged,
    TableDropped,
)
from ps_client.sources.source import Source
from ps_core.arrays import NO_IDS, Ids, distinct, is_among
from ps_core.errors import ConflictError, ExhaustedError, PSError
from ps_core.placement import Placement
from ps_core.schema import TableSchema
from serving_hooks.cache.fetcher import Fetcher
from serving_hooks.follower.destination import Destination, Write
from serving_hooks.follower.event_groups import TableEvent
from serving_hooks.follower.sink import Request, Sink, StoppedError
from serving_hooks.follower.status import Status
from serving_hooks.replica.gate import Gate
from serving_hooks.replica.matcher import Match, Matcher
from serving_hooks.replica.stage import Stage

_log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Update:
    """What `on_update` is told. Both arrays are ascending, and no id is in them twice."""

    table: str
    """The server's name for it."""
    ids: Ids
    """Rows that were written."""
    deleted: Ids
    whole_table: bool = False
    """Any row may have changed. Only for a table that is cached, and so gets no full copy."""


@dataclass(frozen=True)
class _Place:
    """A version of the model, from which a subscription can go on."""

    match: Match = field(default_factory=Match)
    cursor: str | None = None

    def cursor_for(self, match: Match) -> str | None:
        ours = self.match.destinations, self.match.encoding
        return self.cursor if ours == (match.destinations, match.encoding) else None


class ModelSink(Sink):
    atomic = True
    needs_every_table = True

    def __init__(
        self,
        matcher: Matcher,
        status: Status,
        gate: Gate,
        fetcher: Fetcher,
        stage: Stage,
        on_update: Callable[[Update], object] | None,
    ) -> None:
        self.pause_seconds = 0.0
        self._matcher, self._status, self._gate, self._fetcher = matcher, status, gate, fetcher
        self._stage, self._on_update = stage, on_update
        self._gpus = {d for each in matcher.destinations for d in each.devices if d.type == "cuda"}
        self._match = Match()
        self._staging = False
        self._served = _Place()
        """Where the model's tensors are."""
        self._fetched = _Place()
        """Where they will be once the stage is applied."""

    def begin(self, snapshot: SnapshotInfo | None) -> Request | None:
        self._staging = snapshot is not None
        if snapshot is None:
            found = self._matcher.live()
        else:
            found = self._matcher.snapshot(snapshot.name, resized=self._status.ready)
        if found is None:
            return None
        self._match = found
        self._fetcher.learn_fleet()
        cursor = self._fetched.cursor_for(found)
        if snapshot is not None or cursor is not None:
            placement = self._matcher.placement()
            for table in found.tables.values():
                self._describe(table, placement)
        cached = [name for name in found.tables if self._is_only_cached(name)]
        return Request(list(found.tables), found.encoding, cursor, False, cached)

    def load(self, source: Source) -> None:
        self._match = self._matcher.source(source, resized=True)
        for name, table in self._match.tables.items():
            self._start_copy(table, 0, Placement())  # as if from a fleet of one shard
            for batch in () if self._is_only_cached(name) else source.rows(name):
                if self._status.stopping.is_set():
                    raise StoppedError
                self.write([Changes(name, batch, "exact", 0)])
                self._status.count_rows(batch)
            self._finish_copy(name, 0, complete=True)
        self._fetched = _Place(self._match, source.cursor)

    def write(self, changes: Sequence[Changes]) -> None:
        writes = []
        for each in changes:
            for destination in self._match.destinations.get(each.table, ()):
                prepared = destination.prepare(each.batch, each.encoding, each.shard)
                writes += [(destination, write) for write in prepared]
        self._run(writes)
        for each in changes:
            self._tell(each.table, each.batch.ids, each.batch.deleted)

    def handle(self, event: TableEvent, placement: Placement) -> None:
        ours = self._match.destinations
        match event:
            case TableChanged(table=table) if table.name in ours:
                self._describe(table, placement)
            case CopyStarted(table=table, shard=shard) if table.name in ours:
                self._start_copy(table, shard, placement)
            case CopyFinished(table=name, shard=shard, complete=complete) if name in ours:
                self._finish_copy(name, shard, complete)
            case TableDropped(table=name) if not self._staging:
                self._report_gone(ours.keys() & {name})
            case Resynced(tables=tables):
                self._report_gone(ours.keys() - set(tables))

    def arrive(self, snapshot: SnapshotInfo | None, cursor: str | None) -> None:
        if snapshot is None:
            return

        def switch() -> None:
            began = time.monotonic()
            self._fetcher.snapshot = snapshot.name
            try:
                self._stage.apply()
            except Exception as error:
                self._status.ready, self._status.snapshot = False, None
                raise PSError(
                    f"the switch to snapshot {snapshot.name!r} broke off with {error!r}, and the "
                    "model holds parts of two snapshots; restart the replica"
                ) from error
            self._status.serve(snapshot)
            self.pause_seconds = time.monotonic() - began

        self._in_a_pause([switch])
        self._served = self._fetched = _Place(self._match, cursor)
        self._stage.apply_afterwards()
        self._stage.close()

    def checkpoint(self, cursor: str | None) -> None:
        """A model keeps nothing across a restart."""

    def abandon(self) -> None:
        self._stage.close()
        self._fetched = self._served
        for destination in self._matcher.destinations:
            destination.abandon_copies()

    def _start_copy(self, table: TableSchema, shard: int, placement: Placement) -> None:
        self._describe(table, placement)
        ours = self._match.destinations[table.name]
        self._run([(each, write) for each in ours for write in each.start_copy(shard)])

    def _finish_copy(self, table: str, shard: int, complete: bool) -> None:
        for destination in self._match.destinations[table]:
            for writes, dropped in destination.finish_copy(shard, complete):
                self._run([(destination, write) for write in writes])
                self._tell(table, NO_IDS, dropped)
        if self._is_only_cached(table):
            self._tell(table, NO_IDS, NO_IDS, whole_table=True)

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
        exclusive: list[Callable[[], None]] = []
        for destination, write in writes:
            if self._staging:
                self._add_to_stage(write)
            elif destination.holds_all:
                exclusive.append(write)
            else:
                write()
        if exclusive:
            self._in_a_pause(exclusive)

    def _add_to_stage(self, write: Write, afterwards: bool = False) -> None:
        try:
            self._stage.add(write, afterwards=afterwards)
        except OSError as error:
            raise ExhaustedError(
                f"cannot stage a snapshot on disk ({error.strerror}); make room in spill_dir or "
                "TMPDIR, or raise memory_limit"
            ) from None

    def _in_a_pause(self, writes: list[Callable[[], None]]) -> None:
        with self._gate.exclusive(), torch.inference_mode():
            self._wait_for_gpus()  # a prediction's kernels may outlast its call
            for write in writes:
                write()
            self._wait_for_gpus()

    def _wait_for_gpus(self) -> None:
        for device in self._gpus:
            torch.cuda.synchronize(device)

    def _tell(self, table: str, ids: Ids, deleted: Ids, whole_table: bool = False) -> None:
        if self._on_update is None or table not in self._match.destinations:
            return
        ids, deleted = self._in_model(table, ids), self._in_model(table, deleted)
        if len(ids) or len(deleted) or whole_table:
            arrays = ids[~is_among(ids, deleted)], deleted
            call = Write(partial(self._call_user, table, whole_table), arrays)
            if self._staging:
                self._add_to_stage(call, afterwards=True)
            else:
                call()

    def _in_model(self, table: str, ids: Ids) -> Ids:
        ids = distinct(ids)
        held = [destination.has_room_for(ids) for destination in self._match.destinations[table]]
        return ids[np.any(held, axis=0)]

    def _call_user(self, table: str, whole_table: bool, ids: Ids, deleted: Ids) -> None:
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
