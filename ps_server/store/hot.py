"""Rows in memory: an arena of records, indexed by id. The store's lock guards it."""

import numpy as np

from ps_core.arrays import NO_IDS, Ids
from ps_core.id_map import ABSENT, IdMap
from ps_server.store.records import Block

DELETED = -2
"""The offset of a row that was deleted, and must hide older copies."""


class HotRows:
    """Records are appended and never moved, so storing a batch is one copy.

    The index keeps each id's newest record, which is all that a write-back writes. The arena is
    used again and again, so its pages are faulted in once.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.arena = np.empty(capacity, np.uint8)
        self.index: dict[int, IdMap] = {}
        self.cost = 0
        """Of what it holds, index and catalog entries included."""
        self._used = 0

    def has_room(self, cost: int) -> bool:
        """An empty arena takes a commit of any size, so that a small cache refuses nothing."""
        return not self.cost or self.cost + cost <= self.capacity

    def add(self, blocks: list[Block], cost: int) -> None:
        if cost > len(self.arena):
            self.arena = np.empty(cost, np.uint8)
        self.cost += cost
        for block in blocks:
            if block.space not in self.index:
                self.index[block.space] = IdMap()
            index = self.index[block.space]
            if len(block.ids):
                start, self._used = self._used, self._used + block.records.nbytes
                self.arena[start : self._used] = block.records.reshape(-1)
                index.put(block.ids, np.arange(start, self._used, block.records.shape[1]))
            if len(block.deleted):
                index.put(block.deleted, np.full(len(block.deleted), DELETED))

    def forget(self, blocks: list[Block]) -> None:
        for block in blocks:
            if index := self.index.get(block.space):
                index.remove(block.ids)
                index.remove(block.deleted)

    def offsets(self, space: int, ids: Ids) -> Ids:
        """Where each id's record starts in the arena, or ABSENT or DELETED."""
        index = self.index.get(space)
        return index.get(ids) if index else np.full(len(ids), ABSENT)

    def between(self, space: int, first: int, last: int) -> tuple[Ids, Ids]:
        """Ids and offsets, in no order."""
        if space not in self.index:
            return NO_IDS, NO_IDS
        return self.index[space].between(first, last)

    def clear(self) -> None:
        self.index = {}
        self.cost = self._used = 0
        if len(self.arena) > self.capacity:
            self.arena = np.empty(self.capacity, np.uint8)
