"""Named snapshots: RocksDB checkpoints, which share their files with the live store."""

import functools
import hashlib
import shutil
import threading
import time
import uuid
from pathlib import Path

from google.protobuf import json_format

from ps_core import limits, names, wire
from ps_core.arrays import Ids
from ps_core.errors import (
    ConflictError,
    CorruptionError,
    InvalidInputError,
    NotFoundError,
    NotReadyError,
)
from ps_core.files import sync_path
from ps_core.schema import Progress
from ps_core.v1 import service_pb2 as rpc
from ps_server.engine.cold import ColdRows
from ps_server.engine.committer import Store
from ps_server.state.catalog import Catalog
from ps_server.state.records import Records, Space

_MANIFEST = "snapshot.json"
_OPEN_SNAPSHOTS = 4


class SnapshotReader:
    """Reads like a `Store`. RocksDB closes once the last reader lets go of it."""

    def __init__(self, folder: Path) -> None:
        self._cold = ColdRows(folder / "rows", 8 * limits.MIB, read_only=True)
        _, self.catalog = self._cold.load_catalog()
        self.page = self._cold.page

    def lookup(self, space: Space, ids: Ids) -> Records:
        records = space.layout.blank(len(ids))
        found, stored = self._cold.lookup(space, ids)
        records[found] = stored
        return records


class Snapshots:
    """A snapshot is made in the scratch folder and renamed, so it is whole or absent."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._open = functools.lru_cache(_OPEN_SNAPSHOTS)(SnapshotReader)
        self._opening = threading.Lock()  # rocksdict would re-create a folder that has just gone
        self.lock = threading.RLock()
        """Admits one change to snapshots, or one rollback. Taken before the store's locks."""

    def _folder(self, model: str, name: str) -> Path:
        # A hash, so that nothing a client sends becomes part of a path.
        key = f"{model}\0{names.check_name(name, 'snapshot')}"
        return self._store.directory.snapshots / hashlib.sha256(key.encode()).hexdigest()[:32]

    def _existing(self, model: str, name: str) -> Path:
        folder = self._folder(model, name)
        if not folder.exists():
            known = ", ".join(repr(snapshot.name) for snapshot in self.of_model(model)[-5:])
            raise NotFoundError(
                f"model {model!r} has no snapshot {name!r}; it has {known or 'none'}"
            )
        return folder

    def open(self, model: str, name: str) -> SnapshotReader:
        with self._opening:
            return self._open(self._existing(model, name))

    def of_model(self, model: str) -> list[rpc.Snapshot]:
        found = map(_read_manifest, self._store.directory.snapshots.glob(f"*/{_MANIFEST}"))
        return sorted((s for s in found if s.model == model), key=lambda snapshot: snapshot.time)

    def create(self, request: rpc.CreateSnapshotRequest) -> rpc.Snapshot:
        folder = self._folder(request.model, request.name)
        with self.lock:
            if folder.exists():
                existing = _read_manifest(folder / _MANIFEST)
                if request.token and existing.token == request.token:
                    return existing
                raise ConflictError(
                    f"snapshot {request.name!r} exists; delete it or use a new name"
                )
            if len(list(folder.parent.iterdir())) >= limits.SNAPSHOTS:
                raise InvalidInputError(f"a server keeps {limits.SNAPSHOTS} snapshots; delete some")
            with self._store.lock:
                _check_ready(self._store.catalog, request.model)
            self._store.write_back_all()
            draft = self._store.directory.scratch / uuid.uuid4().hex
            try:
                draft.mkdir()
                self._store.cold.checkpoint(draft / "rows")
                snapshot = _describe(SnapshotReader(draft).catalog, request)
                (draft / _MANIFEST).write_text(json_format.MessageToJson(snapshot) + "\n")
                sync_path(draft / _MANIFEST)
                sync_path(draft)
                draft.rename(folder)
                sync_path(folder.parent)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
            return snapshot

    def delete(self, model: str, name: str) -> None:
        with self.lock:
            folder = self._existing(model, name)
            if self._store.catalog.model(model).rolling_back == name:
                raise NotReadyError(f"a rollback to {name!r} is unfinished; run it again first")
            with self._opening:
                doomed = folder.rename(self._store.directory.scratch / uuid.uuid4().hex)
                self._open.cache_clear()
            shutil.rmtree(doomed)


def _check_ready(catalog: Catalog, model: str) -> None:
    catalog.check_whole(model)
    if not catalog.tables_of(model):
        raise NotFoundError(f"model {model!r} has no tables to snapshot; check the model name")
    for table in catalog.tables_of(model).values():
        if table.entry.loading:
            raise NotReadyError(f"table {table.name!r} is loading; wait until its trainer flushes")


def _describe(catalog: Catalog, request: rpc.CreateSnapshotRequest) -> rpc.Snapshot:
    _check_ready(catalog, request.model)  # again, as a load may have begun since
    tables = catalog.tables_of(request.model).values()
    return rpc.Snapshot(
        model=request.model,
        name=request.name,
        token=request.token,
        time=time.time(),
        progress=wire.encode_progress(Progress.of_tables(map(catalog.progress, tables))),
        tables=len(tables),
    )


def _read_manifest(path: Path) -> rpc.Snapshot:
    try:
        return json_format.Parse(path.read_bytes(), rpc.Snapshot(), ignore_unknown_fields=True)
    except (json_format.ParseError, ValueError):
        raise CorruptionError(f"{str(path)!r} is damaged; restore or remove its folder") from None
