"""Named snapshots: RocksDB checkpoints, which share their files with the live store."""

import functools
import hashlib
import shutil
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from google.protobuf import json_format

from ps_core import limits, names, wire
from ps_core.errors import (
    ConflictError,
    CorruptionError,
    InvalidInputError,
    NotFoundError,
    NotReadyError,
)
from ps_core.files import rename_durably
from ps_core.schema import Progress
from ps_core.v1 import service_pb2 as rpc
from ps_server.engine.engine import Engine
from ps_server.engine.view import SnapshotView
from ps_server.state import labels
from ps_server.state.entries import Model, StoredTable, edited

_MANIFEST = "snapshot.json"


@dataclass(eq=False)
class _Kept:
    folder: Path
    manifest: rpc.Snapshot | None
    """None if it is damaged."""
    read_at: float

    @property
    def description(self) -> rpc.Snapshot:
        if self.manifest is None:
            raise CorruptionError(
                f"{str(self.folder / _MANIFEST)!r} is damaged; delete that snapshot, or restore or "
                "remove its folder and restart the server"
            )
        return self.manifest


class Snapshots:
    """A snapshot is made in the scratch folder and renamed, so it is whole or absent.

    `create` runs on one thread, and `promote`, `delete` and `expire` on one other. Any thread may
    call the rest, and of those only `open` waits for the disk.
    """

    def __init__(self, engine: Engine, grace: float, on_change: Callable[[], object]) -> None:
        """A snapshot does not expire for `grace` seconds after it was read."""
        self._engine = engine
        self._grace = grace
        self._on_change = on_change
        self._files = engine.snapshot_files
        self._lock = threading.Lock()  # guards the next two; never held across I/O
        # Whoever was reading before a restart gets the time to come back.
        self._kept = {
            path.parent: _Kept(path.parent, _read_manifest(path), time.monotonic())
            for path in engine.directory.snapshots.glob(f"*/{_MANIFEST}")
        }
        self._readers: Counter[Path] = Counter()

    def of_model(self, model: str | None) -> list[rpc.Snapshot]:
        """Oldest first. Of all models, those that are damaged are left out."""
        with self._lock:
            kept = [each for each in self._kept.values() if each.manifest or model is not None]
        found = (each.description for each in kept if model in (None, each.description.model))
        return sorted(found, key=lambda snapshot: snapshot.time)

    def find(self, model: str, name: str) -> rpc.Snapshot | None:
        kept = self._kept.get(self._folder(model, name))
        return kept.description if kept else None

    def open(self, model: str, name: str, *, for_rows: bool = True) -> SnapshotView:
        folder = self._folder(model, name)
        with self._lock:
            if for_rows and (kept := self._kept.get(folder)):
                kept.read_at = time.monotonic()
        return self._files.open(self._existing(model, name).folder, name)

    def if_open(self, model: str, name: str) -> SnapshotView | None:
        """What `open` would give, if that takes no waiting."""
        folder = self._folder(model, name)
        with self._lock:
            if kept := self._kept.get(folder):
                kept.read_at = time.monotonic()
        return self._files.if_open(folder) if kept else None

    @contextmanager
    def reading(self, model: str, name: str) -> Iterator[rpc.Snapshot]:
        """Keeps it from expiring."""
        folder = self._folder(model, name)
        with self._lock:
            self._readers[folder] += 1
        try:
            yield self._existing(model, name).description
        finally:
            with self._lock:
                self._readers -= Counter([folder])

    def create(self, wanted: rpc.Snapshot) -> rpc.Snapshot:
        """If `wanted` has a progress, it is a cut, and its run must stand just there."""
        folder = self._folder(wanted.model, wanted.name)
        if existing := self.find(wanted.model, wanted.name):
            if wanted.token and existing.token == wanted.token:
                return existing
            raise ConflictError(f"snapshot {wanted.name!r} exists; delete it or use a new name")
        if len(self._kept) >= limits.SNAPSHOTS:
            raise InvalidInputError(f"a server keeps {limits.SNAPSHOTS} snapshots; delete some")
        _current_tables(self._engine.live.catalog.model(wanted.model))
        draft = self._engine.directory.scratch / uuid.uuid4().hex
        try:
            draft.mkdir()
            model = self._files.write(wanted.model, draft).model(wanted.model)
            snapshot = _describe(model, wanted)
            (draft / _MANIFEST).write_text(json_format.MessageToJson(snapshot) + "\n")
            rename_durably(draft, folder)
            with self._lock:
                self._kept[folder] = _Kept(folder, snapshot, -self._grace)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
            self._on_change()
        return snapshot

    def promote(self, request: rpc.PromoteRequest) -> rpc.Label:
        if request.snapshot:
            self._existing(request.model, request.snapshot)
        catalog = self._engine.committer.apply(lambda now: labels.promote(now, request)).result()
        self._on_change()
        self._engine.log.sync_all()  # a power cut must not bring back a model that was withdrawn
        return catalog.model(request.model).labels[request.label]

    def delete(self, model: str, name: str) -> None:
        kept, current = self._existing(model, name), self._engine.live.catalog.model(model)
        if current.entry.rolling_back == name:
            raise NotReadyError(f"a rollback to {name!r} is unfinished; run it again first")
        if found := labels.labels_on(current, name):
            raise ConflictError(
                f"snapshot {name!r} has the label {found[0]!r}; move or remove the label first"
            )
        self._remove(kept, unless_read=False)

    def expire(self, model: str, name: str) -> str:
        """Delete it if nothing speaks against that, or say what does."""
        kept = self._kept.get(self._folder(model, name))
        current = self._engine.live.catalog.model(model)
        if kept is None:
            return ""
        if not kept.description.expires:
            return "it was given a name"
        if found := labels.labels_on(current, name):
            return f"it has the label {found[0]!r}"
        if current.entry.rolling_back == name:
            return "a rollback to it is unfinished"
        return "" if self._remove(kept, unless_read=True) else "it is being read"

    def _remove(self, kept: _Kept, *, unless_read: bool) -> bool:
        with self._lock:
            read = kept.folder in self._readers or time.monotonic() - kept.read_at < self._grace
            if read and unless_read:
                return False
            del self._kept[kept.folder]
        self._on_change()
        self._files.remove(kept.folder)
        return True

    @functools.lru_cache(limits.SNAPSHOTS)  # noqa: B019 - this lasts as long as the process
    def _folder(self, model: str, name: str) -> Path:
        # A hash, so that nothing a client sends becomes part of a path.
        key = f"{model}\0{names.check_name(name, 'snapshot')}"
        return self._engine.directory.snapshots / hashlib.sha256(key.encode()).hexdigest()[:32]

    def _existing(self, model: str, name: str) -> _Kept:
        kept = self._kept.get(self._folder(model, name))
        if kept is None:
            known = ", ".join(repr(snapshot.name) for snapshot in self.of_model(model)[-5:])
            is_label = name == "latest" or name in self._engine.live.catalog.model(model).labels
            raise NotFoundError(
                f"model {model!r} has no snapshot {name!r}; it has {known or 'none'}"
                + ". That name is a label's, so give it as the label" * is_label
            )
        return kept


def _current_tables(model: Model) -> list[StoredTable]:
    """All but the leftovers. Raises unless they are fit for a snapshot."""
    model.check_whole()
    if not model.tables:
        raise NotFoundError(
            f"model {model.entry.name!r} has no tables to snapshot; check the model name"
        )
    for table in model.loading.values():
        if not table.entry.leftover:
            raise NotReadyError(f"table {table.name!r} is loading; wait until its trainer flushes")
    return [table for table in model.tables.values() if not table.entry.leftover]


def _describe(model: Model, wanted: rpc.Snapshot) -> rpc.Snapshot:
    """`model` is the snapshot's own, in which a load may have begun since it was asked for."""
    snapshot = edited(wanted, time=time.time(), tables=len(model.tables))
    parts = {model.progress(table): table for table in _current_tables(model)}
    if not wanted.HasField("progress"):
        snapshot.progress.CopyFrom(wire.encode_progress(Progress.of_tables(parts)))
        return snapshot
    if wire.decode_progress(wanted.progress) not in parts:
        raise NotReadyError("the run lost its tables, or a rank has rows with NaN or infinity")
    for progress, table in parts.items():
        if progress.epoch and not progress.settled:
            raise NotReadyError(
                f"table {table.name!r} is of run {progress.run!r}, which is not at one step; "
                "flush that run, or give it a model name of its own"
            )
    return snapshot


def _read_manifest(path: Path) -> rpc.Snapshot | None:
    try:
        return json_format.Parse(path.read_bytes(), rpc.Snapshot(), ignore_unknown_fields=True)
    except (json_format.ParseError, ValueError):
        return None
