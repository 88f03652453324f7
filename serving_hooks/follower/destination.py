"""`Destination`: a part of a model that one table feeds, and `Write`, an update made ready."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ps_core.arrays import Array, Ids, Mask
from ps_core.batch import RowBatch
from ps_core.placement import Placement
from ps_core.quantize import Encoding, contain_overflow, encode_rows
from ps_core.schema import TableSchema
from serving_hooks.follower.status import Status


@dataclass(frozen=True)
class Write:
    """The last and shortest part of an update. All its bulk is in `arrays`, so it can be staged."""

    apply: Callable[..., None]
    arrays: tuple[Array, ...] = ()

    def __call__(self) -> None:
        self.apply(*self.arrays)


class Destination(ABC):
    """Only the follower's thread calls it, and only its `Write`s change what predictions see."""

    name: str
    """The trainer's state_dict key, without `.weight`."""
    named = False
    """True if `name` is instead the user's own name for the server's table."""
    encoding: Encoding
    """The form in which it keeps rows. It takes them in that form, or exact."""
    holds_all = True
    """False for a cache, which needs no full copy and whose writes may overlap predictions."""
    tensors: Sequence[Any] = ()
    """The parts of the model's memory that it writes."""
    status: Status
    """Set by the replica."""

    @abstractmethod
    def difference(self, schema: TableSchema, *, resized: bool = False) -> str | None:
        """What keeps this table from feeding it. If `resized`, its number of rows does not."""

    @abstractmethod
    def describe(self, schema: TableSchema, placement: Placement) -> list[Write]:
        """Comes before any rows, and whenever the table may have changed."""

    @abstractmethod
    def start_copy(self, shard: int) -> list[Write]: ...

    @abstractmethod
    def prepare(self, batch: RowBatch, encoding: Encoding, shard: int) -> list[Write]: ...

    @abstractmethod
    def finish_copy(self, shard: int, complete: bool) -> Iterator[tuple[list[Write], Ids]]:
        """Drop what the copy did not bring, in steps. Each has the ids that it drops."""

    @abstractmethod
    def abandon_copies(self) -> None:
        """The writes of unfinished copies will never run."""

    @abstractmethod
    def has_room_for(self, ids: Ids) -> Mask: ...

    def _encode(self, table: str, rows: Array, encoding: Encoding) -> Array:
        rows, overflowed = contain_overflow(encode_rows(rows, encoding), encoding)
        self.status.count_overflow(table, encoding, overflowed)
        return rows
