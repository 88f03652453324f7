"""A subscriber's place in the log, and whether this store's history passes through it."""

import struct
import zlib
from dataclasses import dataclass

from ps_core.errors import InvalidInputError
from ps_server.state.catalog import Catalog

_VERSION = 1
_FIELDS = struct.Struct("<B??QQI")


@dataclass(frozen=True)
class Cursor:
    epoch: int
    """Of the record at `position`."""
    position: int
    scope: int
    """A hash of the model and tables, since a cursor says nothing of any others."""
    copying: bool
    """A copy was unfinished, and must start again."""
    foreign: bool
    """The subscriber may hold rows from a history that this store has lost."""

    def encode(self) -> bytes:
        data = _FIELDS.pack(
            _VERSION, self.copying, self.foreign, self.epoch, self.position, self.scope
        )
        return data + zlib.crc32(data).to_bytes(4, "little")

    @staticmethod
    def decode(data: bytes) -> "Cursor":
        if len(data) == _FIELDS.size + 4:
            _, copying, foreign, epoch, position, scope = _FIELDS.unpack_from(data)
            cursor = Cursor(epoch, position, scope, copying, foreign)
            if cursor.encode() == data:
                return cursor
        raise InvalidInputError(
            "the cursor is damaged or from a newer server; subscribe without one for a full copy"
        )


def epoch_at(catalog: Catalog, position: int) -> int:
    """The epoch in which this store wrote a record, or 0 if it is too old to tell."""
    earlier = [epoch for epoch in catalog.epochs.values() if epoch.start <= position]
    return max(earlier, key=lambda epoch: epoch.start).id if earlier else 0
