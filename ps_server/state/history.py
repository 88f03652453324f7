"""A model's history on this shard: its snapshots, each with a parent, and the head.

The head is the snapshot that the live model last came from. A new snapshot becomes the head, with
the old head as its parent. A rollback, or a run that starts from a snapshot, moves the head there.
Every shard does this by itself, and clients join the results, as `Head` in service.proto describes.
"""

import hashlib
from collections.abc import Iterator, Mapping

from ps_core import limits, tags
from ps_core.errors import InvalidInputError, NotFoundError
from ps_core.v1 import service_pb2 as rpc
from ps_server.state import epochs
from ps_server.state.catalog import Catalog
from ps_server.state.commit import Commit
from ps_server.state.entries import Model, edited
from ps_server.v1 import store_pb2 as pb

FIRST_LINEAGE = "first"
"""The lineage of snapshots taken before any trainer began a lineage, or under formats 1 and 2."""
_SHOWN = 5


def identity(run: str, occasion: str) -> str:
    """A snapshot's token, which every shard works out alike."""
    return hashlib.sha256(f"{run}\0{occasion}".encode()).hexdigest()[:32]


def in_order(model: Model) -> list[rpc.Snapshot]:
    return sorted(model.snapshots.values(), key=lambda snapshot: (snapshot.order, snapshot.name))


def find(model: Model, name: str) -> rpc.Snapshot:
    if snapshot := model.snapshots.get(name):
        return snapshot
    known = ", ".join(repr(snapshot.name) for snapshot in in_order(model)[-_SHOWN:])
    is_label = name == "latest" or name in model.labels
    raise NotFoundError(
        f"model {model.entry.name!r} has no snapshot {name!r}; it has {known or 'none'}"
        + ". That name is a label's, so give it as the label" * is_label
        + ". This shard has lost history of the model" * bool(model.lost)
    )


def ancestry(model: Model) -> Iterator[rpc.Snapshot]:
    """The snapshots that the live model came from, newest first."""
    remaining = {snapshot.token: snapshot for snapshot in model.snapshots.values()}
    token = model.entry.head.snapshot
    while snapshot := remaining.pop(token, None):
        yield snapshot
        token = snapshot.parent


def after_head(model: Model, snapshot: rpc.Snapshot, lowest_order: int) -> rpc.Snapshot:
    """A new snapshot, as the successor of the model's head."""
    head = model.entry.head
    return edited(
        snapshot,
        token=snapshot.token or identity(snapshot.model, snapshot.name),
        parent=head.snapshot,
        lineage=head.lineage or FIRST_LINEAGE,
        order=max(head.order + 1, lowest_order),
    )


def record(catalog: Catalog, snapshot: rpc.Snapshot) -> Commit:
    """Note a snapshot whose files are in place. It is abandoned if the head has moved on."""
    commit = Commit()
    entry = edited(catalog.model(snapshot.model).entry, snapshot_noted=catalog.position + 1)
    if snapshot.order > entry.head.order:
        if snapshot.lineage == (entry.head.lineage or FIRST_LINEAGE):
            snapshot = edited(snapshot, parent=entry.head.snapshot)  # its parent may have gone
        rewind(entry, snapshot, snapshot.order)
    commit.stored.models.append(entry)
    commit.stored.snapshots.append(snapshot)
    return commit


def forget(catalog: Catalog, model_name: str, name: str) -> Commit:
    """Take a snapshot out of the history. Its parent takes its place."""
    commit, model = Commit(), catalog.model(model_name)
    if gone := model.snapshots.get(name):
        commit.removed.snapshots.add(model=model_name, name=name)
        children = (each for each in model.snapshots.values() if each.parent == gone.token)
        commit.stored.snapshots.extend(edited(child, parent=gone.parent) for child in children)
        if model.entry.head.snapshot == gone.token:
            commit.stored.models.append(model.entry)
            commit.stored.models[0].head.snapshot = gone.parent
    return commit


def tag(catalog: Catalog, request: rpc.TagSnapshotRequest) -> Commit:
    tags.check({key: value.json for key, value in request.tags.items()})
    catalog.model(request.model).check_writable()
    snapshot = edited(find(catalog.model(request.model), request.name))
    merge_tags(snapshot, request.tags)
    if sum(value.json != tags.REMOVED for value in snapshot.tags.values()) > limits.TAGS:
        raise InvalidInputError(f"a snapshot has at most {limits.TAGS} tags; remove some")
    return Commit(stored=pb.Entries(snapshots=[snapshot]))


def merge_tags(snapshot: rpc.Snapshot, given: Mapping[str, rpc.Tag]) -> None:
    """Update a draft with the newer of each tag, and forget all but the newest removals."""
    for key, value in given.items():
        if key not in snapshot.tags or value.version >= snapshot.tags[key].version:
            snapshot.tags[key].CopyFrom(value)
    removed = [key for key, value in snapshot.tags.items() if value.json == tags.REMOVED]
    for key in sorted(removed, key=lambda key: (snapshot.tags[key].version, key))[: -limits.TAGS]:
        del snapshot.tags[key]


def rewind(model: pb.Model, target: rpc.Snapshot, lowest_order: int) -> None:
    """Move the head in a draft of the model's entry. All that does not lead there is abandoned."""
    # A run that comes from a backup gives the order there, which new disks may never have reached.
    epochs.check(target.order, "a snapshot's order")
    order = max(model.head.order + 1, target.order + 1, lowest_order)
    model.head.CopyFrom(rpc.Head(snapshot=target.token, lineage=target.lineage, order=order))


def takes_tables(model: Model, hello: rpc.Hello) -> bool:
    """True if the Hello claims a table that some other run has written, or that is lost here."""
    claimed = [claim.schema.name for claim in hello.claims]
    found = filter(None, map(model.tables.get, claimed))
    written = any(table.entry.run != hello.run and model.progress(table).epoch for table in found)
    return written or not model.lost.isdisjoint(claimed)


def begin(model: pb.Model, run: pb.Run, hello: rpc.Hello, *, takes_tables: bool) -> None:
    """Let a Hello's origin take effect on drafts of the entries, once for all the run's ranks."""
    origin, head = hello.origin, model.head
    if origin.number <= run.origin or not hello.claims:
        return
    lowest_order = origin.snapshot.order if origin.repeated else run.epoch
    if origin.repeated and model.loss.incarnations and head.order:
        pass  # a peer has shown this shard its loss, and with that the head
    elif origin.HasField("snapshot"):
        rewind(model, origin.snapshot, lowest_order)
    elif origin.afresh and takes_tables:
        head.lineage, head.order = run.name, max(head.order + 1, lowest_order)
    else:
        # A run with tables of its own joins the lineage, unless a later Hello takes another's.
        head.lineage = head.lineage or run.name
        if not takes_tables:
            return
    run.origin = origin.number


def to_preserve(catalog: Catalog, hello: rpc.Hello) -> rpc.Snapshot | None:
    """The snapshot that must be taken before this Hello is granted, if any."""
    model, run = catalog.model(hello.model), catalog.run(hello.model, hello.run)
    name = f"before-{hello.run[:64]}"
    begun = run is not None and run.entry.origin > 0
    if begun or name in model.snapshots or model.lost or not takes_tables(model, hello):
        return None
    token = identity(hello.run, "before")
    return rpc.Snapshot(model=hello.model, name=name, token=token, expires=True, preserved=True)
