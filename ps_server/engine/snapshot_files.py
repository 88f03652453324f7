"""The files of snapshots: writing them, opening them as views, and removing them."""

import shutil
import threading
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ps_core.errors import NotFoundError
from ps_core.files import sync_path
from ps_server.engine.cold import ColdRows
from ps_server.engine.committer import Committer
from ps_server.engine.directory import DataDirectory
from ps_server.engine.view import SnapshotView
from ps_server.state.catalog import Catalog

_OPEN_VIEWS = 8


@dataclass(frozen=True)
class DiskUsage:
    """The bytes that one model takes on a shard's disk."""

    live: int
    each: dict[Path, int]
    """By folder, the size of each snapshot, including the files that it shares."""
    snapshots: int
    """What all the snapshots take beyond the live rows, with each shared file counted once."""


class SnapshotFiles:
    """Any thread may call it. Only `if_open` never waits for the disk."""

    def __init__(self, directory: DataDirectory, cold: ColdRows, committer: Committer) -> None:
        self._directory = directory
        self._cold = cold
        self._committer = committer
        self._opening = threading.Lock()  # rocksdict would re-create a folder that has just gone
        self._views: dict[Path, SnapshotView] = {}

    def write(self, model: str, folder: Path) -> Catalog:
        """Put all that has been committed to a model into an empty folder, and return its catalog.

        The caller may add files of its own, and rename the folder before it is first opened.
        """
        self._committer.write_back_all()
        self._cold.checkpoint(folder / "rows")
        return SnapshotView.open(folder / "rows").catalog

    def open(self, folder: Path, name: str) -> SnapshotView:
        """The view of a folder. Errors call the snapshot by `name`."""
        with self._opening:
            if not folder.exists():
                raise NotFoundError(f"snapshot {name!r} has just been deleted")
            view = self._views.pop(folder, None) or SnapshotView.open(folder / "rows")
            self._views[folder] = view
            if len(self._views) > _OPEN_VIEWS:
                del self._views[next(iter(self._views))]
            return view

    def if_open(self, folder: Path) -> SnapshotView | None:
        """What `open` would return, if that takes no waiting."""
        return self._views.get(folder)

    def remove(self, folder: Path) -> None:
        """Forget a folder's view and delete the folder, which a crash leaves complete or absent."""
        with self._opening:
            doomed = folder.rename(self._directory.scratch / uuid.uuid4().hex)
            self._views.pop(folder, None)
        sync_path(folder.parent)
        shutil.rmtree(doomed)

    def disk_usage(self, model: str, folders: Iterable[Path]) -> DiskUsage:
        """The disk that a model's live rows take, and its snapshots in these folders."""
        live = _sizes(self._directory.rows)
        each = {folder: _sizes(folder / "rows") for folder in folders}
        own = {file: n for sizes in each.values() for file, n in sizes.items() if file not in live}
        totals = {folder: sum(sizes.values()) for folder, sizes in each.items()}
        return DiskUsage(sum(live.values()), totals, sum(own.values()))


def _sizes(rows: Path) -> dict[int, int]:
    """The size of each table file, by its inode."""
    sizes = {}
    for path in rows.glob("*.sst"):
        try:
            status = path.stat()
        except FileNotFoundError:  # compacted meanwhile
            continue
        sizes[status.st_ino] = status.st_size
    return sizes
