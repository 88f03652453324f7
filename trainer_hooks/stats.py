"""`StreamStats`: how one rank's stream stands."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

from ps_client import WriterStats
from ps_core.errors import PSError
from trainer_hooks.part import CachedPart, Part


@dataclass(frozen=True, kw_only=True)
class StreamStats:
    """Counts are since the stream was made."""

    model: str
    run: str
    rank: int
    step: int
    """Where training is."""
    delivered_step: int | None
    """The server has all of this rank's embedding rows up to here."""
    run_step: int | None
    """The same for every rank."""
    lag_seconds: float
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

    @property
    def lag_steps(self) -> int:
        return max(self.step - (self.delivered_step or 0), 0)

    @classmethod
    def of(
        cls, writer: WriterStats, parts: Iterable[Part], *, failure: PSError | None, **known: Any
    ) -> Self:
        counts = [part.cache_counts() for part in parts if isinstance(part, CachedPart)]
        last_error = failure or writer.last_error
        return cls(
            delivered_step=writer.delivered_step,
            run_step=writer.run_step,
            lag_seconds=writer.lag_seconds,
            rows_sent=writer.rows_sent,
            bytes_sent=writer.bytes_sent,
            rows_deleted=writer.rows_deleted,
            rows_refused=writer.rows_refused,
            backlog_rows=writer.backlog_rows,
            backlog_bytes=writer.backlog_bytes,
            full_sends=writer.full_sends,
            errors=writer.errors + (failure is not None),
            last_error=str(last_error) if last_error else None,
            connected=writer.connected,
            cache_hits=sum(hits for hits, _ in counts),
            cache_misses=sum(misses for _, misses in counts),
            **known,
        )
