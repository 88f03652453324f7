"""Does a coming batch's disk work ahead: reads its rows, and stores those that it will evict.

A prefetch takes no slot and creates no row, so it cannot change a result or overfill the cache.
"""

import logging
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ps_core.arrays import Array, Ids, Mask, is_among
from trainer_hooks.ssd.keyspace import opaque

Fetch = Callable[[int, Ids], tuple[Array, Mask]]
"""From a table's number and ascending ids to their records, and which of them were stored."""

_log = logging.getLogger(__name__)

_MAX_AHEAD = 4
_MAX_WRITES = 64


@dataclass(eq=False)
class _Stage:
    batch_ids: Ids
    ids: dict[int, Ids]
    fetched: Future[dict[int, tuple[Array, Mask]]]
    written: dict[int, list[Ids]] = field(default_factory=dict)
    """Ascending runs of ids that were stored after the read began, so it may have stale rows."""


class Prefetcher:
    """The cache's lock guards it. `fetch` and `make_room` each run on a thread of their own.

    `make_room` is told how many slots each table will need. It takes the lock, under which a lookup
    may wait for `fetch`, so the two cannot share a thread.
    """

    def __init__(self, fetch: Fetch, make_room: Callable[[dict[int, int]], None]) -> None:
        self._fetch, self._make_room = fetch, make_room
        self._stages: deque[_Stage] = deque()
        self._reader = ThreadPoolExecutor(1, "ps-prefetch")  # has no thread until it has work
        self._writer = ThreadPoolExecutor(1, "ps-make-room")
        self._making_room: Future[None] | None = None

    def start(self, batch_ids: Ids, missing: dict[int, Ids]) -> None:
        """Start reading the `missing` ids. The caller must not change either argument later."""
        if len(self._stages) == _MAX_AHEAD:
            self._stages.popleft().fetched.cancel()
        fetched = self._reader.submit(lambda: {t: self._fetch(t, i) for t, i in missing.items()})
        self._stages.append(_Stage(batch_ids, missing, fetched))
        needed: Counter[int] = Counter()
        for stage in self._stages:
            needed.update({table: len(ids) for table, ids in stage.ids.items()})
        if self._making_room is None or self._making_room.done():
            self._making_room = self._writer.submit(self._make_room_after, fetched, needed)

    def claim(self, batch_ids: Ids) -> Fetch:
        """How to fetch this batch's misses: from its prefetch, if it had one."""
        for stage in self._stages:
            if np.array_equal(stage.batch_ids, batch_ids):
                self._stages.remove(stage)
                return lambda table, ids: self._fetch_staged(stage, table, ids)
        return self._fetch

    def note_written(self, table: int, ids: Ids) -> None:
        for stage in list(self._stages):
            written = stage.written.setdefault(table, [])
            written.append(ids)
            if len(written) > _MAX_WRITES:  # its batch is not coming
                self._stages.remove(stage)

    def forget(self) -> None:
        while self._stages:
            self._stages.pop().fetched.cancel()

    def close(self) -> None:
        """Call it without the lock."""
        self._writer.shutdown()
        self.forget()
        self._reader.shutdown()

    def _make_room_after(self, fetched: Future[Any], needed: dict[int, int]) -> None:
        """If this fails, the rows stay dirty: the lookup that evicts them retries, or raises."""
        wait([fetched])  # side by side, the two would take the GIL and a core from training
        try:
            self._make_room(needed)
        except Exception as error:
            _log.warning("could not store rows ahead of their eviction: %s", error)

    def _fetch_staged(self, stage: _Stage, table: int, ids: Ids) -> tuple[Array, Mask]:
        staged = stage.ids.get(table)
        if staged is None:
            return self._fetch(table, ids)
        records, found = stage.fetched.result()[table]
        at = np.minimum(staged.searchsorted(ids), len(staged) - 1)
        late = staged[at] != ids
        if len(ids) < len(staged) or late.any():  # another lookup has come in between
            records, found = opaque(records)[at].view(records.dtype), found[at]
        for written in stage.written.get(table, ()):
            late |= is_among(ids, written)
        if late.any():
            fresh, found[late] = self._fetch(table, ids[late])
            opaque(records)[late] = opaque(fresh)
        return records, found
