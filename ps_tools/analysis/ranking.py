"""The rows of a table that are extreme by norm, age or drift, or nearest to a given row."""

from collections.abc import Iterator
from enum import StrEnum

import numpy as np

from ps_client.sources.fleet import FleetSource
from ps_client.sources.source import Meter, metered
from ps_core.arrays import Array
from ps_core.batch import RowBatch
from ps_core.errors import ConflictError, InvalidInputError, NotFoundError
from ps_core.schema import TableInfo
from ps_tools.analysis.difference import comparable, stretches
from ps_tools.analysis.summaries import Extremes, Row, gaps, norms
from ps_tools.analysis.survey import ages, current_step


class Metric(StrEnum):
    COSINE = "cosine"
    DOT = "dot"
    L2 = "l2"


def _scan(source: FleetSource, table: TableInfo, meter: Meter) -> Iterator[RowBatch]:
    return metered(source.rows(table.name), meter("Reading rows", table.num_rows or 0))


def by_norm(source: FleetSource, table: TableInfo, best: Extremes, meter: Meter) -> list[Row]:
    for batch in _scan(source, table, meter):
        norm = norms(batch.rows)
        best.add(norm, batch, norm=norm)
    return best.rows()


def by_age(source: FleetSource, table: TableInfo, best: Extremes, meter: Meter) -> list[Row]:
    step = current_step(source, table)
    for batch in _scan(source, table, meter):
        age = ages(batch, step)
        best.add(age, batch, age=age, norm=norms(batch.rows))
    return best.rows()


def by_drift(
    old: FleetSource, new: FleetSource, table: TableInfo, best: Extremes, meter: Meter
) -> list[Row]:
    """Rank the rows that both states have, and whose values differ."""
    earlier = old.tables.get(table.name)
    if earlier is None:
        raise NotFoundError(
            f"snapshot {old.snapshot!r} has no table {table.name!r}; choose another with --since"
        )
    if not comparable(earlier, table):
        raise ConflictError(
            f"table {table.name!r} is {table.dim} x {table.dtype}, but in snapshot "
            f"{old.snapshot!r} {earlier.dim} x {earlier.dtype}; choose another with --since"
        )
    for stretch in stretches(old, new, earlier, table, meter("Reading rows", table.num_rows or 0)):
        stretch.offer_movers(best)
    return best.rows()


def nearest(
    source: FleetSource, table: TableInfo, row: RowBatch, metric: Metric, count: int, meter: Meter
) -> list[Row]:
    """An exact search. It leaves out `row` itself, and those whose metric is not finite."""
    query = row.rows[0].astype(float)
    (length,) = norms(row.rows)
    if not np.isfinite(length):
        raise InvalidInputError(f"row {row.ids[0]} holds NaN or infinity, so nothing is near it")
    if length == 0 and metric is Metric.COSINE:
        raise InvalidInputError(
            f"row {row.ids[0]} is all zeros, and has no cosine; use --metric l2"
        )

    def score(rows: Array, norm: Array) -> Array:
        if metric is Metric.L2:
            return norms(gaps(query, rows))
        with np.errstate(all="ignore"):
            dots: Array = rows @ query
            return dots if metric is Metric.DOT else np.clip(dots / norm / length, -1, 1)

    best = Extremes(count, lowest=metric is Metric.L2)
    for batch in _scan(source, table, meter):
        rows = batch.rows.astype(float)
        norm = norms(rows)
        scores = score(rows, norm)
        kept = np.isfinite(scores) & (batch.ids != row.ids[0])
        best.add(scores[kept], batch.take(kept), **{metric.value: scores[kept], "norm": norm[kept]})
    return best.rows()
