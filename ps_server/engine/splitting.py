"""For the migration: rewriting RocksDBs that hold several models into one for each model.

The keys are worked through once, a stretch at a time, for all versions together. A finished stretch
is a folder of table files, its *pieces*, and the old files that end within it are then deleted. So
the disk never holds all the rows twice.

Versions of a model keep sharing their rows. The newest is written in full, and each other one as
its difference from a newer one, whose pieces it links.
"""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass
from itertools import chain, count, groupby
from pathlib import Path

import rocksdict

from ps_core.files import rename_durably
from ps_server.engine import sst_writer
from ps_server.engine.cold import POSITION_KEY, ColdRows, Span, database_options, table_span
from ps_server.engine.directory import DataDirectory
from ps_server.engine.errors import storage_error
from ps_server.v1 import store_pb2 as pb

logger = logging.getLogger(__name__)

END_KEY = b"\xff" * sst_writer.KEY_BYTES
"""Above the key of any row."""
_PIECE_BYTES = 256 << 20
_STRETCHES = 32
"""The most stretches. Each but the last frees at least one piece's worth of old files."""
_CACHE_BYTES = 8 << 20

_Row = tuple[bytes, bytes]
_Change = tuple[bytes, bytes | None]
"""A key and its value, or None to delete the key."""


@dataclass(frozen=True)
class Version:
    """One model's rows in an old RocksDB."""

    name: str
    """The name of its folder in each stretch."""
    model: str
    rows: Path
    position: int
    tables: set[int]


def split(versions: Sequence[Version], pieces: Path, directory: DataDirectory) -> None:
    """Write the stretches that `pieces` lacks. Each one's folder is named by its end, in hex."""
    start = max((bytes.fromhex(path.name) for path in pieces.iterdir()), default=POSITION_KEY)
    if start == END_KEY:
        return
    old_files = _deletable_files({version.rows for version in versions})
    ends = _stretch_ends(old_files, start)
    for number, stop in enumerate(ends, 1):
        draft = directory.new_scratch_path()
        draft.mkdir()
        for family in _families(versions):
            _write_family(family, (start, stop), draft)
        rename_durably(draft, pieces / stop.hex())
        while old_files and old_files[0][0] < stop:
            old_files.pop(0)[1].unlink()
        logger.info("rewrote stretch %d of the %d that were left", number, len(ends))
        start = stop


def assemble(version: Version, pieces: Path, draft: Path) -> None:
    """Make a version's new RocksDB from links to its pieces, with the deepest layer first."""
    own = sorted(pieces.glob(f"*/{version.name}/*.sst"), key=_layer)
    with building(draft) as rows:
        for _, layer in groupby(own, _layer):
            links = {draft / f"piece-{number}": piece for number, piece in enumerate(layer)}
            for link, piece in links.items():
                link.hardlink_to(piece)
            rows.ingest(links)
        position = pb.Checkpoint(position=version.position).SerializeToString()
        rows.ingest(_write_pieces([(POSITION_KEY, position)], draft / "position"))


def _layer(piece: Path) -> int:
    return int(piece.name.partition("-")[0])


def building(path: Path) -> AbstractContextManager[ColdRows]:
    """Open a new RocksDB so that its table files stay as they are put in."""
    options = database_options(_CACHE_BYTES)
    options.set_disable_auto_compactions(True)  # which would end the sharing
    options.set_level_compaction_dynamic_level_bytes(False)  # so each layer can have a level
    return closing(ColdRows(path, options))


def reading(path: Path) -> AbstractContextManager[ColdRows]:
    """Open an old RocksDB, with a cache of its own, so that every damaged block is noticed."""
    options = database_options(_CACHE_BYTES)
    options.set_paranoid_checks(False)  # the files of earlier stretches are gone
    options.set_skip_stats_update_on_db_open(True)
    return closing(ColdRows(path, options, read_only=True))


def _deletable_files(databases: Iterable[Path]) -> list[tuple[bytes, Path]]:
    """Each file's last key and path, in order. Level 0 is left out, as every scan opens it."""
    found: list[tuple[bytes, Path]] = []
    for path in databases:
        with reading(path) as rows:
            found += ((f.last_key, path / f.name) for f in rows.table_files() if f.level)
    return sorted(file for file in found if file[1].exists())


def _stretch_ends(old_files: list[tuple[bytes, Path]], start: bytes) -> list[bytes]:
    statuses = ((last_key, path.stat()) for last_key, path in old_files)
    distinct = {status.st_ino: (last_key, status.st_size) for last_key, status in statuses}
    enough = max(sum(size for _, size in distinct.values()) / _STRETCHES, _PIECE_BYTES)
    ends, passed = [start], 0
    for last_key, size in sorted(distinct.values()):
        passed += size
        if passed >= enough and ends[-1] <= last_key < END_KEY:
            ends.append(last_key + b"\0")
            passed = 0
    return [*ends[1:], END_KEY]


def _families(versions: Iterable[Version]) -> list[list[Version]]:
    """The versions that can share pieces, newest first. A rollback leaves no table in common."""
    families: list[list[Version]] = []
    seen: set[int] = set()
    for version in sorted(versions, key=lambda each: (each.model, -each.position)):
        common = version.tables & families[-1][-1].tables if families else set()
        # A table that came back after a gap would show the rows of a layer further down.
        if not common or common != version.tables & seen:
            families.append([])
            seen.clear()
        families[-1].append(version)
        seen |= version.tables
    return families


def _write_family(family: list[Version], stretch: Span, draft: Path) -> None:
    """Version N builds on N without its lowest set bit: 7 on 6, 6 on 4, and 4 on 0.

    So a version has at most 11 layers among 1,024, and a change is stored about as few times.
    """
    for index, version in enumerate(family):
        folder, base = draft / version.name, family[index & (index - 1)] if index else None
        folder.mkdir()
        for piece in (draft / base.name).iterdir() if base else ():
            (folder / piece.name).hardlink_to(piece)
        with ExitStack() as opened:
            changes: Iterator[_Change]
            changes = rows = _scan(opened, version.rows, version.tables, stretch)
            if base:
                base_rows = _scan(opened, base.rows, version.tables & base.tables, stretch)
                changes = _differences(rows, base_rows)
            _write_pieces(changes, folder / str(index.bit_count()))


def _scan(opened: ExitStack, path: Path, tables: set[int], stretch: Span) -> Iterator[_Row]:
    rows = opened.enter_context(reading(path))
    spans = sorted(map(table_span, tables))
    clipped = ((max(first, stretch[0]), min(stop, stretch[1])) for first, stop in spans)
    return chain.from_iterable(map(rows.scan, clipped))


def _differences(wanted: Iterator[_Row], base: Iterator[_Row]) -> Iterator[_Change]:
    """What turns the rows of `base` into those that are wanted. Both come in key order."""
    end = (END_KEY, b"")
    other = next(base, end)
    for row in chain(wanted, [end]):
        while other[0] < row[0]:
            yield other[0], None
            other = next(base, end)
        if other != row:
            yield row
        if other[0] == row[0]:
            other = next(base, end)


def _write_pieces(changes: Iterable[_Change], prefix: Path) -> list[Path]:
    """Write files named PREFIX-N.sst, in this process, since nothing is being served yet."""
    changes, numbers, paths = iter(changes), count(), []
    try:
        for first in changes:
            paths.append(prefix.with_name(f"{prefix.name}-{next(numbers)}.sst"))
            writer, size = rocksdict.SstFileWriter(sst_writer.rocksdb_options()), 0
            writer.open(str(paths[-1]))
            for key, value in chain([first], changes):
                if value is None:
                    del writer[key]
                else:
                    writer[key] = value
                if (size := size + len(key) + len(value or b"")) >= _PIECE_BYTES:
                    break
            writer.finish()
    except Exception as error:
        if type(error) is not Exception:  # the one class that rocksdict raises
            raise
        raise storage_error(error) from None
    return paths
