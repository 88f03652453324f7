"""Copying a table to a subscriber a page at a time: all its rows, or those that have changed."""

from dataclasses import dataclass, field

import numpy as np

from ps_core import limits
from ps_core.arrays import MAX_ID, MIN_ID, NO_IDS, Ids
from ps_core.quantize import Encoding
from ps_server.engine.engine import Engine
from ps_server.engine.view import View
from ps_server.feed.changes import encode_changes
from ps_server.state.catalog import Catalog
from ps_server.state.records import Block

_PAGE_BYTES = limits.BATCH_BYTES // 2


@dataclass(frozen=True)
class Copy:
    """What is left to send of one table."""

    table: int
    changed: tuple[int, int] | None = None
    """If set, only the rows that changed between these two log positions."""
    next: int | None = MIN_ID
    """The first id that has not been looked for."""
    waiting: Ids = field(default_factory=lambda: NO_IDS)
    """Changed ids that have been found, and not yet sent."""


@dataclass(frozen=True)
class CopiedPage:
    catalog: Catalog
    """The page's rows are exactly as of this catalog."""
    body: bytes
    rest: Copy | None


def read_page(engine: Engine, view: View, copy: Copy, encoding: Encoding) -> CopiedPage:
    """A table that has gone from the view has no more pages. This waits for the disk."""
    catalog = view.catalog
    if (table := catalog.tables.get(copy.table)) is None:
        return CopiedPage(catalog, b"", None)
    layout, following, waiting = table.rows.layout, copy.next, copy.waiting
    limit = max(_PAGE_BYTES // (layout.size + 8), 1)
    if copy.changed is None:
        assert following is not None
        catalog, page = view.page(table.rows, following, MAX_ID, limit)
        block, following = Block(table.id, page.ids, page.records, NO_IDS), page.next
    else:
        if len(waiting) < limit and following is not None:
            more, following = engine.changed_ids(table, *copy.changed, following, MAX_ID)
            waiting = np.concatenate((waiting, more))
        ids, waiting = waiting[:limit], waiting[limit:]
        catalog, records = view.pinned_lookup(table.rows, ids)
        whole = layout.complete(records, layout.columns)
        block = Block(table.id, ids[whole], records[whole], ids[~whole])
    if copy.table not in catalog.tables:
        return CopiedPage(catalog, b"", None)
    is_done = following is None and not len(waiting)
    rest = None if is_done else Copy(copy.table, copy.changed, following, waiting)
    return CopiedPage(catalog, encode_changes([(table, block)], encoding), rest)
