"""`FollowerStats`, and the Prometheus metrics that are read off it."""

from dataclasses import dataclass

from ps_core.metrics import StatsCollector


@dataclass(frozen=True)
class FollowerStats:
    """What `Replica.stats` returns."""

    model: str
    name: str
    ready: bool
    """It has had a full copy of every table. An outage or a later copy does not undo this."""
    connected: bool
    copying: bool
    run: str
    step: int | None
    """Every change of `run` up to this step is applied. When live, some rows may be newer."""
    lag_steps: int | None
    """Steps behind the server, as of the last few seconds. None on another run, or a snapshot."""
    lag_seconds: float | None
    """The age of the last moment up to which the follower has every change. Up to 1 when idle."""
    rows_applied: int
    rows_deleted: int
    bytes_received: int
    table_copies: int
    """Full copies begun, one for each table and shard."""
    errors: int
    """Failures, those that a retry mended too."""
    last_error: str
    failed: bool
    """A lasting error has ended following."""
    cache_hits: int = 0
    cache_misses: int = 0
    cache_unanswered: int = 0
    """Misses that the server did not answer."""
    cache_rows: int = 0
    recoveries: int = 0
    """Times that Valkey was found to have lost writes."""
    waiting_for: str = ""
    """Why it is not ready, gets no changes, or cannot go where its label is."""
    snapshot: str | None = None
    switching: bool = False
    switches: int = 0
    """Snapshots that it has gone to, the first included."""
    staged_bytes: int = 0
    """What the switch under way has staged, in memory and on disk."""
    pause_seconds: float = 0.0
    """For how long the last switch held predictions off."""
    rows_overflowed: int = 0
    """Rows that were too large for their encoding."""
    rows_skipped: int = 0
    """Rows of a table that has grown past the model."""


COUNTERS = {
    "rows_applied": "Rows received and applied.",
    "rows_deleted": "Deletes received and applied.",
    "bytes_received": "Bytes of rows, ids and steps received.",
    "table_copies": "Full copies begun, one for each table and shard.",
    "errors": "Failures, those that a retry mended too.",
    "switches": "Snapshots that the follower has gone to.",
    "rows_overflowed": "Rows that were too large for their encoding.",
}
_GAUGES = {
    "ready": "1 once the follower has had a full copy of every table.",
    "connected": "1 if the follower is connected to every shard.",
    "copying": "1 while a full copy is under way.",
    "switching": "1 while the follower is on its way to a snapshot.",
    "failed": "1 if a lasting error has ended following.",
    "step": "The step up to which all changes are applied.",
    "lag_steps": "Steps that the server has and the follower has not applied.",
    "lag_seconds": "Time since the last moment for which the follower has all that it should.",
}


def collector(prefix: str, counters: dict[str, str], gauges: dict[str, str]) -> StatsCollector:
    """A collector of the metrics that all followers share, and of these others."""
    return StatsCollector(prefix, ("model", "name"), COUNTERS | counters, _GAUGES | gauges)
