"""Cuts: waiting for every rank's marker, and then taking the snapshot. All on the event loop.

A rank's stream is not read while its marker waits here, so the model stands still once all have
come. Nothing is stored: after a restart the ranks repeat their markers, which had no Ack.
"""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from dataclasses import dataclass, field

from ps_core import limits, wire
from ps_core.errors import NotReadyError, PSError, UnavailableError
from ps_core.schema import Progress
from ps_core.v1 import service_pb2 as rpc
from ps_server.engine.errors import storage_error
from ps_server.engine.view import View
from ps_server.engine.workers import Pool
from ps_server.maintenance.sweep import Sweeper
from ps_server.snapshots.store import Snapshots
from ps_server.state import history
from ps_server.state.entries import Run
from ps_server.state.leases import Leases
from ps_server.v1 import store_pb2 as pb

logger = logging.getLogger(__name__)

SILENCE_SECONDS = 60.0
"""A cut fails when no rank has sent a batch for this long. It may take any time in all."""
_POLL_SECONDS = 0.1
_REMEMBERED = 256
_ABSENCES = 3


class _AbsentRankError(NotReadyError):
    """A rank keeps passing the run's cuts, so waiting will not mend them."""


@dataclass(eq=False)
class _Cut:
    model: str
    run: str
    step: int
    name: str
    """As the ranks gave it, so perhaps empty."""
    markers: dict[int, int] = field(default_factory=dict)
    """By rank, the marker's sequence number."""
    repeats: int = 0
    tags: dict[int, dict[str, str]] = field(default_factory=dict)
    """By rank."""
    failure: str = ""
    news: asyncio.Event = field(default_factory=asyncio.Event)
    result: asyncio.Task[rpc.Ack] = field(init=False)

    @property
    def snapshot(self) -> rpc.Snapshot:
        """The snapshot to take. Every shard derives the same name, token and tags."""
        again = f"-{self.repeats + 1}" if self.repeats else ""
        tags = {
            k: v for rank in sorted(self.tags, reverse=True) for k, v in self.tags[rank].items()
        }
        return rpc.Snapshot(
            model=self.model,
            name=self.name or f"step-{self.step}-{self.run[:64]}{again}",
            token=history.identity(self.run, f"{self.step}{again}"),
            expires=not self.name,
            tags={key: rpc.Tag(json=tags[key]) for key in list(tags)[-limits.TAGS :]},
        )


class Cuts:
    def __init__(
        self, live: View, leases: Leases, snapshots: Snapshots, sweeper: Sweeper, pool: Pool
    ) -> None:
        self.counters: Counter[str] = Counter()
        self.failures: Counter[str] = Counter()
        """Failed cuts, by model."""
        self._live = live
        self._leases = leases
        self._snapshots = snapshots
        self._sweeper = sweeper
        self._pool = pool
        self._cuts: dict[tuple[str, str, int], _Cut] = {}
        """The cuts in progress, and the most recent ended cuts, for ranks that come late."""

    async def mark(self, writer: pb.Writer, batch: rpc.Batch) -> rpc.Ack:
        """Wait for the cut's end. The result has the snapshot or the failure, and nothing else."""
        marker, key = batch.cut, (writer.model, writer.run, batch.cut.step)
        cut = self._cuts.get(key)
        if cut is None or (cut.result.done() and not _was_part_of(cut, writer, batch)):
            cut = self._cuts[key] = _Cut(*key, marker.name)
            cut.result = asyncio.create_task(self._take(cut))
            ended = [key for key, cut in self._cuts.items() if cut.result.done()]
            for old in ended[:-_REMEMBERED]:
                del self._cuts[old]
        cut.markers[writer.rank] = batch.sequence
        cut.repeats, cut.tags[writer.rank] = max(cut.repeats, marker.repeats), dict(marker.tags)
        if marker.failure:
            cut.failure = f"rank {writer.rank} could not take part: {marker.failure[:500]!r}"
        elif marker.name != cut.name:
            cut.failure = f"its ranks name it both {cut.name!r} and {marker.name!r}"
        cut.news.set()
        return await asyncio.shield(cut.result)

    async def _take(self, cut: _Cut) -> rpc.Ack:
        wanted = cut.snapshot
        try:
            if not self._snapshots.find(wanted.model, wanted.name):
                run = await self._gather(cut)
                wanted = cut.snapshot  # with what the other ranks have said since
                progress = Progress(cut.run, run.entry.epoch, cut.step, settled=True)
                wanted.progress.CopyFrom(wire.encode_progress(progress))
            return rpc.Ack(snapshot=await self._pool.run(self._snapshots.create, wanted))
        except UnavailableError:
            raise  # the server is stopping, and the ranks will mark again
        except (PSError, OSError) as error:
            cause = error if isinstance(error, PSError) else storage_error(error)
            self.counters["cuts_failed"] += 1
            self.failures[cut.model] += 1
            logger.warning("no snapshot of %r at step %d: %s", cut.model, cut.step, cause)
            return rpc.Ack(cut_failure=str(cause), rank_absent=isinstance(cause, _AbsentRankError))

    async def _gather(self, cut: _Cut) -> Run:
        """Wait until all ranks have sent markers, and the loads that they ended have been swept."""
        heard = checked = time.monotonic()
        before = None
        while True:
            run, now = self._live.catalog.run(cut.model, cut.run), time.monotonic()
            self._live.catalog.model(cut.model).check_writable()
            if cut.failure or run is None or run.entry.fenced:
                raise NotReadyError(cut.failure or "the run has been fenced")
            sweeping = self._sweeper.is_sweeping((cut.model, cut.run))
            if len(cut.markers) >= run.entry.world_size and not sweeping:
                return run
            for delivery in run.deliveries:
                if delivery.closed or (delivery.step or 0) > cut.step:
                    how = "closed" if delivery.closed else f"went on to step {delivery.step}"
                    kind = _AbsentRankError if self._has_absent_rank(cut, run) else NotReadyError
                    raise kind(f"{_missing(cut, run)} {how} without taking part")
            if now - checked >= _POLL_SECONDS:
                checked = now
                self._check_leases(cut, run)
            heard, before = (now, run) if run is not before or sweeping else (heard, before)
            if now - heard > SILENCE_SECONDS:
                raise NotReadyError(f"{_missing(cut, run)} did not take part in time")
            cut.news.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(cut.news.wait(), _POLL_SECONDS)

    def _has_absent_rank(self, cut: _Cut, run: Run) -> bool:
        """A rank that is only behind sends a marker with its failure, and so is not absent."""
        last = [c for c in self._cuts.values() if (c.model, c.run) == (cut.model, cut.run)]
        heard = {rank for each in last[-_ABSENCES:] for rank in each.markers}
        return len(last) >= _ABSENCES and len(heard) < run.entry.world_size

    def _check_leases(self, cut: _Cut, run: Run) -> None:
        for rank, writers in run.ranks.items():
            if rank not in cut.markers and not any(map(self._leases.is_live, writers)):
                raise NotReadyError(f"rank {rank} has been silent for {self._leases.seconds:g} s")


def _was_part_of(cut: _Cut, writer: pb.Writer, batch: rpc.Batch) -> bool:
    """Whether the marker is a late or repeated one of a cut that failed, and not a new attempt."""
    failed = not cut.result.exception() and bool(cut.result.result().cut_failure)
    same = cut.markers.get(writer.rank, batch.sequence) == batch.sequence
    return failed and same and cut.name == batch.cut.name


def _missing(cut: _Cut, run: Run) -> str:
    ranks = [str(rank) for rank in range(run.entry.world_size) if rank not in cut.markers]
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    return f"one of ranks {', '.join(ranks[:8])}{', ...' * (len(ranks) > 8)}" if ranks else "a rank"
