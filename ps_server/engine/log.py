"""The change log: numbered, checksummed records in a row of segment files."""

import bisect
import contextlib
import os
import struct
import threading
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import xxhash

from ps_core.errors import CorruptionError
from ps_core.files import sync_path, write_durably
from ps_server.engine.directory import DataDirectory

_FIELDS = struct.Struct("<QIQ")  # position, length of the payload, its XXH3
_HEADER_BYTES = _FIELDS.size + 4  # and a CRC-32 of those
_SEGMENT_BYTES = 64 << 20
_MAX_PARTS = 1024  # IOV_MAX
_RECORDS_PER_OFFSET = 64
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class TrimmedError(Exception):
    """The log no longer holds the record."""


class TornError(Exception):
    """The file ends in the middle of a record."""


@dataclass(eq=False)
class Segment:
    first: int
    path: Path
    records: int = 0
    size: int = 0
    offsets: list[int] = field(default_factory=list)
    """Where every 64th record begins in the file."""

    @property
    def last(self) -> int:
        return self.first + self.records - 1

    def add(self, size: int) -> None:
        if not self.records % _RECORDS_PER_OFFSET:
            self.offsets.append(self.size)
        self.size += size
        self.records += 1


def segments_in(folder: Path) -> list[Segment]:
    """The folder's segments in order. Their records are counted only once recovery reads them."""
    return [Segment(int(path.stem), path) for path in sorted(folder.glob("[0-9]" * 20 + ".log"))]


def may_have_holes(directory: DataDirectory) -> bool:
    """Whether the machine went down before the log was forced to the disk."""
    marker = directory.unsynced
    return marker.exists() and marker.read_bytes() != _BOOT_ID.read_bytes()


def _header(position: int, length: int, checksum: int, seed: int) -> bytes:
    fields = _FIELDS.pack(position, length, checksum)
    return fields + zlib.crc32(fields, seed).to_bytes(4, "little")


def read_record(file: BinaryIO, position: int, seed: int, *, skip: bool = False) -> bytes:
    """The payload of the record at the file's offset, which must be record `position`."""
    header = file.read(_HEADER_BYTES)
    if len(header) < _HEADER_BYTES:
        raise TornError
    _, length, checksum = _FIELDS.unpack_from(header)
    if header != _header(position, length, checksum, seed):
        raise CorruptionError(f"the header of log record {position} is damaged")
    if skip:
        file.seek(length, os.SEEK_CUR)
        return b""
    payload = file.read(length)
    if len(payload) < length:
        raise TornError
    if xxhash.xxh3_64_intdigest(payload) != checksum:
        raise CorruptionError(f"log record {position} fails its checksum")
    return payload


class ChangeLog:
    """Positions count from 1. The committer appends and syncs, the write-back trims, and any
    thread reads."""

    def __init__(
        self,
        directory: DataDirectory,
        segments: list[Segment],
        written: int,
        retention: int,
        *,
        durable: bool,
    ) -> None:
        """`segments` come from recovery. If there are none, the log goes on after `written`."""
        self.durable = durable
        self.head = self._synced = segments[-1].last if segments else written
        """The position of the last record."""
        self._directory = directory
        self._folder = directory.log
        self._seed = directory.seed
        self._retention = retention
        self._lock = threading.Lock()  # guards the list of segments
        self._segments = segments
        self._written_back = written
        self._file = -1
        self._failure: OSError | None = None
        if durable:
            self._settle()
        elif may_have_holes(directory) or not directory.unsynced.exists():
            draft = directory.scratch / directory.unsynced.name
            write_durably(directory.unsynced, _BOOT_ID.read_text(), draft)

    @property
    def size(self) -> int:
        with self._lock:
            return sum(segment.size for segment in self._segments)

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
        segment.add(written)
        self.head += 1

    def _start_segment(self) -> None:
        self.sync()
        path = self._folder / f"{self.head + 1:020d}.log"
        file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
        if self._file >= 0:
            os.close(self._file)
        self._file = file
        with self._lock:
            self._segments.append(Segment(self.head + 1, path))
        if self.durable:
            sync_path(self._folder)

    def sync(self) -> None:
        """If the log is durable, force it to the disk."""
        if self.durable and self._synced < self.head:
            if self._failure:
                raise self._failure
            try:
                os.fdatasync(self._file)
            except OSError as error:
                # The kernel may have dropped the pages, so a later success would prove nothing.
                self._failure = error
                raise
            self._synced = self.head

    def trim(self, written_back: int) -> None:
        """Delete old segments down to the retention, but no record after `written_back`."""
        self._written_back, excess = written_back, self.size - self._retention
        while excess > 0:
            with self._lock:
                if len(self._segments) < 2 or self._segments[1].first > written_back + 1:
                    return
                oldest = self._segments.pop(0)
            oldest.path.unlink(missing_ok=True)
            excess -= oldest.size

    def read(self, first: int, last: int) -> Iterator[bytes]:
        """Yield the payloads from `first` to `last`, which is no later than the head."""
        while first <= last:
            with self._lock:
                index = bisect.bisect_right(self._segments, first, key=lambda s: s.first) - 1
                if index < 0:
                    raise TrimmedError
                segment = self._segments[index]
            nearest, skipped = divmod(first - segment.first, _RECORDS_PER_OFFSET)
            try:
                with segment.path.open("rb") as file:
                    file.seek(segment.offsets[nearest])
                    for earlier in range(first - skipped, first):
                        read_record(file, earlier, self._seed, skip=True)
                    while first <= min(last, segment.last):
                        yield read_record(file, first, self._seed)
                        first += 1
            except FileNotFoundError:
                raise TrimmedError from None
            except TornError:
                raise CorruptionError(f"log record {first} is cut short") from None

    def sync_all(self) -> None:
        """Have every record so far survive a power cut, durable log or not. Any thread may.

        It leaves out the segments that RocksDB has, since recovery does without those.
        """
        self._sync_after(self._written_back)

    def _sync_after(self, position: int) -> None:
        with self._lock:
            paths = [segment.path for segment in self._segments if segment.last > position]
        for path in (*paths, self._folder):
            with contextlib.suppress(FileNotFoundError):  # trimmed meanwhile
                sync_path(path)

    def _settle(self) -> None:
        self._sync_after(0)
        self._directory.unsynced.unlink(missing_ok=True)
        sync_path(self._directory.path)

    def close(self) -> None:
        if self._file >= 0:
            os.close(self._file)
            self._file = -1
        self._settle()
