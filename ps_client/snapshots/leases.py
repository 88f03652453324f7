"""Leases, which keep a snapshot from expiring while somebody reads it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ps_client.connection import Connection, Endpoint
from ps_core.errors import PSError
from ps_core.v1 import service_pb2 as rpc

_RENEWALS_PER_LEASE = 4


@contextmanager
def leased(connection: Connection, snapshot: str) -> Iterator[None]:
    """Hold the snapshot on every shard until the block ends, and for one more lease at most."""
    request = rpc.LeaseSnapshotRequest(model=connection.model, name=snapshot)
    leases, ended = connection.ask_all("LeaseSnapshot", request), threading.Event()

    def renew(shard: Endpoint, seconds: float) -> None:
        while not ended.wait(seconds / _RENEWALS_PER_LEASE):
            # A shard that restarts leases all its snapshots. Other failures show in the reads.
            with suppress(PSError):
                shard.attempt("LeaseSnapshot", request, seconds)

    for shard, lease in zip(connection.fleet.shards, leases, strict=False):  # it may have moved
        threading.Thread(
            target=renew, args=(shard, lease.seconds), name="ps-lease", daemon=True
        ).start()
    try:
        yield
    finally:
        ended.set()
