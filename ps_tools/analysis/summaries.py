"""Summaries of any number of rows, whose own size is fixed."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ps_core.arrays import Array
from ps_core.batch import RowBatch
from ps_core.schema import NO_RAW_ID

Row = dict[str, Any]
"""A row as JSON shows it: its id, step and any raw id, and what was measured of it."""

_BINS_PER_DOUBLING = 256


def norms(rows: Array) -> Array:
    """The L2 norm of each row, in float64."""
    with np.errstate(over="ignore", invalid="ignore"):
        wide = rows.astype(float, copy=False)
        return np.asarray(np.sqrt(np.einsum("ij,ij->i", wide, wide)))


def gaps(before: Array, after: Array) -> Array:
    """How each value has changed, in float64. A row's drift is the norm of that."""
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(np.subtract(after, before, dtype=float))


@dataclass
class Distribution:
    """Counts by bin, and the exact extremes and mean."""

    bins: Counter[int] = field(default_factory=Counter)
    low: float = math.inf
    high: float = -math.inf
    total: float = 0.0
    count: int = 0

    def add(self, values: Array, bins: Array) -> None:
        found, counts = np.unique(bins, return_counts=True)
        self.bins.update(dict(zip(found.tolist(), counts.tolist(), strict=True)))
        if len(values):
            self.low = min(self.low, values.min().item())
            self.high = max(self.high, values.max().item())
            self.total += float(values.sum(dtype=float))
            self.count += len(values)

    def merged(self, most: int, *beside: "Distribution") -> Iterator[tuple[int, int, int]]:
        """Merge the bins into at most `most` runs. Yields each run's start, end and count.

        The runs also span the distributions `beside` this one, so that they can be compared.
        """
        if used := [each for other in (self, *beside) for each in other.bins]:
            first, stop = min(used), max(used) + 1
            width = -(-(stop - first) // most)
            for start in range(first, stop, width):
                end = min(start + width, stop)
                yield start, end, sum(self.bins[each] for each in range(start, end))

    def extremes(self) -> dict[str, float | None]:
        found = (self.low, self.total / self.count, self.high) if self.count else [None] * 3
        return dict(zip(("min", "mean", "max"), found, strict=True))


@dataclass
class Lengths(Distribution):
    """Norms or drifts in logarithmic bins. Zeros, NaN and infinity are counted apart."""

    zero: int = 0
    non_finite: int = 0
    squares: float = 0.0

    def note(self, lengths: Array) -> None:
        finite = lengths[np.isfinite(lengths)]
        positive = finite[finite > 0]
        self.add(finite, np.floor(np.log2(positive) * _BINS_PER_DOUBLING).astype(int))
        self.zero += len(finite) - len(positive)
        self.non_finite += len(lengths) - len(finite)
        with np.errstate(over="ignore"):
            self.squares += float(finite @ finite)

    def reached_by(self, count: float) -> float:
        """Roughly the greatest length that over `count` rows reach, or 0 with fewer rows."""
        for each in sorted(self.bins, reverse=True):
            if (count := count - self.bins[each]) < 0:
                return float(2 ** ((each + 1) / _BINS_PER_DOUBLING))
        return 0.0

    def histogram(self, most: int, *beside: "Lengths") -> list[tuple[float, float, int]]:
        """Each bin's lower and upper edge, and its count."""
        return [
            (2 ** (start / _BINS_PER_DOUBLING), 2 ** (end / _BINS_PER_DOUBLING), count)
            for start, end, count in self.merged(most, *beside)
        ]


class Extremes:
    """The rows with the highest values, or the lowest. NaN is above all; the earlier wins a tie."""

    def __init__(self, count: int, *, lowest: bool = False) -> None:
        self._count, self._lowest = count, lowest
        self._keys: Array | None = None  # ascending, and the most extreme first
        self._columns: dict[str, Array] = {}

    def add(self, values: Array, batch: RowBatch, **measures: Array) -> None:
        """`measures` have an entry for each row, and are kept with it."""
        keys = np.where(np.isnan(values), np.inf, values) if values.dtype.kind == "f" else values
        keys = keys if self._lowest else -keys
        raw_ids = {} if batch.raw_ids is None else {"raw_id": batch.raw_ids}
        columns = {"id": batch.ids, **raw_ids, "step": batch.steps, **measures}
        if self._keys is not None:
            full = len(self._keys) == self._count
            rivals = keys < self._keys[-1] if full else slice(None)
            keys = np.concatenate((self._keys, keys[rivals]))
            columns = {k: np.concatenate((self._columns[k], v[rivals])) for k, v in columns.items()}
        best = np.argsort(keys, kind="stable")[: self._count]
        self._keys, self._columns = keys[best], {k: v[best] for k, v in columns.items()}

    def __len__(self) -> int:
        return 0 if self._keys is None else len(self._keys)

    def column(self, name: str) -> Array:
        return self._columns[name]

    def rows(self) -> list[Row]:
        """The most extreme first, with those of their measures that are single numbers."""
        columns = {name: each.tolist() for name, each in self._columns.items() if each.ndim == 1}
        if "raw_id" in columns:
            columns["raw_id"] = [None if each == NO_RAW_ID else each for each in columns["raw_id"]]
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
