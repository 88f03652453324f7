"""What a reader reads through: a catalog that never changes, and the rows that go with it."""

import itertools
from dataclasses import dataclass, field
from typing import Protocol

from ps_core.arrays import Ids
from ps_server.engine.cold import ColdRows, Page
from ps_server.state.catalog import Catalog
from ps_server.state.records import Records, Space


class View(Protocol):
    """The live rows or a snapshot. Any thread may use it; all but `catalog` may wait for disk."""

    @property
    def catalog(self) -> Catalog:
        """The newest. A reader that needs one moment takes it once."""

    def lookup(self, space: Space, ids: Ids) -> Records:
        """A record for each id, blank where there is none. None is older than `catalog`."""

    def pinned_lookup(self, space: Space, ids: Ids) -> tuple[Catalog, Records]:
        """Like `lookup`, but the records are exactly as of the catalog that comes with them."""

    def page(self, space: Space, first: int, last: int, limit: int) -> tuple[Catalog, Page]:
        """At most `limit` records from `first` on, exactly as of the catalog."""


@dataclass(frozen=True)
class SnapshotView:
    """RocksDB closes once the last reader lets go of it."""

    catalog: Catalog
    cold: ColdRows
    number: int = field(default_factory=itertools.count(1).__next__)
    """Tells its rows from the live ones, and from those of other views, in the read cache."""

    def lookup(self, space: Space, ids: Ids) -> Records:
        return space.with_blanks(*self.cold.values(space.id, ids))

    def pinned_lookup(self, space: Space, ids: Ids) -> tuple[Catalog, Records]:
        return self.catalog, self.lookup(space, ids)

    def page(self, space: Space, first: int, last: int, limit: int) -> tuple[Catalog, Page]:
        return self.catalog, self.cold.page(space, first, last, limit)
