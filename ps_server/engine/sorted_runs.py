"""A generation's rows in key order, and which of them RocksDB can keep without rewriting them.

RocksDB puts a table file straight into its last level if the file's keys lie where it has none.
Each rank's full send ascends into such free ranges, while fresh rows from training fall among the
rows that have been sent. So the free stretches get files of their own, apart from the fresh rows.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ps_core.arrays import Ids
from ps_server.engine.hot import HotRows, is_deleted
from ps_server.state.records import Space, gather


class SortedRun(NamedTuple):
    """Some of what a generation has of one space, by ascending id."""

    space: Space
    ids: Ids
    offsets: Ids

    @property
    def size(self) -> int:
        return len(self.ids) * self.space.layout.size

    def between(self, start: int, stop: int) -> "SortedRun":
        return SortedRun(self.space, self.ids[start:stop], self.offsets[start:stop])


def by_sender(hot: HotRows, run: SortedRun) -> Iterator[SortedRun]:
    """Split it wherever no stamp occurs on both sides, as between the rows of two ranks.

    A file that spanned both would cover the range that the first rank has yet to send.
    """
    stored = np.flatnonzero(~is_deleted(run.offsets))
    stamps = gather(hot.arena, run.offsets[stored] + 4, 4).view("<u4")[:, 0]
    # Where each stretch of equal stamps begins and ends, and where its stamp is last seen.
    starts = np.flatnonzero(np.diff(stamps, prepend=stamps[:1] + 1))
    stops = np.append(starts[1:], len(stamps))[: len(starts)]
    _, senders = np.unique(stamps[starts], return_inverse=True)
    last_stops = np.zeros(len(starts), np.int64)
    np.maximum.at(last_stops, senders, stops)
    cuts = stops[np.maximum.accumulate(last_stops[senders]) == stops]
    start = 0
    for stop in (*stored[cuts[:-1]].tolist(), len(run.ids)):
        yield run.between(start, stop)
        start = stop


def split_off_free(
    runs: list[SortedRun], least: int, last_taken: Callable[[Space, int], int | None]
) -> tuple[list[SortedRun], list[SortedRun]]:
    """The ends of these runs that lie in free ranges and have `least` bytes, and all the rest.

    `last_taken` gives the highest id, up to some id, that is not free, or None if all are.
    """
    free, rest = [], []
    for run in runs:
        start = len(run.ids)
        if run.size >= least:
            taken = last_taken(run.space, int(run.ids[-1]))
            start = 0 if taken is None else int(np.searchsorted(run.ids, taken, side="right"))
        if (end := run.between(start, len(run.ids))).size >= least:
            free.append(end)
            run = run.between(0, start)
        rest.append(run)
    return free, rest
