"""The directory of a KV-DB: a RocksDB, and a manifest that says whether to trust it."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

from rocksdict import BlockBasedIndexType as IndexType
from rocksdict import BlockBasedOptions, Cache, DBCompressionType, Options, Rdict, WriteOptions

from ps_core.arrays import DType
from ps_core.backoff import backoff
from ps_core.digest import IdRange
from ps_core.errors import (
    ConflictError,
    CorruptionError,
    ExhaustedError,
    InvalidInputError,
    PSError,
)
from ps_core.limits import MIB
from ps_core.schema import TableSchema
from trainer_hooks.ssd.keyspace import SIGHTING, Edit, Keyspace, row_record
from trainer_hooks.ssd.manifest import describe, read_manifest, write_manifest

BLOCK_CACHE_BYTES = 128 * MIB
MAX_DIRTY_IDS = 1 << 22
"""The most unsent ids that a table keeps for its stream. Past that, it is sent in full."""

_MANIFEST = "kvdb.json"
_ROCKSDB = "rocksdb"
_SPACES_PER_TABLE = 4  # rows, their index, sightings, their index
_STALL_SECONDS = 600


@dataclass(frozen=True)
class TableSlice:
    """The part of a table that a database holds. `schema.dim` is the width of that part."""

    schema: TableSchema
    ids: IdRange = field(default_factory=IdRange)
    column: int = 0

    def describe(self) -> dict[str, Any]:
        return describe(self.schema) | {"ids": asdict(self.ids), "column": self.column}


class Database:
    """The keyspaces of some tables. One thread at a time writes; any may read until `close`.

    The manifest says `consistent` only from a `commit` until the next change. A directory that is
    opened without that mark was left by a crash.
    """

    def __init__(
        self,
        directory: str | PathLike[str],
        slices: Sequence[TableSlice],
        *,
        log_writes: bool,
        block_cache_bytes: int = BLOCK_CACHE_BYTES,
    ) -> None:
        """Without `log_writes`, a crash loses whatever was written since the last commit."""
        self.directory = Path(directory).absolute()
        self._path = self.directory / _MANIFEST
        try:
            self._check_directory(slices)  # before RocksDB, whose opening writes
            self._db = self._open_rocksdb(block_cache_bytes)
            self._manifest = self._read_manifest()  # again, now that the directory is ours
        except OSError as error:
            raise InvalidInputError(f"cannot use {self} as a KV-DB: {error.strerror}") from None
        entries = _entries(self._manifest, slices)
        self.crashed = _take_crash(self._manifest, entries)
        self._consistent: bool | None = None if self.crashed else True
        """What the manifest's file says, or None if the file must be written again either way."""
        self.step: int = self._manifest["step"]
        self._write_options = WriteOptions()
        self._write_options.disable_wal = not log_writes  # type: ignore[method-assign,assignment]
        # rocksdict holds the GIL while RocksDB stalls a write, so have it fail, and wait here.
        self._write_options.no_slowdown = True
        self._states: list[tuple[Keyspace, dict[str, Any]]] = []
        self.rows: list[Keyspace] = []
        self.sightings: list[Keyspace] = []
        for table_slice, entry in zip(slices, entries, strict=True):
            self.rows.append(self._keyspace(entry["rows"], row_record(table_slice.schema)))
            self.sightings.append(self._keyspace(entry["sightings"], SIGHTING))

    def __str__(self) -> str:
        return repr(str(self.directory))

    def begin_changes(self) -> None:
        """Mark the directory as not consistent. A cache also calls this before its rows change."""
        if self._consistent is not False:
            self._mark(consistent=False)

    def commit(self) -> None:
        """Put everything on the disk, then mark the directory as consistent."""
        if self._consistent:
            return
        try:
            self._db.flush()
        except Exception as error:  # rocksdict has no error class of its own
            raise self._write_error(error) from error
        for keyspace, state in self._states:
            state.update(count=keyspace.count, indexed=keyspace.indexed)
        self._manifest["step"] = self.step
        self._mark(consistent=True)

    def close(self) -> None:
        try:
            self._db.close()
        except Exception as error:
            raise self._write_error(error) from error

    @property
    def ram_bytes(self) -> int:
        parts = ("size-all-mem-tables", "block-cache-usage", "estimate-table-readers-mem")
        return sum(map(self._property, parts))

    @property
    def disk_bytes(self) -> int:
        return self._property("total-sst-files-size")

    def _property(self, name: str) -> int:
        return self._db.property_int_value(f"rocksdb.{name}") or 0

    def _mark(self, *, consistent: bool) -> None:
        self._consistent = None
        try:
            write_manifest(self._path, self._manifest | {"consistent": consistent})
        except OSError as error:
            raise self._write_error(error) from error
        self._consistent = consistent

    def _write(self, edit: Edit) -> None:
        self.begin_changes()
        pauses, deadline = backoff(0.001, 0.1), time.monotonic() + _STALL_SECONDS
        while True:
            try:
                return self._db.write(edit.batch(), self._write_options)
            except Exception as error:
                if "incomplete" not in str(error).lower() or time.monotonic() > deadline:
                    raise self._write_error(error) from error
            time.sleep(next(pauses))

    def _write_error(self, error: Exception) -> PSError:
        if "corruption" in str(error).lower():
            return CorruptionError(f"the KV-DB in {self} is damaged: {error}")
        return ExhaustedError(f"cannot write to the KV-DB in {self}: {error}; check its disk")

    def _keyspace(self, state: dict[str, Any], dtype: DType) -> Keyspace:
        count, indexed = (None, False) if self.crashed else (state["count"], state["indexed"])
        keyspace = Keyspace(self._db, self._write, state["space"], dtype, count, indexed)
        self._states.append((keyspace, state))
        return keyspace

    def _read_manifest(self) -> dict[str, Any]:
        return read_manifest(self._path, "consistent", "step", "tables")

    def _check_directory(self, slices: Sequence[TableSlice]) -> None:
        self.directory.mkdir(parents=True, exist_ok=True)
        if not self._path.exists():
            ours = ("lost+found", self._path.with_suffix(".tmp").name)
            if any(path.name not in ours for path in self.directory.iterdir()):
                raise ConflictError(
                    f"{self} holds other files than a KV-DB; give an empty directory"
                )
            write_manifest(self._path, {"consistent": True, "step": 0, "tables": []})
        manifest = self._read_manifest()
        if manifest["tables"] and not (self.directory / _ROCKSDB / "CURRENT").exists():
            raise CorruptionError(f"{self} has lost its RocksDB files; delete the directory")
        wanted: dict[str, list[dict[str, Any]]] = {}
        for table_slice in slices:
            wanted.setdefault(table_slice.schema.name, []).append(table_slice.describe())
        for entry in manifest["tables"]:
            layouts, stored = wanted.get(entry["name"]), entry["layout"]
            if layouts and stored not in layouts:
                key = next(key for key in stored if stored[key] != layouts[0].get(key))
                raise ConflictError(
                    f"{self} holds table {entry['name']!r} with {key} {stored[key]}, not "
                    f"{layouts[0].get(key)}; open it as it was made, or give another directory"
                )

    def _open_rocksdb(self, block_cache_bytes: int) -> Rdict:
        blocks = BlockBasedOptions()
        blocks.set_bloom_filter(10, False)  # new ids are common, and must not cost a disk read
        # Filters and indexes grow with the rows. In pieces, they can share the bounded cache.
        blocks.set_block_cache(Cache(block_cache_bytes))
        blocks.set_cache_index_and_filter_blocks(True)
        blocks.set_index_type(IndexType.two_level_index_search())
        blocks.set_partition_filters(True)
        blocks.set_pin_top_level_index_and_filter(True)
        options = Options(raw_mode=True)
        options.create_if_missing(True)
        options.set_block_based_table_factory(blocks)
        options.set_compression_type(DBCompressionType.none())
        options.set_write_buffer_size(64 * MIB)
        options.set_max_write_buffer_number(3)
        options.set_memtable_prefix_bloom_ratio(0.02)
        options.set_memtable_whole_key_filtering(True)
        options.set_max_open_files(512)
        options.set_keep_log_file_num(2)
        try:
            return Rdict(str(self.directory / _ROCKSDB), options)
        except Exception as error:
            if "/LOCK" in str(error) and "ermission" not in str(error):
                raise ConflictError(
                    f"the KV-DB in {self} is in use; close it there, or give each process and "
                    "module a directory of its own"
                ) from None
            raise self._write_error(error) from None


def _entries(manifest: dict[str, Any], slices: Sequence[TableSlice]) -> list[dict[str, Any]]:
    """Each slice's entry in the manifest. Those that are new are added to it."""
    tables: list[dict[str, Any]] = manifest["tables"]
    by_name: dict[str, list[dict[str, Any]]] = {}
    for entry in tables:
        by_name.setdefault(entry["name"], []).append(entry)
    entries = []
    for table_slice in slices:
        name, layout = table_slice.schema.name, table_slice.describe()
        known = [entry for entry in by_name.get(name, ()) if entry["layout"] == layout]
        if not known:
            space, empty = len(tables) * _SPACES_PER_TABLE, {"count": 0, "indexed": False}
            keyspaces = {
                "rows": {"space": space} | empty,
                "sightings": {"space": space + 2} | empty,
            }
            tables.append({"name": name, "layout": layout} | keyspaces)
        entries.append(known[0] if known else tables[-1])
    return entries


def _take_crash(manifest: dict[str, Any], opened: list[dict[str, Any]]) -> bool:
    """True if a crash has left any of the opened tables.

    Their owner replaces or accepts them, and then commits. That must not vouch for the tables that
    were not opened, so each of those keeps a note of the crash.
    """
    if not manifest["consistent"]:
        for entry in manifest["tables"]:
            entry["crashed"] = True
    notes = [entry.pop("crashed", False) for entry in opened]
    return any(notes) or not manifest["consistent"]


def used_databases(root: Path) -> Iterator[Path]:
    """The KV-DBs directly under `root` that hold rows, or may."""
    for path in root.glob(f"*/{_MANIFEST}"):
        manifest = read_manifest(path, "consistent", "tables")
        if not manifest["consistent"] or any(t["rows"]["count"] != 0 for t in manifest["tables"]):
            yield path.parent
