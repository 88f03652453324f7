"""How two stored states of a model differ, table by table and row by row."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from ps_client._transfer.contents import Meter
from ps_client._transfer.download import Stored
from ps_core import names
from ps_core.arrays import MAX_ID, Ids, is_among
from ps_core.batch import RowBatch
from ps_core.digest import row_hashes
from ps_core.schema import TableInfo

_EXAMPLES = 10


@dataclass
class Rows:
    count: int = 0
    first_ids: list[int] = field(default_factory=list)

    def note(self, ids: Ids) -> None:
        self.count += len(ids)
        self.first_ids += ids[: _EXAMPLES - len(self.first_ids)].tolist()


@dataclass
class TableDifference:
    table: str
    status: Literal["same", "changed", "added", "removed", "replaced"]
    """A table was replaced if its rows have another width or type."""
    added: Rows = field(default_factory=Rows)
    removed: Rows = field(default_factory=Rows)
    changed: Rows = field(default_factory=Rows)
    unchanged: int = 0
    largest_change: float = 0.0
    """Of any one value."""
    loading: bool = False


def differences(
    old: Stored, new: Stored, wanted: Collection[str], meter: Meter
) -> Iterator[TableDifference]:
    """Only the rows of tables whose digests differ are fetched. Steps are not compared."""
    before, after = old.tables(), new.tables()
    known = before | after
    chosen = {names.resolve(name, known, old.client.model) for name in wanted} or {
        name for name, table in known.items() if old.includes(table)
    }
    advance = meter("Comparing tables", len(chosen))
    for name in sorted(chosen):
        first, second = before.get(name), after.get(name)
        if first and second and (first.dim, first.dtype) == (second.dim, second.dtype):
            found = _compare(old, new, first, second)
        else:
            status = "replaced" if first and second else "removed" if first else "added"
            found = TableDifference(name, status)  # type: ignore[arg-type]
            found.removed.count = old.digest(name).count if first else 0
            found.added.count = new.digest(name).count if second else 0
        found.loading = bool(second and second.loading)
        yield found
        advance(1)


def _compare(old: Stored, new: Stored, first: TableInfo, second: TableInfo) -> TableDifference:
    name = first.name
    if (digest := old.digest(name)) == new.digest(name):
        return TableDifference(name, "same", unchanged=digest.count)
    found = TableDifference(name, "changed")
    for was, now in _side_by_side(
        (old.scan(name), new.scan(name)), (RowBatch.empty(first), RowBatch.empty(second))
    ):
        kept, known = is_among(was.ids, now.ids), is_among(now.ids, was.ids)
        found.removed.note(was.ids[~kept])
        found.added.note(now.ids[~known])
        was, now = was.take(kept), now.take(known)
        differs = row_hashes(was) != row_hashes(now)
        found.changed.note(was.ids[differs])
        found.unchanged += int((~differs).sum())
        with np.errstate(invalid="ignore", over="ignore"):
            gaps = np.abs(was.rows[differs].astype(float) - now.rows[differs].astype(float))
        found.largest_change = float(gaps.max(initial=found.largest_change))
    return found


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
