"""`StreamStats`: how one rank's stream stands."""

from dataclasses import dataclass

from ps_client import Writer
from trainer_hooks.base.part import CachedPart
from trainer_hooks.stream.loop import SendLoop


@dataclass(frozen=True, kw_only=True)
class StreamStats:
    """What `Stream.stats` returns. Counts are since the stream was made."""

    model: str
    run: str
    rank: int
    step: int
    """Where training is."""
    delivered_step: int | None
    """The server has all of this rank's changes up to here, those of dense tensors too."""
    run_step: int | None
    """The last step that every rank has delivered."""
    lag_seconds: float
    """How long the oldest change that is due has waited, whatever holds it back."""
    waiting_for: str | None
    """What holds the stream back, in words."""
    rows_sent: int
    bytes_sent: int
    rows_deleted: int
    rows_refused: int
    backlog_rows: int
    backlog_bytes: int
    full_sends: int
    errors: int
    last_error: str | None
    connected: bool
    failed: bool
    """A lasting error has ended streaming."""
    cache_hits: int
    cache_misses: int
    snapshots: int
    """Of those that `async_snapshot` or `snapshot_every` began, how many became whole."""
    snapshot_failures: int

    @property
    def lag_steps(self) -> int:
        return max(self.step - (self.delivered_step or 0), 0)


def collect_stats(model: str, rank: int, step: int, loop: SendLoop, writer: Writer) -> StreamStats:
    sent = writer.stats()
    counts = [part.cache_counts() for part in loop.parts if isinstance(part, CachedPart)]
    last_error = loop.failure or sent.last_error
    return StreamStats(
        model=model,
        run=writer.run,
        rank=rank,
        step=step,
        delivered_step=sent.delivered_step,
        run_step=sent.run_step,
        lag_seconds=max(sent.lag_seconds, loop.lag_seconds),
        waiting_for=loop.waiting_for() or sent.waiting_for,
        rows_sent=sent.rows_sent,
        bytes_sent=sent.bytes_sent,
        rows_deleted=sent.rows_deleted,
        rows_refused=sent.rows_refused,
        backlog_rows=sent.backlog_rows,
        backlog_bytes=sent.backlog_bytes,
        full_sends=sent.full_sends,
        errors=sent.errors + loop.stalls + (loop.failure is not None),
        last_error=str(last_error) if last_error else None,
        connected=sent.connected,
        failed=(loop.failure or writer.error) is not None,
        cache_hits=sum(hits for hits, _ in counts),
        cache_misses=sum(misses for _, misses in counts),
        snapshots=sent.snapshots,
        snapshot_failures=sent.snapshot_failures,
    )
