"""The rows of a file that a Delta Lake table has deleted without writing the file again.

`deltalake` gives them only as a byte for each row, of all files at once. So they are read here, for
one file at a time, as the section "Deletion Vectors" of Delta's PROTOCOL.md lays them out.
"""

import base64
import string
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from uuid import UUID

import numpy as np

from ps_core.errors import InvalidInputError
from ps_tools.formats.columns.cells import Cells

_MAGIC = struct.pack("<I", 1681511377)
_Z85_TO_BASE85 = str.maketrans(
    string.digits + string.ascii_lowercase + string.ascii_uppercase + ".-:+=^!/*?&<>()[]{}@%$#",
    string.digits + string.ascii_uppercase + string.ascii_lowercase + "!#$%&()*+-;<=>?@^_`{|}~",
)
"""Python reads Z85 itself only from 3.13."""
_UUID_LETTERS = 20


@dataclass(frozen=True)
class DeletionVector:
    place: Path | bytes
    """The file that holds the vector or, if it is inline in the log, its bytes."""
    offset: int
    size: int
    count: int

    @classmethod
    def of(cls, descriptor: dict[str, Any], locate: Callable[[str], Path]) -> Self:
        """From the log's `deletionVector`. `locate` finds a file by its address in the log."""
        text, size = descriptor["pathOrInlineDv"], descriptor["sizeInBytes"]
        place: Path | bytes
        match descriptor["storageType"]:
            case "i":
                place = _from_z85(text)[:size]
            case "u":
                folder, name = text[:-_UUID_LETTERS], UUID(bytes=_from_z85(text[-_UUID_LETTERS:]))
                place = locate(f"{folder or '.'}/deletion_vector_{name}.bin")
            case _:
                place = locate(text)
        return cls(place, descriptor["offset"] or 1, size, descriptor["cardinality"])

    def apply(self, batches: Iterable[Cells]) -> Iterator[Cells]:
        """Each batch must be of consecutive rows of the file."""
        try:
            from pyroaring import BitMap64
        except ImportError:
            raise InvalidInputError(
                "reading the deletion vectors of a Delta Lake table needs pyroaring; pip install "
                "'raw-embedding-streaming[delta]'"
            ) from None
        data = self._read()
        deleted = BitMap64.deserialize(data[len(_MAGIC) :]) if data.startswith(_MAGIC) else None
        if deleted is None or len(deleted) != self.count:
            raise ValueError(f"a deletion vector is not a bitmap of {self.count:,} rows")
        for cells in batches:
            first = int(cells.rows[0])
            gone = np.asarray((deleted & BitMap64(range(first, first + len(cells)))).to_array())
            kept = np.delete(np.arange(len(cells)), gone.astype(np.int64) - first)
            if len(kept):
                yield cells.take(kept) if len(gone) else cells

    def _read(self) -> bytes:
        if isinstance(self.place, bytes):
            return self.place
        with self.place.open("rb") as file:
            file.seek(self.offset)
            size, data, checksum = file.read(4), file.read(self.size), file.read(4)
        if size + checksum != struct.pack(">II", self.size, zlib.crc32(data)):
            raise ValueError(f"the deletion vector in {str(self.place)!r} is damaged")
        return data


def _from_z85(text: str) -> bytes:
    return base64.b85decode(text.translate(_Z85_TO_BASE85))
