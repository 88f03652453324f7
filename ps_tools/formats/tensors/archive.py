"""The zip archives of `torch.save` and `numpy.savez`, whose members are read where they lie."""

import io
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any
from zipfile import BadZipFile, ZipFile, ZipInfo

from ps_core import limits
from ps_core.errors import InvalidInputError

_LOCAL_HEADER = struct.Struct("<26xHH")
"""A member's header. The name, an extra field and then the member's bytes follow it."""
_DAMAGE = (BadZipFile, EOFError, RuntimeError, UnicodeError, struct.error, zlib.error)
"""zipfile raises RuntimeError for a password, and for a method that it does not have."""


@dataclass(frozen=True)
class Archive:
    """A whole file, or a stretch of one: a distributed checkpoint has an archive for each block."""

    path: Path
    start: int = 0
    size: int | None = None

    @contextmanager
    def stream(self) -> Iterator[IO[bytes]]:
        with self.path.open("rb", buffering=0) as file:
            size = self.path.stat().st_size if self.size is None else self.size
            yield io.BufferedReader(_Window(file, self.start, size))

    @contextmanager
    def opened(self) -> Iterator[ZipFile]:
        try:
            with self.stream() as stream, ZipFile(stream) as archive:
                yield archive
        except _DAMAGE as error:
            raise InvalidInputError(
                f"{str(self.path)!r} is damaged or cut short ({error}); fetch or write it again"
            ) from None

    def members(self) -> dict[int, ZipInfo]:
        """The members, keyed by the offset at which their bytes begin in the archive."""
        found = {}
        with self.opened() as archive, self.stream() as stream:
            for member in archive.infolist():
                stream.seek(member.header_offset)
                lengths = _LOCAL_HEADER.unpack(stream.read(_LOCAL_HEADER.size))
                found[stream.tell() + sum(lengths)] = member
        return found

    def verify(self, member: ZipInfo) -> None:
        """Read the member, so that zipfile checks its CRC. torch can be told to write no CRC."""
        with self.opened() as archive, archive.open(member) as data:
            while member.CRC and data.read(limits.MIB):
                pass


class _Window(io.RawIOBase):
    def __init__(self, file: io.FileIO, start: int, size: int) -> None:
        self._file, self._start, self._size, self._at = file, start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max((0, self._at, self._size)[whence] + offset, 0)
        return self._at

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._start + self._at)
        count = self._file.readinto(memoryview(buffer)[: max(self._size - self._at, 0)])
        self._at += count
        return count
