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
    keys = _keys_by_id(source, table, (row["id"] for row in rows if row["id"] is not None))
    for row in rows:
        named = {"id": row["id"], "key": row.get("key") or keys.get(row["id"])} | row
        row.clear()
        row.update(named)


def named(source: Source, table: str, ids: list[int]) -> list[str]:
    keys = _keys_by_id(source, table, ids)
    return [in_words(row_id, keys.get(row_id)) for row_id in ids]


def _keys_by_id(source: Source, table: str, ids: Iterable[int]) -> dict[int, str]:
    """Of those ids that have one."""
    if not source.has_keys(table):
        return {}
    asked = np.fromiter(ids, np.int64)
    pairs = zip(asked.tolist(), source.key_reader(table).keys_of(asked), strict=True)
    return {id_: key for id_, key in pairs if key is not None}


def in_words(row_id: int, key: str | None) -> str:
    """Such as 7, or 7 'apple'."""
    return str(row_id) if key is None else f"{row_id} {key!r}"
