"""Compares a rank's parts with the server's tables, by digests."""

import time
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np

from ps_client import Client, RowBatch, RowSource
from ps_client.compare import differing_ids
from ps_core.arrays import NO_IDS, Ids, distinct
from ps_core.errors import NotReadyError
from ps_core.schema import TableSchema

NAMED_IDS = 1 << 20
"""The most ids that a result lists for one table."""

_Source = TypeVar("_Source", bound=RowSource)


@dataclass
class Verification:
    """How the server differs from this rank's parts of the tables."""

    differing: dict[str, Ids] = field(default_factory=dict)
    """By table, the ids of rows that differ, are missing or should not be there."""
    count: int = 0
    """How many such rows there are, which may be more than are listed."""
    unmatched: list[str] = field(default_factory=list)
    """Tables that the server lacks, or has in another shape."""
    repaired: dict[str, Ids] = field(default_factory=dict)
    """What differed before a repair. The other fields describe the state after it."""

    @property
    def ok(self) -> bool:
        return not self.count and not self.unmatched

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        lines = [f"{table}: missing, or of another shape" for table in self.unmatched]
        for table, ids in self.differing.items():
            more = ", ..." * (len(ids) > 8)
            lines.append(f"{table}: rows {', '.join(map(str, ids[:8]))}{more} differ")
        return "\n".join(lines) or "the server equals the trainer"


def compare(
    found: Verification, client: Client, parts: Iterable[_Source]
) -> Iterator[tuple[_Source, Ids]]:
    """Record the differences in `found`, and give them out piece by piece."""
    stored = {table.name: table for table in client.tables()}
    for part in parts:
        name = part.schema.name
        if name not in stored or not same_shape(part.schema, stored[name]):
            if name not in found.unmatched:
                found.unmatched.append(name)
            continue
        for ids in differing_ids(client, part, state=bool(part.schema.state)):
            if len(ids):
                found.count += len(ids)
                listed = np.concatenate((found.differing.get(name, NO_IDS), ids))
                found.differing[name] = distinct(listed)[:NAMED_IDS]
                yield part, ids


def await_loads(client: Client, run: str, tables: Collection[str], timeout: float) -> None:
    """Wait until none of these tables is loading, for as long as any rank of the run advances."""

    def sequences() -> list[int]:
        writers = (writer for shard in client.stats() for writer in shard["writers"])
        return sorted(writer["sequence"] for writer in writers if writer["run"] == run)

    seen, deadline = None, time.monotonic() + timeout
    while loading := [
        each.name for each in client.tables() if each.loading and each.name in tables
    ]:
        if seen is None or time.monotonic() > deadline:
            before, seen = seen, sequences()
            if seen == before:
                raise NotReadyError(
                    f"table {loading[0]!r} is still loading, and no rank has sent anything for "
                    f"{timeout:g} s; check that every rank has trained or flushed"
                )
            deadline = time.monotonic() + timeout
        time.sleep(0.05)


class Stretch:
    """A source's rows between two ids, so that checking a repair need not cover the table."""

    def __init__(self, source: RowSource, first: int, last: int) -> None:
        self.schema, self.columns = source.schema, source.columns
        self.id_range = replace(source.id_range, first=first, last=last)
        self._source = source

    def ids_from(self, first: int, limit: int) -> Ids:
        ids = self._source.ids_from(max(first, self.id_range.first), limit)
        return ids[ids <= self.id_range.last]

    def read(self, ids: Ids) -> RowBatch:
        return self._source.read(ids)


def same_shape(mine: TableSchema, stored: TableSchema) -> bool:
    return all(
        getattr(mine, name) == getattr(stored, name)
        for name in ("dim", "dtype", "num_rows", "shape", "raw_ids")
    )
