"""`follow` and `Replica`: keep a running inference model equal to the server's tables."""

import itertools
import logging
import os
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Self

from torch import nn

from ps_client import Client, Credentials
from ps_client.backup.stand_in import backup_url
from ps_core import limits
from ps_core.errors import InvalidInputError, PSError
from ps_core.names import check_name
from ps_core.schema import Progress
from serving_hooks.cache.fetcher import Fetcher
from serving_hooks.follower.backups import Backups
from serving_hooks.follower.loop import CALL_SECONDS, Follower
from serving_hooks.follower.snapshots import choose_snapshot
from serving_hooks.follower.stats import FollowerStats, collector
from serving_hooks.follower.status import Status
from serving_hooks.replica.binding import Binding
from serving_hooks.replica.cuda_graphs import guard_graphs
from serving_hooks.replica.entrance import Entrance, forget_derived_weights
from serving_hooks.replica.forks import watch_forks
from serving_hooks.replica.matcher import Matcher
from serving_hooks.replica.sink import ModelSink, Update
from serving_hooks.replica.stage import Stage

_log = logging.getLogger(__name__)
_numbers = itertools.count()
_metrics = collector(
    "ps_replica",
    counters={
        "cache_hits": "Distinct ids of a lookup that a cache held.",
        "cache_misses": "Distinct ids of a lookup that a cache lacked.",
        "cache_unanswered": "Cache misses that the server did not answer.",
        "rows_skipped": "Rows of a table that has grown past the model.",
    },
    gauges={
        "cache_rows": "Ids in the caches.",
        "staged_bytes": "What the switch under way has staged, in memory and on disk.",
        "pause_seconds": "For how long the last switch held predictions off.",
    },
)


def follow(
    model: nn.Module,
    address: str | None = None,
    *,
    model_name: str | None = None,
    credentials: Credentials | None = None,
    exclude: Sequence[str] = (),
    prefix: str | None = None,
    name: str | None = None,
    label: str | None = None,
    snapshot: str | None = None,
    on_update: Callable[[Update], object] | None = None,
    start_from: str | Path | None = None,
    fallback: str | None = None,
    memory_limit: int = 256 * limits.MIB,
    spill_dir: str | Path | None = None,
) -> "Replica":
    """Update `model` in place from the server, in the background, until the replica is closed.

    Raises `ConflictError` if the model does not match the server's tables. If the server is down,
    or the tables, label or snapshot are yet to come, the replica waits and makes that check then.

    Args:
        model: Calls of its modules never overlap an update. If it is cast, moved, loaded or
            written later, the replica is not ready until it has taken a new full copy.
        model_name: The server's namespace; by default `PS_MODEL`, or else "default".
        exclude: State_dict keys to leave as they are, as patterns such as `"calibration.*"`.
        prefix: What the server's names have in front of this model's keys; by default, whatever
            fits most tables.
        name: Shown in metrics, and in the server's list of followers.
        label: Serve the snapshot that has this label, and switch at once when the label moves.
        snapshot: Serve this snapshot. With neither this nor a label, every change is followed.
        on_update: Called on the replica's thread once rows are in the model, which then stays as
            it is until the call returns.
        start_from: The URL or folder of `ps-inspect backup`; by default `PS_BACKUP`. The first copy
            is read there, even while the shards are down, and they send only what differs. If that
            fails, they send all, and an error is counted.
        fallback: The address of a mirror; by default `PS_FALLBACK`. A replica of a label follows it
            there while its own fleet cannot serve that label.
        memory_limit: Bytes of a switch to stage in memory. The rest waits in `spill_dir`, which is
            by default `TMPDIR`.
    """
    if name is None:
        name = f"{socket.gethostname()}-{os.getpid()}-{next(_numbers)}"
    if on_update is not None and not callable(on_update):
        raise InvalidInputError(f"on_update must be a function of one Update, not {on_update!r}")
    if not isinstance(start_from, str | Path | None):
        raise InvalidInputError(f"start_from must be a URL or a path, not {start_from!r}")
    url = backup_url(start_from)
    stage = Stage(memory_limit, spill_dir)
    binding = Binding(model, [exclude] if isinstance(exclude, str) else exclude)
    caches, live = binding.caches, label is None and snapshot is None

    def connect(timeout: float) -> Client:
        return Client(
            address, model_name, credentials=credentials, timeout=timeout, fallback=fallback
        )

    with ExitStack() as cleanup:
        client = cleanup.enter_context(connect(CALL_SECONDS))
        status = Status(client, check_name(name, "replica"))
        gate = Entrance(binding, status, live=live)
        cleanup.callback(binding.close)
        binding.attach(gate, status)
        cleanup.callback(guard_graphs(gate))
        if choice := choose_snapshot(client, label, snapshot):
            cleanup.callback(choice.close)
        matcher = Matcher(client, status, binding, prefix)
        matcher.check_now(label, snapshot)
        fetcher = Fetcher(connect, (cache.timeout for cache in caches), status.count_error)
        cleanup.callback(fetcher.close)
        for cache in caches:
            cleanup.callback(cache.attach(fetcher))
        sink = ModelSink(binding, matcher, status, gate, fetcher, stage, on_update, live=live)
        backups = None if url is None else Backups(url, sink, client, label, snapshot)

        def stats() -> FollowerStats:
            counts = sum((cache.counts() for cache in caches), Counter[str]())
            change = binding.change()
            found = status.stats(
                staged_bytes=stage.nbytes, pause_seconds=sink.pause_seconds, **counts
            )
            if change:  # which the follower's thread is yet to see
                return replace(found, ready=False, step=None, snapshot=None, waiting_for=change)
            return found

        cleanup.callback(_metrics.publish(stats))
        follower = Follower(client, status, sink, choice, backups, label)
        return Replica(follower, status, gate, binding, stats, cleanup.pop_all())


class Replica:
    """A model that follows the server. `follow` makes one. Any thread may call its methods."""

    def __init__(
        self,
        follower: Follower,
        status: Status,
        gate: Entrance,
        binding: Binding,
        stats: Callable[[], FollowerStats],
        cleanup: ExitStack,
    ) -> None:
        self._follower, self._status, self._gate, self._binding = follower, status, gate, binding
        self._stats, self._cleanup = stats, cleanup
        self._forked = False
        cleanup.callback(watch_forks(self._at_rest, self._after_fork))

    @property
    def ready(self) -> bool:
        """Whether the model has had a full copy of every table. An outage does not undo this."""
        return not self._binding.change() and self._status.ready

    @property
    def step(self) -> int | None:
        """All changes up to this step are in the model. When live, some later ones may be."""
        return None if self._binding.change() else self._status.progress.step

    @property
    def snapshot(self) -> str | None:
        """The name of the snapshot that predictions see. None when live, or before the first."""
        return None if self._binding.change() else self._status.snapshot

    @property
    def error(self) -> PSError | None:
        """What ended following, if anything did. The model serves on with the rows that it has."""
        return self._status.error

    def stats(self) -> FollowerStats:
        return self._stats()

    def wait_until_ready(self, timeout: float = 600) -> None:
        """Raises `TimeoutError`, saying what it still waits for, or else `error`."""
        if not self._status.wait(lambda: self.ready, timeout):
            raise self._timed_out("is not ready", timeout)

    def wait_for_step(self, step: int, timeout: float = 30) -> None:
        """Wait until the model has `step` of the server's latest run, or of a later one.

        If that run has flushed at `step`, this includes what its first flush there sent. On a
        label, it waits for any snapshot of that step or a later one. Raises as `wait_until_ready`.
        """
        deadline = time.monotonic() + timeout
        # Ask first: the step that we have may be of a run that is over, or from before a flush.
        latest = self._status.ask_server(timeout) if self._follower.live else Progress()
        flushed = latest.settled and latest.step == step

        def reached() -> bool:
            ready, ours = self.ready, self._status.progress
            if not ready or ours.step is None or ours.epoch < latest.epoch:
                return False
            awaits_flush = flushed and ours.epoch == latest.epoch and not ours.settled
            return ours.step >= step + awaits_flush

        if not self._status.wait(reached, deadline - time.monotonic()):
            raise self._timed_out(f"lacks step {step}", timeout)

    def wait_for_snapshot(self, name: str, timeout: float = 600) -> None:
        """Wait until predictions see this snapshot. Raises as `wait_until_ready` does."""
        if self._follower.live:
            raise InvalidInputError("this replica follows live; give follow() a label or snapshot")
        status = self._status
        if not status.wait(lambda: self.snapshot == name != status.switching_to, timeout):
            raise self._timed_out(f"does not serve snapshot {name!r}", timeout)

    def paused(self) -> AbstractContextManager[None]:
        """Hold updates off, to read the model's tensors or make several calls of one state.

        When live, the rows of a `CachedEmbeddingBag` go on changing, since a miss gets the latest.
        """
        return self._gate

    def close(self) -> None:
        """Stop following. The model keeps its values and goes on working."""
        if self._forked:  # all that it would close is the parent's
            self._gate.refusal = None
            return
        self._status.stopping.set()
        self._gate.close()
        self._follower.join()
        self._cleanup.close()
        forget_derived_weights()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _timed_out(self, what: str, timeout: float) -> TimeoutError:
        return TimeoutError(f"the replica {what} after {timeout} s: {self._status.explain()}")

    @contextmanager
    def _at_rest(self) -> Iterator[None]:
        with self._gate.between_updates(), ExitStack() as locks:
            for cache in self._binding.caches:
                locks.enter_context(cache.at_rest())
            yield

    def _after_fork(self) -> None:
        error = PSError(
            "this process was forked after follow(), so its model gets no updates; call follow() "
            "only in the workers, as from gunicorn's post_fork hook, or start them with spawn. "
            "To serve the model as it is, call replica.close() in this process"
        )
        self._forked, self._gate.refusal = True, error
        self._gate.after_fork()
        self._status.after_fork(error)
        self._binding.after_fork()
        for cache in self._binding.caches:
            cache.fetcher = None
        _log.warning("%s: %s", self._status.name, error)
