"""Reading many pieces of many sources, at the cost of one wait where a source is on a GPU."""

from collections.abc import Callable, Iterable, Iterator
from copy import copy
from dataclasses import dataclass
from functools import partial

from ps_client.writer.tables import Lane
from ps_core import limits
from ps_core.arrays import Ids
from ps_core.backoff import backoff
from ps_core.batch import RowBatch
from ps_core.errors import PSError

_AHEAD_BYTES = 32 * limits.MIB

Pause = Callable[[PSError, float], None]
"""Waits so many seconds after that error, or raises to give up."""


@dataclass(frozen=True)
class LaneRead:
    lane: Lane
    ids: Ids
    next_id: int | None
    """Where its lane goes on, or None if this is the last of it."""


def split(lane: Lane, ids: Ids, count: int) -> Iterator[LaneRead]:
    """Ascending ids, in reads of at most `count`."""
    for start in range(0, len(ids), count):
        stop = start + count
        yield LaneRead(lane, ids[start:stop], int(ids[stop]) if stop < len(ids) else None)


def read_all(reads: Iterable[LaneRead], pause: Pause) -> Iterator[tuple[LaneRead, RowBatch]]:
    """In order. Sources that have `start_read` begin a group of reads before the first ends.

    A read that raises a transient error, as for lack of GPU memory, is repeated after `pause`.
    """
    started: list[tuple[LaneRead, Callable[[], RowBatch]]] = []
    size = 0
    for read in reads:
        started.append((read, _start(read)))
        size += len(read.ids) * read.lane.table.schema.row_bytes
        if size >= _AHEAD_BYTES or not hasattr(read.lane.source, "start_read"):
            yield from ((each, _finish(each, finish, pause)) for each, finish in started)
            started, size = [], 0
    yield from ((each, _finish(each, finish, pause)) for each, finish in started)


def _start(read: LaneRead) -> Callable[[], RowBatch]:
    source = read.lane.source
    assert source
    if not len(read.ids):
        return partial(RowBatch.empty, source.schema, source.columns)
    if hasattr(source, "start_read"):
        try:
            finish: Callable[[], RowBatch] = source.start_read(read.ids)
            return finish
        except PSError as error:
            if not error.transient:
                raise
    return partial(source.read, read.ids)


def _finish(read: LaneRead, finish: Callable[[], RowBatch], pause: Pause) -> RowBatch:
    assert read.lane.source
    pauses = backoff()
    while True:
        try:
            return finish()
        except PSError as error:
            if not error.transient:
                raise
            failure = copy(error)  # without the traceback, whose frames hold the read's memory
        finish = partial(read.lane.source.read, read.ids)
        pause(failure, next(pauses))
