"""`Writer`: hands changes to a fleet, exactly once and in order, without ever waiting for it."""

import logging
import os
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from types import TracebackType
from typing import Any, Self

import numpy as np

from ps_client.connection import Connection, wait_limit
from ps_client.credentials import env_flag
from ps_client.exits import at_exit, is_failing
from ps_client.row_source import RowSource
from ps_client.snapshots.history import SnapshotInfo
from ps_client.writer.cut import Cut
from ps_client.writer.cutter import Cutter
from ps_client.writer.historian import Historian
from ps_client.writer.intake import as_rows, with_defaults
from ps_client.writer.sender import Sender
from ps_client.writer.state import Bounds, WriterState
from ps_client.writer.status import WriterStats, collect_stats
from ps_client.writer.tables import HeldTable, Lane, non_finite_error, screen
from ps_core import limits, names
from ps_core.arrays import MAX_ID, Ids, as_array, as_ids, as_steps
from ps_core.batch import RowBatch
from ps_core.errors import InvalidInputError, PSError
from ps_core.schema import Columns, TableSchema
from ps_core.tags import encode as encode_tags
from ps_core.v1 import service_pb2 as rpc

__all__ = ["Writer", "WriterStats"]

logger = logging.getLogger(__package__)

_EXIT_SECONDS = 20.0
_RELEASE_SECONDS = 5.0
_AHEAD_BYTES = 16 * limits.MIB
"""Enough to keep the links busy. More is only worth holding while they cannot send."""


class Writer:
    """Made by `Client.writer`. Thread-safe.

    It does nothing until its first change or flush, or until it is closed with a full send to make.
    Then it claims its tables for its run, and sends from threads of its own. No method needs other
    ranks to call it, but a run's progress, and the end of a full send, wait for all ranks.
    """

    def __init__(
        self,
        connection: Connection,
        look_up: Callable[[str], TableSchema],
        run: str | None,
        rank: int,
        world_size: int,
        takeover: bool | None,
        paced: bool,
        bounds: Bounds,
        whole_model: bool = False,
    ) -> None:
        if not 0 <= rank < world_size <= limits.WORLD_SIZE:
            raise InvalidInputError(
                f"rank {rank} must be from 0 to world_size - 1, and world_size {world_size} at "
                f"most {limits.WORLD_SIZE}"
            )
        if run is None and world_size > 1:
            raise InvalidInputError(
                "the ranks of a run must share its id; pass the same run= to all"
            )
        self.run = uuid.uuid4().hex[:16] if run is None else names.check_name(run, "run")
        self._identity = rpc.Hello(
            model=connection.model,
            run=self.run,
            writer=uuid.uuid4().hex,
            rank=rank,
            world_size=world_size,
            takeover=bool(takeover) or env_flag("PS_TAKEOVER"),
            whole_model=whole_model,
        )
        self._connection = connection
        self._look_up = look_up
        self._paced = paced
        self._shared = WriterState(bounds)
        self._sources: dict[int, Lane] = {}
        self._step: int | None = None
        self._sender: Sender | None = None
        self._historian: Historian | None = None
        self._cutter: Cutter | None = None
        self._cancel_exit: Callable[[], None] = lambda: None
        self._closed = False
        self._process = os.getpid()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None:
            self.close()
        else:
            self._close_and_log(_RELEASE_SECONDS)

    # Rows that the caller hands over

    def declare(self, schema: TableSchema, *, replace: bool = False) -> None:
        """Write a table under this schema, creating it if need be, without asking the server now.

        With `replace`, the table is loading until `end_replace`, and then keeps only what was put.
        """
        with self._shared.lock:
            self._check_open()
            table = self._declared(schema)
            if replace:
                if table.lanes:
                    raise InvalidInputError(f"replace {schema.name!r} before writing to it")
                table.replacing = True
                self._shared.load(table, at_once=True)

    def end_replace(self, table: str) -> None:
        """All rows of a table that was declared with `replace` have been put."""
        with self._shared.lock:
            self._check_open()
            name = names.resolve(table, self._shared.tables, self._connection.model, exact=True)
            self._shared.end_load(self._shared.tables[name])
            self._changed()

    def put(
        self,
        table: str,
        ids: Any,
        rows: Any,
        step: Any = None,
        *,
        column: int | None = None,
        state: Mapping[str, Any] | None = None,
        raw_ids: Any = None,
        wait: bool = False,
    ) -> None:
        """Set rows; of repeated ids, the last wins. The arrays are copied, and free on return.

        `step` is one number, one for each id, or None for the last given. With `column`, the rows
        are a slice that starts there. What does not fit in memory spills to disk, and past that
        bound the call is refused whole. A bulk load can `wait` for the server instead, up to the
        client's timeout.
        """
        ids = as_ids(ids)
        schema = self._schema(table, ids)
        given = as_rows(rows, schema, len(ids))
        if column is None and given.ndim == 2 and given.shape[1] != schema.dim:
            raise InvalidInputError(
                f"table {table!r} has rows of width {schema.dim}, not {given.shape[1]}"
            )
        one_step = step is None or np.ndim(step) == 0
        step = self._checked_step(step) if one_step else as_steps(step)
        batch = RowBatch(
            ids,
            given,
            np.full(len(ids), step, np.int64) if one_step else step,
            {name: as_array(values) for name, values in (state or {}).items()},
            None if raw_ids is None else as_ids(raw_ids, "raw ids"),
            column=column or 0,
        )
        self._accept([(schema, batch)], step if one_step else None, wait)

    def delete(
        self, table: str, ids: Any, step: int | None = None, *, columns: Columns | None = None
    ) -> None:
        """Delete rows, or these columns of them. An id that is not there is no error."""
        ids = as_ids(ids)
        schema = self._schema(table, ids)
        batch = replace(RowBatch.empty(schema, columns), deleted=ids)
        self._accept([(schema, batch)], self._checked_step(step), wait=False)

    def put_many(self, batches: Iterable[tuple[str, RowBatch]], *, wait: bool = False) -> None:
        """Like `put` and `delete` for several tables, but taking all of the batches or none."""
        found = [(self._schema(name, batch.ids), batch) for name, batch in batches]
        self._accept(found, None, wait)

    # Rows that the writer reads for itself

    def track(
        self,
        source: RowSource,
        *,
        full_send: bool = True,
        repair: bool = False,
        since: str | Sequence[bytes] | None = None,
    ) -> None:
        """Stream a part of a table, from its whole contents on unless `full_send` is off.

        With `repair`, only the rows that differ from the server's are sent, as digests show. If the
        source is as it was in the snapshot `since`, but for the rows that are marked, the server
        names them without any being compared. For a source that was read from the live model,
        `since` may be each shard's cursor from before the read. All ranks must repair a table, or
        none.
        """
        if isinstance(since, str):
            names.check_name(since, "snapshot")
        with self._shared.lock:
            self._check_open()
            table = self._declared(source.schema)
            if len(table.sources) < len(table.lanes):
                raise InvalidInputError(f"rows of {source.schema.name!r} were put; do not track it")
            lane = Lane(table, source.schema.check_columns(source.columns), source)
            table.lanes.append(lane)
            self._sources[id(source)] = lane
            if repair or since is not None:
                self._shared.repair(lane, since)
            elif full_send:
                self._shared.load(table, at_once=True)

    def mark(self, source: RowSource, ids: Any) -> None:
        """These rows of a tracked source have changed or gone. They are read when they are sent."""
        ids = as_ids(ids)
        with self._shared.lock:
            if len(ids) and not self._shared.stopped:
                self._shared.add_dirty(self._lane_of(source), ids)
                self._changed()

    def resend(self, source: RowSource) -> None:
        """Send all of this writer's part of a source's table again, and remove what it lacks.

        That begins once the full sends that are under way have ended.
        """
        with self._shared.lock:
            self._shared.load(self._lane_of(source).table, at_once=False)

    # Progress

    def advance(self, step: int) -> None:
        """Every change up to `step` has been put or marked. Send them, and then report the step."""
        step = self._checked_step(step)
        with self._shared.lock:
            if not self._shared.stopped:
                self._shared.settled &= step == self._shared.step
                self._step = step
                self._shared.set_step(step)
                self._start()
                self._shared.request_round()

    def cut(
        self,
        step: int,
        name: str | None = None,
        keep: int | None = None,
        tags: Mapping[str, Any] | None = None,
    ) -> "Future[SnapshotInfo]":
        """Join this rank to a snapshot at `step`, without waiting for the rows to be sent.

        Every change up to `step` must have been put or marked, and the sources must be at rest
        until this returns: it copies their unsent rows, to the disk if need be, once any repair has
        ended. All ranks give the same step and name. With `keep`, retention follows, and spares so
        many of the snapshots that have no `name`.

        The future raises `NotReadyError` if another cut is in progress, a shard has lost data or
        another rank took no part; `BacklogFullError` if the disk is full; `NonFiniteError` for NaN;
        and `UnavailableError` if a shard was away for a minute. Streaming goes on.
        """
        step = self._checked_step(step)
        if name is not None:
            names.check_name(name, "snapshot")
        if keep is not None and not (hasattr(keep, "__index__") and keep >= 1):
            raise InvalidInputError(f"keep at least 1 snapshot, or None for all, not {keep!r}")
        shared, cut = self._shared, Cut(step, name, encode_tags(tags))
        with shared.lock:
            if not shared.fatal:  # which the future tells
                self._check_open()
            self._step = step
            shared.set_step(step)
            cutter = self._start_cutter()
        return cutter.take(cut, keep)

    def flush(self, timeout: float | None = 60, *, settle: bool = True) -> None:
        """Return once the servers have acknowledged all changes so far, or raise the reason.

        `timeout` counts from the last progress, so it does not limit how much can be sent.
        Turn `settle` off if those changes do not make a whole step.
        """
        self._flush(timeout, settle, last=False)

    def close(self, timeout: float | None = 60, *, settle: bool = True) -> None:
        """Flush and give up the lease. Whatever this raises, the writer is closed.

        If the server has gone and has every change, this only warns, within seconds.
        """
        shared = self._shared
        if self._closed or os.getpid() != self._process:
            return
        try:
            # A program that is failing does not begin to overwrite the server's tables.
            if self._sender or (self._owes_full_send() and (settle or not is_failing())):
                self._flush(timeout, settle, last=True)
                if self._cutter:
                    self._cutter.join(max(wait_limit(timeout) or 60, _RELEASE_SECONDS))
            if self._historian:
                self._historian.at_close()
        finally:
            self._cancel_exit()
            with shared.lock:
                self._closed = True
                if self._sender:
                    self._sender.release(min(_RELEASE_SECONDS, timeout or _RELEASE_SECONDS))
                shared.stopped = True
                shared.lock.notify_all()
            if self._sender:
                self._sender.thread.join(_RELEASE_SECONDS)
            with shared.lock:
                for queue in shared.queues:
                    queue.abandon()

    @property
    def error(self) -> PSError | None:
        """A failure that retrying cannot mend. `flush` and `close` raise it."""
        return self._shared.fatal or self._shared.loss

    def stats(self) -> WriterStats:
        with self._shared.lock:
            return collect_stats(self._shared, self._sender.links if self._sender else ())

    def _flush(self, timeout: float | None, settle: bool, *, last: bool) -> None:
        shared = self._shared
        with shared.lock:
            self._check_open()
            shared.set_step(self._step or 0)
            shared.settled |= settle
            self._start().flush(wait_limit(timeout), last=last)
            self._check_open()
            if error := shared.loss or non_finite_error(shared.tables.values()):
                raise error

    def _owes_full_send(self) -> bool:
        with self._shared.lock:
            return any(table.sources for queue in self._shared.queues for table in queue.loading)

    def _close_and_log(self, timeout: float) -> None:
        try:
            self.close(timeout, settle=not is_failing())
        except PSError as error:
            logger.error("the writer closed with an error: %s", error)

    def _checked_step(self, step: Any) -> int:
        if step is None:
            return self._step or 0
        if not hasattr(step, "__index__") or not 0 <= step <= MAX_ID:
            raise InvalidInputError(f"a step is an integer from 0 to 2^63-1, not {step!r}")
        return int(step)

    def _schema(self, name: str, ids: Ids) -> TableSchema:
        table = self._shared.tables.get(name)
        if table is None:
            return self._look_up(name)
        known = table.schema
        if (
            not table.declared
            and known.num_rows is not None
            and ids.max(initial=0) >= known.num_rows
        ):
            grown = self._look_up(name)
            table.schema = replace(known, num_rows=grown.num_rows, shape=grown.shape)
        return table.schema

    def _accept(self, given: list[tuple[TableSchema, RowBatch]], step: Any, wait: bool) -> None:
        screened = []
        for schema, batch in given:
            batch.check(schema)
            screened.append((schema, *screen(schema, with_defaults(schema, batch))))
        shared = self._shared
        with shared.lock:
            self._check_open()
            if wait:
                ahead = min(_AHEAD_BYTES, shared.bounds.memory // 4)
                shared.lock.wait_for(
                    lambda: shared.stopped or shared.memory <= ahead, self._connection.timeout
                )
                self._check_open()
            shared.make_room(sum(batch.nbytes for _, batch, _ in screened))
            for schema, _, _ in screened:
                if schema.name not in shared.tables:
                    shared.claim(HeldTable(schema, declared=False))
            lanes = [shared.tables[schema.name].lane_for(b.columns) for schema, b, _ in screened]
            for lane, (_, batch, withheld) in zip(lanes, screened, strict=True):
                shared.add_rows(lane, batch, withheld)
            if step is not None:
                if not self._paced and self._step is not None and step > self._step:
                    shared.set_step(self._step)  # a new step has begun, so the one before is whole
                self._step = step
            self._changed()

    # The rest needs the lock.

    def _declared(self, schema: TableSchema) -> HeldTable:
        table = self._shared.tables.get(schema.name) or HeldTable(schema, declared=True)
        if (
            table.lanes
            and replace(table.schema, num_rows=schema.num_rows, shape=schema.shape) != schema
        ):
            raise InvalidInputError(f"this writer already has {schema.name!r} with another schema")
        table.schema, table.declared = schema, True
        self._shared.claim(table)
        return table

    def _lane_of(self, source: RowSource) -> Lane:
        if (lane := self._sources.get(id(source))) is None:
            raise InvalidInputError(
                f"this source of table {source.schema.name!r} is unknown to the writer; pass it to "
                "track() first"
            )
        return lane

    def _changed(self) -> None:
        self._shared.settled = False
        self._start()
        asked = all(queue.due for queue in self._shared.queues)  # an Ack will wake a busy link
        if not asked and (not self._paced or self._shared.memory > _AHEAD_BYTES):
            self._shared.request_round()

    def _start(self) -> Sender:
        if self._sender is None:
            self._sender = Sender(self._shared, self._connection, self._identity)
            self._historian = Historian(
                self._shared, self._sender, self._connection, self._identity.rank
            )
            self._cancel_exit = at_exit(lambda: self._close_and_log(_EXIT_SECONDS))
        return self._sender

    def _start_cutter(self) -> Cutter:
        sender = self._start()
        assert self._historian
        self._cutter = self._cutter or Cutter(self._shared, sender, self._historian)
        return self._cutter

    def _check_open(self) -> None:
        if os.getpid() != self._process:
            raise PSError("a writer cannot be used in a forked process; make one there")
        if self._shared.fatal:
            raise self._shared.fatal.with_traceback(None)
        if self._closed:
            raise PSError("the writer is closed; make a new one")
