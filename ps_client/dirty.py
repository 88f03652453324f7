"""`DirtyIds`: the ids of rows that have changed and are yet to be sent."""

import numpy as np

from ps_core.arrays import NO_IDS, Ids, distinct

_MAX_CHUNKS = 1024
_SLACK = 4096


class DirtyIds:
    """A set that is cheap to add to. Its owner's lock guards it.

    Repeats are removed whenever it has doubled, at a constant cost an id. It never holds more than
    `limit` ids: once over half of that many are distinct, it may drop them all, which
    `take_overflow` tells. Without a limit, its owner keeps it within a bound.
    """

    def __init__(self, limit: int | None = None) -> None:
        self._limit = limit
        self._chunks: list[Ids] = []
        self._distinct = 0
        self._overflowed = False
        self.count = 0
        """An id may count more than once, until `compact`."""

    @property
    def nbytes(self) -> int:
        return 8 * self.count

    def add(self, ids: Ids) -> None:
        """Keeps the array, which must not change."""
        if not len(ids):
            return
        self._chunks.append(ids)
        self.count += len(ids)
        if self._limit is not None and self.count > self._limit:
            self.compact()
            if self.count > self._limit // 2:  # or every later call would have to compact
                self._overflowed = True  # first, in case of an interrupt
                self.take()
        elif self.count > 2 * self._distinct + _SLACK or len(self._chunks) > _MAX_CHUNKS:
            self.compact()

    def compact(self) -> None:
        self._chunks = [self.ids()]
        self.count = self._distinct = len(self._chunks[0])

    def ids(self) -> Ids:
        """Ascending and distinct."""
        ids = np.concatenate((NO_IDS, *self._chunks))
        return ids if (ids[1:] > ids[:-1]).all() else distinct(ids)  # as one call's often are

    def take(self) -> Ids:
        """Like `ids`, but leaves the set empty."""
        ids = self.ids()
        self._chunks, self.count, self._distinct = [], 0, 0
        return ids

    def take_overflow(self) -> bool:
        """Whether ids were dropped since the last call, so that the table needs a full send."""
        overflowed, self._overflowed = self._overflowed, False
        return overflowed
