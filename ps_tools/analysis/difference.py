"""How two stored states of a model differ, table by table and row by row."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np

from ps_client.sources.fleet import FleetSource
from ps_client.sources.source import Meter
from ps_core import names
from ps_core.arrays import MAX_ID, Array, Ids, is_among
from ps_core.batch import RowBatch
from ps_core.digest import row_hashes
from ps_core.schema import TableInfo
from ps_tools.analysis.summaries import Extremes, Row, gaps, norms

Status = Literal["same", "changed", "added", "removed", "replaced"]
"""A table was replaced if its rows have another width or type."""

_EXAMPLES = 10


@dataclass(frozen=True)
class Stretch:
    """The rows of one range of ids, by what has become of them."""

    removed: RowBatch
    added: RowBatch
    same: RowBatch
    before: RowBatch
    after: RowBatch
    """The rows that changed. `before` has the same ids."""

    @cached_property
    def gaps(self) -> Array:
        return gaps(self.before.rows, self.after.rows)

    @cached_property
    def drifts(self) -> Array:
        return norms(self.gaps)

    def __len__(self) -> int:
        return sum(map(len, (self.removed, self.added, self.same, self.after)))

    def offer_movers(self, movers: Extremes) -> None:
        """A row of which only the optimizer state or the raw id has changed is no mover."""
        moved = self.drifts != 0
        drifts, after, before = self.drifts[moved], self.after.take(moved), self.before.rows[moved]
        movers.add(drifts, after, drift=drifts, norm_before=norms(before), norm=norms(after.rows))


@dataclass
class CountedRows:
    count: int = 0
    first_ids: list[int] = field(default_factory=list)

    def note(self, ids: Ids) -> None:
        self.count += len(ids)
        self.first_ids += ids[: _EXAMPLES - len(self.first_ids)].tolist()


@dataclass
class TableDifference:
    table: str
    status: Status
    added: CountedRows = field(default_factory=CountedRows)
    removed: CountedRows = field(default_factory=CountedRows)
    changed: CountedRows = field(default_factory=CountedRows)
    unchanged: int = 0
    largest_change: float = 0.0
    """The largest absolute change of any single value."""
    loading: bool = False
    movers: list[Row] = field(default_factory=list)
    """The rows that drifted furthest."""


def differences(
    old: FleetSource, new: FleetSource, wanted: Collection[str], meter: Meter
) -> Iterator[TableDifference]:
    """Only the rows of tables whose digests differ are fetched. Steps are not compared."""
    pairs = paired_tables(old, new, wanted)
    advance, advance_rows = meter("Comparing tables", len(pairs)), meter("Comparing rows", 0)
    for name, (first, second) in pairs.items():
        if not (first and second and comparable(first, second)):
            found = TableDifference(name, lone_status(first, second))
            found.removed.count = old.digest(name).count if first else 0
            found.added.count = new.digest(name).count if second else 0
        elif (digest := old.digest(name)) == new.digest(name):
            found = TableDifference(name, "same", unchanged=digest.count)
        else:
            found = compare(name, stretches(old, new, first, second, advance_rows))
        found.loading = bool(second and second.loading)
        yield found
        advance(1)


def paired_tables(
    old: FleetSource, new: FleetSource, wanted: Collection[str]
) -> dict[str, tuple[TableInfo | None, TableInfo | None]]:
    """The wanted tables, or all, in order of name, as each state has them."""
    before, after = old.tables, new.tables
    known = {**before, **after}
    chosen = {names.resolve(name, known, old.model) for name in wanted} or {
        name for name, table in known.items() if old.includes(table)
    }
    return {name: (before.get(name), after.get(name)) for name in sorted(chosen)}


def comparable(first: TableInfo, second: TableInfo) -> bool:
    return (first.dim, first.dtype) == (second.dim, second.dtype)


def lone_status(first: TableInfo | None, second: TableInfo | None) -> Status:
    """The status of a table whose rows cannot be compared."""
    return "replaced" if first and second else "removed" if first else "added"


def compare(table: str, parts: Iterator[Stretch]) -> TableDifference:
    found, movers = TableDifference(table, "same"), Extremes(_EXAMPLES)
    for stretch in parts:
        found.removed.note(stretch.removed.ids)
        found.added.note(stretch.added.ids)
        found.changed.note(stretch.after.ids)
        found.unchanged += len(stretch.same)
        found.largest_change = float(np.abs(stretch.gaps).max(initial=found.largest_change))
        stretch.offer_movers(movers)
        if len(stretch.same) < len(stretch):
            found.status = "changed"
    found.movers = movers.rows()
    return found


def stretches(
    old: FleetSource,
    new: FleetSource,
    first: TableInfo,
    second: TableInfo,
    advance: Callable[[int], None],
) -> Iterator[Stretch]:
    """Read a comparable table from both states, side by side."""
    scans = (old.rows(first.name), new.rows(second.name))
    empty = (RowBatch.empty(first), RowBatch.empty(second))
    for was, now in _side_by_side(scans, empty):
        kept, known = is_among(was.ids, now.ids), is_among(now.ids, was.ids)
        before, after = was.take(kept), now.take(known)
        differs = row_hashes(before) != row_hashes(after)
        yield Stretch(
            removed=was.take(~kept),
            added=now.take(~known),
            same=after.take(~differs),
            before=before.take(differs),
            after=after.take(differs),
        )
        advance(len(now))


def _side_by_side(
    scans: tuple[Iterator[RowBatch], ...], empty: tuple[RowBatch, ...]
) -> Iterator[list[RowBatch]]:
    """Cut ascending scans into pieces that cover the same range of ids."""
    held = list(empty)
    while True:
        held = [rest if len(rest) else next(s, rest) for rest, s in zip(held, scans, strict=True)]
        if not any(map(len, held)):
            return
        bound = min(batch.ids[-1] if len(batch) else MAX_ID for batch in held)
        cuts = [int(np.searchsorted(batch.ids, bound, side="right")) for batch in held]
        yield [batch.take(slice(cut)) for batch, cut in zip(held, cuts, strict=True)]
        held = [batch.take(slice(cut, None)) for batch, cut in zip(held, cuts, strict=True)]
