"""`Outbox`: a bounded set of changed ids, for tables whose ids have no bound."""

import numpy as np

from ps_core.arrays import NO_IDS, Ids, distinct

_MAX_IDS = 1 << 22


class Outbox:
    """Changed ids of one table that a stream has yet to take. Its owner's lock guards it."""

    def __init__(self) -> None:
        self._pieces: list[Ids] = []
        self._count = 0
        self._overflowed = False

    @property
    def nbytes(self) -> int:
        return 8 * self._count

    def add(self, ids: Ids) -> None:
        if not len(ids):
            return
        self._pieces.append(ids)
        self._count += len(ids)
        if self._count > _MAX_IDS or len(self._pieces) > 4096:
            ids = self.take()
            if len(ids) > _MAX_IDS // 2:
                self._overflowed = True
            else:
                self.add(ids)

    def take(self) -> Ids:
        pieces, self._pieces, self._count = self._pieces, [], 0
        return distinct(np.concatenate([NO_IDS, *pieces]))

    def take_overflow(self) -> bool:
        """Whether ids were dropped since the last call, so that the table needs a full send."""
        overflowed, self._overflowed = self._overflowed, False
        return overflowed
