"""Putting the rows' text keys beside their ids, wherever rows are listed."""

from collections.abc import Iterable

import numpy as np

from ps_client.sources.source import Source
from ps_tools.analysis.summaries import Row


def add_keys(source: Source, table: str, rows: Iterable[Row]) -> None:
    """Give each row a "key" after its "id", if the table has keys. The rows change in place."""
    if not source.has_keys(table):
        return
    rows = list(rows)
    ids = np.array([row["id"] for row in rows if row["id"] is not None], np.int64)
    keys = dict(zip(ids.tolist(), source.key_reader(table).keys_of(ids), strict=True))
    for row in rows:
        named = {"id": row["id"], "key": row.get("key") or keys.get(row["id"])} | row
        row.clear()
        row.update(named)


def named(source: Source, table: str, ids: list[int]) -> list[str]:
    """Each id, followed by its text key if it has one."""
    rows = [{"id": row_id} for row_id in ids]
    add_keys(source, table, rows)
    return list(map(in_words, rows))


def in_words(row: Row) -> str:
    """Such as 7, or 7 'apple'."""
    return str(row["id"]) if row.get("key") is None else f"{row['id']} {row['key']!r}"
