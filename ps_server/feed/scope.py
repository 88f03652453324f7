"""Which tables of a model a subscription is about, and how they stand together."""

import zlib

from ps_core import key_tables, names, wire
from ps_core.schema import Progress
from ps_core.v1 import service_pb2 as rpc
from ps_server.engine.workers import Pool
from ps_server.state.entries import Model, StoredTable


def suffixes(name: str) -> set[str]:
    parts = name.split(".")
    return {".".join(parts[start:]) for start in range(1, len(parts))}


class Selected:
    """The tables of a scope. It holds for as long as no table of the model changes."""

    def __init__(self, model: Model, tables: list[StoredTable]) -> None:
        self.all_tables = model.tables
        self.tables = {table.name: table for table in tables}
        current = [table for table in tables if not table.entry.leftover]
        self._loading = any(table.entry.loading for table in current)
        self._of_each_run = list({model.progress(table): table for table in current}.values())
        self._last: tuple[Model, rpc.Position] | None = None

    def position(self, model: Model) -> rpc.Position:
        """The tables' joint position, without a time. It is shared, so do not change it."""
        if self._last is None or self._last[0] is not model:
            progress = Progress.of_tables(map(model.progress, self._of_each_run))
            loading = self._loading or bool(model.entry.rolling_back)
            position = rpc.Position(progress=wire.encode_progress(progress), loading=loading)
            self._last = (model, position)
        return self._last[1]


class Scope:
    """Shared by the subscribers who ask alike, so that what it works out is worked out once."""

    def __init__(self, model: str, filters: frozenset[str], pool: Pool) -> None:
        self.model = model
        self.hash = zlib.crc32("\0".join([model, *sorted(filters)]).encode())
        self._filters = filters
        self._pool = pool
        self._selected: Selected | None = None

    def wants(self, model: Model, name: str) -> bool:
        if name in self._filters or key_tables.holds_keys(name):
            return name in self._filters
        if not self._filters:
            return True
        return any(suffix not in model.tables for suffix in self._filters & suffixes(name))

    async def select(self, model: Model) -> Selected:
        return self._known(model) or await self._pool.run(self._select, model)

    async def check(self, model: Model) -> None:
        """Refuse a suffix that is ambiguous. One that matches nothing may yet come to."""
        seen: set[str] = set()
        for name in (await self.select(model)).tables if self._filters else ():
            matched = {
                short for short in self._filters & suffixes(name) if short not in model.tables
            }
            for ambiguous in matched & seen:
                names.resolve(ambiguous, model.tables, self.model)
            seen |= matched

    def _known(self, model: Model) -> Selected | None:
        selected = self._selected
        same = selected and (
            selected.all_tables is model.tables or not (selected.all_tables or model.tables)
        )
        return selected if same else None

    def _select(self, model: Model) -> Selected:
        if not (selected := self._known(model)):
            tables = model.ordered_tables(with_keys=True)
            selected = Selected(model, [each for each in tables if self.wants(model, each.name)])
        self._selected = selected
        return selected
