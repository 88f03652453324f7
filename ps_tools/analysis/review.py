"""All that a report says of each table, from one pass over its rows."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from ps_client.sources.fleet import FleetSource
from ps_client.sources.source import Meter
from ps_core.batch import RowBatch
from ps_core.schema import TableInfo
from ps_tools.analysis.concerns import Concern, Suspects
from ps_tools.analysis.difference import (
    Stretch,
    TableDifference,
    comparable,
    compare,
    lone_status,
    paired_tables,
    stretches,
)
from ps_tools.analysis.naming import add_keys, named
from ps_tools.analysis.projection import Projection, Sample
from ps_tools.analysis.summaries import Extremes, Lengths, Row, norms

_BINS = 36
_NAMED_ROWS = 10


@dataclass(frozen=True)
class Histogram:
    bins: list[tuple[float, float, int]]
    """Each bin's lower edge, upper edge and count."""
    zero: int
    non_finite: int
    min: float | None
    mean: float | None
    max: float | None

    @staticmethod
    def of(lengths: Lengths, *beside: Lengths) -> "Histogram":
        bins = lengths.histogram(_BINS, *beside)
        return Histogram(bins, lengths.zero, lengths.non_finite, **lengths.extremes())


@dataclass(frozen=True)
class TableReview:
    table: TableInfo
    difference: TableDifference
    change: float
    """The norm of the whole table's change, over that of the earlier table. A row that is absent
    counts as zeros, one that is not finite is left out, and a change from nothing is 1."""
    norm: Histogram
    norm_before: Histogram
    """It has the bins of `norm`."""
    drift: Histogram
    """The drifts of the rows that changed."""
    longest: list[Row]
    projection: Projection | None
    concerns: list[Concern]

    @property
    def rows(self) -> int:
        found = self.difference
        return found.unchanged + found.changed.count + found.added.count

    @property
    def spoiled(self) -> bool:
        """It has NaN or infinity where it had none. Some buffers always have."""
        return any(concern.kind == "non_finite" for concern in self.concerns)


def review(
    old: FleetSource | None, new: FleetSource, wanted: Collection[str], meter: Meter
) -> list[TableReview]:
    """The biggest changes first and then, as when there is no `old`, the biggest tables."""
    pairs = paired_tables(old or new, new, wanted)
    advance, advance_rows = meter("Reading tables", len(pairs)), meter("Reading rows", 0)
    found = []
    for first, second in pairs.values():
        found.append(_review(old, new, first if old else None, second, advance_rows))
        advance(1)
    return sorted(
        found,
        key=lambda each: (each.spoiled, each.change, each.difference.status != "same", each.rows),
        reverse=True,
    )


def _review(
    old: FleetSource | None,
    new: FleetSource,
    first: TableInfo | None,
    second: TableInfo | None,
    advance: Callable[[int], None],
) -> TableReview:
    table = second or first
    assert table
    tally = _Tally(table, new if second or not old else old, compared=old is not None)
    if old and first and second and comparable(first, second):
        parts = stretches(old, new, first, second, advance)
        difference = compare(table.name, map(tally.add, parts))
        return tally.review(difference, tally.change())
    parts = _alone(new, second, advance, added=old is not None) if second else iter(())
    difference = compare(table.name, map(tally.add, parts))
    if old:
        difference.status = lone_status(first, second)
        difference.removed.count = old.digest(table.name).count if first else 0
    return tally.review(difference, 1.0 if old else 0.0)


def _alone(
    source: FleetSource, table: TableInfo, advance: Callable[[int], None], *, added: bool
) -> Iterator[Stretch]:
    none = RowBatch.empty(table)
    for batch in source.rows(table.name):
        yield Stretch(none, batch if added else none, none if added else batch, none, none)
        advance(len(batch))


class _Tally:
    def __init__(self, table: TableInfo, source: FleetSource, *, compared: bool) -> None:
        """`source` has the table's keys, if any."""
        self._table, self._source, self._compared = table, source, compared
        self._suspects = Suspects(table, partial(named, source, table.name))
        self._norms, self._norms_before, self._drifts = Lengths(), Lengths(), Lengths()
        self._came_or_went = Lengths()
        self._longest, self._sample = Extremes(_NAMED_ROWS), Sample(table.dim)

    def add(self, stretch: Stretch) -> Stretch:
        now = (stretch.same, stretch.after, stretch.added)
        same, after, added = lengths = [norms(batch.rows) for batch in now]
        removed = norms(stretch.removed.rows)
        self._norms.note(np.concatenate((same, after, added)))
        self._norms_before.note(np.concatenate((same, norms(stretch.before.rows), removed)))
        self._drifts.note(stretch.drifts)
        self._came_or_went.note(np.concatenate((added, removed)))
        for batch, norm in zip(now, lengths, strict=True):
            self._longest.add(norm, batch, norm=norm)
        self._sample.add(stretch)
        self._suspects.add(stretch, compared=self._compared)
        return stretch

    def change(self) -> float:
        moved = self._drifts.squares + self._came_or_went.squares
        before = self._norms_before.squares
        return math.sqrt(moved / before) if 0 < before < math.inf else float(moved > 0)

    def review(self, difference: TableDifference, change: float) -> TableReview:
        difference.loading = self._table.loading
        before = self._norms_before if self._compared else Lengths()
        longest = self._longest.rows()
        add_keys(self._source, self._table.name, [*longest, *difference.movers])
        return TableReview(
            self._table,
            difference,
            change,
            Histogram.of(self._norms, self._norms_before),
            Histogram.of(self._norms_before, self._norms),
            Histogram.of(self._drifts),
            longest,
            self._sample.project(),
            list(self._suspects.concerns(difference, self._norms, before)),
        )
