"""`RowSource`: rows that a writer can read again, and so need not hold."""

from typing import Protocol

from ps_core.arrays import Ids
from ps_core.batch import RowBatch
from ps_core.digest import IdRange
from ps_core.schema import Columns, TableSchema


class RowSource(Protocol):
    """One rank's part of a table. The writer's threads call it, several at once, at any time.

    The sources of one table have equal schemas and, over all ranks, do not overlap.

    Where each read means a wait, as on a GPU, add a method `start_read(ids)`. It begins a `read`,
    and returns a function that ends it. Several are begun at once, and some are never ended.
    """

    @property
    def schema(self) -> TableSchema:
        """Of the whole table."""

    @property
    def columns(self) -> Columns:
        """The columns that this part holds."""

    @property
    def id_range(self) -> IdRange:
        """The ids for which this part answers, whether or not their rows exist."""

    def ids_from(self, first: int, limit: int) -> Ids:
        """The lowest existing ids from `first` on, ascending: `limit` of them, unless they end."""

    def read(self, ids: Ids) -> RowBatch:
        """Copy the rows of these ascending, distinct ids, with all that the schema has.

        No row is torn, and each has the step of which it is the current value. Ids without a row go
        in `deleted`. If this raises a `PSError` that is transient, the read is repeated later.
        """
