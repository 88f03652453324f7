"""What lookups give to the user."""

from dataclasses import dataclass, field

from ps_core.arrays import NO_IDS, Array, Ids, Mask
from ps_core.batch import RowBatch
from ps_core.quantize import Encoding, decode_rows
from ps_core.schema import TableInfo


@dataclass(frozen=True, eq=False, kw_only=True)
class Lookup(RowBatch):
    """The rows of one table, in the order asked. A missing row is zeros, with step -1."""

    found: Mask
    table: TableInfo
    """Its `id`, `loading` and `progress` are those of the shards that were asked."""
    snapshot: str | None = None
    """The snapshot that was read, if any."""
    encoding: Encoding = "exact"
    """The encoding of `rows`. It is always exact unless the table is an embedding."""
    overflowed: Ids = field(default_factory=lambda: NO_IDS)
    """The positions of rows that are too large for the encoding, and so are wrong but finite."""

    def decoded(self) -> Array:
        """The rows as float32, whatever their encoding."""
        width = self.rows.shape[1] if self.encoding == "exact" else self.table.dim
        return decode_rows(self.rows, self.encoding, width)


class Pooled(dict[str, Array]):
    """For each table, a float32 matrix with a row for each bag."""

    missing: dict[str, Ids]
    """The ids that had no row and counted as zeros, for each table that has any."""
    snapshot: str | None
    """The snapshot that was read, if any."""
