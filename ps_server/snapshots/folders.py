"""The folder of each snapshot, and bringing the catalog into line with those that a start finds."""

import hashlib
import logging
from functools import lru_cache, partial
from pathlib import Path

from google.protobuf import json_format

from ps_core import limits, names
from ps_core.v1 import service_pb2 as rpc
from ps_server.engine.engine import Engine
from ps_server.state import copies, history
from ps_server.state.catalog import Catalog
from ps_server.state.commit import Commit
from ps_server.state.entries import edited

logger = logging.getLogger(__name__)

MANIFEST = "snapshot.json"


@lru_cache(2 * limits.SNAPSHOTS)
def folder_of(root: Path, model: str, name: str) -> Path:
    """Its name is a hash, so that nothing a client sends becomes part of a path."""
    key = f"{model}\0{names.check_name(name, 'snapshot')}"
    return root / hashlib.sha256(key.encode()).hexdigest()[:32]


def write_manifest(folder: Path, snapshot: rpc.Snapshot) -> None:
    (folder / MANIFEST).write_text(json_format.MessageToJson(snapshot) + "\n", encoding="utf-8")


def reconcile(engine: Engine) -> dict[Path, str]:
    """Make the catalog list just the snapshots that have a folder. Returns why some are damaged.

    A folder is made before its entry and removed before it, so a crash leaves the two apart. The
    snapshots of formats 1 and 2 have no entries at all, and get a history here, in order of time.
    """
    root, apply = engine.directory.snapshots, engine.committer.apply
    manifests = {folder: _read_manifest(folder) for folder in root.glob("*/") if folder.is_dir()}
    listed = set()
    for model in engine.live.catalog.models.values():
        for name in model.snapshots:
            listed.add(folder := folder_of(root, model.entry.name, name))
            if folder not in manifests:
                apply(partial(history.forget, model_name=model.entry.name, name=name)).result()
    unlisted = [
        manifest
        for folder, manifest in manifests.items()
        if manifest
        and folder not in listed
        and folder == folder_of(root, manifest.model, manifest.name)
    ]
    for manifest in sorted(unlisted, key=lambda each: (each.order, each.time)):
        apply(partial(_adopt, manifest=manifest)).result()
    damage = {
        folder: f"{str(folder / MANIFEST)!r} is damaged"
        for folder, manifest in manifests.items()
        if manifest is None
    }
    for why in damage.values():
        logger.error("%s, so that snapshot cannot be read; delete it", why)
    return damage


def _adopt(catalog: Catalog, manifest: rpc.Snapshot) -> Commit:
    if manifest.copied:
        return copies.record(catalog, manifest)
    if manifest.order:
        return history.record(catalog, manifest)
    model = catalog.model(manifest.model)
    snapshot = history.after_head(model, manifest, int(manifest.time * 1e6))
    # A model that an older release had rolled back has the target's name in place of a run's.
    run = model.overall_progress().run
    target = (
        model.snapshots.get(run.removeprefix("snapshot:")) if run.startswith("snapshot:") else None
    )
    if target is None or snapshot.order > model.entry.epoch:
        commit = history.record(catalog, snapshot)
        commit.stored.models[0].trained = True  # for all that the older formats can tell
        return commit
    commit = Commit()
    commit.stored.snapshots.append(edited(snapshot, parent=history.in_order(model)[-1].token))
    return commit


def _read_manifest(folder: Path) -> rpc.Snapshot | None:
    try:
        text = (folder / MANIFEST).read_bytes()
        manifest = json_format.Parse(text, rpc.Snapshot(), ignore_unknown_fields=True)
        names.check_name(manifest.name, "snapshot")
    except (json_format.ParseError, ValueError, OSError):
        return None
    return manifest
