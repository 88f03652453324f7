"""What somebody should know of a table before promoting it, and the rows that are the cause."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from ps_core.arrays import Array, Mask
from ps_core.schema import TableInfo
from ps_tools.analysis.difference import CountedRows, Stretch, TableDifference
from ps_tools.analysis.summaries import Extremes, Lengths, Row, norms

_NAMED_ROWS = 10
_NAMED_IN_TEXT = 3
_ROW_GROWTH = 100
_TABLE_GROWTH = {"embedding": 10, "parameter": 100, "pool": 100}
"""Growth of the highest norm that warns. Dense tensors start near zero; buffers may be counters."""
_RARE_ROWS, _RARE_SHARE = 10, 0.001
"""A norm is rare if at most 10 rows, or 0.1% of them if that is more, had reached it."""


@dataclass(frozen=True)
class Concern:
    kind: str
    text: str
    """A sentence or, for a concern about a table, the words that follow the table's name."""
    ids: list[int] = field(default_factory=list)
    """The ids of the first or the worst rows concerned."""


class Suspects:
    """Notes, stretch by stretch, the rows that a concern may come to name."""

    def __init__(self, table: TableInfo, name_rows: Callable[[list[int]], list[str]]) -> None:
        """`name_rows` spells ids, with their keys if they have any."""
        self._table, self._name_rows = table, name_rows
        self._spoiled, self._zeroed, self._zero = CountedRows(), CountedRows(), CountedRows()
        self._longest, self._grown, self._fresh = (Extremes(_NAMED_ROWS) for _ in range(3))

    def add(self, stretch: Stretch, *, compared: bool) -> None:
        """If the table is not compared with anything, all its rows count as new."""
        new = stretch.added if compared else stretch.same
        before, after = stretch.before, stretch.after
        spoiled = after.ids[_is_spoiled(after.rows, before.rows)], new.ids[self._is_bad(new.rows)]
        self._spoiled.note(np.sort(np.concatenate(spoiled)))
        norm, was = norms(after.rows), norms(before.rows)
        self._zeroed.note(after.ids[(norm == 0) & (was > 0)])
        for batch, now, then in ((after, norm, was), (new, norms(new.rows), np.zeros(len(new)))):
            self._zero.note(batch.ids[now == 0])
            finite = np.isfinite(now)
            for extremes, chosen in (
                (self._longest, finite),
                (self._grown, finite & (then > 0) & (now / _ROW_GROWTH >= then)),
                (self._fresh, finite & (then == 0)),
            ):
                extremes.add(now[chosen], batch.take(chosen), norm=now[chosen], was=then[chosen])

    def concerns(self, found: TableDifference, now: Lengths, before: Lengths) -> Iterator[Concern]:
        """`now` and `before` have the norms of all the table's rows."""
        if self._spoiled.count:
            yield self._about("non_finite", "has new NaN or infinity in", self._spoiled)
        if grown := self._grown_rows(before):
            names = self._name_rows([row["id"] for row in grown[:_NAMED_IN_TEXT]])
            named = ", ".join(map(_growth, names, grown))
            more = " and more" * (len(grown) > _NAMED_IN_TEXT)
            text = f"has rows whose norm has jumped: {named}{more}"
            yield Concern("grown", text, [row["id"] for row in grown])
        nonzero_before = before.count - before.zero
        is_new_embedding = not before.count and self._table.kind == "embedding"
        if now.zero and now.zero == now.count and (nonzero_before or is_new_embedding):
            rows = CountedRows(now.zero, self._zeroed.first_ids or self._zero.first_ids)
            yield self._about("zeroed", "is all zeros, in", rows)
        elif 2 * self._zeroed.count > nonzero_before:
            yield self._about("zeroed", "has had most of its values set to zero, in", self._zeroed)
        if found.status == "removed":
            yield Concern("removed", "is gone")
        elif found.status == "replaced":
            yield Concern("replaced", "has rows of another width or type than before")
        elif found.removed.count > found.unchanged + found.changed.count:
            yield self._about("rows_lost", "has lost most of the rows that it had:", found.removed)
        if self._table.loading:
            yield Concern("loading", "is still loading, so rows may be missing")

    def _about(self, kind: str, words: str, rows: CountedRows) -> Concern:
        named = ", ".join(self._name_rows(rows.first_ids[:_NAMED_IN_TEXT]))
        several, more = "s" * (rows.count > 1), " and more" * (rows.count > _NAMED_IN_TEXT)
        text = f"{words} {rows.count:,} row{several} (id{several} {named}{more})"
        return Concern(kind, text, rows.first_ids)

    def _is_bad(self, rows: Array) -> Mask:
        """In a buffer such as a mask, infinity may be meant."""
        bad = np.isnan(rows) if self._table.kind == "buffer" else ~np.isfinite(rows)
        return np.asarray(bad.any(axis=1))

    def _grown_rows(self, before: Lengths) -> list[Row]:
        """Rows whose norm has jumped, longest first. Growing to a usual norm does not count."""
        nonzero = before.count - before.zero
        if not nonzero or self._table.kind not in _TABLE_GROWTH:
            return []
        highest = before.high * _TABLE_GROWTH[self._table.kind]
        rows = [row for row in self._longest.rows() if row["norm"] >= highest]
        if self._table.kind == "embedding":
            rare = before.reached_by(min(max(_RARE_ROWS, _RARE_SHARE * nonzero), nonzero // 2))
            rows += [row for row in self._grown.rows() if row["norm"] > rare]
            rows += [row for row in self._fresh.rows() if row["norm"] >= _ROW_GROWTH * rare]
        distinct = {row["id"]: row for row in rows}.values()
        return sorted(distinct, key=lambda row: -row["norm"])[:_NAMED_ROWS]


def _is_spoiled(after: Array, before: Array) -> Mask:
    """Which rows have a newly non-finite value. A mask's row may always have held infinity."""
    lost = (np.isfinite(before) & ~np.isfinite(after)) | (~np.isnan(before) & np.isnan(after))
    return np.asarray(lost.any(axis=1))


def _growth(name: str, row: Row) -> str:
    start = f"from {row['was']:.4g} to" if row["was"] else "new at"
    return f"id {name} ({start} {row['norm']:.4g})"
