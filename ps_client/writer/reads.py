"""Reading many pieces of many sources, at the cost of one wait where a source is on a GPU."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from ps_client.writer.tables import Lane
from ps_core import limits
from ps_core.arrays import Ids
from ps_core.batch import RowBatch

_AHEAD_BYTES = 32 * limits.MIB


@dataclass(frozen=True)
class Read:
    lane: Lane
    ids: Ids
    next_id: int | None
    """Where its lane goes on, or None if this is the last of it."""


def split(lane: Lane, ids: Ids, count: int) -> Iterator[Read]:
    """Ascending ids, in reads of at most `count`."""
    for start in range(0, len(ids), count):
        stop = start + count
        yield Read(lane, ids[start:stop], int(ids[stop]) if stop < len(ids) else None)


def read_all(reads: Iterable[Read]) -> Iterator[tuple[Read, RowBatch]]:
    """In order. Sources that have `start_read` begin a group of reads before the first ends."""
    started: list[tuple[Read, Callable[[], RowBatch]]] = []
    size = 0
    for read in reads:
        source = read.lane.source
        assert source
        start = getattr(source, "start_read", None)
        if not len(read.ids):
            started.append((read, partial(RowBatch.empty, source.schema, source.columns)))
        else:
            started.append((read, start(read.ids) if start else partial(source.read, read.ids)))
        size += len(read.ids) * source.schema.row_bytes
        if size >= _AHEAD_BYTES or not start:
            yield from ((each, finish()) for each, finish in started)
            started, size = [], 0
    yield from ((each, finish()) for each, finish in started)
