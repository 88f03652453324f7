"""What the disk holds as of one log record: a RocksDB for each model, and the catalog's file.

A write-back is drafted as a folder with the new catalog and table files for each model that
changed. Renaming that folder to `incoming` commits it. Each file is then ingested, and the catalog
is moved into place. A start that finds the folder does the same, as ingesting a file twice is
harmless. So a crash leaves all models, and the catalog, exactly at one log record.
"""

import contextlib
import shutil
import threading
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ps_core.arrays import NO_IDS, Array, Ids, Mask
from ps_core.files import rename_durably, sync_path
from ps_server.engine.catalog_file import last_changes, of_model, read_catalog, write_catalog
from ps_server.engine.cold import PAGE_SECONDS, ColdRows, Page, database_options
from ps_server.engine.cold_pool import ColdPool
from ps_server.engine.directory import CATALOG, DataDirectory, model_key
from ps_server.engine.errors import damage_error
from ps_server.engine.table_builder import Frame, build_tables, position_frame, row_frames
from ps_server.state.records import Block, Records, Space
from ps_server.v1 import store_pb2 as pb

_LEAST_BULK_FILE = 1 / 64
"""The part of a full write-back from which a table file is worth keeping as it is."""
_BULK = "bulk"


class ModelFiles(NamedTuple):
    """One model's rows in a write-back. There are none if only its tables' entries changed."""

    rest: Iterable[Block] = ()
    """In key order."""
    bulk: Sequence[Iterable[Block]] = ()
    """Files for the last level. They overlap neither each other nor what is stored."""


class _RemovedError(Exception):
    """The model's folder has just been deleted, along with the last of its tables."""


class ColdStore:
    """Thread-safe. Reads are routed by table id, and a table that it does not know has no rows."""

    def __init__(self, directory: DataDirectory, cache_bytes: int, file_bytes: int) -> None:
        """`file_bytes` is the size of a full write-back."""
        self._directory = directory
        self._file_bytes = file_bytes
        self._options = database_options(cache_bytes, file_bytes)
        self._pool = ColdPool(self._open)
        # Held to change what follows, and while RocksDB is ahead of `written`. Reads do without.
        self._lock = threading.RLock()
        self._tables: dict[str, set[int]] = {}
        """By model key, the tables that may have rows in its folder, until they are freed."""
        self._keys: dict[int, str] = {}
        """The model key of each of those tables."""
        self.written = read_catalog(directory.catalog)
        self._committed = self.written.position
        self._adopt(self.written)
        try:
            self.finish_write_back()
            self._survey()
        except BaseException:
            self.close()
            raise

    def _adopt(self, checkpoint: pb.Checkpoint) -> None:
        for table in checkpoint.entries.tables:
            self._register(model_key(table.model), [table.id])
        self._earliest = {model_key(name): at for name, at in last_changes(checkpoint).items()}
        self.written = checkpoint

    def _register(self, key: str, tables: Iterable[int]) -> None:
        known = self._tables.setdefault(key, set())
        for table in tables:
            known.add(table)
            self._keys[table] = key

    def _survey(self) -> None:
        """Check each RocksDB, and find its tables that were dropped, or filled by a rollback."""
        for folder in self._directory.rows.glob("[0-9a-f]" * 32):
            self._register(folder.name, ())
        for table in self.written.entries.dropped:
            if not table.freed and model_key(table.model) in self._tables:
                self._register(model_key(table.model), [table.id])
        for key in list(self._tables):
            with self._pool.using(key) as rows:
                self._register(key, rows.tables())
            if not self._tables[key]:
                shutil.rmtree(self._remove_folder(key))

    def _open(self, key: str) -> ColdRows:
        if key not in self._tables:
            raise _RemovedError
        folder, earliest = self._directory.rows / key, self._earliest.get(key, 0)
        is_new = not (folder / "CURRENT").exists()
        if is_new and earliest:
            raise damage_error(f"{str(folder / 'CURRENT')!r} is missing")
        rows = ColdRows(folder, self._options)
        try:
            rows.check_position(earliest, self._committed)
            if is_new:
                sync_path(folder.parent)
        except BaseException:
            rows.close()
            raise
        return rows

    # Reading

    def fill_unread(self, space: Space, ids: Ids, records: Records) -> bool:
        """Fill the unread slices of hot records from RocksDB. False if no slice was unread."""
        return space.layout.fill_unread(
            records, lambda positions: space.with_blanks(*self.values(space.id, ids[positions]))
        )

    def values(self, spaces: int | Array, ids: Ids) -> tuple[Mask, list[bytes]]:
        """As `ColdRows.values`. All the spaces are of one model."""
        tables = [spaces & ~1] if isinstance(spaces, int) else spaces.tolist()
        if key := next(filter(None, map(self._keys.get, tables)), None):
            with contextlib.suppress(_RemovedError), self._pool.using(key) as rows:
                return rows.values(spaces, ids)
        return np.zeros(len(ids), bool), []

    def page(
        self, space: Space, first: int, last: int, limit: int, seconds: float = PAGE_SECONDS
    ) -> Page:
        if key := self._keys.get(space.id & ~1):
            with contextlib.suppress(_RemovedError), self._pool.using(key) as rows:
                return rows.page(space, first, last, limit, seconds)
        return Page(NO_IDS, space.layout.blank(0), None)

    # Writing

    @property
    def least_bulk_bytes(self) -> int:
        return max(int(_LEAST_BULK_FILE * self._file_bytes), 1)

    def last_taken(self, model: str, space: Space, last: int) -> int | None:
        """As `ColdRows.last_taken`."""
        with contextlib.suppress(_RemovedError), self._pool.using(model_key(model)) as rows:
            return rows.last_taken(space.id, last)
        return None

    def has_compaction_due(self, model: str) -> bool:
        with contextlib.suppress(_RemovedError), self._pool.using(model_key(model)) as rows:
            return rows.has_compaction_due()
        return False

    def tune(self, model: str, *, in_bulk: bool) -> None:
        with contextlib.suppress(_RemovedError), self._pool.using(model_key(model)) as rows:
            rows.tune(self._file_bytes, in_bulk=in_bulk)

    @contextlib.contextmanager
    def drafted(
        self, checkpoint: pb.Checkpoint, models: Mapping[str, ModelFiles]
    ) -> Iterator[Path]:
        """A write-back for `install`. It needs an entry for each changed model that has tables."""
        draft, position = self._directory.new_scratch_path(), position_frame(checkpoint.position)
        files: dict[Path, Iterable[Frame]] = {}
        for model, (rest, bulk) in models.items():
            key = model_key(model)
            # With the position's key, small files overlap and so get merged.
            files[draft / f"{key}.sst"] = chain([position], row_frames(rest))
            for number, blocks in enumerate(bulk):
                files[draft / f"{key}.{number}.{_BULK}.sst"] = row_frames(blocks)
            if bulk and key not in self._tables:
                # Or the rest could go to the last level, and span ranges that are yet to be sent.
                files[draft / f"{key}.position.{_BULK}.sst"] = [position]
        try:
            draft.mkdir()
            build_tables(files)
            write_catalog(draft / CATALOG, checkpoint)
            yield draft
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def install(self, draft: Path) -> None:
        """Commit a write-back and finish it. If this fails, call `finish_write_back` later."""
        with self._lock:
            rename_durably(draft, self._directory.incoming)
            self.finish_write_back()

    def finish_write_back(self) -> None:
        """Bring each RocksDB, and then the catalog's file, to the committed write-back, if any."""
        incoming = self._directory.incoming
        with self._lock:
            if (incoming / CATALOG).exists():
                checkpoint = read_catalog(incoming / CATALOG)
                self._committed = checkpoint.position
                files = defaultdict(list)
                for path in incoming.glob("*.sst"):
                    key, _, kind = path.stem.partition(".")
                    files[key, not kind].append(path)
                for (key, _), paths in sorted(files.items()):  # a model's bulk, and then its rest
                    self._register(key, ())
                    self._ingest(key, paths)
                (incoming / CATALOG).replace(self._directory.catalog)
                self._adopt(checkpoint)
            if incoming.exists():
                sync_path(self._directory.path)
                shutil.rmtree(incoming)

    def _ingest(self, key: str, table_files: list[Path]) -> None:
        with self._pool.using(key) as rows:
            rows.ingest(table_files)
            self._pool.review(key)

    def fill(self, model: str, tables: Iterable[int], blocks: Iterable[Block]) -> None:
        """Store some rows, in key order, of tables that have yet to enter the catalog."""
        key, path = model_key(model), self._directory.new_scratch_path()
        with self._lock:
            self._register(key, tables)
        try:
            build_tables({path: row_frames(blocks)})
            # rocksdict holds the GIL through its own syncs, which are quick once this is done.
            sync_path(path.parent)
            self._ingest(key, [path])
        finally:
            path.unlink(missing_ok=True)

    def checkpoint(self, model: str, path: Path) -> pb.Checkpoint:
        """Link a model's files into a new RocksDB, and return the catalog that goes with it."""
        with self._lock:
            self.finish_write_back()
            if (key := model_key(model)) in self._tables:
                with self._pool.using(key) as rows:
                    rows.checkpoint(path)
            else:
                ColdRows(path, self._options).close()
            written = self.written
        return of_model(written, model)

    # Freeing

    def tables(self) -> set[int]:
        """The id of every table that may have rows here."""
        return set(self._keys)

    def freed_by_compaction(self, tables: set[int]) -> set[int]:
        """The given tables whose RocksDB must stay, since it also holds some other table."""
        with self._lock:
            return {t for own in self._tables.values() if not own <= tables for t in own & tables}

    def free(self, tables: Collection[int]) -> None:
        """Give back the disk of tables that the written catalog no longer has."""
        for key in set(filter(None, map(self._keys.get, tables))):
            with self._lock:
                own = self._tables.get(key, set())
                unused = own.intersection(tables)
                doomed = self._remove_folder(key) if unused and unused == own else None
            if doomed:
                shutil.rmtree(doomed)
            elif unused:
                self._compact_away(key, unused)

    def _compact_away(self, key: str, tables: set[int]) -> None:
        try:
            with self._pool.using(key) as rows:
                rows.free(tables)
        except Exception:
            if not tables.isdisjoint(self._keys):  # or the whole folder was deleted meanwhile
                raise
        with self._lock:
            for table in tables:
                if self._keys.pop(table, None):
                    self._tables[key].remove(table)

    def _remove_folder(self, key: str) -> Path:
        """Needs the lock. Returns where the folder has gone, for the caller to delete."""
        for table in self._tables[key]:
            del self._keys[table]
        tables, folder = self._tables.pop(key), self._directory.rows / key
        self._pool.forget(key)
        try:
            folder.mkdir(exist_ok=True)  # a `fill` may have failed before it made the folder
            return self._directory.discard(folder)
        except OSError:
            self._register(key, tables)
            raise

    # The state of RocksDB

    def uncompacted_files(self) -> int:
        return self._pool.uncompacted_files()

    def gauges(self) -> dict[str, float]:
        return self._pool.gauges()

    def stop_compacting(self) -> None:
        self._pool.stop_compacting()

    def close(self) -> None:
        self._pool.close()
