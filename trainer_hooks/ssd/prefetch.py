"""Reads the rows of a coming batch on a thread of its own.

A prefetch takes no slot and creates no row, so it cannot change a result or overfill the cache.
"""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from ps_core.arrays import NO_IDS, Array, Ids, Mask
from trainer_hooks.ssd.shelf import opaque

Fetch = Callable[[int, Ids], tuple[Array, Mask]]
"""From a table's number and ascending ids to their records, and which of them were stored."""

_MAX_AHEAD = 4
_MAX_WRITES = 64


@dataclass(eq=False)
class _Stage:
    batch_ids: Ids
    ids: dict[int, Ids]
    fetched: Future[dict[int, tuple[Array, Mask]]]
    written: dict[int, list[Ids]] = field(default_factory=dict)
    """Ids stored since the read began, whose records it may have too early."""


class Prefetcher:
    """The cache's lock guards it. Only `fetch` runs on the other thread."""

    def __init__(self, fetch: Fetch) -> None:
        self._fetch = fetch
        self._stages: deque[_Stage] = deque()
        self._reader = ThreadPoolExecutor(1, "ps-prefetch")  # has no thread until it has work

    def start(self, batch_ids: Ids, missing: dict[int, Ids]) -> None:
        if len(self._stages) == _MAX_AHEAD:
            self._stages.popleft().fetched.cancel()
        fetched = self._reader.submit(lambda: {t: self._fetch(t, i) for t, i in missing.items()})
        self._stages.append(_Stage(batch_ids.copy(), missing, fetched))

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
        self.forget()
        self._reader.shutdown()

    def _fetch_staged(self, stage: _Stage, table: int, ids: Ids) -> tuple[Array, Mask]:
        staged = stage.ids.get(table)
        if staged is None:
            return self._fetch(table, ids)
        records, found = stage.fetched.result()[table]
        at = np.minimum(np.searchsorted(staged, ids), len(staged) - 1)
        late = staged[at] != ids
        if table in stage.written:
            late |= np.isin(ids, np.concatenate([NO_IDS, *stage.written[table]]))
        records, found = opaque(records)[at].view(records.dtype), found[at]
        if late.any():
            fresh, found[late] = self._fetch(table, ids[late])
            opaque(records)[late] = opaque(fresh)
        return records, found
