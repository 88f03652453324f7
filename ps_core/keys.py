"""Between arrays and the `bytes` objects that RocksDB takes, without a Python loop per row.

A key is a 64-bit key space and an id, both big-endian, with the id's sign bit flipped so that keys
sort as ids do.
"""

from collections.abc import Sequence

import numpy as np

from ps_core.arrays import Array, Ids

_SIGN = np.uint64(1 << 63)


def row_key(space: int, row_id: int) -> bytes:
    return space.to_bytes(8, "big") + (row_id + (1 << 63)).to_bytes(8, "big")


def row_keys(space: int, ids: Ids) -> list[bytes]:
    keys = np.empty((len(ids), 2), ">u8")
    keys[:, 0] = space
    keys[:, 1] = ids.view(np.uint64) ^ _SIGN
    return split_bytes(keys)


def ids_of(keys: Sequence[bytes]) -> Ids:
    return (np.frombuffer(b"".join(keys), ">u8")[1::2] ^ _SIGN).view(np.int64)


def split_bytes(array: Array) -> list[bytes]:
    """The bytes of each item along the first axis."""
    if not len(array):
        return []
    flat = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    pieces: list[bytes] = flat.view(f"V{len(flat) // len(array)}").tolist()
    return pieces
