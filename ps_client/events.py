"""What a subscription yields. Each shard's events come in order; shards are interleaved."""

from dataclasses import dataclass
from typing import Literal

from ps_core.batch import RowBatch
from ps_core.quantize import Encoding
from ps_core.schema import Progress, TableInfo

CopyReason = Literal["requested", "log_trimmed", "history_lost", "table_created", "rolled_back"]


@dataclass(frozen=True)
class Resynced:
    """The subscription starts over on this shard, with a copy of each of these tables."""

    tables: tuple[str, ...]
    shard: int
    reason: CopyReason
    complete: bool
    """Any other table has been dropped. False if the shard has lost the subscriber's history."""


@dataclass(frozen=True)
class CopyStarted:
    """All the shard's rows of this table follow as `Changes`, woven into the live ones."""

    table: TableInfo
    shard: int
    reason: CopyReason


@dataclass(frozen=True)
class Changes:
    """Whole rows to set, in order, and then `batch.deleted` to delete."""

    table: str
    batch: RowBatch
    encoding: Encoding
    """The encoding of `batch.rows`. It is always exact unless the table is an embedding."""
    shard: int


@dataclass(frozen=True)
class CopyFinished:
    """The copy of this table has ended. While the table is loading, this event is held back."""

    table: str
    shard: int
    complete: bool
    """Drop the shard's rows that have not come since `CopyStarted`. False if the shard has lost the
    subscriber's history and no trainer has loaded the table since; if one does, a copy follows."""


@dataclass(frozen=True)
class TableChanged:
    """The table may have another schema, such as more rows. Only with `table_changes`."""

    table: TableInfo
    shard: int


@dataclass(frozen=True)
class TableDropped:
    """The table is gone."""

    table: str
    shard: int


@dataclass(frozen=True)
class Position:
    """Of the whole fleet: every change up to `progress.step` has been yielded.

    One comes at least once a second.
    """

    progress: Progress
    loading: bool
    """A table is loading or being copied, or some shard has yet to be heard from."""
    time: float
    """When the slowest shard stood here, by its clock, in seconds since 1970."""


Event = Resynced | CopyStarted | Changes | CopyFinished | TableChanged | TableDropped | Position
