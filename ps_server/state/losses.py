"""How a shard learns that it has lost history. `Watermark` in service.proto has the idea."""

import logging
from collections.abc import Collection, Iterable

from ps_core.v1 import service_pb2 as rpc
from ps_server.state import epochs
from ps_server.state.catalog import Catalog
from ps_server.state.commit import Commit
from ps_server.state.entries import edited, is_aside
from ps_server.v1 import store_pb2 as pb

logger = logging.getLogger(__name__)

_INCARNATIONS_OF_A_PEER = 4
_NOTED_INCARNATIONS = 64


def report(catalog: Catalog, name: str, shard: int) -> rpc.ModelWatermarks | None:
    model = catalog.model(name)
    if model.is_empty or is_aside(name):
        return None
    position = max(model.changed, model.entry.snapshot_noted)
    return rpc.ModelWatermarks(
        model=name,
        own={"shard": shard, "incarnation": catalog.incarnation_at(position), "position": position},
        of_peers=model.entry.of_peers,
        head=model.entry.head,
        epoch=max([model.entry.epoch, *(table.entry.epoch for table in model.tables.values())]),
        locked=model.entry.locked,
        tables=(table.name for table in model.tables.values() if not table.entry.leftover),
    )


def witness(
    catalog: Catalog, reports: Collection[rpc.ModelWatermarks], shard: int, first_record: int
) -> Commit:
    """Take in what peers say of one model. This start of the server began at `first_record`."""
    model = catalog.model(next(iter(reports)).model)
    entry = edited(model.entry)
    for each in reports:
        if each.own.shard == shard:
            continue
        ours = (mark for mark in each.of_peers if mark.shard == shard)
        lacking = {mark.incarnation for mark in ours if not _has_record(catalog, mark)}
        if news := lacking.difference(entry.loss.incarnations):
            entry.loss.incarnations[:] = [*entry.loss.incarnations, *news][-_NOTED_INCARNATIONS:]
            _add_lost(entry, {*each.tables, *model.tables}, first_record)
            if each.head.order > entry.head.order:
                entry.head.CopyFrom(each.head)
            if each.epoch > entry.epoch and epochs.is_plausible(each.epoch):
                entry.epoch, entry.locked = each.epoch, each.locked
        if not model.is_empty or entry.loss.tables:
            _remember(entry, each.own)
    return Commit(stored=pb.Entries(models=[entry] if entry != model.entry else []))


def note(catalog: Catalog, name: str, tables: Iterable[str], first_record: int) -> Commit:
    """A writer has shown that batches which it was acknowledged for these tables are gone."""
    model = catalog.model(name)
    _add_lost(entry := edited(model.entry), tables, first_record)
    return Commit(stored=pb.Entries(models=[entry] if entry != model.entry else []))


def must_refill(catalog: Catalog, writer: pb.Writer) -> bool:
    """True if the writer loads a lost table, and has yet to hear of the loss.

    Its own batches may all be here. But the table counts as refilled only when every rank has sent
    or compared its rows again.
    """
    model = catalog.models.get(writer.model)
    if model is None or writer.joined >= model.entry.loss.since or writer.closed:
        return False
    claims = catalog.claims_of(writer.id)
    return any(claims[name].load for name in model.lost if name in claims)


def accept(catalog: Catalog, name: str) -> Commit:
    entry = edited(catalog.model(name).entry)
    if not entry.loss.tables:
        return Commit()
    logger.warning("the loss in model %r is accepted, so its rows are served as they are", name)
    del entry.loss.tables[:]
    return Commit(stored=pb.Entries(models=[entry]))


def forget_refilled(catalog: Catalog) -> Commit:
    commit = Commit()
    for name, model in catalog.models.items():
        if len(model.lost_with_keys) < len(model.entry.loss.tables):
            commit.stored.models.append(model.entry)
            commit.stored.models[-1].loss.tables[:] = sorted(model.lost_with_keys)
            if not model.lost:
                logger.info("model %r has been refilled", name)
    return commit


def _has_record(catalog: Catalog, mark: rpc.Watermark) -> bool:
    """True if this log has the marked record. Incarnation 0 is a forgotten one, and matches any."""
    known = catalog.incarnation_at(mark.position)
    return mark.position <= catalog.position and (
        known == mark.incarnation or not known or not mark.incarnation
    )


def _add_lost(entry: pb.Model, tables: Iterable[str], first_record: int) -> None:
    if news := set(tables).difference(entry.loss.tables):
        logger.error("this shard has lost history of model %r, in %d tables", entry.name, len(news))
        entry.loss.tables.extend(sorted(news))
    entry.loss.since = first_record


def _remember(entry: pb.Model, mark: rpc.Watermark) -> None:
    """Earlier incarnations are kept too, since the peer may not have been shown them yet."""
    theirs = [each for each in entry.of_peers if each.shard == mark.shard]
    for known in theirs:
        if known.incarnation == mark.incarnation:
            known.position = max(known.position, mark.position)
            return
    if len(theirs) >= _INCARNATIONS_OF_A_PEER:
        entry.of_peers.remove(theirs[0])
    entry.of_peers.append(mark)
