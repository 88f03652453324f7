"""Copying a trained model with the snapshots that `resume` may go on from."""

import logging
from dataclasses import replace

from ps_client import Client
from ps_client.snapshots.history import FIRST_LINEAGE, History, history_of
from ps_client.sources import residence
from ps_client.sources.fleet import FleetSource
from ps_client.sources.loader import check_digests
from ps_client.sources.source import Meter
from ps_core.errors import AccessDeniedError
from ps_core.v1 import service_pb2 as rpc
from ps_tools.mobility.mirror import Mirror

logger = logging.getLogger(__name__)


def copy_for_resuming(source: FleetSource, target: Client, meter: Meter) -> FleetSource | None:
    """Copy the snapshots too, since the live rows may be of a step without saved trainer state.

    It does nothing and returns None if a plain copy will do, or is all that the token allows.
    """
    if not _needs_snapshots(source, target):
        return None
    try:
        return _copy_with_snapshots(source, target, meter)
    except AccessDeniedError as error:
        logger.warning("no snapshot is copied, so `resume` may not go on there: %s", error)
        return None


def _needs_snapshots(source: FleetSource, target: Client) -> bool:
    """True if a trainer has taken snapshots of the model, and the target can begin its history."""
    history = history_of(source.client)
    if history.lineage in ("", FIRST_LINEAGE) or not history.whole():
        return False
    with residence.staying(target) as there:
        shards = residence.describe(there)
    # A copy that was cut short is still arriving, and belongs to no move.
    return all(
        (s.empty and not s.residence.role)
        or (s.residence.role == s.residence.ROLE_ARRIVING and not s.residence.move)
        for s in shards
    )


def _copy_with_snapshots(source: FleetSource, target: Client, meter: Meter) -> FleetSource:
    with residence.staying(target) as there:
        mirror = Mirror(source.client, there, meter, rpc.Residence.ROLE_ARRIVING)
        history, shards = history_of(source.client), list(range(len(there.placement())))
        mirror.claim(history, history_of(there))
        for snapshot in _resumable(history):
            mirror.copy(history, history.snapshots[snapshot], shards)
        history.promotions = {}  # a release is a decision about the source
        mirror.publish(history)
        chosen, source = source.tables, source.with_key_tables().pinned(meter)
        states = [shard.state for shard in residence.describe(source.client, with_state=True)]
        mirror.replicator.send(source, shards).end(rpc.EndCopyRequest(serve=True, states=states))
        check_digests(source, there, meter)
        records = [shard.residence for shard in residence.describe(there)]
        residence.change(there, records, [rpc.Residence()] * len(records))
    return replace(source, tables={name: source.tables[name] for name in chosen})


def _resumable(history: History) -> list[str]:
    """The newest whole snapshot, and the automatic snapshots of its lineage before it."""
    *earlier, newest = history.whole()
    own = (each for each in earlier if each.expires and each.lineage == newest.lineage)
    return [each.name for each in (*own, newest)]
