"""What a start makes of the log that it finds.

A crash can truncate only the last record. Anything else that is wrong means that acknowledged
rows are gone, so the start stops, having changed nothing. The exception is a machine that went down
under a server without --sync: the system writes files in any order, so that log ends at its first
fault.
"""

import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from ps_core.errors import CorruptionError
from ps_server.engine.catalog_file import written_checkpoint
from ps_server.engine.directory import DataDirectory
from ps_server.engine.log import Segment, TornError, may_have_holes, read_record, segments_in

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Fault:
    index: int
    """The position in the list of the segment that holds the fault, or that a gap follows."""
    message: str
    torn: bool = False
    """True if a crash could have left the end of the log like this."""


def recover(directory: DataDirectory, *, discard_damage: bool) -> list[Segment]:
    """The segments that lead on from what RocksDB holds, truncated to their last good record."""
    segments, written = segments_in(directory.log), written_checkpoint(directory).position
    if segments and segments[0].first > written + 1:
        raise CorruptionError(
            f"the rows end at log record {written} but the log starts at {segments[0].first}, with "
            f"{str(segments[0].path)!r}; restore the whole data directory from one backup"
        )
    tolerant = discard_damage or may_have_holes(directory)
    start, stop = 0, len(segments)
    while fault := _first_fault(segments, start, directory.seed):
        if not (fault.torn or tolerant):
            raise CorruptionError(
                f"{fault.message}; restore a backup, or start once with --discard-damaged-log to "
                "drop the log from there and let trainers resend"
            )
        following = fault.index + 1
        if following < len(segments) and segments[following].first <= written + 1:
            logger.warning("%s; RocksDB has those rows, so nothing is lost", fault.message)
            start = following
        else:
            logger.warning("%s; dropping the log from there", fault.message)
            stop = following
            break
    kept = [segment for segment in segments[start:stop] if segment.records]
    if kept and kept[-1].last < written:
        logger.warning("the log ends before the last write-back, so it starts afresh")
        kept = []
    # From both ends inwards, so that a crash leaves no gap.
    for segment in (*segments[:start], *reversed(segments[start:])):
        if segment not in kept:
            segment.path.unlink()
    if kept and kept[-1].path.stat().st_size > kept[-1].size:
        os.truncate(kept[-1].path, kept[-1].size)
    return kept


def _first_fault(segments: list[Segment], start: int, seed: int) -> _Fault | None:
    """Reads and checks the segments from `start`, and notes their good records in them."""
    for index, segment in enumerate(segments[start:], start):
        where, is_last = repr(str(segment.path)), index == len(segments) - 1
        with segment.path.open("rb") as file:
            try:
                while file.peek(1):
                    read_record(file, segment.last + 1, seed)
                    segment.add(file.tell() - segment.size)
            except TornError:
                message = f"log record {segment.last + 1} in {where} is damaged: it is cut short"
                return _Fault(index, message, torn=is_last)
            except CorruptionError as error:
                torn = is_last and _is_blank(file, segment.size)
                return _Fault(index, f"{error} in {where}", torn)
        if not is_last and segments[index + 1].first != segment.last + 1:
            return _Fault(index, _gap(segment, segments[index + 1].path))
    return None


def _gap(segment: Segment, following: Path) -> str:
    missing = segment.path.with_stem(f"{segment.last + 1:020d}")
    return (
        f"the log is damaged between {str(segment.path)!r} and {str(following)!r}: the former is "
        f"cut short, or {missing.name!r} is missing"
    )


def _is_blank(file: BinaryIO, offset: int) -> bool:
    """After a power cut, some file systems show what was never written as zeros."""
    file.seek(offset)
    return not any(chunk.strip(b"\0") for chunk in iter(lambda: file.read(1 << 20), b""))
