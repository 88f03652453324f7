"""The norms and ages of one table's rows."""

from typing import Any

import numpy as np

from ps_client.sources.fleet import FleetSource
from ps_core.arrays import Ids
from ps_core.batch import RowBatch
from ps_core.schema import TableInfo
from ps_tools.analysis.summaries import Distribution, Extremes, Lengths, norms

_BINS = 12
_NAMED_ROWS = 5
_POWERS_OF_TWO = 1 << np.arange(63)


def current_step(source: FleetSource, table: TableInfo) -> int:
    """The step that the run has delivered or, if it has reported none, the newest row's step."""
    if table.progress.step is not None:
        return table.progress.step
    batches = source.rows(table.name, columns=(0, 1))
    return max((int(batch.steps.max()) for batch in batches), default=0)


def ages(batch: RowBatch, step: int) -> Ids:
    return np.maximum(step - batch.steps, 0)  # rows may be ahead of the slowest rank


class Survey:
    def __init__(self, step: int) -> None:
        self.step = step
        self.rows = 0
        self.norms, self._ages = Lengths(), Distribution()
        self._longest, self._shortest = Extremes(_NAMED_ROWS), Extremes(_NAMED_ROWS, lowest=True)
        self._oldest, self.non_finite = Extremes(_NAMED_ROWS), Extremes(_NAMED_ROWS)

    def add(self, batch: RowBatch) -> None:
        norm, age = norms(batch.rows), ages(batch, self.step)
        self.rows += len(batch)
        self.norms.note(norm)
        self._ages.add(age, np.searchsorted(_POWERS_OF_TWO, age, side="right"))
        self._oldest.add(age, batch, age=age)
        if not (finite := np.isfinite(norm)).all():
            self.non_finite.add(norm[~finite], batch.take(~finite), norm=norm[~finite])
            batch, norm = batch.take(finite), norm[finite]
        self._longest.add(norm, batch, norm=norm)
        self._shortest.add(norm, batch, norm=norm)

    def norm_summary(self) -> dict[str, Any]:
        zeros = [(0.0, 0.0, self.norms.zero)] * bool(self.norms.zero)
        return {
            **_summary(self.norms, zeros + self.norms.histogram(_BINS)),
            "highest": self._longest.rows(),
            "lowest": self._shortest.rows(),
            "non_finite": self.non_finite.rows(),
        }

    def age_summary(self) -> dict[str, Any]:
        # Bin b holds the ages of b bits.
        bins = [(1 << a >> 1, (1 << b >> 1) - 1, n) for a, b, n in self._ages.merged(_BINS)]
        return {**_summary(self._ages, bins), "highest": self._oldest.rows()}


def _summary(values: Distribution, bins: list[tuple[Any, Any, int]]) -> dict[str, Any]:
    histogram = [{"from": low, "to": high, "rows": count} for low, high, count in bins]
    return {**values.extremes(), "histogram": histogram}
