"""What the trainers do, as a pure function, and so what every row must hold at every step.

Two ranks share the table "rows" by id, and the table "halves" by columns. A row's values spell out
its run, its id and the step that last changed it, so any row seen anywhere can be judged.
"""

import bisect
import random
from collections import defaultdict

import numpy as np

RANKS = 2
WIDTH = 8
"""Of a row in "rows", and of a rank's half of one in "halves"."""


def changes(run, rank, step):
    """By table: the ids that a step sets, and those that it then deletes."""
    rng = random.Random(f"{run} {rank} {step}")
    owned = range(-600 + rank, 600, RANKS)
    if step == 0:
        return {"rows": (rng.sample(owned, 300), []), "halves": (list(range(50)), [])}
    return {
        "rows": (rng.sample(owned, 30), rng.sample(owned, 8)),
        "halves": (rng.sample(range(50), 4), []),
    }


def values(run, ids, step):
    """A row for each id. `run` and `step` may be given for each, too."""
    run, step, ids = (each[:, None] for each in np.broadcast_arrays(run, step, ids))
    filling = run + step * np.arange(WIDTH - 3) + ids
    return np.hstack((run, step, ids, filling)).astype(np.float32)


class History:
    """One rank of one run."""

    def __init__(self, run, rank):
        self.run, self.rank = run, rank
        self._next = 0
        self._events = defaultdict(list)

    def _reach(self, step):
        for new in range(self._next, step + 1):
            for table, (written, deleted) in changes(self.run, self.rank, new).items():
                for row_id in {*written, *deleted}:
                    self._events[table, row_id].append((new, row_id not in deleted))
        self._next = max(self._next, step + 1)

    def versions(self, first, last):
        """For each (table, id), all that it was from step `first` to `last`. None is absent."""
        self._reach(last)
        found = {}
        for key, events in self._events.items():
            start = bisect.bisect_right(events, (first, True))
            stop = bisect.bisect_right(events, (last, True))
            window = (events[start - 1 : start] or [(0, False)]) + events[start:stop]
            found[key] = [(self.run, step) if present else None for step, present in window]
        return found

    def state(self, step):
        return {key: was[0] for key, was in self.versions(step, step).items() if was[0]}


def touched(run, first, last):
    """Each (table, id) that some rank sets or deletes from step `first` to `last`."""
    return {
        (table, row_id)
        for rank in range(RANKS)
        for step in range(first, last + 1)
        for table, (written, deleted) in changes(run, rank, step).items()
        for row_id in (*written, *deleted)
    }


def observe(table, ids, rows):
    """Rows as they were read, as {(rank, table, id): (run, step), or "torn"}."""
    ids, parts = np.array(ids, np.int64), rows.reshape(-1, WIDTH)
    ranks = ids % RANKS
    if table == "halves":
        ids, ranks = np.repeat(ids, RANKS), np.tile(range(RANKS), len(ids))
    runs, steps = np.nan_to_num(parts[:, :2]).T.astype(np.int64)
    whole = (parts == values(runs, ids, steps)).all(axis=1)
    found = zip(*(each.tolist() for each in (ranks, ids, runs, steps, whole)), strict=True)
    return {(rank, table, i): (run, step) if ok else "torn" for rank, i, run, step, ok in found}
