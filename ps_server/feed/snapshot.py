"""Bringing a subscriber to a snapshot, and keeping its call open there."""

import asyncio
import time

from ps_core.v1 import service_pb2 as rpc
from ps_server.engine.changed_ids import OutOfReachError
from ps_server.feed.subscriber import HEARTBEAT_SECONDS, Subscriber
from ps_server.snapshots.store import Snapshots


class SnapshotSubscriber(Subscriber):
    async def run(self) -> None:
        """The open call is what keeps the snapshot from expiring."""
        snapshots = self._feed.snapshots
        with snapshots.reading(self.request.model, self.request.snapshot) as snapshot:
            await self._send_rows(snapshots)
            while True:
                self._check_running()
                self.caught_up_at = time.monotonic()
                await self._emit_position(
                    rpc.Position(progress=snapshot.progress), time.monotonic()
                )
                await asyncio.sleep(HEARTBEAT_SECONDS)

    async def _send_rows(self, snapshots: Snapshots) -> None:
        request = self.request
        view = await self._feed.pages.run(
            snapshots.open, request.model, request.snapshot, for_rows=False
        )
        target, model = view.catalog, view.catalog.model(request.model)
        await self._scope.check(model)
        reason = self._resume()
        self._foreign = self._replaced = False  # a snapshot is the whole truth, on any disk
        await (self._catch_up(target) if reason is None else self._copy_all(target, reason))
        while self._copies:
            try:
                await self._send_page(*await self._read_page(view))
            except OutOfReachError:
                await self._start_over(target)
        await self._finish_copies(model, view, self._unfinished)
        self.position, self._since = target.position, None
