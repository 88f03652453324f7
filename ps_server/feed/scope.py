"""Which tables of a model a subscription is about, and how they stand together."""

import zlib

from ps_core import names, wire
from ps_core.schema import Progress
from ps_core.v1 import service_pb2 as rpc
from ps_server.state.entries import Model, StoredTable


class Scope:
    """Shared by the subscribers who ask alike, so that what it works out is worked out once."""

    def __init__(self, model: str, filters: frozenset[str]) -> None:
        self.model = model
        self.hash = zlib.crc32("\0".join([model, *sorted(filters)]).encode())
        self._filters = filters
        self._among: object = None
        self._tables: dict[str, StoredTable] = {}
        self._loading = False
        self._of_each_run: list[StoredTable] = []
        self._described: tuple[Model, rpc.Position] | None = None

    def check(self, model: Model) -> None:
        """Refuse a suffix that is ambiguous. One that matches nothing may yet come to."""
        short = {wanted for wanted in self._filters if wanted not in model.tables}
        seen: set[str] = set()
        for name in model.tables if short else ():
            matched = short & suffixes(name)
            for ambiguous in matched & seen:
                names.resolve(ambiguous, model.tables, self.model)
            seen |= matched

    def wants(self, model: Model, name: str) -> bool:
        if not self._filters or name in self._filters:
            return True
        return any(suffix not in model.tables for suffix in self._filters & suffixes(name))

    def tables(self, model: Model) -> dict[str, StoredTable]:
        """In order of creation."""
        if model.tables is not self._among:
            wanted = (table for table in model.tables.values() if self.wants(model, table.name))
            ordered = sorted(wanted, key=lambda table: (table.entry.created, table.name))
            current = [table for table in ordered if not table.entry.leftover]
            self._among, self._tables = model.tables, {table.name: table for table in ordered}
            self._loading = any(table.entry.loading for table in current)
            self._of_each_run = list({model.progress(table): table for table in current}.values())
        return self._tables

    def position(self, model: Model) -> rpc.Position:
        """Without its time. The caller must not change it."""
        if self._described is None or self._described[0] is not model:
            self.tables(model)
            progress = Progress.of_tables(map(model.progress, self._of_each_run))
            loading = self._loading or bool(model.entry.rolling_back)
            position = rpc.Position(progress=wire.encode_progress(progress), loading=loading)
            self._described = (model, position)
        return self._described[1]


def suffixes(name: str) -> set[str]:
    parts = name.split(".")
    return {".".join(parts[start:]) for start in range(1, len(parts))}
