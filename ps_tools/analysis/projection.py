"""A sample of a table's rows, laid out along its first two principal components."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from ps_core.arrays import Array, mix
from ps_tools.analysis.difference import Stretch
from ps_tools.analysis.summaries import Extremes, norms

Fate = Literal["same", "changed", "added"]

_FATES: tuple[Fate, ...] = ("same", "changed", "added")
_SAMPLE_ROWS = 500
_SAMPLE_VALUES = 1 << 18
_FEWEST_ROWS = 3
_TRAILS = 5
_OUTLIER_NORM = 10
"""Times the median norm."""


@dataclass(frozen=True)
class Projection:
    """Points are pairs of coordinates, in the units of the rows' values."""

    points: dict[Fate, Array]
    trails: dict[int, Array]
    """By id, where the rows that drifted furthest were, and where they are."""
    reach: float
    """How far from the origin, along either axis, all but the outliers lie."""
    explained: float
    """The share of the sample's variance that the plane shows."""


class Sample:
    """The rows whose ids hash lowest: a fair sample, and the same one in every report."""

    def __init__(self, dim: int) -> None:
        self._dim = dim
        self._rows = Extremes(min(_SAMPLE_ROWS, _SAMPLE_VALUES // dim), lowest=True)
        self._movers = Extremes(_TRAILS)

    def add(self, stretch: Stretch) -> None:
        for fate, batch in enumerate((stretch.same, stretch.after, stretch.added)):
            fates = np.full(len(batch), fate)
            self._rows.add(mix(batch.ids.view(np.uint64)), batch, rows=batch.rows, fate=fates)
        moved = np.isfinite(stretch.drifts) & (stretch.drifts > 0)
        before, after = stretch.before.take(moved), stretch.after.take(moved)
        self._movers.add(stretch.drifts[moved], after, before=before.rows, after=after.rows)

    def project(self) -> Projection | None:
        """None if there is nothing to see."""
        if self._dim < 2 or len(self._rows) < _FEWEST_ROWS:
            return None
        lengths = norms(self._rows.column("rows"))
        finite = np.isfinite(lengths)
        rows, fates = self._rows.column("rows")[finite].astype(float), self._rows.column("fate")
        lengths = lengths[finite]
        if not lengths.any():
            return None
        # One row that has blown up would claim an axis, and squeeze the others into a dot.
        usual = rows[lengths / _OUTLIER_NORM <= np.median(lengths[lengths > 0])]
        _, spreads, axes = np.linalg.svd(usual - usual.mean(axis=0), full_matrices=False)
        if len(usual) < _FEWEST_ROWS or not spreads[0]:
            return None

        low, high = np.quantile(usual @ axes[:2].T, (0.005, 0.995), axis=0)

        def place(rows: Array) -> Array:
            return np.asarray(rows.astype(float) @ axes[:2].T - (low + high) / 2)

        ends = np.stack([place(self._movers.column(end)) for end in ("before", "after")], axis=1)
        variances = (spreads / spreads[0]) ** 2
        return Projection(
            {fate: place(rows[fates[finite] == index]) for index, fate in enumerate(_FATES)},
            dict(zip(self._movers.column("id").tolist(), ends, strict=True)),
            float((high - low).max() / 2 or spreads[0]),
            float(variances[:2].sum() / variances.sum()),
        )
