"""Between arrays and the `bytes` objects that RocksDB takes, without a Python loop per row.

A key is a 64-bit key space and an id, both big-endian, with the id's sign bit flipped so that keys
sort as ids do.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ps_core.arrays import Array, Ids

_SIGN = np.uint64(1 << 63)


def row_key(space: int, row_id: int) -> bytes:
    return space.to_bytes(8, "big") + (row_id + (1 << 63)).to_bytes(8, "big")


def key_array(space: int | Array, ids: Ids) -> Array:
    keys = np.empty((len(ids), 2), ">u8")
    keys[:, 0] = space
    keys[:, 1] = ids.view(np.uint64) ^ _SIGN
    return keys.view(np.uint8)


def row_keys(space: int | Array, ids: Ids) -> list[bytes]:
    return split_bytes(key_array(space, ids))


def ids_of(keys: Sequence[bytes]) -> Ids:
    flipped: Array = np.frombuffer(b"".join(keys), ">u8")[1::2] ^ _SIGN
    return flipped.view(np.int64)


def split_bytes(array: Array) -> list[bytes]:
    """The bytes of each item along the first axis."""
    if not len(array):
        return []
    flat = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    pieces: list[bytes] = flat.view(f"V{len(flat) // len(array)}").tolist()
    return pieces


def pages(
    cursor: Any, space: int, first: int, last: int, limit: int
) -> Iterator[tuple[Ids, list[bytes]]]:
    """Walk a rocksdict iterator from id `first` to `last`, yielding up to `limit` ids and values.

    Use this and not `Rdict.items()`, which takes a damaged block for the end of the data.
    """
    end = row_key(space, last)
    cursor.seek(row_key(space, first))
    while True:
        found: list[bytes] = []
        values = []
        while len(found) < limit and cursor.valid() and (key := cursor.key()) <= end:
            found.append(key)
            values.append(cursor.value())
            cursor.next()
        cursor.status()
        if not found:
            return
        yield ids_of(found), values
