"""A subscriber's place in the log."""

import struct
import zlib
from typing import NamedTuple

from ps_core.errors import InvalidInputError
from ps_server.state.catalog import Catalog

_VERSION_1 = struct.Struct("<B??QQI")
_VERSION_2 = struct.Struct("<B??QQIQ")


def any_scope(model: str) -> int:
    """The scope of a cursor that holds for whichever tables of the model are asked for."""
    return zlib.crc32(f"\0{model}".encode())


class Cursor(NamedTuple):
    copying: bool
    """A full copy was unfinished, and must start again."""
    foreign: bool
    """The subscriber may hold rows from a history that this shard has lost."""
    incarnation: int
    """The start of the server that wrote the record at `position`."""
    position: int
    """The subscriber has no row from after this record."""
    scope: int
    """A hash of the model and tables, since a cursor says nothing of any others."""
    since: int
    """The subscriber has no row from before this record. It trails `position` in a catch-up."""

    @staticmethod
    def of_snapshot(model: str, catalog: Catalog) -> "Cursor":
        at = catalog.position
        return Cursor(False, False, catalog.incarnation_at(at), at, any_scope(model), at)

    def is_in(self, catalog: Catalog) -> bool:
        """Whether its record is one of this shard's history."""
        known = catalog.incarnation_at(self.position)
        return self.position <= catalog.position and self.incarnation == known

    def encode(self) -> bytes:
        """In the shorter version, unless the subscriber is catching up."""
        whole = self.since == self.position
        data = _VERSION_1.pack(1, *self[:-1]) if whole else _VERSION_2.pack(2, *self)
        return data + zlib.crc32(data).to_bytes(4, "little")

    @staticmethod
    def decode(data: bytes) -> "Cursor":
        for version in (_VERSION_1, _VERSION_2):
            if len(data) == version.size + 4:
                _, copying, foreign, incarnation, position, scope, *more = version.unpack_from(data)
                since = min([position, *more])
                cursor = Cursor(copying, foreign, incarnation, position, scope, since)
                if cursor.encode() == data:
                    return cursor
        raise InvalidInputError(
            "the cursor is damaged or from a newer server; subscribe without one for a full copy"
        )
