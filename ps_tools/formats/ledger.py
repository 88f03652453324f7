"""The checks that need all of a file's ids or keys at once. SQLite sorts them on disk."""

import sqlite3
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial

import numpy as np

from ps_core import key_tables
from ps_core.arrays import Ids
from ps_core.batch import RowBatch
from ps_core.errors import InvalidInputError, PSError
from ps_core.schema import TableSchema

_BATCH_ROWS = 1 << 14

Keys = Iterable[tuple[Ids, list[str]]]
"""Batches of ids, each with its key."""


class KeyLedger:
    """The keys of one table. It refuses two keys for one row, and one key for two rows."""

    def __init__(self, table: str, keys: Keys) -> None:
        self._table, self._database = table, _scratch()
        weakref.finalize(self, self._database.close)
        with _reporting_full_disk():
            self._database.execute("CREATE TABLE keys (id, hash, key)")
            self._database.execute("CREATE TABLE pieces (slot, id, piece)")
            for ids, texts in keys:
                self._add(ids, key_tables.encode(texts))
            self._check()

    def tables(self) -> list[tuple[TableSchema, int, Callable[[], Iterator[RowBatch]]]]:
        """The schema, count and batches of each companion table."""
        by_id, by_hash = key_tables.schemas_for(self._table)
        with _reporting_full_disk():
            (ids,) = self._database.execute("SELECT count(DISTINCT id) FROM keys").fetchone()
            (slots,) = self._database.execute("SELECT count(DISTINCT slot) FROM pieces").fetchone()
        return [
            (by_id, ids, partial(self._batches, by_id, "id, hash FROM keys")),
            (by_hash, slots, partial(self._batches, by_hash, "slot, piece FROM pieces")),
        ]

    def _add(self, ids: Ids, keys: list[bytes]) -> None:
        hashes = map(bytes, key_tables.hashes(keys).view("V8"))
        rows = zip(ids.tolist(), hashes, keys, strict=True)
        self._database.executemany("INSERT INTO keys VALUES (?, ?, ?)", rows)
        slots, owners, pieces = key_tables.pieces(ids, keys)
        values = pieces.view(f"V{pieces.itemsize}").tolist()
        rows = zip(slots.tolist(), ids[owners].tolist(), values, strict=True)
        self._database.executemany("INSERT INTO pieces VALUES (?, ?, ?)", rows)

    def _check(self) -> None:
        def clash(table: str, group: str, value: str, shown: str) -> tuple[object, ...] | None:
            found: tuple[object, ...] | None = self._database.execute(
                f"SELECT {group}, min({shown}), max({shown}) FROM {table} GROUP BY {group} "
                f"HAVING min({value}) < max({value}) LIMIT 1"
            ).fetchone()
            return found

        if shared := clash("keys", "id", "key", "CAST(key AS TEXT)"):
            raise InvalidInputError(
                f"the keys {shared[1]!r} and {shared[2]!r} would share the row with id {shared[0]} "
                f"of table {self._table!r}; give them different ids, or leave one out"
            )
        if twice := clash("pieces", "slot", "piece", "id"):
            query = "SELECT DISTINCT CAST(key AS TEXT) FROM keys WHERE id IN (?, ?)"
            keys = [key for (key,) in self._database.execute(query, twice[1:])]
            raise InvalidInputError(
                f"the key {keys[0]!r} names two rows of table {self._table!r}, with the ids "
                f"{twice[1]} and {twice[2]}; leave one of them out"
                if len(keys) == 1
                else f"the keys {keys[0]!r} and {keys[1]!r} have the same hash; change one"
            )

    def _batches(self, schema: TableSchema, columns: str) -> Iterator[RowBatch]:
        query = f"SELECT {columns} GROUP BY 1 ORDER BY 1"
        with _reporting_full_disk():
            cursor = self._database.execute(query)
            while rows := cursor.fetchmany(_BATCH_ROWS):
                ids, values = zip(*rows, strict=True)
                matrix = np.frombuffer(b"".join(values), schema.dtype).reshape(-1, schema.dim)
                yield RowBatch(np.array(ids, np.int64), matrix, np.zeros(len(ids), np.int64))


def repeated_id(batches: Iterable[Ids]) -> int | None:
    """Some id that comes twice, if any does."""
    with _reporting_full_disk(), closing(_scratch()) as database:
        database.execute("CREATE TABLE ids (id)")
        for ids in batches:
            database.executemany("INSERT INTO ids VALUES (?)", zip(ids.tolist()))
        found = database.execute("SELECT id FROM ids GROUP BY id HAVING count(*) > 1").fetchone()
    return found and int(found[0])


def _scratch() -> sqlite3.Connection:
    """A database without a name lives in a temporary file, which goes when it is closed."""
    return sqlite3.connect("", check_same_thread=False)


@contextmanager
def _reporting_full_disk() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise PSError(
            f"cannot sort the ids and keys on disk ({error}); set TMPDIR to a folder with room"
        ) from None
