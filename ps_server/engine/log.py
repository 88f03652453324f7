"""The change log: numbered, checksummed records in a row of segment files."""

import bisect
import logging
import os
import struct
import threading
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import xxhash

from ps_core.errors import CorruptionError
from ps_core.files import sync_path

logger = logging.getLogger(__name__)

_FIELDS = struct.Struct("<QIQ")  # position, length of the payload, its XXH3
_HEADER_BYTES = _FIELDS.size + 4  # and a CRC-32 of those
_SEGMENT_BYTES = 64 << 20
_MAX_PARTS = 1024  # IOV_MAX


class TrimmedError(Exception):
    """The log no longer holds the record."""


class _TornError(Exception):
    """The file ends in the middle of a record, as after a crash."""


@dataclass
class _Segment:
    first: int
    path: Path
    size: int


def _header(position: int, length: int, checksum: int, seed: int) -> bytes:
    fields = _FIELDS.pack(position, length, checksum)
    return fields + zlib.crc32(fields, seed).to_bytes(4, "little")


def read_record(file: BinaryIO, position: int, seed: int, *, skip: bool = False) -> bytes:
    """The payload of the record at the file's offset, which must be record `position`."""
    header = file.read(_HEADER_BYTES)
    if len(header) < _HEADER_BYTES or not any(header):
        raise _TornError  # after a power cut, some file systems show unwritten data as zeros
    _, length, checksum = _FIELDS.unpack_from(header)
    if header != _header(position, length, checksum, seed):
        raise CorruptionError(f"the header of log record {position} is damaged")
    if skip:
        file.seek(length, os.SEEK_CUR)
        return b""
    payload = file.read(length)
    if len(payload) < length:
        raise _TornError
    if xxhash.xxh3_64_intdigest(payload) != checksum:
        raise CorruptionError(f"log record {position} fails its checksum")
    return payload


class ChangeLog:
    """Positions count from 1. Only the holder of the store's write lock may append."""

    def __init__(self, folder: Path, seed: int, retention: int, *, durable: bool) -> None:
        """`seed` comes from the store's identity, so that another store's log fails its checks."""
        self._folder = folder
        self._seed = seed
        self._retention = retention
        self._durable = durable
        self._lock = threading.Lock()  # guards _segments
        self._sync_lock = threading.Lock()  # guards _synced, and _file against being closed
        self._segments = [
            _Segment(int(path.stem), path, path.stat().st_size)
            for path in sorted(folder.glob("[0-9]" * 20 + ".log"))
        ]
        self._file = -1
        self._synced = 0
        self._failure: OSError | None = None
        self.head = 0
        """The position of the last record."""

    @property
    def size(self) -> int:
        with self._lock:
            return sum(segment.size for segment in self._segments)

    def replay(self, after: int, *, discard_damage: bool) -> Iterator[bytes]:
        """Yield the records that follow `after`, cut off a torn tail, and be ready to append."""
        if self._segments and self._segments[0].first > after + 1:
            raise CorruptionError(
                f"the rows end at log record {after} but the log starts at "
                f"{self._segments[0].first}; restore the whole data directory from one backup"
            )
        start = max(bisect.bisect_right(self._segments, after + 1, key=lambda s: s.first) - 1, 0)
        self.head = self._segments[start].first - 1 if self._segments else after
        for index, segment in enumerate(self._segments[start:], start):
            if segment.first != self.head + 1:
                self._cut(index, 0, "a gap")
                break
            good = 0
            try:
                with segment.path.open("rb") as file:
                    while good < segment.size:
                        payload = read_record(file, self.head + 1, self._seed)
                        good = file.tell()
                        self.head += 1
                        if self.head > after:
                            yield payload
            except _TornError:
                self._cut(index, good, "a torn record")
                break
            except CorruptionError as error:
                if not discard_damage:
                    raise CorruptionError(
                        f"{error} in {str(segment.path)!r}; restore a backup, or start once with "
                        "--discard-damaged-log to drop the log from there and let trainers resend"
                    ) from None
                self._cut(index, good, "a damaged record")
                break
        if self.head < after:  # a power cut took records whose rows RocksDB has
            self._cut(0, 0, "an end before the last write-back")
            self.head = after
        if self._durable:
            self.sync_all()

    def _cut(self, index: int, size: int, cause: str) -> None:
        logger.warning("dropping the log's tail after record %d: found %s", self.head, cause)
        while len(self._segments) > index + bool(size):
            self._segments.pop().path.unlink()
        if size:
            os.truncate(self._segments[index].path, size)
            self._segments[index].size = size

    def append(self, parts: Sequence[bytes | memoryview]) -> None:
        """Write one record from flat byte buffers. On an OSError, the log is as it was."""
        if self._failure:
            raise self._failure
        if self._file < 0 or self._segments[-1].size >= min(_SEGMENT_BYTES, self._retention // 8):
            self._start_segment()
        if len(parts) >= _MAX_PARTS:
            parts = [b"".join(parts)]
        checksum = xxhash.xxh3_64()
        for part in parts:
            checksum.update(part)
        length = sum(map(len, parts))
        parts = [_header(self.head + 1, length, checksum.intdigest(), self._seed), *parts]
        segment = self._segments[-1]
        try:
            written = os.writev(self._file, parts)
            while written < _HEADER_BYTES + length:  # the disk is full; writing on will say so
                written += os.write(self._file, b"".join(parts)[written:])
        except OSError as error:
            self._failure = error  # for good, unless the half record can be taken back
            os.ftruncate(self._file, segment.size)
            self._failure = None
            raise
        segment.size += written
        self.head += 1

    def _start_segment(self) -> None:
        self.sync()
        path = self._folder / f"{self.head + 1:020d}.log"
        file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
        with self._sync_lock, self._lock:
            if self._file >= 0:
                os.close(self._file)
            self._file = file
            if not self._segments or self._segments[-1].path != path:
                self._segments.append(_Segment(self.head + 1, path, 0))
        if self._durable:
            sync_path(self._folder)

    def sync(self) -> None:
        """If the log is durable, force it to the disk. Threads that come together share a call."""
        if not self._durable:
            return
        wanted = self.head
        with self._sync_lock:
            if self._failure:
                raise self._failure
            if self._synced < wanted and self._file >= 0:
                head = self.head
                try:
                    os.fdatasync(self._file)
                except OSError as error:
                    # The kernel may have dropped the pages, so a later success would prove nothing.
                    self._failure = error
                    raise
                self._synced = head

    def sync_all(self) -> None:
        with self._lock:
            for segment in self._segments:
                sync_path(segment.path)
        sync_path(self._folder)

    def trim(self, written_back: int) -> None:
        """Delete old segments down to the retention, but no record after `written_back`."""
        excess = self.size - self._retention
        while excess > 0:
            with self._lock:
                if len(self._segments) < 2 or self._segments[1].first > written_back + 1:
                    return
                oldest = self._segments.pop(0)
            oldest.path.unlink(missing_ok=True)
            excess -= oldest.size

    def holds(self, position: int) -> bool:
        """Whether a reader can start at `position`, which may be just past the head."""
        with self._lock:
            return position >= (self._segments[0].first if self._segments else self.head + 1)

    def read(self, first: int) -> Iterator[bytes]:
        """Yield payloads from `first` on. The caller takes none beyond the head."""
        position = first
        while True:
            with self._lock:
                index = bisect.bisect_right(self._segments, position, key=lambda s: s.first) - 1
                if index < 0:
                    raise TrimmedError
                segment = self._segments[index]
            try:
                with segment.path.open("rb", buffering=0) as file:
                    for earlier in range(segment.first, position):
                        read_record(file, earlier, self._seed, skip=True)
                    while True:
                        yield read_record(file, position, self._seed)
                        position += 1
                        if file.tell() >= segment.size:
                            break
            except FileNotFoundError:
                raise TrimmedError from None
            except _TornError:
                raise CorruptionError(f"log record {position} is cut short") from None

    def close(self) -> None:
        with self._sync_lock:
            if self._file >= 0:
                os.close(self._file)
                self._file = -1
