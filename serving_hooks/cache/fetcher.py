"""`Fetcher`: gets the rows that a replica's caches lack, and steers clear of shards that fail.

Only the prediction that meets an outage waits for it. From then on a thread for each suspect shard
repeats a small part of the failed call, and predictions leave that shard alone until it answers.
"""

import threading
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from ps_client import Client, Lookup
from ps_core.arrays import Ids, Mask
from ps_core.errors import PSError, UnavailableError
from ps_core.placement import Placement
from ps_core.schema import TableSchema

_PROBE_SECONDS = 0.2
_SOME_SHARD = -1
"""Stands for whichever shard fails a lookup by raw id, which asks them all."""


class Fetcher:
    """Thread-safe."""

    def __init__(
        self,
        connect: Callable[[float], Client],
        timeouts: Iterable[float],
        report: Callable[[PSError], None],
    ) -> None:
        self.snapshot: str | None = None
        """The snapshot to read, if any. It changes only while no prediction runs."""
        self.last_failure = ""
        self._clients = {timeout: connect(timeout) for timeout in set(timeouts)}
        self._report = report
        self._closed = threading.Event()
        self._lock = threading.Lock()
        self._probes: dict[int, threading.Thread] = {}

    def learn_fleet(self) -> None:
        """Find all shards now, since the given address may be down by the first miss."""
        try:
            for client in self._clients.values():
                client.placement()
        except UnavailableError as error:  # a miss will try again
            self._report(error)

    def reachable(self, schema: TableSchema, placement: Placement, keys: Ids) -> Mask:
        if not (down := list(self._probes)):
            return np.ones(len(keys), bool)
        if schema.raw_ids:
            return np.zeros(len(keys), bool)
        return ~np.isin(placement.shard_of(keys), down)

    def get(
        self, wanted: Sequence[tuple[TableSchema, Ids]], placement: Placement, timeout: float
    ) -> list[Lookup]:
        """Some tables' rows, in one call to each shard. A table with raw ids must come alone."""
        client, (first, keys) = self._clients[timeout], wanted[0]
        try:
            if first.raw_ids:
                return [client.get(first.name, keys, by_raw_id=True, snapshot=self.snapshot)]
            ids = {schema.name: keys for schema, keys in wanted}
            return list(client.get_many(ids, encoding="int8", snapshot=self.snapshot).values())
        except PSError as error:
            self._report(error)
            self.last_failure = str(error)
            for schema, keys in wanted if error.transient else ():
                shards = np.array([_SOME_SHARD]) if schema.raw_ids else placement.shard_of(keys)
                for shard, at in zip(*np.unique(shards, return_index=True), strict=True):
                    self._suspect(int(shard), client, schema, int(keys[at]))
            raise

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            probes = list(self._probes.values())
        for probe in probes:
            probe.join()
        for client in self._clients.values():
            client.close()

    def _suspect(self, shard: int, client: Client, schema: TableSchema, key: int) -> None:
        def answers() -> bool:
            try:
                client.get(schema.name, [key], by_raw_id=schema.raw_ids, snapshot=self.snapshot)
            except PSError as error:  # a refusal is an answer, and the next miss will report it
                return not error.transient
            return True

        def probe() -> None:
            while not answers() and not self._closed.wait(_PROBE_SECONDS):
                pass
            with self._lock:
                del self._probes[shard]

        with self._lock:
            if shard not in self._probes and not self._closed.is_set():
                self._probes[shard] = threading.Thread(target=probe, name="ps-probe", daemon=True)
                self._probes[shard].start()
