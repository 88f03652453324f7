"""`Snapshots`: taking, leasing, labelling and deleting the snapshots of this shard."""

import shutil
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ps_core import key_tables, limits, wire
from ps_core.errors import (
    ConflictError,
    CorruptionError,
    InvalidInputError,
    NotFoundError,
    NotReadyError,
    UnavailableError,
)
from ps_core.files import rename_durably
from ps_core.v1 import service_pb2 as rpc
from ps_server.engine.engine import Engine
from ps_server.engine.snapshot_files import DiskUsage
from ps_server.engine.view import SnapshotView
from ps_server.snapshots import folders
from ps_server.state import copies, history, labels, rollback
from ps_server.state.catalog import Catalog
from ps_server.state.commit import Commit
from ps_server.state.entries import Model, StoredTable, edited

_Phase = rpc.DeleteSnapshotRequest.Phase
_DOOMED_SECONDS = 30.0
"""How long a shard that has agreed to a deletion waits to hear the outcome."""


class Snapshots:
    """The catalog lists them, and each has a folder, which is made in scratch and renamed.

    `create`, `keep_copy` and `retire` run on one thread, and `promote`, `tag`, `delete`
    and `expire` on one other. Any thread may call the rest, of which only `open` and `disk_usage`
    wait for the disk.
    """

    def __init__(self, engine: Engine, lease_seconds: float) -> None:
        self._engine = engine
        self._files = engine.snapshot_files
        self._lease_seconds = lease_seconds
        self._damage = self._files.damage
        self._damage.update(folders.reconcile(engine))
        self._latest: dict[str, tuple[Model, int, rpc.Snapshot]] = {}
        self._removing = threading.Lock()  # one at a time, or two might remove the same folder
        self._lock = threading.Lock()  # guards the rest, and is never held across I/O
        self._readers: Counter[Path] = Counter()
        # Whoever was reading before a restart gets the time to come back.
        self._read_at = dict.fromkeys(engine.directory.snapshots.glob("*/"), time.monotonic())
        self._doomed_at: dict[Path, float] = {}

    @property
    def damaged(self) -> int:
        return len(self._damage)

    def of_model(self, model: str) -> list[rpc.Snapshot]:
        """Oldest first."""
        found = history.in_order(self._model(model))
        by_token = {snapshot.token: snapshot for snapshot in found}
        return [self._described(snapshot, by_token.get(snapshot.parent)) for snapshot in found]

    def describe(self, model: str, name: str) -> rpc.Snapshot:
        snapshot = history.find(current := self._model(model), name)
        parents = (each for each in current.snapshots.values() if each.token == snapshot.parent)
        return self._described(snapshot, next(parents, None))

    def find(self, model: str, name: str) -> rpc.Snapshot | None:
        return self._model(model).snapshots.get(name)

    def latest(self, name: str) -> rpc.Snapshot | None:
        """The newest settled snapshot that the live model came from, as far as this shard knows."""
        model, damaged = self._model(name), self.damaged
        known = self._latest.get(name)
        if known and known[0].has_same_history(model) and known[1] == damaged:
            return known[2]
        for snapshot in history.ancestry(model):
            if snapshot.progress.settled and self._folder(name, snapshot.name) not in self._damage:
                self._latest[name] = model, damaged, snapshot
                return snapshot
        self._latest.pop(name, None)
        return None

    def disk_usage(self, model: str) -> tuple[DiskUsage, dict[str, int]]:
        """The model's disk usage, and by name the size of each of its snapshots."""
        paths = {name: self._folder(model, name) for name in self._model(model).snapshots}
        usage = self._files.disk_usage(model, paths.values())
        return usage, {name: usage.each.get(folder, 0) for name, folder in paths.items()}

    # Reading

    def open(self, model: str, name: str, *, for_rows: bool = True) -> SnapshotView:
        return self._files.open(self._readable(model, name, renew=for_rows), name)

    def if_open(self, model: str, name: str) -> SnapshotView | None:
        """What `open` would give, if that takes no waiting."""
        return self._files.if_open(self._readable(model, name, renew=True))

    def lease(self, model: str, name: str) -> None:
        self._check_not_doomed(self._readable(model, name, renew=True), name)

    @contextmanager
    def reading(self, model: str, name: str) -> Iterator[rpc.Snapshot]:
        """A lease that lasts until the block ends."""
        folder, snapshot = self._readable(model, name), history.find(self._model(model), name)
        with self._lock:
            self._readers[folder] += 1
        try:
            yield snapshot
        finally:
            with self._lock:
                self._readers[folder] -= 1
                if not self._readers[folder]:
                    del self._readers[folder]

    # Changing

    def create(self, wanted: rpc.Snapshot) -> rpc.Snapshot:
        """Take a snapshot. If `wanted` has a progress, it is a cut, whose run must be there."""
        folder = self._folder(wanted.model, wanted.name)
        if existing := self.find(wanted.model, wanted.name):
            if not (wanted.token and existing.token == wanted.token):
                raise ConflictError(f"snapshot {wanted.name!r} exists; delete it or use a new name")
        else:
            self._model(wanted.model).check_writable()
            _current_tables(self._model(wanted.model), wanted)

            def write(draft: Path) -> rpc.Snapshot:
                return _describe(self._files.write(wanted.model, draft).model(wanted.model), wanted)

            self._write(wanted.name, folder, write, _record)
        return self.describe(wanted.model, wanted.name)

    def keep_copy(self, request: rpc.EndCopyRequest) -> None:
        """Make a snapshot of the rows that a copy has brought, under the identity that it gives."""
        snapshot, source = copies.checked_snapshot(request), copies.target_name(request.session)
        model, name = snapshot.model, snapshot.name
        copies.in_session(self._engine.live.catalog, request.session)
        folder = self._folder(model, name)
        if (existing := self.find(model, name)) and folder not in self._damage:
            if existing.token == snapshot.token:
                return
            if self._model(model).entry.residence.role == rpc.Residence.ROLE_HOME:
                raise ConflictError(f"another snapshot has the name {name!r}; delete it first")
        if existing or folder in self._damage:
            self._remove(model, name)

        def write(draft: Path) -> rpc.Snapshot:
            self._files.write(source, draft, lambda found: copies.as_snapshot(found, request))
            return snapshot

        self._write(name, folder, write, copies.record)

    def promote(self, request: rpc.PromoteRequest) -> rpc.Label:
        if name := request.snapshot:
            self._check_not_doomed(self._readable(request.model, name), name)
        catalog = self._commit(lambda now: labels.promote(now, request))
        return catalog.model(request.model).labels[request.label]

    def tag(self, request: rpc.TagSnapshotRequest) -> rpc.Snapshot:
        catalog = self._commit(lambda now: history.tag(now, request))
        return catalog.model(request.model).snapshots[request.name]

    def delete(self, model: str, name: str, phase: _Phase) -> None:
        """Unlike `expire`, this takes no notice of leases."""
        current = self._model(model)
        if self._folder(model, name) not in self._damage:
            history.find(current, name)
        if phase != _Phase.PHASE_CANCEL:
            if current.entry.residence.role == rpc.Residence.ROLE_LEAVING:
                current.check_writable()
            if current.entry.rolling_back == name:
                raise NotReadyError(f"a rollback to {name!r} is unfinished; run it again first")
            if found := labels.labels_on(current, name):
                raise ConflictError(
                    f"snapshot {name!r} has the label {found[0]!r}; move or remove the label first"
                )
        self._take_phase(model, name, phase)

    def expire(self, model: str, name: str, phase: _Phase) -> str:
        """Take this phase of deleting a snapshot, or return the reason why it must stay."""
        current, folder = self._model(model), self._folder(model, name)
        if (snapshot := current.snapshots.get(name)) is None:
            return ""
        if phase != _Phase.PHASE_CANCEL:
            if current.entry.residence.role == rpc.Residence.ROLE_LEAVING:
                return "its model is being moved"
            if not snapshot.expires:
                return "it was given a name"
            if found := labels.labels_lately_on(current, name):
                return f"it is a recent target of the label {found[0]!r}"
            if current.entry.rolling_back == name:
                return "a rollback to it is unfinished"
            if (newest := self.latest(model)) and newest.name == name:
                return "it is the newest"
        with self._lock:
            idle = time.monotonic() - self._read_at.get(folder, -self._lease_seconds)
            leased = folder in self._readers or idle < self._lease_seconds
            # Once all shards have agreed it must go on all, though a read has begun meanwhile.
            if leased and phase in (_Phase.PHASE_WHOLE, _Phase.PHASE_ASK):
                return "it is being read"
            self._doomed_at[folder] = time.monotonic()
        self._take_phase(model, name, phase)
        return ""

    def retire(self, model: str) -> None:
        self._commit(lambda now: rollback.retire(now, model))
        for name in self._model(model).snapshots:
            self._remove(model, name)
        self._latest.pop(model, None)

    def _write(
        self,
        name: str,
        folder: Path,
        write: Callable[[Path], rpc.Snapshot],
        record: Callable[[Catalog, rpc.Snapshot], Commit],
    ) -> None:
        """`write` fills a draft of the folder, and `record` plans the entry in the catalog."""
        if folder.exists():
            raise ConflictError(f"a damaged snapshot has the name {name!r}; delete it first")
        models = self._engine.live.catalog.models.values()
        if sum(len(model.snapshots) for model in models) >= limits.SNAPSHOTS:
            raise InvalidInputError(f"a server keeps {limits.SNAPSHOTS} snapshots; delete some")
        draft = self._engine.directory.new_scratch_path()
        try:
            draft.mkdir()
            snapshot = write(draft)
            folders.write_manifest(draft, snapshot)
            rename_durably(draft, folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        try:
            self._commit(lambda now: record(now, snapshot))
        finally:
            if not self.find(snapshot.model, name):  # as when the disk is full
                self._files.remove(folder)

    def _take_phase(self, model: str, name: str, phase: _Phase) -> None:
        folder = self._folder(model, name)
        if phase == _Phase.PHASE_ASK:
            self._doomed_at[folder] = time.monotonic()
        elif phase == _Phase.PHASE_CANCEL:
            self._doomed_at.pop(folder, None)
        else:
            self._remove(model, name)

    def _remove(self, model: str, name: str) -> None:
        folder = self._folder(model, name)
        with self._removing:
            if folder.exists():
                self._files.remove(folder)
            self._engine.committer.apply(lambda now: history.forget(now, model, name)).result()
        with self._lock:
            for notes in (self._read_at, self._doomed_at, self._damage):
                notes.pop(folder, None)

    def _commit(self, plan: Callable[[Catalog], Commit]) -> Catalog:
        catalog = self._engine.committer.apply(plan).result()
        self._engine.log.sync_all()  # a power cut must not bring back a model that was withdrawn
        return catalog

    def _model(self, name: str) -> Model:
        return self._engine.live.catalog.model(name)

    def _folder(self, model: str, name: str) -> Path:
        return folders.folder_of(self._engine.directory.snapshots, model, name)

    def _readable(self, model: str, name: str, *, renew: bool = False) -> Path:
        folder = self._folder(model, name)
        if why := self._damage.get(folder):
            raise CorruptionError(
                f"snapshot {name!r} cannot be read, since {why}; use another, and delete this one"
            )
        history.find(self._model(model), name)
        if renew:
            with self._lock:
                self._read_at[folder] = time.monotonic()
        return folder

    def _check_not_doomed(self, folder: Path, name: str) -> None:
        if time.monotonic() - self._doomed_at.get(folder, -_DOOMED_SECONDS) < _DOOMED_SECONDS:
            raise UnavailableError(f"snapshot {name!r} may be about to be deleted; try again")

    def _described(self, snapshot: rpc.Snapshot, parent: rpc.Snapshot | None) -> rpc.Snapshot:
        return edited(
            snapshot,
            parent_name=parent.name if parent and parent.lineage == snapshot.lineage else "",
            damage=self._damage.get(self._folder(snapshot.model, snapshot.name), ""),
        )


def _record(catalog: Catalog, snapshot: rpc.Snapshot) -> Commit:
    catalog.model(snapshot.model).check_writable()  # or a move that has just begun would miss it
    return history.record(catalog, snapshot)


def _current_tables(model: Model, wanted: rpc.Snapshot) -> list[StoredTable]:
    """The model's tables except leftovers. Raises unless they are fit for a snapshot."""
    model.check_not_rolling_back()
    model.check_not_lost()
    if not model.tables:
        raise NotFoundError(
            f"model {model.entry.name!r} has no tables to snapshot; check the model name"
        )
    # What is about to be overwritten is better kept half sent than not at all.
    for table in () if wanted.preserved else model.loading.values():
        if not (table.entry.leftover or key_tables.holds_keys(table.name)):
            raise NotReadyError(f"table {table.name!r} is loading; wait until its trainer flushes")
    return [table for table in model.model_tables() if not table.entry.leftover]


def _describe(model: Model, wanted: rpc.Snapshot) -> rpc.Snapshot:
    """`model` is the snapshot's own, in which a load may have begun since it was asked for."""
    tables, overall = _current_tables(model, wanted), model.overall_progress()
    snapshot = edited(wanted, time=time.time(), tables=len(model.model_tables()))
    if not wanted.HasField("progress"):
        snapshot.progress.CopyFrom(wire.encode_progress(overall))
        snapshot.progress.settled &= not any(table.entry.loading for table in tables)
        return history.after_head(model, snapshot, overall.epoch)
    parts = {model.progress(table): table for table in tables}
    if wire.decode_progress(wanted.progress) not in parts:
        raise NotReadyError("the run lost its tables, or a rank has rows with NaN or infinity")
    for progress, table in parts.items():
        if progress.epoch and not progress.settled:
            raise NotReadyError(
                f"table {table.name!r} is of run {progress.run!r}, which is not at one step; "
                "flush that run, or give it a model name of its own"
            )
    return history.after_head(model, snapshot, wanted.progress.epoch)
