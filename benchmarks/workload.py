"""The reference workload: the ids that DLRM for Criteo touches in each step."""

import functools

import numpy as np

from ps_core.arrays import Array, Ids, distinct, last_of_each
from trainer_hooks.criteo import TABLE_ROWS

FULL_ROWS = list(TABLE_ROWS)
CAPPED_ROWS = [min(rows, 1_000_000) for rows in FULL_ROWS]
TABLES = [f"t_cat_{number}" for number in range(len(FULL_ROWS))]
DIM = 64
BATCH = 2048
CALL_ROWS = 50_000
"""How many rows one call writes while a table is filled."""

_ZIPF = 1.05
_PRIME = 2_654_435_761
_OFFSETS = 8191
"""Each call takes its values from one of this many offsets in a pool of random rows."""


def draw(step: int, rows: list[int] = FULL_ROWS) -> Ids:
    """A row of `BATCH` ids for each table: Zipf over its rows, scattered by a permutation."""
    sizes = np.array(rows)[:, None]
    uniform = np.random.default_rng(step).random((len(rows), BATCH))
    power = 1 - _ZIPF  # the inverse of the continuous distribution, rounded to ranks
    low, high = 0.5**power, (sizes + 0.5) ** power
    ranks = np.rint((low + uniform * (high - low)) ** (1 / power)).astype(np.int64)
    return ranks.clip(1, sizes) * _PRIME % sizes


def in_calls(ids: Ids) -> list[Ids]:
    return np.split(ids, range(CALL_ROWS, len(ids), CALL_ROWS))


class Writes:
    """Calls to a store: a table's number and distinct ids, with values that can be recomputed."""

    def __init__(self, calls: list[tuple[int, Ids]], dim: int = DIM) -> None:
        self.calls = calls
        self.dim = dim
        self.count = sum(len(ids) for _, ids in calls)
        longest = max(len(ids) for _, ids in calls)
        self._pool = np.random.default_rng(0).standard_normal((longest + _OFFSETS, dim), np.float32)

    @staticmethod
    def reference(count: int, dim: int = DIM, call_rows: int = BATCH) -> "Writes":
        calls, step = [], 0
        while count > 0:
            for table, drawn in enumerate(draw(step := step + 1)):
                ids = distinct(drawn)
                calls += [(table, ids[at : at + call_rows]) for at in range(0, len(ids), call_rows)]
                count -= len(ids)
        return Writes(calls, dim)

    @staticmethod
    def uniform(count: int) -> "Writes":
        """Calls of the reference workload's mean size, in which no id comes twice."""
        pieces = np.array_split(scattered(0, count), count // 700)
        return Writes([(number % len(TABLES), ids) for number, ids in enumerate(pieces)])

    def first(self, count: int) -> "Writes":
        calls = np.searchsorted(np.cumsum([len(ids) for _, ids in self.calls]), count) + 1
        return Writes(self.calls[:calls], self.dim)

    def values(self, call: int) -> Array:
        return self._pool[call % _OFFSETS :][: len(self.calls[call][1])]

    @functools.cached_property
    def sample(self) -> list[tuple[int, Ids, Array]]:
        """For each table, some of its ids and the values that they must end with."""
        sample = []
        for table in sorted({table for table, _ in self.calls}):
            mine = [(call, ids) for call, (number, ids) in enumerate(self.calls) if number == table]
            ids = np.concatenate([ids for _, ids in mine])
            places = np.concatenate([call % _OFFSETS + np.arange(len(ids)) for call, ids in mine])
            last = np.random.default_rng(table).permutation(last_of_each(ids))[:1000]
            sample.append((table, ids[last], self._pool[places[last]]))
        return sample


def scattered(start: int, stop: int) -> Ids:
    """Distinct ids that are spread evenly over 2^40."""
    return np.arange(start, stop) * 0x9E3779B97F % 2**40
