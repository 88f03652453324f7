"""Taking in a copy of a model from another fleet or a backup. service.proto has the steps."""

from ps_core import key_tables, limits, names, tags, wire
from ps_core.errors import ConflictError, InvalidInputError, TableBusyError
from ps_core.v1 import data_pb2
from ps_core.v1 import service_pb2 as rpc
from ps_server.state import batches, epochs, history, tables
from ps_server.state.catalog import Catalog
from ps_server.state.commit import Commit
from ps_server.state.edits import Lookup, RowEdits
from ps_server.state.entries import Model, StoredTable, aside, edited, is_copy
from ps_server.state.handover import Handover
from ps_server.state.labels import merge_promotions
from ps_server.state.leases import Leases
from ps_server.state.membership import Membership
from ps_server.v1 import store_pb2 as pb


def target_name(session: rpc.CopySession) -> str:
    return aside(session.model) if session.aside else session.model


def is_current(model: Model) -> bool:
    """True if nothing has changed the model's rows since its last copy ended."""
    return 0 < model.changed <= model.entry.copy.position


def is_served(model: Model) -> bool:
    return is_current(model) and model.entry.copy.served and not model.lost


def in_session(catalog: Catalog, session: rpc.CopySession) -> Model:
    model = catalog.model(target_name(session))
    if not session.id or model.entry.copy.session != session.id:
        raise TableBusyError(
            f"a writer or another copy has taken model {session.model!r} from this one; try again"
        )
    return model


def begin(catalog: Catalog, leases: Leases, request: rpc.BeginCopyRequest) -> Commit:
    """Give the model just the tables of the request, all loading, and held by no run."""
    session, commit = request.session, Commit()
    _check_may_begin(catalog.model(session.model), leases, request)
    model = catalog.model(target_name(session))
    entry, left = edited(model.entry), dict(model.tables)
    for described in request.tables:
        schema = wire.decode_schema(described.schema)
        try:
            table = tables.redeclared(catalog, left[schema.name], schema)
            del left[schema.name]
        except (KeyError, ConflictError):
            table = tables.new_table(catalog, entry.name, schema, len(commit.stored.tables))
        commit.stored.tables.append(edited(table, loading=True, stale=True, full=False, run=""))
        commit.stored.tables[-1].ClearField("progress")
    if len({table.schema.name for table in commit.stored.tables}) < len(request.tables):
        raise InvalidInputError("a copy names one table twice")
    commit.removed.tables.extend(table.entry for table in left.values())
    for writer in (writer for run in model.runs.values() for writer in run.writers):
        # Retiring the writer drops its claims. Its next request learns that its batches are gone.
        commit.stored.writers.append(edited(writer, retired=True))
        commit.stored.writers.append(edited(writer, sequence=0, reset=not writer.closed))
    if request.recovering and not session.aside:
        wanted = {table.schema.name for table in request.tables}
        entry.loss.tables[:] = sorted(model.lost_with_keys | wanted)
        entry.loss.since = catalog.position + 1
    entry.copy.CopyFrom(pb.Copy(session=names.check_name(session.id, "session")))
    commit.stored.models.append(entry)
    return commit


def _check_may_begin(model: Model, leases: Leases, request: rpc.BeginCopyRequest) -> None:
    name = model.entry.name
    if not request.recovering:
        if not is_copy(model.entry.residence):
            raise ConflictError(f"model {name!r} is no copy here, and so is not overwritten")
        return
    model.check_writable()
    model.check_not_rolling_back()
    if request.session.aside:
        return
    runs = (run for run in model.runs.values() if not run.entry.fenced)
    if any(leases.is_connected(writer) for run in runs for writer in run.writers):
        raise TableBusyError(f"a writer holds model {name!r}")
    sound = (t for t in model.model_tables() if t.name not in model.lost and not t.entry.leftover)
    if any(not model.lost or model.progress(table).settled for table in sound):
        raise TableBusyError(f"model {name!r} has rows here that are not lost")


def store_rows(
    catalog: Catalog, lookup: Lookup, request: rpc.CopyRowsRequest, membership: Membership
) -> Commit:
    model, commit, edits = in_session(catalog, request.session), Commit(), RowEdits(lookup)
    table = before = model.find(request.table, exact=True)
    batch = rpc.Batch(changes=[{"table": table.name, "rows": rows} for rows in request.rows])
    checked = batches.check(batch, lambda _: before.schema, membership)
    entry = table.entry
    for item in checked:
        if len(item.refused):
            raise InvalidInputError(f"rows of table {table.name!r} hold NaN or infinity")
        entry = tables.with_boundaries(entry, item.batch.columns)
    if entry is not table.entry or not entry.written:
        table = StoredTable(edited(entry, written=True))
        commit.stored.tables.append(table.entry)
    for item in checked:
        edits.put(table, item.batch, stamp=0)
        edits.delete(table, item.batch.deleted, item.batch.columns)
    commit.blocks = edits.blocks
    return commit


def end(catalog: Catalog, request: rpc.EndCopyRequest) -> Commit:
    """Note what the rows now equal and, if the request says so, let them be read."""
    commit, position = Commit(), catalog.position + 1
    model = in_session(catalog, request.session)
    entry = edited(model.entry)
    entry.copy.CopyFrom(pb.Copy(cursors=request.cursors, snapshot=request.holds, position=position))
    if request.serve:
        handover = Handover(request.states)
        for described in request.tables:
            table = _finished(model.find(described.schema.name, exact=True).entry, described)
            table.loaded, table.filled = table.loaded or position, position
            handover.keep_edits(table, position)
            commit.stored.tables.append(table)
        if request.handover >= request.HANDOVER_FENCES:
            handover.keep_fences(commit, model, entry)
        if request.handover == request.HANDOVER_WRITERS:
            handover.keep_writers(commit, model)
        entry.copy.served, entry.trained = True, request.trained or handover.trained
        del entry.loss.tables[:]
    commit.stored.models.append(entry)
    return commit


def _finished(entry: pb.Table, described: data_pb2.Table) -> pb.Table:
    epochs.check(described.progress.epoch)
    table = edited(entry, loading=described.loading, leftover=described.leftover, repairing=False)
    table.epoch, table.first_stamp = described.progress.epoch, table.last_stamp + 1
    table.progress.CopyFrom(described.progress)
    table.ClearField("edits")
    table.ClearField("trained")
    return table


def as_snapshot(checkpoint: pb.Checkpoint, request: rpc.EndCopyRequest) -> None:
    """Turn the catalog of a copy that is under way into that of the finished snapshot.

    Rows that were gathered aside have never been the model's live rows. Their snapshot is put at
    position 0, before every table was created, so that nobody catches up from it by changed ids.
    """
    name, entries = request.session.model, checkpoint.entries
    model = in_session(Catalog.restored(checkpoint), request.session)
    kept = pb.Entries(models=[{"name": name, "trained": request.trained}], epochs=entries.epochs)
    for described in request.tables:
        table = _finished(model.find(described.schema.name, exact=True).entry, described)
        table.model, table.loaded = name, table.loaded or table.created
        if described.schema.name in request.edited:
            table.trained.CopyFrom(described.progress)
            table.edits.add(position=table.created, whole_table=True)
        kept.tables.append(table)
    entries.CopyFrom(kept)
    checkpoint.changed.clear()
    checkpoint.changed[name] = model.changed
    if request.session.aside:
        checkpoint.rows_position, checkpoint.position = checkpoint.position, 0


def checked_snapshot(request: rpc.EndCopyRequest) -> rpc.Snapshot:
    """The request's snapshot, without what a shard works out for itself."""
    count = sum(not key_tables.holds_keys(table.schema.name) for table in request.tables)
    snapshot = edited(request.snapshot, model=request.session.model, tables=count)
    names.check_name(snapshot.token, "token")
    epochs.check(snapshot.order, "a snapshot's order")
    _check_tags(snapshot)
    return edited(snapshot, copied=True, parent_name="", damage="", bytes=0)


def record(catalog: Catalog, snapshot: rpc.Snapshot) -> Commit:
    """Note a copied snapshot whose files are in place. The head stays until `set_history`."""
    entry = edited(catalog.model(snapshot.model).entry, snapshot_noted=catalog.position + 1)
    return Commit(stored=pb.Entries(models=[entry], snapshots=[snapshot]))


def set_history(catalog: Catalog, request: rpc.CopyHistoryRequest) -> Commit:
    """Take over the head, the parents and the tags, and join the labels with this shard's."""
    commit, model = Commit(), catalog.model(request.model)
    entry = edited(model.entry)
    if not is_copy(entry.residence):
        model.check_writable()
    epochs.check(request.head.order, "the head's order")
    # At home, a trainer may have moved the head further since the copy was read.
    if is_copy(entry.residence) or request.head.order >= entry.head.order:
        entry.head.CopyFrom(request.head)
    if entry != model.entry:
        commit.stored.models.append(entry)
    here = {"", *(snapshot.token for snapshot in model.snapshots.values())}
    for given in request.snapshots:
        known = model.snapshots.get(given.name)
        if known and known.token == given.token:
            snapshot = edited(known, parent=given.parent if given.parent in here else known.parent)
            _check_tags(given)
            history.merge_tags(snapshot, given.tags)
            commit.stored.snapshots.extend([snapshot] if snapshot != known else [])
    if len(request.labels) > limits.LABELS:
        raise InvalidInputError(f"a model has at most {limits.LABELS} labels; remove one")
    for label in request.labels:
        merge_promotions(commit, model, label)
    drop_aside(catalog, commit, request.model)
    return commit


def drop_aside(catalog: Catalog, commit: Commit, model: str) -> None:
    if (hidden := catalog.model(aside(model))).tables:
        commit.removed.tables.extend(table.entry for table in hidden.tables.values())
        commit.stored.models.add(name=hidden.entry.name)


def _check_tags(snapshot: rpc.Snapshot) -> None:
    for key, tag in snapshot.tags.items():
        tags.check({key: tag.json})
    if len(snapshot.tags) > 2 * limits.TAGS:  # with those that were removed
        raise InvalidInputError(f"a snapshot has at most {limits.TAGS} tags; remove some")
