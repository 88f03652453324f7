"""Giving back the disk of tables that have been dropped, or replaced by a rollback."""

from ps_server.engine.engine import Engine
from ps_server.state.catalog import Catalog
from ps_server.state.commit import Commit
from ps_server.state.entries import edited
from ps_server.v1 import store_pb2 as pb


class Reclaimer:
    """Made before the shard serves.

    `delete_folders` and `compact` run on a thread each, so that the disk of a model that is gone
    does not wait for the compaction of a large table.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._orphans = engine.cold.tables() - set(engine.live.catalog.tables)
        """Tables that have rows on disk and no entry, as when a kill has cut a rollback short."""

    def abandon(self, tables: set[int]) -> None:
        """Have tables freed that were filled but never entered the catalog. Any thread may call."""
        self._orphans.update(tables)

    def delete_folders(self) -> None:
        """Free the models that have no table left, and deleted snapshots whose reads have ended."""
        self._engine.snapshot_files.delete_unread()
        if unused := self._unused():
            self._free(unused - self._engine.cold.freed_by_compaction(unused))

    def compact(self) -> None:
        """Free the dropped tables of models that have other tables."""
        if unused := self._unused():
            self._free(self._engine.cold.freed_by_compaction(unused))

    def _unused(self) -> set[int]:
        dropped = self._engine.live.catalog.dropped.values()
        return self._orphans | {table.id for table in dropped if not table.freed}

    def _free(self, tables: set[int]) -> None:
        def mark_freed(catalog: Catalog) -> Commit:
            dropped = filter(None, map(catalog.dropped.get, tables))
            freed = [edited(table, freed=True) for table in dropped if not table.freed]
            return Commit(stored=pb.Entries(dropped=freed))

        if tables:
            self._engine.committer.write_back_all()  # so that none of their rows is on its way
            self._engine.cold.free(tables)
            self._orphans.difference_update(tables)
            self._engine.committer.apply(mark_freed).result()
