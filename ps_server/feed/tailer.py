"""The tailer: the one reader of the log, for all subscribers.

The committer hands it each record of a model that is followed, and it wakes only that model's
subscribers. It keeps recent records with their encodings, and reads older ones back from the log.
"""

import asyncio
import contextlib
import threading
import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from ps_core import limits
from ps_core.quantize import Encoding
from ps_server.engine.log import ChangeLog, TrimmedError
from ps_server.engine.pacer import Pacer
from ps_server.engine.workers import Pool
from ps_server.feed.changes import encode_changes
from ps_server.feed.scope import Scope
from ps_server.state.catalog import Catalog
from ps_server.state.commit import Commit

_KEPT_BYTES = 96 * limits.MIB
_RECORD_BYTES = 2048
"""What a record's objects take beside its rows."""
_READ_AHEAD_BYTES = limits.MIB // 2
_PASS_OVER_BYTES = 16 * limits.MIB

_Place = tuple[str, int]
"""A model, and a position after which a record is the first to change it."""


@dataclass(eq=False)
class Record:
    position: int
    commit: Commit
    size: int
    bodies: dict[tuple[Scope, Encoding], asyncio.Future[bytes]] = field(default_factory=dict)
    kept: bool = True


class Tailer:
    """An `Observer` of the committer. All its other methods belong to the event loop."""

    def __init__(self, log: ChangeLog, pool: Pool) -> None:
        self.counters: Counter[str] = Counter()
        self.large_sends = Pacer()
        self._log = log
        self._pool = pool
        self._loop = asyncio.get_running_loop()
        self._bells: dict[str, set[asyncio.Event]] = {}
        """By model, the events that wake its subscribers."""
        self._scopes: weakref.WeakValueDictionary[tuple[str, frozenset[str]], Scope]
        self._scopes = weakref.WeakValueDictionary()
        self._reading: dict[_Place, asyncio.Future[Record]] = {}
        self._lock = threading.Lock()  # guards the next two; nothing is done under it but that
        self._records: OrderedDict[_Place, Record] = OrderedDict()
        self._bytes = 0

    def logged(self, before: Catalog, after: Catalog, commit: Commit, models: set[str]) -> None:
        for name in models:
            if name in self._bells and after.model(name).changed == after.position:
                record = Record(after.position, commit, commit.cost + _RECORD_BYTES)
                self._keep((name, before.model(name).changed), record)

    def is_followed(self, model: str) -> bool:
        """Any thread may ask, though the answer may be out of date at once."""
        return model in self._bells

    def published(self, models: set[str]) -> None:
        for name in models:
            if name in self._bells:
                self._loop.call_soon_threadsafe(self._ring, name)

    def scope(self, model: str, filters: frozenset[str]) -> Scope:
        return self._scopes.setdefault((model, filters), Scope(model, filters, self._pool))

    @contextlib.contextmanager
    def following(self, model: str) -> Iterator[asyncio.Event]:
        """Gives an event that is set whenever the model differs."""
        bell = asyncio.Event()
        self._bells.setdefault(model, set()).add(bell)
        try:
            yield bell
        finally:
            self._bells[model].remove(bell)
            if not self._bells[model]:
                del self._bells[model]

    def wake_all(self) -> None:
        for model in self._bells:
            self._ring(model)

    async def next_record(self, catalog: Catalog, model: str, after: int, seen: int) -> Record:
        """The model's first record past `after`, which is known to lie past `seen` too.

        An empty record says that the model is unchanged up to there. Raises `TrimmedError`.
        """
        place = (model, after)
        record = self._records.get(place)
        if record and record.position > seen:
            return record
        if place not in self._reading:
            read = self._pool.run(self._read, catalog, model, after, seen)
            self._reading[place] = asyncio.ensure_future(read)
            self._reading[place].add_done_callback(lambda _: self._reading.pop(place))
        record = await asyncio.shield(self._reading[place])
        if record.position > seen:
            return record
        return await self._pool.run(self._read, catalog, model, after, seen)

    async def changes(
        self,
        record: Record,
        catalog: Catalog,
        scope: Scope,
        encoding: Encoding,
        cursor_at: Callable[[int], bytes],
    ) -> bytes:
        """The record's rows as an Event, or nothing.

        It ends in the first caller's cursor. Most callers have the same cursor, so need no copy.
        Raises `TrimmedError` if the record lacks its whole rows: while nobody follows a model,
        column slices are logged alone, and a first full send is not logged at all.
        """
        if not record.commit.blocks:
            return b""
        if not all(block.is_whole_in_log for block in record.commit.blocks):
            raise TrimmedError
        if body := record.bodies.get((scope, encoding)):
            self.counters["encodings_shared"] += 1
        else:
            self.counters["encodings_made"] += 1
            cursor = cursor_at(record.position)
            work = self._pool.run(self._encode, record, catalog, scope, encoding, cursor)
            body = record.bodies[scope, encoding] = asyncio.ensure_future(work)
        return body.result() if body.done() else await asyncio.shield(body)

    def _ring(self, model: str) -> None:
        for bell in self._bells.get(model, ()):
            bell.set()

    # On other threads.

    def _encode(
        self, record: Record, catalog: Catalog, scope: Scope, encoding: Encoding, cursor: bytes
    ) -> bytes:
        model = catalog.model(scope.model)
        blocks = (
            (table, block)
            for block in record.commit.blocks
            if (table := catalog.tables.get(block.space)) and scope.wants(model, table.name)
        )
        rows = encode_changes(blocks, encoding)
        body = rows and rows + cursor
        with self._lock:
            record.size += len(body)
            self._bytes += len(body) * record.kept
            self._evict()
        return body

    def _read(self, catalog: Catalog, model: str, after: int, seen: int) -> Record:
        """Keeps a few of the model's records, and returns the first."""
        found: list[Record] = []
        kept = passed = 0
        for position, payload in enumerate(self._log.read(seen + 1, catalog.position), seen + 1):
            commit, size = Commit.decode(payload), len(payload) + _RECORD_BYTES
            passed += size
            if model in catalog.models_changed_by(commit):
                place = (model, found[-1].position if found else after)
                found.append(self._keep(place, Record(position, commit, size)))
                kept += size
            if kept > _READ_AHEAD_BYTES or passed > _PASS_OVER_BYTES:
                break
        return found[0] if found else Record(position, Commit(), 0, kept=False)

    def _keep(self, place: _Place, record: Record) -> Record:
        with self._lock:
            if known := self._records.get(place):
                if known.position == record.position:
                    return known
                self._forget(place)
            self._records[place] = record
            self._bytes += record.size
            self._evict()
            return record

    def _evict(self) -> None:
        while self._bytes > _KEPT_BYTES:
            self._forget(next(iter(self._records)))

    def _forget(self, place: _Place) -> None:
        record = self._records.pop(place)
        record.kept = False
        self._bytes -= record.size
