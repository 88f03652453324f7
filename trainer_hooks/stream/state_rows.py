"""How a rank's trainer state lies in the rows of its table. docs/formats.md has the format.

Large arrays lie apart from the rest, each from the start of a row, and keep their rows from one
snapshot to the next. So only the rows that have changed are copied and sent.
"""

import struct
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import xxhash

from ps_core.arrays import Array
from ps_core.errors import InvalidInputError

WIDTH = 1024
FORMAT = 2
RANK_BITS = 32
"""Rank `r` has the ids from `r << RANK_BITS` on."""
FIRST_LARGE_ROW = 1 << 22

_HEADER = struct.Struct("<5Q")


class Header(NamedTuple):
    """A rank's first row. All zeros mean that the other rows are of no finished step."""

    format: int = 0
    step: int = 0
    world_size: int = 0
    length: int = 0
    """Of the bytes in the rows that follow."""
    checksum: int = 0

    @staticmethod
    def of(row: Array) -> "Header":
        return Header(*_HEADER.unpack_from(row.tobytes()))

    def as_bytes(self) -> Array:
        return np.frombuffer(_HEADER.pack(*self), np.uint8)


def rows_for(size: int) -> int:
    return -(-size // WIDTH)


def first_rows(sizes: Iterable[int]) -> list[int]:
    """Where each large array begins. Each has room to grow, so that the later ones seldom move."""
    firsts, row = [], FIRST_LARGE_ROW
    for size in sizes:
        firsts.append(row)
        row += 1 << rows_for(size).bit_length()
    if row > 1 << RANK_BITS:
        raise InvalidInputError("a rank's trainer state may hold at most 2 TiB of arrays")
    return firsts


def checksum(pieces: Iterable[Array]) -> int:
    hasher = xxhash.xxh3_64()
    for piece in pieces:
        hasher.update(piece.data)
    return hasher.intdigest()
