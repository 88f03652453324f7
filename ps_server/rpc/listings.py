"""The calls that list a shard's models, and a model's snapshots and labels."""

import asyncio
import contextlib
from collections.abc import Iterable

import xxhash

from ps_core import wire
from ps_core.v1 import service_pb2 as rpc
from ps_server.shard import Shard
from ps_server.state.entries import Model, edited, is_aside

_WAIT_SECONDS = 5.0
_REMEMBERED_MODELS = 64


class Listings:
    """All methods but `models` must be called on the event loop."""

    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._known: dict[str, tuple[Model, int, rpc.ListSnapshotsResponse]] = {}

    async def snapshots(self, request: rpc.ListSnapshotsRequest) -> rpc.ListSnapshotsResponse:
        shard = self._shard
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_WAIT_SECONDS):
                while self._listing(request.model).version == request.unless_version:
                    if shard.stopping.is_set():
                        break
                    await shard.history_changed.wait()
                    shard.engine.live.catalog.model(request.model).check_here()
        listing = self._listing(request.model)
        if request.with_sizes:
            _, sizes = await shard.workers.listings.run(shard.snapshots.disk_usage, request.model)
            listing = edited(listing)
            for snapshot in listing.snapshots:
                snapshot.bytes = sizes.get(snapshot.name, 0)
        return listing

    def models(self, names: Iterable[str]) -> rpc.ListModelsResponse:
        response, catalog = rpc.ListModelsResponse(), self._shard.engine.live.catalog
        for model in map(catalog.model, names):
            if (not model.is_empty or model.lost) and not is_aside(model.entry.name):
                usage, _ = self._shard.snapshots.disk_usage(model.entry.name)
                response.models.add(
                    name=model.entry.name,
                    progress=wire.encode_progress(model.overall_progress()),
                    tables=len(model.model_tables()),
                    snapshots=model.snapshots,
                    labels=model.labels.values(),
                    active_at=_active_at(model),
                    row_bytes=usage.live,
                    snapshot_bytes=usage.snapshots,
                    lost_tables=len(model.lost),
                    residence={
                        "role": model.entry.residence.role,
                        "destination": model.entry.residence.destination,
                        "moved": model.entry.residence.moved,
                    },
                )
        return response

    def _listing(self, name: str) -> rpc.ListSnapshotsResponse:
        """Many followers ask for the same listing, so it is built only when it has changed."""
        model, snapshots = self._shard.engine.live.catalog.model(name), self._shard.snapshots
        if known := self._known.get(name):
            before, damaged, listing = known
            if before.has_same_history(model) and damaged == snapshots.damaged:
                return listing
        damaged = snapshots.damaged
        listing = rpc.ListSnapshotsResponse(
            snapshots=snapshots.of_model(name),
            labels=(model.labels[label] for label in sorted(model.labels)),
            head=model.entry.head,
            lost_tables=sorted(model.lost),
        )
        data = listing.SerializeToString(deterministic=True)
        listing.version = xxhash.xxh3_64_intdigest(data) or 1
        if len(self._known) >= _REMEMBERED_MODELS:
            self._known.clear()
        self._known[name] = model, damaged, listing
        return listing


def _active_at(model: Model) -> float:
    times = [
        *(writer.time for run in model.runs.values() for writer in run.writers),
        *(table.entry.epoch / 1e6 for table in model.tables.values()),
        *(snapshot.time for snapshot in model.snapshots.values()),
        *(label.history[-1].time for label in model.labels.values()),
    ]
    return max(times, default=0)
