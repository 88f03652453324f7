"""The data directory: its format, identity, placement and lock."""

import fcntl
import functools
import hashlib
import json
import os
import shutil
import uuid
from pathlib import Path

from ps_core.errors import ConflictError, CorruptionError, InvalidInputError
from ps_core.files import sync_path, write_durably
from ps_core.placement import Placement

FORMAT = 3
CATALOG = "catalog"
"""The name of the catalog's file, in the data directory, a write-back and a snapshot."""
_PRODUCT = "raw-embedding-streaming ps-server"
_MARKER = "store.json"
_DRAFT = "store.json.new"


@functools.lru_cache(4096)
def model_key(model: str) -> str:
    """A model's name in paths. It is a hash, so that nothing a client sends is part of a path."""
    return hashlib.sha256(model.encode()).hexdigest()[:32]


class DataDirectory:
    """Opening one touches nothing unless it is empty or ours, and locks it until `close`."""

    def __init__(self, path: Path, placement: Placement, shard: int) -> None:
        self.path = path
        self.log = path / "log"
        self.catalog = path / CATALOG
        self.rows = path / "rows"
        self.incoming = path / "incoming"
        """A write-back that is committed, and that some model's RocksDB may have yet to ingest."""
        self.migration = path / "migration"
        self.changes = path / "changes"
        self.snapshots = path / "snapshots"
        self.scratch = path / "scratch"
        self.unsynced = path / "unsynced"
        """Names the boot of the machine whose memory holds log records that the disk may lack."""
        self._lock = -1
        try:
            self._take()
            self.identity = self._identify({"shard": shard, "buckets": list(placement.buckets)})
        except BaseException as error:
            self.close()
            if not isinstance(error, OSError):
                raise
            raise InvalidInputError(
                f"cannot write to the data directory {str(path)!r}: {error.strerror}; "
                "mend that or choose another --data-dir"
            ) from None

    @property
    def seed(self) -> int:
        """For the log's checksums, so that another store's log fails them."""
        return self.identity.int >> 96

    def prepare(self) -> None:
        """Make the folders, and record today's format, which keeps older servers out."""
        shutil.rmtree(self.scratch, ignore_errors=True)
        stored = json.loads((self.path / _MARKER).read_bytes())
        if stored["format"] < FORMAT:
            self._write_marker({**stored, "format": FORMAT})
        for folder in (self.log, self.rows, self.changes, self.snapshots, self.scratch):
            folder.mkdir(exist_ok=True)
        sync_path(self.path)

    def new_scratch_path(self) -> Path:
        return self.scratch / uuid.uuid4().hex

    def discard(self, folder: Path) -> Path:
        """Move a folder to where the next start deletes it, and return its new path."""
        moved = folder.rename(self.new_scratch_path())
        sync_path(folder.parent)
        return moved

    def _write_marker(self, contents: dict[str, object]) -> None:
        text = json.dumps(contents, indent=2) + "\n"
        write_durably(self.path / _MARKER, text, self.path / _DRAFT)

    def close(self) -> None:
        if self._lock >= 0:
            os.close(self._lock)
            self._lock = -1

    def _take(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        self._lock = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConflictError(
                f"the data directory {str(self.path)!r} is in use by another ps-server; "
                "stop that one or choose another --data-dir"
            ) from None
        if not os.access(self.path, os.W_OK):
            raise PermissionError(0, "it is read-only")

    def _identify(self, placement: dict[str, object]) -> uuid.UUID:
        where = f"the data directory {str(self.path)!r}"
        marker = self.path / _MARKER
        # A fresh volume has lost+found, and a first start that was killed may have left a draft.
        if not {entry.name for entry in self.path.iterdir()} - {"lost+found", _DRAFT}:
            identity = str(uuid.uuid4())
            self._write_marker(
                {"product": _PRODUCT, "format": FORMAT, "identity": identity, **placement}
            )
        try:
            stored = json.loads(marker.read_bytes()) if marker.exists() else {}
            if stored.get("product") != _PRODUCT:
                raise ConflictError(
                    f"{where} is not empty and was not made by ps-server; choose an empty one"
                )
            if stored["format"] > FORMAT:
                raise ConflictError(
                    f"{where} has the newer format {stored['format']}, and this ps-server reads "
                    f"up to {FORMAT}; upgrade it"
                )
            if any(stored[key] != value for key, value in placement.items()):
                raise ConflictError(
                    f"{where} holds shard {stored['shard']} of a placement with buckets "
                    f"{stored['buckets']}, not shard {placement['shard']} of "
                    f"{placement['buckets']}; start it as before, and use `ps-inspect move` to "
                    "move a model to another fleet"
                )
            return uuid.UUID(stored["identity"])
        except ConflictError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError):
            raise CorruptionError(
                f"{where} has a {_MARKER} that is damaged or not ps-server's; "
                "restore it from a backup, or choose an empty directory"
            ) from None
