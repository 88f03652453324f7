"""`follow` and `Replica`: keep a running inference model equal to the server's tables.

One thread takes groups of changes from a subscription, readies them while predictions go on, and
then holds predictions off just long enough to copy the rows in.
"""

import itertools
import logging
import os
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Self

import torch
from torch import nn

from ps_client import Client, Credentials, Subscription
from ps_client.events import CopyFinished, CopyStarted, Resynced, TableDropped
from ps_core.errors import ConflictError, PSError
from ps_core.names import check_name
from ps_core.schema import Progress
from serving_hooks.cache.fetcher import Fetcher
from serving_hooks.cache.table import CachedTable
from serving_hooks.follower.event_groups import EventGroup, next_group
from serving_hooks.follower.metrics import FollowerMetrics
from serving_hooks.follower.status import CALL_SECONDS, FollowerStats, Status
from serving_hooks.replica.discovery import find_destinations, find_readers
from serving_hooks.replica.gate import Gate, GateClosedError
from serving_hooks.replica.matching import Match, match
from serving_hooks.replica.tensors import Write

_log = logging.getLogger(__name__)
_numbers = itertools.count()
_metrics = FollowerMetrics(
    "ps_replica",
    counters={
        "cache_hits": "Distinct ids of a lookup that a cache held.",
        "cache_misses": "Distinct ids of a lookup that a cache lacked.",
        "cache_unanswered": "Cache misses that the server did not answer.",
    },
    gauges={"cache_rows": "Ids in the caches."},
)

_POLL_SECONDS = 0.2
_RETRY_SECONDS = 0.5


def follow(
    model: nn.Module,
    address: str | None = None,
    *,
    model_name: str | None = None,
    credentials: Credentials | None = None,
    exclude: Sequence[str] = (),
    prefix: str | None = None,
    name: str | None = None,
) -> "Replica":
    """Update `model` in place from the server, in the background, until the replica is closed.

    Raises `ConflictError` if the model does not match the server's tables. If the server is down or
    the trainer has not begun, the replica waits for them and makes that check then.

    Args:
        model: On the devices where it will stay. Calls of its modules never overlap an update.
        model_name: The server's namespace; by default `PS_MODEL`, or else "default".
        exclude: State_dict keys to leave as they are, as patterns such as `"calibration.*"`.
        prefix: What the server's names have in front of this model's keys; by default, whatever
            fits most tables.
        name: Shown in metrics, and in the server's list of followers.
    """
    if name is None:
        name = f"{socket.gethostname()}-{os.getpid()}-{next(_numbers)}"
    exclude = [exclude] if isinstance(exclude, str) else exclude

    def connect(timeout: float) -> Client:
        return Client(address, model_name, credentials=credentials, timeout=timeout)

    with ExitStack() as cleanup:
        return Replica(model, connect, exclude, prefix, name, cleanup)


class Replica:
    """A model that follows the server. `follow` makes one. Any thread may call its methods."""

    def __init__(
        self,
        model: nn.Module,
        connect: Callable[[float], Client],
        exclude: Sequence[str],
        prefix: str | None,
        name: str,
        cleanup: ExitStack,
    ) -> None:
        self._client = cleanup.enter_context(connect(CALL_SECONDS))
        self._prefix = prefix
        self._status = Status(self._client, check_name(name, "replica"))
        self._destinations = find_destinations(model, exclude)
        self._caches = [
            destination
            for destination in self._destinations
            if isinstance(destination, CachedTable)
        ]
        self._gpus = {
            d for destination in self._destinations for d in destination.devices if d.type == "cuda"
        }
        self._waiting_for = ""
        self._stop = threading.Event()
        self._gate = Gate()
        self._gate.guard(find_readers(model))
        cleanup.callback(self._gate.close)
        self._match = self._try_to_match()
        timeouts = (cache.timeout for cache in self._caches)
        self._fetcher = Fetcher(connect, timeouts, self._status.count_error)
        cleanup.callback(self._fetcher.close)
        for cache in self._caches:
            cache.fetcher = self._fetcher
            cleanup.callback(setattr, cache, "fetcher", None)
        cleanup.callback(_metrics.publish(self.stats))
        self._thread = threading.Thread(destination=self._run, name="ps-replica", daemon=True)
        self._thread.start()
        self._cleanup = cleanup.pop_all()

    @property
    def ready(self) -> bool:
        """Whether the model has had a full copy of every table. An outage does not undo this."""
        return self._status.ready

    @property
    def step(self) -> int | None:
        """All changes up to this step are in the model, and some later ones may be."""
        return self._status.progress.step

    @property
    def error(self) -> PSError | None:
        """What ended following, if anything did. The model serves on with the rows that it has."""
        return self._status.error

    def stats(self) -> FollowerStats:
        return self._status.stats(**sum((cache.counts() for cache in self._caches), Counter()))

    def wait_until_ready(self, timeout: float = 600) -> None:
        """Raises `TimeoutError`, saying what it still waits for, or else `error`."""
        if not self._status.wait(lambda: self.ready, timeout):
            raise TimeoutError(f"the replica is not ready after {timeout} s: {self._describe()}")

    def wait_for_step(self, step: int, timeout: float = 30) -> None:
        """Wait until the model has `step` of the server's latest run, or of a later one.

        If that run has flushed at `step`, this includes what its first flush there sent. Raises as
        `wait_until_ready` does.
        """
        deadline = time.monotonic() + timeout
        # Ask first: the step that we have may be of a run that is over, or from before a flush.
        latest = self._status.ask_server(timeout)
        flushed = latest.settled and latest.step == step

        def reached() -> bool:
            ours = self._status.progress
            if ours.step is None or ours.epoch < latest.epoch:
                return False
            awaits_flush = flushed and ours.epoch == latest.epoch and not ours.settled
            return ours.step >= step + awaits_flush

        if not self._status.wait(reached, deadline - time.monotonic()):
            raise TimeoutError(
                f"the replica lacks step {step} after {timeout} s: {self._describe()}"
            )

    def paused(self) -> AbstractContextManager[None]:
        """Hold updates off, to read the model's tensors or make several calls of one state.

        The rows of a `CachedEmbeddingBag` go on changing, since a miss always gets the latest.
        """
        return self._gate

    def close(self) -> None:
        """Stop following. The model keeps its values and goes on working."""
        self._stop.set()
        self._gate.close()
        self._thread.join()
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _describe(self) -> str:
        stats = self.stats()
        if self._stop.is_set():
            return "it is closed"
        if self._match is None:
            return self._waiting_for
        if not stats.connected:
            return f"it cannot reach {self._client.address}"
        if stats.copying or not stats.ready:
            return "it is taking a full copy, which ends only once the trainer has sent all rows"
        return f"it is at step {stats.step} of run {stats.run!r}"

    def _try_to_match(self) -> Match | None:
        """None if the server's tables may be yet to come."""
        try:
            tables = self._client.tables()
        except PSError as error:
            if not error.transient:
                raise
            self._waiting_for = str(error)
            self._status.count_error(error)
            return None
        found = match(self._destinations, tables, self._client.model, self._prefix)
        if not found.missing and not found.different:
            return found
        # The ranks of a run create their tables one after another.
        progress = Progress.of_tables(table.progress for table in tables)
        starting = any(table.loading for table in tables) or (
            progress.epoch > 0 and progress.step is None
        )
        if found.different or (tables and not starting and not self._waiting_for):
            raise found.error(self._client.model)
        reason = str(found.error(self._client.model)) if tables else "the server has no tables yet"
        if tables and not starting and reason != self._waiting_for:
            self._status.count_error(reason)
        self._waiting_for = reason
        return None

    def _run(self) -> None:
        error = None
        try:
            while self._match is None and not self._stop.wait(_RETRY_SECONDS):
                self._match = self._try_to_match()
            if self._match is not None:
                self._follow(self._match)
        except GateClosedError:
            pass  # `close` was called
        except Exception as cause:
            error = cause if isinstance(cause, PSError) else PSError(f"replica failed: {cause!r}")
            _log.exception("%s has stopped following", self._status.name)
        self._status.end(error)

    def _follow(self, found: Match) -> None:
        self._fetcher.learn_fleet()
        tables = list(found.destinations)
        cached = [
            t for t in tables if all(isinstance(x, CachedTable) for x in found.destinations[t])
        ]
        with (
            self._client.subscribe(
                tables, encoding=found.encoding, changes_only=cached, name=self._status.name
            ) as subscription,
            self._status.following(subscription, tables, required=True),
        ):
            while not self._stop.is_set():
                taken = next_group(subscription, _POLL_SECONDS)
                self._apply(taken, found, subscription)
                self._status.applied(taken)

    def _apply(self, taken: EventGroup, found: Match, subscription: Subscription) -> None:
        writes = []
        for changes in taken.changes:
            for destination in found.destinations.get(changes.table, ()):
                writes += destination.prepare(changes.batch, changes.encoding, changes.shard)
        self._write(writes)

        match taken.boundary:
            case CopyStarted(table=table, shard=shard):
                assert subscription.placement is not None
                for destination in found.destinations.get(table.name, ()):
                    problem = destination.difference(table)
                    if table.kind == "embedding" and found.encoding not in (
                        "exact",
                        destination.encoding,
                    ):
                        problem = f"it is an embedding table, and would come as {found.encoding}"
                    if problem:
                        raise ConflictError(
                            f"table {table.name!r} has changed, and now {problem}; "
                            "build the model as the trainer does and follow again"
                        )
                    destination.start_copy(table, shard, subscription.placement)
            case CopyFinished(table=name, shard=shard, complete=complete):
                for destination in found.destinations.get(name, ()):
                    for writes in destination.finish_copy(shard, complete):
                        self._write(writes)
            case TableDropped(table=name):
                self._report_gone(found.destinations.keys() & {name})
            case Resynced(tables=tables):
                self._report_gone(found.destinations.keys() - set(tables))

    def _report_gone(self, tables: set[str]) -> None:
        if tables:
            self._status.count_error(
                f"{len(tables)} of its tables are gone from the server, such as {min(tables)!r}; "
                "the model keeps their rows until they are back"
            )

    def _write(self, writes: list[Write]) -> None:
        if not writes:
            return
        with self._gate.exclusive(), torch.inference_mode():
            self._wait_for_gpus()  # a prediction's kernels may outlast its call
            for write in writes:
                write()
            self._wait_for_gpus()

    def _wait_for_gpus(self) -> None:
        for device in self._gpus:
            torch.cuda.synchronize(device)
