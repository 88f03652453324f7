"""`StreamStats`: how one rank's stream stands."""

from dataclasses import dataclass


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
