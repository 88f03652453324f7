"""The files of snapshots: writing them, opening them as views, and removing them.

A snapshot's folder has `rows`, a RocksDB checkpoint that shares its table files with the model's
live rows, and the model's part of the catalog.
"""

import contextlib
import itertools
import os
import shutil
import threading
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ps_core import limits
from ps_core.arrays import Array
from ps_core.errors import CorruptionError, NotFoundError
from ps_server.engine.catalog_file import last_changes, read_catalog, write_catalog
from ps_server.engine.cold import ColdRows, database_options
from ps_server.engine.cold_store import ColdStore
from ps_server.engine.committer import Committer
from ps_server.engine.directory import CATALOG, DataDirectory, model_key
from ps_server.engine.view import SnapshotView
from ps_server.state.catalog import Catalog
from ps_server.v1.store_pb2 import Checkpoint

_BLOCK_CACHE_BYTES = 64 * limits.MIB
"""All views share it, and so the blocks of the table files that they have in common."""
_OPEN_TABLES = limits.TABLES
"""The bound on tables in the catalogs of all open views together."""


@dataclass(frozen=True)
class DiskUsage:
    """The bytes that one model takes on a shard's disk."""

    live: int
    """Without the rows that are only in memory and in the log so far."""
    each: dict[Path, int]
    """By folder, the size of each snapshot, including the files that it shares."""
    snapshots: int
    """What all the snapshots take beyond the live rows, with each shared file counted once."""


@dataclass
class _Cached:
    view: SnapshotView
    used_at: int

    @property
    def share(self) -> float:
        return max(self.view.cold.share, len(self.view.catalog.tables) / _OPEN_TABLES)


class SnapshotFiles:
    """Any thread may call it. Only `if_open` never waits for the disk."""

    def __init__(self, directory: DataDirectory, cold: ColdStore, committer: Committer) -> None:
        self.damage: dict[Path, str] = {}
        """By folder, what opening or reading a snapshot has found to be wrong with it."""
        self._directory = directory
        self._cold = cold
        self._committer = committer
        self._options = database_options(_BLOCK_CACHE_BYTES)
        self._clock = itertools.count()
        self._lock = threading.Lock()  # held to change what follows, and to open or move a folder
        self._cached: dict[Path, _Cached] = {}
        self._alive = weakref.WeakValueDictionary[Path, SnapshotView]()
        """Also has the views that have left the cache and that a read still holds."""
        self._removed: dict[Path, weakref.ref[SnapshotView]] = {}
        """Folders that wait in the scratch folder for the last read of their view to end."""
        self._sizes: dict[Path, Array] = {}

    def write(
        self, model: str, folder: Path, edit: Callable[[Checkpoint], None] = lambda _: None
    ) -> Catalog:
        """Put all that has been committed to a model into an empty folder, and return its catalog.

        `edit` may change the catalog before it is written.
        The caller may add files of its own, and then gives the folder its name durably.
        """
        self._committer.write_back_all()
        checkpoint = self._cold.checkpoint(model, folder / "rows")
        edit(checkpoint)
        write_catalog(folder / CATALOG, checkpoint)
        return Catalog.restored(checkpoint)

    def open(self, folder: Path, name: str) -> SnapshotView:
        """The view of a folder. Errors call the snapshot by `name`."""
        if view := self.if_open(folder):
            return view
        with self._lock:
            view = self._alive[folder] = self._alive.get(folder) or self._load(folder, name)
            self._cached.pop(folder, None)
            newest = _Cached(view, next(self._clock))
            excess = newest.share + sum(each.share for each in self._cached.values()) - 1
            while excess > 0 and self._cached:
                oldest = min(self._cached, key=lambda each: self._cached[each].used_at)
                excess -= self._cached.pop(oldest).share
            self._cached[folder] = newest
            return view

    def if_open(self, folder: Path) -> SnapshotView | None:
        """What `open` would return, if that takes no waiting."""
        if cached := self._cached.get(folder):
            cached.used_at = next(self._clock)
            return cached.view
        return None

    def _load(self, folder: Path, name: str) -> SnapshotView:
        def damaged(cause: object) -> CorruptionError:
            self.damage[folder] = why = (
                f"snapshot {name!r} is damaged ({cause}); delete it, or restore its folder "
                f"{str(folder)!r}"
            )
            return CorruptionError(why)

        if not folder.exists():
            raise NotFoundError(f"snapshot {name!r} has just been deleted")
        checkpoint = read_catalog(folder / CATALOG, damaged)
        if not (folder / "rows").is_dir():
            raise damaged("its rows are missing")
        with contextlib.ExitStack() as opened:
            # RocksDB opens table files as it needs them. This path follows the folder when
            # `remove` moves it, and never leads to a later snapshot that has taken its name.
            descriptor = os.open(folder / "rows", os.O_RDONLY | os.O_DIRECTORY)
            opened.callback(os.close, descriptor)
            path = Path(f"/proc/self/fd/{descriptor}")
            rows = ColdRows(path, self._options, read_only=True, damaged=damaged)
            opened.callback(rows.close)
            earliest = max(last_changes(checkpoint).values(), default=0)
            rows.check_position(earliest, checkpoint.rows_position or checkpoint.position)
            view = SnapshotView(Catalog.restored(checkpoint), rows)
            weakref.finalize(view, opened.pop_all().close).atexit = False
        return view

    def remove(self, folder: Path) -> None:
        """Delete a folder, which a crash leaves complete or absent. Its view stays readable."""
        with self._lock:
            doomed = self._directory.discard(folder)
            self._cached.pop(folder, None)
            self._sizes.pop(folder, None)
            if view := self._alive.pop(folder, None):
                self._removed[doomed] = weakref.ref(view)
        if view:
            del view
            self.delete_unread()
        else:
            shutil.rmtree(doomed)

    def delete_unread(self) -> None:
        """Give back the disk of the removed folders whose views nobody holds any more."""
        with self._lock:
            unread = [path for path, view in self._removed.items() if view() is None]
            for path in unread:
                del self._removed[path]
        for path in unread:
            shutil.rmtree(path)

    def disk_usage(self, model: str, folders: Iterable[Path]) -> DiskUsage:
        """The disk that a model's live rows take, and its snapshots in these folders."""
        live = _file_sizes(self._directory.rows / model_key(model))
        each = {folder: self._snapshot_sizes(folder) for folder in folders}
        files = np.concatenate([live, *each.values()])
        distinct = files[np.unique(files[:, 0], return_index=True)[1]]
        totals = {folder: _total(sizes) for folder, sizes in each.items()}
        return DiskUsage(_total(live), totals, _total(distinct) - _total(live))

    def _snapshot_sizes(self, folder: Path) -> Array:
        """A snapshot's files never change, so they are listed once."""
        with self._lock:
            if folder not in self._sizes and folder.exists():
                self._sizes[folder] = _file_sizes(folder)
            return self._sizes.get(folder, _NO_FILES)


_NO_FILES = np.empty((0, 2), np.uint64)


def _file_sizes(folder: Path) -> Array:
    """The inode and the size of each file in or below a folder, which need not exist."""
    files = []
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):  # compacted meanwhile
                status = Path(parent, name).stat()
                files.append((status.st_ino, status.st_size))
    return np.array(files, np.uint64).reshape(-1, 2)


def _total(files: Array) -> int:
    return int(files[:, 1].sum())
