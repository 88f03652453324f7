"""The two companion tables that hold the text keys of a table's rows. See docs/keys.md.

They are ordinary tables, so snapshots, rollbacks, copies and backups carry them with no code of
their own, and the table itself is stored and read as if it had no keys.

- `TABLE#keys` has the hash of each id's key. It alone says which key a row has.
- `TABLE#key_text` has each key, with its id, at that hash. A long key goes on at the hash plus
  one, and so on.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import xxhash

from ps_core import limits
from ps_core.arrays import Array, Ids
from ps_core.errors import InvalidInputError
from ps_core.schema import TableSchema

_SUFFIXES = ("#keys", "#key_text")
PIECE_BYTES = 54
PIECE = np.dtype([("id", "<i8"), ("length", "<u2"), ("text", "u1", PIECE_BYTES)])
"""A row of `TABLE#key_text`. The length is that of the whole key, in bytes of UTF-8."""


def names_for(table: str) -> tuple[str, str]:
    """The names of the table by id, and of the table by hash."""
    return table + _SUFFIXES[0], table + _SUFFIXES[1]


def schemas_for(table: str) -> tuple[TableSchema, TableSchema]:
    by_id, by_hash = names_for(table)
    return (
        TableSchema(by_id, 1, np.dtype("int64"), kind="buffer"),
        TableSchema(by_hash, PIECE.itemsize, np.dtype("uint8"), kind="buffer"),
    )


def owner_of(name: str) -> str | None:
    """The table whose keys the named table holds, or None for any other table."""
    return name.rpartition("#")[0] or None if name.endswith(_SUFFIXES) else None


def holds_keys(name: str) -> bool:
    return owner_of(name) is not None


def check_name_is_free(schema: TableSchema) -> None:
    """Refuse another table under such a name, since listings would hide it."""
    owner = owner_of(schema.name)
    if owner and replace(schema, allow_non_finite=False) not in schemas_for(owner):
        raise InvalidInputError(
            f"the name {schema.name!r} is kept for the text keys of table {owner!r}; choose another"
        )


def encode(keys: Iterable[str]) -> list[bytes]:
    """Keys are compared exactly, with no folding of case, spaces or accents."""
    if isinstance(keys, str | bytes) or not isinstance(keys, Iterable):
        raise InvalidInputError(f"keys must be a list of strings, such as [{keys!r}]")
    return [_encoded(key) for key in keys]


def _encoded(key: str) -> bytes:
    if not isinstance(key, str):
        raise InvalidInputError(f"a key must be a string, not {key!r}")
    try:
        data = key.encode()
    except UnicodeError:
        raise InvalidInputError(f"the key {key[:60]!r} is not Unicode; decode it anew") from None
    if not 0 < len(data) <= limits.KEY_BYTES:
        raise InvalidInputError(
            f"a key takes 1 to {limits.KEY_BYTES:,} bytes, but {key[:60]!r} takes {len(data):,}"
        )
    return data


def hashes(keys: Sequence[bytes]) -> Ids:
    return np.fromiter(map(xxhash.xxh3_64_intdigest, keys), np.uint64, len(keys)).view(np.int64)


def slots(key_hashes: Ids, lengths: Array) -> tuple[Ids, Ids]:
    """The row ids of these keys' pieces, in order, and the position of each piece's key."""
    counts = -(-lengths.astype(np.int64) // PIECE_BYTES)
    owners = np.repeat(np.arange(len(counts)), counts)
    firsts = np.cumsum(counts) - counts
    return key_hashes[owners] + np.arange(len(owners)) - firsts[owners], owners


def pieces(ids: Ids, keys: Sequence[bytes]) -> tuple[Ids, Ids, Array]:
    """The `slots` of these keys, and the `PIECE` for each slot."""
    lengths = np.fromiter(map(len, keys), np.int64, len(keys))
    places, owners = slots(hashes(keys), lengths)
    text = b"".join(key + bytes(-len(key) % PIECE_BYTES) for key in keys)
    found = np.empty(len(places), PIECE)
    found["id"], found["length"] = ids[owners], lengths[owners]
    found["text"] = np.frombuffer(text, np.uint8).reshape(-1, PIECE_BYTES)
    return places, owners, found


def as_rows(found: Array) -> Array:
    return found.view(np.uint8).reshape(-1, PIECE.itemsize)


def as_pieces(rows: Array) -> Array:
    return np.ascontiguousarray(rows).reshape(-1).view(PIECE)
