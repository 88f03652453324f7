"""Giving back the disk of tables that have been dropped, or replaced by a rollback."""

from ps_server.engine.engine import Engine
from ps_server.state.commit import Commit
from ps_server.state.entries import edited
from ps_server.v1 import store_pb2 as pb


class Reclaimer:
    """Made before the shard serves, and then used by one thread."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        stored, catalog = engine.cold.tables(), engine.live.catalog
        self._orphans = {t for t in stored if t not in catalog.tables and t not in catalog.dropped}
        """What a rollback had copied when the server was killed."""

    def abandon(self, tables: set[int]) -> None:
        """From any thread: these were filled, and never entered the catalog."""
        self._orphans.update(tables)

    def reclaim(self) -> None:
        engine, orphans = self._engine, self._orphans.copy()
        dropped = [table for table in engine.live.catalog.dropped.values() if not table.freed]
        if not dropped and not orphans:
            return
        engine.committer.write_back_all()  # so that none of their rows is still on its way
        engine.cold.free([*orphans, *(table.id for table in dropped)])
        self._orphans -= orphans
        freed = pb.Entries(dropped=(edited(table, freed=True) for table in dropped))
        engine.committer.apply(lambda _: Commit(stored=freed)).result()
